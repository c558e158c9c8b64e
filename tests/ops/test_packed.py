"""With `segment_ids`, each segment is convolved as if it were alone."""

import functools
import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxconv import causal_conv_step, causal_conv_transpose_step, explain
from jaxconv._lowerings.registry import LOWERINGS
from jaxconv._planner.plan import Plan
from tests import reference
from tests.cases import pick
from tests.helpers import (
    assert_close,
    assert_same_bits,
    compiled_text,
    cpu_mesh,
    on_cpu,
    planned_for,
    random,
    with_gradients,
)
from tests.ops.test_streaming import causal, draw_operands, draw_stream

P = functools.partial
KERNELS = {"depthwise": (4, 1, 6), "dense": (4, 6, 6)}
IDS = np.array([[3, 3, 3, 3, 3, 1, 3, 3, 0, 0, 0], [0, 1, 1, 1, 1, 1, 1, 1, 1, 1, 0]])


def by_segment(x, kernel, dy, ids, w, groups=1):
    """`reference.passes` on each run of one id."""
    y, dx, dk = (np.zeros_like(reference.widen(a)) for a in (dy, x, kernel))
    for i, row in enumerate(ids):
        for start, stop in itertools.pairwise([0, *np.flatnonzero(np.diff(row)) + 1, len(row)]):
            run, alone = np.s_[i : i + 1, start:stop], w._replace(size=(stop - start, *w.size[1:]))
            y[run], dx[run], part = reference.passes(x[run], kernel, dy[run], alone, groups)
            dk += part
    return y, dx, dk


def packed(x, kernel, ids=IDS, **options):
    groups = x.shape[-1] // kernel.shape[-2]
    return causal_conv_step(x, kernel, groups=groups, segment_ids=ids, **options)[0]


def operands(rng, kind, dtype="float32"):
    return [random(rng, shape, dtype) for shape in [(2, 11, 6), KERNELS[kind], (2, 11, 6)]]


def expected(x, kernel, dy, ids=IDS, dilation=1):
    w = causal(x.shape[1], len(kernel), dilation)
    return by_segment(x, kernel, dy, ids, w, x.shape[-1] // kernel.shape[-2])


@pytest.mark.sample(1)
@pytest.mark.parametrize("seed", range(14))
def test_random_chunks_and_segments(strict, seed):
    rng = np.random.default_rng(seed)
    case, options = draw_stream(rng, 1 + (seed % 4 == 3), 17, 1)
    channels = [(5, 1, 1)] if seed % 2 == 0 else [(1, 3, 2), (2, 2, 3), (2, 1, 7)]
    x, kernel, dy, groups = draw_operands(rng, case, channels=channels)
    ids = np.cumsum(rng.random((len(x), 17)) < pick(rng, [0.15, 0.5]), 1) % 2
    # The stream is cut anywhere, on a change of id, and twice in one place.
    cuts = [*np.flatnonzero(np.diff(ids[0]))[:1] + 1, *2 * [rng.integers(18)]]
    cuts, time = sorted(cuts), len(case.batch) + case.channels_first
    step = P(causal_conv_step, groups=groups, **options)

    def stream(x, kernel):
        state, results = None, []
        for chunk, some in zip(
            jnp.split(x, cuts, time), np.split(ids.reshape(*case.batch, 17), cuts, -1)
        ):
            y, state = step(chunk, kernel, state, segment_ids=some)
            results.append(y)
        return jnp.concatenate(results, time)

    actual = with_gradients(stream)(case.image(x), case.kernel(kernel), case.image(dy))
    assert_close(actual, case.passes(by_segment(x, kernel, dy, ids, case.windows, groups)))


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("kind", "algorithm"),
    [("depthwise", "auto"), ("depthwise", "fft"), ("dense", "auto"), ("dense", "winograd")],
)
def test_no_nan_crosses_a_change_of_id(rng, kind, algorithm):
    x, kernel, dy = operands(rng, kind)
    step = with_gradients(P(packed, algorithm=algorithm))
    clean = step(x, kernel, dy)
    assert_close(clean, expected(x, kernel, dy))
    poisoned = np.zeros((2, 11, 1), bool)
    poisoned[0, 5] = poisoned[1, 1:10] = True
    y, dx, _ = step(np.where(poisoned, np.nan, x), kernel, np.where(poisoned, np.inf, dy))
    assert_same_bits(y, clean[0], ~poisoned)
    assert_same_bits(dx, clean[1], ~poisoned)


def test_the_state_is_zero_before_the_last_change(rng):
    x, state = random(rng, (3, 2, 2)), random(rng, (3, 4, 2))
    state[1] = np.nan
    ids = np.array([[7, 7], [7, 8], [0, 0]])
    _, actual = causal_conv_step(x, random(rng, (3, 2, 5)), state, dilation=2, segment_ids=ids)
    joined = np.concatenate([state, x], 1)[:, -4:]
    joined[1, :3] = 0
    assert actual._fields == ("inputs", "ids")
    np.testing.assert_equal(tuple(jax.device_get(actual)), (joined, [7, 8, 0]))


@pytest.mark.parametrize("kind", KERNELS)
def test_a_scan_over_single_steps_leaks_no_nan(rng, kind):
    x, kernel, dy = operands(rng, kind)
    step = P(causal_conv_step, kernel=kernel, groups=6 // kernel.shape[1])

    @jax.jit
    def stream(x):
        def one(state, inputs):
            return step(inputs[0], state=state, segment_ids=inputs[1])[::-1]

        _, start = step(x[:, :0], segment_ids=IDS[:, :0])
        ys = jax.lax.scan(one, start, (x.swapaxes(0, 1)[:, :, None], IDS.T[..., None]))[1]
        return ys[:, :, 0].swapaxes(0, 1)

    assert_close(stream(x), expected(x, kernel, dy)[0])
    poisoned = (IDS == 1)[..., None]
    assert_same_bits(stream(np.where(poisoned, np.nan, x)), stream(x), ~poisoned)


def test_a_state_is_stored_under_its_public_name(rng):
    x, kernel, _ = operands(rng, "dense")
    step = jax.jit(P(causal_conv_step, segment_ids=IDS))
    _, state = step(x, kernel)
    stored = pickle.dumps(state)
    assert b"_ops" not in stored
    exported = jax.export.deserialize(jax.export.export(step)(x, kernel, state).serialize())
    assert_close(exported.call(x, kernel, pickle.loads(stored)), step(x, kernel, state))


def test_every_step_takes_every_state(rng):
    x, kernel, _ = operands(rng, "dense")
    _, pair = causal_conv_step(x, kernel, segment_ids=IDS)
    for step in (causal_conv_step, causal_conv_transpose_step):
        (y, after), (bare_y, bare) = step(x, kernel, pair), step(x, kernel, pair.inputs)
        assert_close((y, after.inputs, after.ids), (bare_y, bare, pair.ids))

    # A bare array continues whatever comes first, also by way of an empty chunk.
    continued, others = causal_conv_step(x, kernel, pair)[0], np.full_like(IDS, 5)
    _, unlabelled = causal_conv_step(x[:, :0], kernel, pair.inputs, segment_ids=IDS[:, :0])
    for state in (pair.inputs, unlabelled, (pair.inputs, np.int8([5, 5]))):
        assert_close(causal_conv_step(x, kernel, state, segment_ids=others)[0], continued)
    assert_close(
        causal_conv_step(x, kernel, pair, segment_ids=others)[0], packed(x, kernel, others)
    )


@pytest.mark.sweep
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("groups", [1, 48])
def test_many_taps_and_blocks(rng, platform, groups):
    x, kernel, dy = (random(rng, s) for s in [(3, 89, 48), (37, 48 // groups, 48), (3, 89, 48)])
    ids = np.cumsum(rng.random((3, 89)) < 0.03, 1)
    with planned_for(platform):
        actual = with_gradients(P(packed, ids=ids, dilation=2, workspace=2**17))(x, kernel, dy)
    assert_close(actual, expected(x, kernel, dy, ids, 2))


@pytest.mark.sample(3)
@pytest.mark.parametrize("kind", KERNELS)
@pytest.mark.parametrize("dtype", ["bfloat16", "complex64", "int8"])
def test_dtypes(rng, strict, kind, dtype):
    x, kernel, dy = operands(rng, kind, dtype)
    if dtype == "int8":
        y = packed(x, kernel, preferred_element_type="int32")
        assert_close(y, expected(x, kernel, dy)[0])
    else:
        assert_close(with_gradients(packed)(x, kernel, dy), expected(x, kernel, dy), dtype=dtype)


@pytest.mark.sample(1)
@pytest.mark.parametrize("kind", KERNELS)
def test_per_example_gradients_and_second_derivatives(rng, kind):
    x, kernel, dy = operands(rng, kind)
    each = jax.vmap(lambda x, ids, dy: with_gradients(P(packed, ids=ids))(x, kernel, dy)[2])
    alone = [expected(x[i, None], kernel, dy[i, None], IDS[i, None])[2] for i in range(2)]
    assert_close(each(x, IDS, dy), np.stack(alone))

    # Each gradient is linear in the other operand.
    x2, kernel2, _ = operands(rng, kind)
    step = with_gradients(packed)
    _, (_, *slopes) = jax.jvp(lambda *a: step(*a, dy), (x, kernel), (x2, kernel2))
    assert_close(slopes, expected(x2, kernel2, dy)[1:])
    _, pull_back = jax.vjp(lambda dy: step(x, kernel, dy)[2], dy)
    assert_close(pull_back(kernel2), expected(x, kernel2, dy)[0])


@pytest.mark.sample(2)
@pytest.mark.parametrize("kind", KERNELS)
@pytest.mark.parametrize("how", ["Auto", "Explicit", "shard_map"])
def test_a_sharded_batch(rng, kind, how):
    x, kernel, dy = operands(rng, kind)
    mesh, split = (
        cpu_mesh({"b": 2}, getattr(jax.sharding.AxisType, how.replace("shard_map", "Auto"))),
        jax.P("b"),
    )
    f = packed
    if how == "shard_map":
        f = jax.shard_map(f, in_specs=(split, jax.P(), split), out_specs=split)

    def step(x, kernel, dy, ids):
        return with_gradients(lambda *a: f(*a, ids))(x, kernel, dy)

    with jax.set_mesh(mesh):
        arrays = jax.device_put((x, kernel, dy, IDS), (split, jax.P(), split, split))
        assert "all-gather" not in compiled_text(step, *arrays)
        assert_close(jax.jit(step)(*arrays), expected(x, kernel, dy))


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("kind", KERNELS)
def test_explain_shows_the_plans_that_run(rng, monkeypatch, kind, platform):
    x, kernel, dy = operands(rng, kind)
    ran, run = {}, Plan.run
    monkeypatch.setattr(
        Plan, "run", lambda plan, *a: ran.update({plan.task.op.value: plan}) or run(plan, *a)
    )
    with planned_for(platform):
        with_gradients(P(packed, dilation=2)).lower(x, kernel, dy)
    options = {"groups": 6 // kernel.shape[1], "dilation": 2, "platform": platform}
    steps = explain(x, kernel, segment_ids=IDS, **options).steps
    assert len(ran) == len(steps) == 3
    for step in steps:
        plan = ran[step.name]
        assert (step.lowering, step.rewrites) == (
            plan.lowering,
            tuple(r.name for r in plan.rewrites),
        )
        assert ("packed windows" in step.rewrites) == (step.lowering != "depthwise")
    with pytest.raises(ValueError, match="neither transposed=True nor a padding_mode"):
        explain(x, kernel, segment_ids=IDS, padding_mode="reflect")


@pytest.mark.sample(1)
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize(
    "algorithm",
    ["autotune", *sorted(LOWERINGS.keys() - {"reshape", "winograd", "onednn_winograd"})],
)
def test_video_by_any_lowering(rng, algorithm, platform):
    """The first taps read only padding, and each frame has its own blocks."""
    w = reference.Windows((5, 4), (4, 2), (1, 1), (2, 1), ((6, 0), (0, 1)), ("zeros",) * 2)
    x, kernel, dy = (random(rng, s) for s in [(2, 5, 4, 3), (4, 2, 1, 6), (2, 5, 4, 6)])
    ids = np.array([[0, 1, 1, 1, 1], [2, 2, 2, 2, 2]])
    with planned_for(platform):
        f = P(packed, ids=ids, dilation=2, algorithm=algorithm, workspace=600)
        assert_close(with_gradients(f)(x, kernel, dy), by_segment(x, kernel, dy, ids, w, 3))


@on_cpu
def test_slices_of_a_packed_batch(rng, monkeypatch):
    x, kernel, dy = (random(rng, s) for s in [(2, 11, 3), (3, 1, 9), (2, 11, 9)])
    monkeypatch.setattr("jaxconv._planner.arrange.fits", lambda plan: plan.innermost.batch == 1)
    monkeypatch.setattr(Plan, "copies", property(lambda plan: plan.innermost.batch))
    steps = explain(x, kernel, groups=3, segment_ids=IDS, algorithm="depthwise").steps
    assert "batch slices" in steps[0].rewrites
    actual = with_gradients(P(packed, algorithm="depthwise"))(x, kernel, dy)
    assert_close(actual, expected(x, kernel, dy))


@pytest.mark.sample(3)
@pytest.mark.parametrize("mapped", [(0,), (1,), (2,), (0, 2), (1, 2), (0, 1, 2)])
def test_vmap_over_any_operands(rng, mapped):
    lanes = [(*operands(rng, "dense")[:2], ids) for ids in (IDS, IDS[::-1], IDS // 2)]
    lanes = [[a if i in mapped else lanes[0][i] for i, a in enumerate(lane)] for lane in lanes]
    arrays = [np.stack(each) if i in mapped else each[0] for i, each in enumerate(zip(*lanes))]
    f, dy = (
        jax.vmap(packed, [0 if i in mapped else None for i in range(3)]),
        random(rng, (3, 2, 11, 6)),
    )
    actual = with_gradients(lambda *a: f(*a, arrays[2]))(*arrays[:2], dy)
    y, *grads = map(np.stack, zip(*(expected(x, k, d, ids) for (x, k, ids), d in zip(lanes, dy))))
    assert_close(actual, [y, *(g if i in mapped else g.sum(0) for i, g in enumerate(grads))])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"ids": IDS[0]}, ValueError, r"in shape \(2, 11\), got \(11,\)"),
        ({"ids": IDS * 1.0}, TypeError, "must be integers"),
        ({"ids": IDS << 32}, ValueError, "segment_ids holds 12884901888.*jax_enable_x64"),
        ({"state": (None, IDS)}, ValueError, r"state.ids must have one id per example"),
        ({"stride": 11, "dilation": 4}, ValueError, "need stride=1"),
    ],
)
def test_errors(rng, options, error, message):
    with pytest.raises(error, match=message):
        packed(*operands(rng, "dense")[:2], **options)
