"""`swap` changes only the speed: seeded whole programs, compared in values, types and gradients."""

import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxconv
from jaxconv._primitive import operation
from jaxconv._spec.problem import Op
from jaxconv.compat import torch as F
from tests.cases import pick
from tests.helpers import assert_close, compilations, random, shaped

pytestmark = pytest.mark.by_version

P = functools.partial
SHAPE = (4, 4, 6, 5)


def conv(x, w):
    return lax.conv(x, w, (1, 1), "SAME")


def levels(x):
    """Whole numbers from -2 to 2, so that every window has ties and every sum is exact."""
    return x + lax.stop_gradient(x % 5 - 2 - x)


def pool(op, window):
    initial = {lax.max: -np.inf, lax.min: np.inf, lax.add: 0.0}[op]
    return lambda x: lax.reduce_window(x, initial, op, window, (1,) * 4, "SAME")


def transposed(f, axes):
    return lambda x: f(x.transpose(axes)).transpose(np.argsort(axes))


@jax.custom_jvp
def with_rule(x):
    return pool(lax.max, (1, 1, 2, 2))(x)


with_rule.defjvp(lambda x, dx: (with_rule(*x), 2 * jax.jvp(pool(lax.max, (1, 2, 2, 1)), x, dx)[1]))


def draw_step(rng):
    window = tuple(map(int, rng.permutation([1, pick(rng, [1, 2]), 2, 3])))
    pools = [pool(op, window) for op in (lax.max, lax.max, lax.min, lax.add)]
    others = [with_rule, jax.nn.relu, P(F.max_pool2d, kernel_size=3, stride=1, padding=1)]
    others += [lambda x: x[:, ::-1, :, ::-1]]
    return transposed(pick(rng, pools + others), tuple(map(int, rng.permutation(4))))


CONSTANTS = [lambda: jnp.zeros(()), lambda: True, lambda: 0.0, lambda: np.arange(3), lambda: 1]
CONSTANTS += [lambda: np.float16(2), lambda: jnp.ones(2, "bfloat16")]


def in_jit(f, rng, seen):
    """It also returns a constant and its own arguments, whose types go into `seen`."""
    constant, given = pick(rng, CONSTANTS), pick(rng, [np.zeros(2, "float32"), 3, 0.5, np.True_])
    inner = jax.jit(lambda x, w, given: (f(x, w), x, constant(), given))

    def outer(x, w):
        y, same, *extras = inner(x, w, given)
        for a in extras:
            seen.append((isinstance(a, jax.Array), jax.typeof(a)))
            y += jnp.sum(a).astype(y.dtype)
        return y + same

    return outer


AROUND = [
    in_jit,
    in_jit,
    lambda f, *_: f,
    lambda f, *_: jax.checkpoint(f),
    lambda f, *_: lambda x, w: lax.scan(lambda x, _: (f(x, w), None), x, length=2)[0],
    lambda f, *_: lambda x, w: lax.cond(w.sum() > -99, f, lambda x, w: -x, x, w),
]


def draw_program(rng, seen, depth=2):
    if depth == 0:
        step, axes = draw_step(rng), pick(rng, [(0, 1, 2, 3), (1, 0, 2, 3), (0, 1, 3, 2)])
        return lambda x, w: step(levels(transposed(P(conv, w=w), axes)(x)))
    first, second = (
        pick(rng, AROUND)(draw_program(rng, seen, depth - 1), rng, seen) for _ in range(2)
    )
    return lambda x, w: second(first(x, w), w)


def step(f, x, w, dy):
    y, pull_back = jax.vjp(f, x, w)
    return y, *pull_back(dy)


ORDERS = {
    "jit of grad": lambda f, swap: jax.jit(P(step, swap(f))),
    "jit, outside grad": lambda f, swap: jax.jit(swap(P(step, f))),
    "of a jit": lambda f, swap: swap(jax.jit(P(step, f))),
    "eager": lambda f, swap: P(step, swap(f)),
}


@pytest.mark.sample(4)
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("order", ORDERS)
def test_seeded_programs(order, seed):
    rng = np.random.default_rng([seed, len(order)])
    operands = [jnp.float32(rng.integers(-1, 2, s)) for s in (SHAPE, (4, 4, 2, 3), SHAPE)]

    def run(swap):
        seen = []
        f = draw_program(np.random.default_rng([len(order), seed]), seen)
        # A second trace meets what the first left in JAX's caches.
        return [ORDERS[order](f, swap)(*operands) for _ in range(2)], seen

    (actual, seen), (expected, seen_plain) = run(jaxconv.swap), run(lambda f: f)
    for (is_jax, kind), (plain_is_jax, plain_kind) in zip(seen, seen_plain, strict=True):
        assert is_jax >= plain_is_jax and kind == plain_kind
    assert jax.tree.map(jax.typeof, actual) == jax.tree.map(jax.typeof, expected)
    assert_close(actual, expected)


def test_an_inner_jit_hands_out_no_cached_constant():
    inner, given = jax.jit(lambda x, w, a: (conv(x, w), jnp.zeros(()), True, 0.0, a)), np.zeros(2)

    def f(x, w):
        _, n, valid, zero, same = inner(x, w, given)
        n += 1
        same += 1
        return n, ~valid, zero.mean(), same

    for _ in range(3):
        actual = jax.jit(jaxconv.swap(P(f)))(jnp.ones(SHAPE), jnp.ones((4, 4, 2, 3)))
        assert_close(actual, (np.float32(1), np.False_, np.float32(0), np.ones(2)))


@pytest.mark.parametrize("op", [lax.max, lax.min])
@pytest.mark.parametrize("inside", [True, False])
def test_a_tie_goes_to_the_same_pixel_after_a_transpose(op, inside):
    def loss(x):
        y = conv(x, jnp.ones((1, 1, 1, 1))).swapaxes(2, 3)
        initial = -np.inf if op is lax.max else np.inf
        return lax.reduce_window(y, initial, op, (1, 1, 2, 2), (1,) * 4, "VALID").sum()

    x = jnp.array([[[[0.0, 1], [1, 0]]]]) * (1 if op is lax.max else -1)
    swapped = jax.grad(jaxconv.swap(loss)) if inside else jaxconv.swap(jax.grad(loss))
    assert_close(jax.jit(swapped)(x), jax.grad(loss)(x))


def passes(jaxpr):
    for eqn in jaxpr.eqns:
        if eqn.primitive is operation.primitive:
            yield eqn.params["problem"].op
        for inner in jax.extend.core.jaxprs_in_params(eqn.params):
            yield from passes(inner)


@pytest.mark.parametrize("axes", [(1, 0, 2, 3), (2, 1, 0, 3), (3, 0, 1, 2), (0, 2, 1, 3)])
def test_a_transpose_changes_no_pass(axes):
    def f(x, w):
        return conv(conv(x, w).transpose(axes), w).sum()

    def found(f):
        jaxpr = jax.make_jaxpr(f)(shaped(4, 4, 4, 4), shaped(4, 4, 3, 3))
        return list(passes(jaxpr))

    assert found(jaxconv.swap(f)) == [Op.FORWARD] * 2
    assert found(jaxconv.swap(jax.grad(f, 1))).count(Op.KERNEL_GRAD) == 2


def looped(x, w):
    return lax.scan(body, (x, w), length=2)[0][0]


def body(carry, _):
    return (jax.nn.relu(conv(*carry)), carry[1]), None


@functools.partial(jax.jit, static_argnums=0)
def applied(f, *arrays):
    return f(*arrays)


@pytest.mark.parametrize(
    "call",
    [
        lambda f, *a: jaxconv.swap(f)(*a),
        lambda f, *a: jaxconv.swap(f.__wrapped__, exact=False)(*a),
        lambda f, *a: jax.vjp(jaxconv.swap(f), *a)[1](a[0]),
        lambda f, *a: applied(jaxconv.swap(f), *a),
        lambda f, *a: applied(jaxconv.swap(P(f.__wrapped__)), *a),
    ],
)
def test_swapping_a_function_again_compiles_nothing(rng, call):
    f, arrays = jax.jit(looped), (random(rng, SHAPE), random(rng, (4, 4, 2, 3)))
    call(f, *arrays)
    with compilations() as later:
        call(f, *arrays)
    with compilations() as new:  # This shows that the list would gain an entry.
        jax.jit(P(jnp.sin))(arrays[0])
    assert new and not later


def test_other_options_get_their_own_program(rng):
    f, arrays = jax.jit(P(looped)), (random(rng, SHAPE), random(rng, (4, 4, 2, 3)))
    for algorithm in ("xla", "im2col", "xla"):
        text = jax.jit(jaxconv.swap(f, algorithm=algorithm)).lower(*arrays).as_text()
        assert ("stablehlo.convolution" in text) == (algorithm == "xla")


def test_what_is_kept_for_a_function_goes_with_it(rng):
    def swapped_once():
        w = jnp.array(random(rng, (4, 4, 2, 3)))
        jaxconv.swap(jax.jit(lambda x: jax.nn.relu(conv(x, w))))(jnp.ones(SHAPE))
        return weakref.ref(w)

    kept = swapped_once()
    gc.collect()
    assert kept() is None
