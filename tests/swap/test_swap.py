"""`swap` keeps results and gradients, and leaves no convolution to XLA."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import Offloadable, Recompute, checkpoint_name
from jax.experimental import checkify

from jaxconv import conv
from tests.helpers import assert_close, cpu_mesh, has_xla_convolution, on_cpu, random, shaped, swap


def assert_same_without_xla(plain, swapped, *args):
    assert has_xla_convolution(plain, *args)
    lowered = jax.jit(swapped).lower(*args)
    assert "stablehlo.convolution" not in lowered.as_text()
    compiled = lowered.compile()
    # One scale for all leaves: some gradients, such as a bias's before a batch norm, are zero.
    flat = [
        jnp.concatenate([a.ravel() for a in jax.tree.leaves(r)])
        for r in (compiled(*args), jax.jit(plain)(*args))
    ]
    assert_close(*flat)


def layer(x, w):
    return jnp.tanh(lax.conv(x, w, (1,), "SAME"))


def with_custom_vjp(x, w, **options):
    f = jax.custom_vjp(lambda x, w: layer(x, w))
    f.defvjp(lambda x, w: (layer(x, w), w), lambda w, g: (7 * layer(g, w), None), **options)
    return f(x, w)


def with_custom_jvp(x, w):
    f = jax.custom_jvp(lambda x, w: layer(x, w))
    f.defjvp(lambda p, t: (layer(*p), 7 * lax.conv(t[0], p[1], (1,), "SAME")))
    return f(x, w)


def iterate(f, start):
    return lax.fori_loop(0, 20, lambda _, z: f(z), start)


def with_custom_root(x, w):
    def solve(f, z):
        return iterate(lambda z: z - f(z), z)

    def tangent_solve(g, y):
        def invert(matvec, b):
            return iterate(lambda z: z + b - matvec(z), b)

        return lax.custom_linear_solve(g, y, invert, invert)

    return lax.custom_root(lambda z: z - layer(z, w) / 8 - x, x, solve, tangent_solve)


def with_linear_call(x, w):
    def linear(w, x):
        return lax.conv(x, w, (1,), "SAME")

    return jax.custom_derivatives.linear_call(linear, linear, lax.stop_gradient(w), x)


def from_jaxpr(x, w):
    closed = jax.make_jaxpr(layer)(x, w)
    return jax.core.eval_jaxpr(closed.jaxpr, closed.consts, x, w)[0]


NESTED = {
    "jit": jax.jit(jax.jit(layer)),
    "scan": lambda x, w: lax.scan(lambda x, _: (layer(x, w), None), x, length=2)[0],
    "cond": lambda x, w: lax.cond(x[0, 0, 0] > 0, layer, lambda x, w: layer(-x, w), x, w),
    "checkpoint": lambda x, w: jax.checkpoint(layer)(x, w),
    "custom_root": with_custom_root,
    "linear_call": with_linear_call,
    "eval_jaxpr": from_jaxpr,
    "optimize_remat": functools.partial(with_custom_vjp, optimize_remat=True),
    "custom_vjp under vmap": lambda x, w: jax.vmap(with_custom_vjp, (0, None))(x[:, None], w),
    "custom_vjp": with_custom_vjp,
    "custom_jvp": with_custom_jvp,
    "vmap": lambda x, w: jax.vmap(layer, (None, 0))(x, jnp.stack([w, w * w])),
}


@pytest.fixture
def operands(rng):
    return random(rng, (4, 3, 7)), random(rng, (3, 3, 2)) / 2


def grads(f):
    return jax.value_and_grad(lambda x, w: jnp.sin(f(x, w)).sum(), (0, 1))


@pytest.mark.by_version
@pytest.mark.sample(2)
@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.parametrize("name", NESTED)
def test_nested(operands, name, staged):
    """Inside `jit`, an inner program is a jaxpr. Outside, some are Python functions."""
    f = jax.jit(NESTED[name]) if staged else NESTED[name]
    assert_same_without_xla(grads(f), grads(swap(f)), *operands)
    assert not has_xla_convolution(swap(f), *operands)
    assert not has_xla_convolution(swap(grads(f)), *operands)


@contextlib.contextmanager
def enabled(flag):
    if flag not in jax.config.values:
        pytest.skip(f"this JAX has no {flag}")
    before = jax.config.values[flag]
    jax.config.update(flag, True)
    try:
        yield
    finally:
        jax.config.update(flag, before)


@pytest.mark.sample(2)
@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.parametrize(
    ("flag", "name"),
    [
        ("jax_remat3", "checkpoint"),
        ("jax_custom_vjp3", "custom_vjp"),
        ("jax_custom_vjp3", "custom_vjp under vmap"),
        ("jax_custom_vjp3", "optimize_remat"),
        ("jax_custom_jvp3", "custom_jvp"),
    ],
)
def test_under_upcoming_defaults(operands, flag, name, staged):
    def f(x, w):
        return NESTED[name](x, w)

    with enabled(flag):
        f = jax.jit(f) if staged else f
        assert_same_without_xla(grads(f), grads(swap(f)), *operands)
        assert not has_xla_convolution(swap(f), *operands)
        assert "im2col" in repr(swap(f, algorithm="im2col").explain(*operands))


@pytest.mark.parametrize("name", ["jit", "scan", "custom_vjp"])
def test_eager_calls_never_take_the_compiled_original(operands, name):
    """Winograd's rounding tells the two apart."""
    f, x, w = NESTED[name], *map(jnp.asarray, operands)
    swapped = swap(f, algorithm="winograd")
    first, plain, second = swapped(x, w), f(x, w), swapped(x, w)
    assert_close(first, plain)
    assert np.any(first != plain)
    np.testing.assert_array_equal(first, second)
    np.testing.assert_array_equal(f(x, w), plain)


def test_a_rule_may_close_over_an_array_made_in_the_function(operands):
    def f(x, w):
        scale = jnp.cos(x) + jnp.arange(7.0)
        g = jax.custom_vjp(lambda y: y)
        g.defvjp(lambda y: (y, None), lambda _, ct: (layer(ct * scale, jnp.ones((3, 3, 2))),))
        return g(layer(x, w)).sum()

    assert_same_without_xla(jax.grad(f, 1), jax.grad(swap(f), 1), *operands)


def saved(f, *operands):
    pull_back = jax.eval_shape(lambda *a: jax.vjp(f, *a)[1], *operands)
    return sorted(a.size for a in jax.tree.leaves(pull_back))


POLICIES = jax.checkpoint_policies


@pytest.mark.sweep
@pytest.mark.parametrize(
    "policy",
    [
        None,
        POLICIES.dots_saveable,
        POLICIES.dots_with_no_batch_dims_saveable,
        POLICIES.save_only_these_names("hidden"),
        lambda primitive, *_, **params: params.get("window_strides") == (2,),
    ],
)
def test_checkpoint_policies_save_the_same(operands, policy):
    def f(x, w):
        hidden = checkpoint_name(jnp.sin(lax.conv(x, w, (1,), "SAME")), "hidden")
        return jnp.sin(lax.conv(hidden, w, (2,), "SAME"))

    def ours(x, w):
        options = {"padding": "SAME", "layout": "channels_first", "algorithm": "im2col"}
        hidden = checkpoint_name(jnp.sin(conv(x, w, **options)), "hidden")
        return jnp.sin(conv(hidden, w, stride=2, **options))

    checkpoint = functools.partial(jax.checkpoint, policy=policy)
    for swapped in (swap(checkpoint(f)), checkpoint(swap(f)), checkpoint(ours)):
        assert saved(swapped, *operands) == saved(checkpoint(f), *operands)
        assert_same_without_xla(grads(f), grads(swapped), *operands)


def test_a_policy_may_offload_convolutions(operands):
    def policy(primitive, *_, **__):
        offload = primitive is lax.conv_general_dilated_p
        return Offloadable("device", "pinned_host") if offload else Recompute

    def on_the_host(f):
        jaxpr = jax.make_jaxpr(lambda *a: jax.vjp(f, *a)[1])(*operands)
        return [a.size for a in jaxpr.out_avals if a.memory_space == jax.memory.Space.Host]

    plain, swapped = (jax.checkpoint(f, policy=policy) for f in (layer, swap(layer)))
    assert on_the_host(swapped) == on_the_host(plain) == [4 * 3 * 7]
    assert_same_without_xla(grads(layer), grads(swapped), *operands)


@pytest.mark.sweep
def test_debugging_aids(operands):
    x, w = operands
    with jax.debug_nans():
        with pytest.raises(FloatingPointError, match="log"):
            swap(lambda x, w: jnp.log(layer(x, w) - 2))(x, w)
        with pytest.raises(FloatingPointError, match="jaxconv"):
            swap(layer)(jnp.full_like(x, jnp.inf), w)
        assert_close(swap(lambda x, w: layer(x, w).var())(x, w), layer(x, w).var())
    error, _ = swap(checkify.checkify(layer, checkify.nan_checks))(jnp.full_like(x, jnp.inf), w)
    assert "conv_general_dilated" in error.get()


@pytest.mark.sample(3)
@pytest.mark.parametrize("name", ["jit", "scan", "checkpoint", "custom_vjp", "custom_jvp"])
def test_no_tracer_leaks(operands, name):
    swapped = swap(NESTED[name])
    with jax.checking_leaks():
        actual = jax.jit(grads(swapped))(*operands)
    assert_close(actual, jax.jit(grads(NESTED[name]))(*operands))


def test_python_sees_the_values(operands):
    def f(x, w):
        y = layer(x.at[0].set(0), w)
        return y if y.max() > 0 else -y

    assert_close(swap(f)(*operands), f(*map(jnp.asarray, operands)))


def test_precision_and_weak_types_are_kept(operands):
    def f(x, w):
        return lax.conv(x, w, (1,), "SAME", precision="highest")

    for g in (f, jax.jit(f)):
        text = jax.jit(grads(swap(g, algorithm="im2col"))).lower(*operands).as_text()
        dots = [line for line in text.splitlines() if "dot_general" in line]
        assert len(dots) >= 3
        assert all("[HIGHEST, HIGHEST]" in line for line in dots)
        weak = jnp.broadcast_to(1.0, (1, 1, 2))
        assert swap(g)(weak, weak).weak_type


@pytest.mark.sweep
@on_cpu  # A GPU then multiplies in TF32, which the tolerance does not allow for.
@pytest.mark.parametrize("algorithm", ["TF32_TF32_F32", "BF16_BF16_F32"])
def test_a_default_dot_algorithm_is_ignored_as_by_lax(operands, algorithm):
    with jax.default_matmul_precision(algorithm):
        assert_same_without_xla(grads(layer), grads(swap(layer)), *operands)
        exported = jax.export.export(jax.jit(swap(layer)), platforms=["tpu"])(*operands)
    assert "lhs_precision_type" not in exported.mlir_module()


def test_the_result_is_a_pytree_and_binds_as_a_method(operands):
    x, w = map(jnp.asarray, operands)

    class Model:
        def __init__(self):
            self.w = w

        @swap
        def forward(self, x):
            """A docstring."""
            return layer(x, self.w)

    assert_same_without_xla(functools.partial(layer, w=w), Model().forward, x)
    assert_close(Model.forward(Model(), x), layer(x, w))
    assert "float32[4,3,7]" in repr(Model().forward.explain(x))
    assert (Model.forward.__name__, Model.forward.__doc__) == ("forward", "A docstring.")

    assert jax.tree.leaves(swap(layer)) == []
    assert jax.tree.structure(swap(layer)) == jax.tree.structure(swap(layer))
    assert jax.tree.structure(swap(layer)) != jax.tree.structure(swap(layer, exact=False))
    bound = swap(functools.partial(lambda x, w, name: layer(x, w), w=w, name="a"))
    (grad,) = jax.tree.leaves(jax.jit(jax.grad(lambda f: f(x).sum()))(bound))
    assert_close(grad, jax.grad(lambda w: layer(x, w).sum())(w))
    assert_close(jax.jit(bound)(x), layer(x, w))


def test_while_loop_and_vmap(operands):
    def f(x, w):
        def unfinished(carry):
            return (carry[0] < 2) & (layer(x, w).max() <= 1)

        return lax.while_loop(unfinished, lambda c: (c[0] + 1, layer(c[1], w)), (0, x))[1]

    x, w = operands
    assert_same_without_xla(jax.vmap(f, (0, None)), jax.vmap(swap(f), (0, None)), x[:, None], w)


def test_around_a_gradient(rng):
    def f(x, w):
        x = lax.conv_general_dilated(x, w[:, :1], (2,), "SAME", feature_group_count=4)
        return lax.conv_general_dilated(x, w, (1,), [(2, 1)], (2,), (2,))

    assert_same_without_xla(
        grads(f), swap(grads(f)), random(rng, (2, 4, 9)), random(rng, (4, 4, 3))
    )


@pytest.mark.sample(2)
@pytest.mark.parametrize("manual", [False, True])
@pytest.mark.parametrize("staged", [False, True])
def test_on_a_mesh(operands, manual, staged):
    specs = jax.P("data"), jax.P()
    f = jax.shard_map(layer, in_specs=specs, out_specs=specs[0]) if manual else layer
    f = jax.jit(f) if staged else f
    expected = grads(layer)(*operands)
    with jax.set_mesh(cpu_mesh({"data": 4})):
        arrays = jax.device_put(operands, specs)
        compiled = jax.jit(grads(swap(f))).lower(*arrays).compile()
        assert_close(compiled(*arrays), expected)
    assert " convolution(" not in compiled.as_text()
    assert "all-gather" not in compiled.as_text()


def test_leaves_that_are_not_arrays(operands):
    def f(tree, *, repeats):
        x = tree["x"]
        for _ in range(repeats):
            x = tree["layer"](x, tree["w"])
        return {"y": x, "name": tree["name"].upper(), "nothing": None}

    tree = {"x": operands[0], "w": operands[1], "layer": layer, "name": "a"}
    result = swap(f)(tree, repeats=2)
    assert (result["name"], result["nothing"]) == ("A", None)
    assert_close(result["y"], f(tree, repeats=2)["y"])


def test_options_are_passed_on_and_checked(operands):
    blocked = swap(layer, algorithm="im2col", workspace=1)
    assert "stablehlo.while" in jax.jit(blocked).lower(*operands).as_text()
    with pytest.raises(ValueError, match="algorithm must be one of"):
        swap(layer, algorithm="fast")
    with pytest.raises(TypeError, match="fn must be callable, got dict"):
        swap({})


def test_an_inner_program_is_rewritten_once_so_that_it_compiles_once(operands):
    swapped = swap(jax.jit(NESTED["scan"]))
    first, second = (jax.make_jaxpr(lambda *a: swapped(*a))(*operands).eqns[-1] for _ in range(2))
    assert first.params["jaxpr"] is second.params["jaxpr"]


def test_unreachable_convolution_is_right_and_warned_of_once(operands):
    hidden = jax.custom_batching.sequential_vmap(layer)
    swapped = swap(hidden)
    with pytest.warns(
        UserWarning, match=r"float32\[4,3,7\] and float32\[3,3,2\] at .*test_swap.py"
    ) as seen:
        results = swapped(*operands), swapped(*operands)
    assert len(seen) == 1
    assert_close(results, (layer(*operands),) * 2)


def test_symbolic_spatial_sizes_are_left_to_xla():
    x = shaped(*jax.export.symbolic_shape("2, 3, n"))
    with pytest.warns(UserWarning, match="only batch axes may be symbolic"):
        assert jax.eval_shape(swap(layer), x, shaped(3, 3, 2)).shape == x.shape


def test_an_exported_program_is_warned_of(operands):
    exported = jax.export.export(jax.jit(layer))(*operands)
    for f in (exported.call, jax.jit(exported.call)):
        with pytest.warns(UserWarning, match="it is inside an exported program"):
            assert_close(swap(f)(*operands), layer(*operands))
    assert_close(swap(jax.export.export(jax.jit(jnp.sin))(1.0).call)(1.0), jnp.sin(1.0))


def test_a_batching_rule_is_warned_of_when_it_runs(operands):
    f = jax.custom_batching.custom_vmap(lambda x: x)
    f.def_vmap(lambda size, mapped, x: (layer(x, operands[1]), True))
    with pytest.warns(UserWarning, match="it is inside custom_vmap_call"):
        assert_close(jax.vmap(swap(f))(operands[0]), layer(*operands))


def test_explain_lists_each_convolution(operands):
    def f(x, w):
        with jax.named_scope("up"):
            x = lax.conv_general_dilated(x, w, (1,), [(1, 1)], lhs_dilation=(2,))
        x = NESTED["jit"](NESTED["jit"](x, w), w)
        return jax.custom_batching.sequential_vmap(layer)(x, w)

    report = swap(f, algorithm="polyphase").explain(shaped(4, 3, 7), operands[1])
    header, up, first, second, left = repr(report).splitlines()
    assert header.split() == ["source", "scope", "operands", "plan"]
    assert up.split()[:3] == [
        f"test_swap.py:{f.__code__.co_firstlineno + 2}",
        "up",
        "float32[4,3,7]",
    ]
    assert up.endswith("input gradient: polyphase, forward: polyphase, kernel gradient: polyphase")
    assert first == second
    assert first.startswith(f"test_swap.py:{layer.__code__.co_firstlineno + 1} ")
    assert left.endswith("XLA: it is inside custom_vmap_call, which only jaxconv.install() reaches")
    assert report._repr_html_().count("<tr>") == 5
    assert "does not apply" in repr(swap(layer, algorithm="depthwise").explain(*operands))
    assert "no XLA convolution was found" in repr(swap(jnp.sin).explain(operands[0]))


def test_a_layer_that_lax_refuses_gets_its_error_and_no_warning():
    def layer(x, kernel):
        return lax.conv(x, kernel, (1,), "SAME")

    operands = jnp.ones((2, 3, 7)), jnp.ones((4, 5, 2))
    with pytest.raises(ValueError, match="feature dimension"):  # A warning would be raised first.
        swap(layer)(*operands)
