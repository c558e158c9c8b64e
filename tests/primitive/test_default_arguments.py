"""Every transformation works on every public function, with no option given."""

import collections
import functools

import jax
import jax.numpy as jnp
import pytest
from jax.ad_checkpoint import print_saved_residuals
from jax.experimental import jet
from jax.scipy.sparse import linalg

import jaxconv
from jaxconv._ops.sampling import deform_blocks
from jaxconv._planner.plan import Plan
from jaxconv._primitive import vjp_rules
from jaxconv._spec.problem import Op
from tests.functions import FUNCTIONS, is_linear
from tests.helpers import assert_close, cpu_mesh, on_cpu, random, shaped, with_gradients

P = functools.partial


def draw(rng, shapes):
    return [random(rng, shape, "float64") for shape in shapes]


@pytest.mark.sample(6)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_forward_mode(rng, x64, name):
    f, shapes = FUNCTIONS[name]
    operands, tangents = draw(rng, shapes), draw(rng, shapes)

    def along(t):
        return f(*(a + t * tangent for a, tangent in zip(operands, tangents)))

    @jax.jit
    def slopes(operands, tangents):
        jacobians = jax.jacfwd(f, range(len(shapes)))(*operands)
        return [
            jax.jvp(f, operands, tangents)[1],
            jax.linearize(f, *operands)[1](*tangents),
            sum(jnp.tensordot(j, t, t.ndim) for j, t in zip(jacobians, tangents)),
        ]

    along = jax.jit(along)
    expected = (along(1e-6) - along(-1e-6)) / 2e-6
    assert_close(slopes(operands, tangents), [expected] * 3, 1e-7)


NO_JET = ("map_tiles", "sharded", "scan_windows")  # It has no rule for `scan` and `shard_map`.


@pytest.mark.sample(3)
@pytest.mark.parametrize("name", [name for name in FUNCTIONS if not name.startswith(NO_JET)])
def test_jet(rng, x64, name):
    f, shapes = FUNCTIONS[name]
    operands, tangents = draw(rng, shapes), draw(rng, shapes)

    def slope(t):
        def along(t):
            return f(*(a + (t + t**2 / 2) * each for a, each in zip(operands, tangents)))

        return jax.jvp(along, (t,), (1.0,))[1]

    _, series = jax.jit(lambda a, t: jet.jet(f, a, [[each] * 2 for each in t]))(operands, tangents)
    assert_close(series, jax.jit(lambda: jax.jvp(slope, (0.0,), (1.0,)))())


@pytest.mark.sweep
@pytest.mark.parametrize("name", [name for name in FUNCTIONS if is_linear(name)])
def test_transposes_and_solvers(rng, x64, name):
    f, shapes = FUNCTIONS[name]
    operands = draw(rng, shapes)
    if name.startswith("causal"):  # With a state, a step is not linear in its chunk alone.
        operands = operands[:2]

    def transpose(i, dy, operands):
        def linear(a):
            return f(*operands[:i], a, *operands[i + 1 :])

        return jax.linear_transpose(linear, operands[i])(dy)[0]

    @jax.jit
    def run(operands, dy):
        def normal(x):
            return x + transpose(0, f(x, *operands[1:]), operands) / 100

        solved, _ = linalg.bicgstab(normal, operands[0], tol=1e-12)
        return [transpose(0, dy, operands), transpose(1, dy, operands), normal(solved)]

    dy = random(rng, jax.eval_shape(f, *operands).shape, "float64")
    expected = [*with_gradients(f)(*operands, dy)[1:3], operands[0]]
    assert_close(run(operands, dy), expected, 1e-9, dtype="float64")


@pytest.mark.sample(1)
@pytest.mark.parametrize("solver", [linalg.cg, linalg.gmres, linalg.bicgstab])
def test_a_solution_and_its_gradient(rng, x64, solver):
    def loss(solve, kernel, b):
        f = P(jaxconv.conv, kernel=kernel + kernel[::-1], padding="SAME")
        return jnp.sin(solve(f, b)).sum()

    def directly(f, b):
        return jnp.linalg.solve(jax.jacfwd(f)(b)[:, 0, :, 0], b)

    b, kernel = random(rng, (12, 1), "float64"), jnp.array([-1, 4, -0.5]).reshape(3, 1, 1)
    solves = lambda f, b: solver(f, b, tol=1e-12)[0], directly
    actual, expected = (jax.jit(jax.value_and_grad(P(loss, s), (0, 1)))(kernel, b) for s in solves)
    assert_close(actual, expected, 1e-9)


@pytest.mark.parametrize(
    "name", ["conv", "conv_transpose", "causal_conv_step.packed", "deform_conv", "max_pool"]
)
def test_a_checkpoint_policy_saves_every_kind_of_convolution(rng, capsys, name):
    f, shapes = FUNCTIONS[name]
    operands, policies = [random(rng, shape) for shape in shapes], jax.checkpoint_policies

    def loss(*operands):
        return jnp.sin(f(*operands)).sum()

    def saved(policy):
        print_saved_residuals(jax.checkpoint(loss, policy=policy), *operands)
        return capsys.readouterr().out.count("\n")

    assert saved(policies.dots_saveable) == saved(policies.nothing_saveable) + (name != "max_pool")
    saving = jax.checkpoint(loss, policy=policies.dots_saveable)
    assert_close(*(jax.jit(jax.grad(each, (0, 1)))(*operands) for each in (saving, loss)))


@on_cpu  # cuDNN's own workspace can be larger still.
def test_grad_of_vmap_builds_one_kernel_gradient():
    def loss(kernel, x):
        return (jax.vmap(P(jaxconv.conv, kernel=kernel, padding="SAME"))(x) ** 2).sum()

    kernel = shaped(3, 3, 512, 512)
    compiled = jax.jit(jax.grad(loss)).lower(kernel, shaped(128, 7, 7, 512)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 12 * 4 * kernel.size  # Not 128 times.


RULES = dict.fromkeys(["conv", "swap", "compat.lax", "compat.torch"], Op.FORWARD)
RULES |= {"conv_transpose": Op.INPUT_GRAD, "conv_kernel_grad": Op.KERNEL_GRAD}
RULES |= {"im2col": Op.IM2COL, "col2im": Op.COL2IM}


@pytest.mark.sample(2)
@pytest.mark.parametrize("name", RULES)
def test_grad_runs_the_custom_rules(rng, monkeypatch, name):
    """A rule that is made to double its result doubles the gradient."""
    op, (f, shapes) = RULES[name], FUNCTIONS[name]
    operands = [random(rng, shape) for shape in shapes]

    def gradients():
        jax.clear_caches()
        return jax.jit(jax.grad(lambda a, *rest: jnp.sin(f(a, *rest)).sum()))(*operands)

    plain, function = gradients(), vjp_rules.WITH_CUSTOM_VJP[op]
    rule = function.bwd
    assert isinstance(function, jax.custom_vjp)
    monkeypatch.setattr(function, "bwd", lambda *a: tuple(2 * g for g in rule(*a)))
    doubled = gradients()
    jax.clear_caches()
    assert_close(doubled, 2 * plain)


def test_grad_runs_the_custom_rule_of_deform_conv(monkeypatch):
    rule, calls = deform_blocks._gradients, []
    monkeypatch.setattr(deform_blocks, "_gradients", lambda *a: calls.append(1) or rule(*a))
    step = with_gradients(jaxconv.deform_conv)
    step.lower(shaped(13, 2), shaped(3, 2, 4), shaped(11, 3), shaped(11, 4))
    assert len(calls) == 1


@pytest.mark.sweep
@pytest.mark.parametrize("wanted", [(0,), (1,), (0, 1)])
@pytest.mark.parametrize("jit", [True, False])
def test_an_eager_gradient_computes_no_pass_twice(rng, monkeypatch, wanted, jit):
    ran, run = collections.Counter(), Plan.run

    def counted(plan, *operands):
        jax.debug.callback(lambda: ran.update([plan.task.op]))
        return run(plan, *operands)

    monkeypatch.setattr(Plan, "run", counted)
    # No other test has this shape, whose programs stay in JAX's caches with their counters.
    x, kernel = (
        random(rng, (2, 11 + sum(wanted) + 2 * len(wanted) + 8 * jit, 7)),
        random(rng, (3, 7, 3)),
    )
    with jax.disable_jit(not jit):
        jax.grad(lambda *a: jnp.sin(jaxconv.conv(*a)).sum(), wanted)(x, kernel)
    jax.effects_barrier()
    assert ran == dict.fromkeys(
        [Op.FORWARD, *([Op.INPUT_GRAD, Op.KERNEL_GRAD][i] for i in wanted)], 1
    )


@pytest.mark.by_version
@pytest.mark.sample(1)
@pytest.mark.parametrize(
    "name", ["conv", "conv_transpose", "deform_conv", "causal_conv_step.packed", "compat.torch"]
)
@pytest.mark.parametrize("images", [jax.P("a"), jax.P()])
def test_a_kernel_whose_gradient_is_left_unreduced(rng, name, images):
    f, shapes = FUNCTIONS[name]
    operands = [random(rng, shape) for shape in shapes]
    grad = jax.jit(jax.grad(lambda *a: jnp.sin(f(*a)).sum(), (0, 1)))
    expected = grad(*operands)
    with jax.set_mesh(cpu_mesh({"a": 2})):
        specs = [jax.P(reduced={"a"}) if i == 1 else images for i in range(len(shapes))]
        dx, dkernel = grad(*jax.device_put(operands, specs))
        assert jax.typeof(dkernel).sharding.spec.unreduced == {"a"}
        assert_close((dx, jax.reshard(dkernel, jax.P())), expected)
        with pytest.raises(TypeError, match="is an unreduced sum"):
            jaxconv.conv(jnp.ones((5, dkernel.shape[1])), dkernel)


@pytest.mark.sample(3)
@pytest.mark.parametrize("name", [name for name in FUNCTIONS if "sharded" not in name])
def test_inside_shard_map_with_no_automatic_casts(rng, name):
    f, shapes = FUNCTIONS[name]
    operands, split = [random(rng, (2, *shape)) for shape in shapes], jax.P("a")
    each = jax.shard_map(
        lambda *arrays: jnp.expand_dims(f(*(a.squeeze(0) for a in arrays)), 0),
        mesh=cpu_mesh({"a": 2}, jax.sharding.AxisType.Auto),
        in_specs=split,
        out_specs=split,
    )
    with jax.auto_pcast(False):
        actual = jax.jit(each)(*operands)
    assert_close(actual, jax.jit(jax.vmap(f))(*operands))


@pytest.mark.sample(2)
@pytest.mark.parametrize(("padding", "mode"), [("SAME", "zeros"), ([(3, 2)], "reflect")])
@pytest.mark.parametrize("name", ["conv", "conv_transpose"])
def test_a_split_image_with_no_automatic_casts(rng, name, padding, mode):
    options = {"padding": padding, "padding_mode": mode}
    whole, split = (
        P(getattr(jaxconv, name), **options),
        P(getattr(jaxconv, f"sharded_{name}"), **options),
    )
    x, kernel = random(rng, (2, 12, 3)), random(rng, (4, 3, 3))
    dy = random(rng, jax.eval_shape(whole, x, kernel).shape)
    split = P(split, mesh=cpu_mesh({"a": 2}, jax.sharding.AxisType.Auto), spec=jax.P(None, "a"))
    with jax.auto_pcast(False):
        actual = with_gradients(split)(x, kernel, dy)
    assert_close(actual, with_gradients(whole)(x, kernel, dy))
