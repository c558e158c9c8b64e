"""`jaxconv.compat.lax` against the real lax, on random calls."""

import functools
import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxconv.compat import lax as ours
from tests.cases import pick
from tests.helpers import assert_close, cpu_mesh, random, with_gradients


def ints(rng, low, high, count):
    return tuple(map(int, rng.integers(low, high + 1, count)))


def arrange(rng, lhs, rhs):
    """Operands of shapes `(N, C, *S)` and `(O, I, *K)`, with their axes in a random order."""
    numbers = lax.ConvDimensionNumbers(
        *(tuple(map(int, rng.permutation(len(lhs)))) for _ in range(3))
    )
    pairs = zip((lhs, rhs), numbers)
    return [np.moveaxis(random(rng, s), range(len(s)), spec) for s, spec in pairs], numbers


def draw_window(rng, rank):
    window = {
        "window_strides": ints(rng, 1, 3, rank),
        "rhs_dilation": pick(rng, [None, ints(rng, 1, 2, rank)]),
    }
    if rng.random() < 0.3:
        return window | {"padding": pick(rng, ["SAME", "VALID", "SAME_LOWER"])}
    padding = [ints(rng, -1, 4, 2) for _ in range(rank)]
    return window | {"padding": padding, "lhs_dilation": pick(rng, [None, ints(rng, 1, 3, rank)])}


def compare(rng, name, operands, **options):
    theirs = functools.partial(getattr(lax, name), **options)
    cotangent = random(rng, jax.eval_shape(theirs, *operands).shape)
    actual = with_gradients(functools.partial(getattr(ours, name), **options))(*operands, cotangent)
    if cotangent.size == 0:
        assert_close(actual, (cotangent, *map(np.zeros_like, operands)))
    else:
        assert_close(actual, with_gradients(theirs)(*operands, cotangent))


@pytest.mark.parametrize("name", ours.__all__)
def test_signatures(name):
    def parameters(module):
        found = inspect.signature(getattr(module, name)).parameters.values()
        return [(p.name, p.kind, p.default) for p in found]

    defaults = {"algorithm": "auto", "workspace": None, "exact": True}
    options = [(key, inspect.Parameter.KEYWORD_ONLY, value) for key, value in defaults.items()]
    is_planned = not name.endswith(("patches", "local"))
    assert parameters(ours) == parameters(lax) + options * is_planned


@pytest.mark.sample(3)
@pytest.mark.parametrize("seed", range(28))
def test_conv_general_dilated(seed):
    rng = np.random.default_rng(seed)
    rank, (groups, batch_groups) = (
        pick(rng, [0, 1, 1, 2, 2, 2, 3]),
        pick(rng, [(1, 1), (1, 1), (2, 1), (1, 3)]),
    )
    n, c, o = ints(rng, 1, 3, 3)
    lhs = (n * batch_groups, c * groups, *ints(rng, 3, 7, rank))
    operands, numbers = arrange(rng, lhs, (o * groups * batch_groups, c, *ints(rng, 1, 4, rank)))
    counts = {"feature_group_count": groups, "batch_group_count": batch_groups}
    compare(
        rng,
        "conv_general_dilated",
        operands,
        dimension_numbers=numbers,
        **counts,
        **draw_window(rng, rank),
    )


@pytest.mark.sample(4)
@pytest.mark.parametrize("algorithm", ["banded", "fft", "grouped", "planar", "polyphase"])
@pytest.mark.parametrize("seed", range(8))
def test_a_named_lowering_on_an_input_with_holes(algorithm, seed):
    """A lowering that lacks a pass gets its mirror image, in which stride and holes swap."""
    rng, rank = np.random.default_rng(seed), [1, 2, 2, 4][seed % 4]
    x, w = random(rng, (2, 4, *ints(rng, 4, 6, rank))), random(rng, (6, 2, *ints(rng, 1, 3, rank)))
    holes = [1] * (rank - 1) + [3] if seed < 4 else ints(rng, 1, 3, rank)
    window = draw_window(rng, rank) | {"padding": [ints(rng, 0, 4, 2) for _ in range(rank)]}
    window |= {"lhs_dilation": holes, "feature_group_count": 2}
    theirs = functools.partial(lax.conv_general_dilated, **window)
    named = functools.partial(ours.conv_general_dilated, **window, algorithm=algorithm)
    dy = random(rng, jax.eval_shape(theirs, x, w).shape)
    with jax.default_device("cpu"):  # On a GPU, lax is wrong for some layers with four axes.
        expected = with_gradients(theirs)(x, w, dy)
    assert_close(with_gradients(named)(x, w, dy), expected)


@pytest.mark.sample(5)
@pytest.mark.parametrize("seed", range(10))
def test_conv_transpose(seed):
    rng = np.random.default_rng(seed)
    rank, flipped = pick(rng, [1, 2]), pick(rng, [True, False])
    operands = (
        random(rng, (2, *ints(rng, 3, 5, rank), 3)),
        random(rng, (*ints(rng, 1, 4, rank), *((4, 3) if flipped else (3, 4)))),
    )
    compare(
        rng,
        "conv_transpose",
        operands,
        strides=ints(rng, 1, 4, rank),
        padding=["SAME", "VALID", [ints(rng, 0, 2, 2) for _ in range(rank)]][seed % 3],
        rhs_dilation=ints(rng, 1, 2, rank),
        transpose_kernel=flipped,
        use_consistent_padding=seed % 2 == 0,
    )


@pytest.mark.sample(1)
@pytest.mark.parametrize("seed", range(8))
def test_patches_and_local(seed):
    rng = np.random.default_rng(seed)
    rank = pick(rng, [1, 2, 2, 3])
    kernel, window = ints(rng, 1, 3, rank), draw_window(rng, rank)
    (lhs, _), numbers = arrange(rng, (2, 3, *ints(rng, 6, 9, rank)), (1, 1, *kernel))
    options = {"filter_shape": kernel, "dimension_numbers": numbers, **window}
    compare(rng, "conv_general_dilated_patches", [lhs], **options)
    shape = jax.eval_shape(
        functools.partial(lax.conv_general_dilated_patches, **options), lhs
    ).shape
    rhs = random(rng, (4, *(shape[axis] for axis in numbers.out_spec[1:])))
    compare(
        rng,
        "conv_general_dilated_local",
        [lhs, np.moveaxis(rhs, range(rhs.ndim), numbers.rhs_spec)],
        **options,
    )


def test_every_convolution_of_lax_is_there():
    helpers = {"conv_dimension_numbers", "conv_general_dilated_p", "conv_general_permutations"}
    names = {name for name in dir(lax) if re.fullmatch(r"conv(_.*)?(?<!_tuple)", name)}
    assert set(ours.__all__) == names - helpers


def test_the_two_short_forms(rng):
    operands = random(rng, (2, 3, 7, 8)), random(rng, (4, 3, 2, 3))
    compare(rng, "conv", operands, window_strides=(2, 1), padding="SAME")
    window = {"window_strides": (1, 2), "padding": [(1, 0), (2, 3)]}
    window |= {"lhs_dilation": (2, 1), "rhs_dilation": (1, 3)}
    compare(rng, "conv_with_general_padding", operands, **window)
    narrow = [a.astype("float16") for a in operands]
    options = {"precision": "highest", "preferred_element_type": "float32", "algorithm": "im2col"}
    lowered = jax.jit(lambda *a: ours.conv(*a, (1, 1), "SAME", **options)).lower(*narrow)
    assert lowered.out_info.dtype == "float32"
    assert "HIGHEST" in lowered.as_text()


@pytest.mark.sample(3)
@pytest.mark.parametrize("padding", ["valid", "same", "SAME_LOWER", "SAME", "VALID"])
def test_named_transposed_padding_at_stride_1(rng, padding):
    operands = random(rng, (2, 6, 7, 3)), random(rng, (4, 3, 3, 2))
    compare(rng, "conv_transpose", operands, strides=(1, 1), padding=padding)


def test_options_may_be_any_iterable(rng):
    x, w = random(rng, (2, 3, 7, 8)), random(rng, (4, 3, 2, 3))

    def calls(module):
        def pairs():
            return zip([1, 0], [2, 1])

        return (
            module.conv_general_dilated(x, w, iter([1, 2]), pairs(), iter([2, 1]), iter([1, 2])),
            module.conv_transpose(x, w, (2, 1), pairs(), None, ("NCHW", "OIHW", "NCHW")),
            module.conv_general_dilated_patches(x, (2, 3), (1, 1), pairs()),
        )

    assert_close(calls(ours), calls(lax))


@pytest.mark.sweep
@pytest.mark.parametrize("weak", [(True, True), (True, False), (False, True)])
def test_weak_types(weak):
    def types(module):
        x, w, local = (
            jnp.broadcast_to(1.0 if is_weak else np.float32(1), shape)
            for is_weak, shape in zip((*weak, weak[1]), [(2, 2, 4), (2, 2, 2), (2, 4, 4)])
        )
        results = [
            module.conv(x, w, (1,), "SAME"),
            module.conv(x[..., :1], w, (1,), "VALID"),
            module.conv_transpose(x.swapaxes(1, 2), w, (2,), "SAME", transpose_kernel=True),
            module.conv_general_dilated_patches(x, (2,), (1,), "SAME"),
            module.conv_general_dilated_local(x, local, (1,), "SAME", (2,)),
        ]
        return list(map(jax.typeof, results))

    assert types(ours) == types(lax)


def test_patches_are_not_truncated():
    with pytest.raises(TypeError, match="int32 cannot hold patches of float32"):
        ours.conv_general_dilated_patches(
            jnp.ones((1, 1, 3)), (2,), (1,), "VALID", preferred_element_type="int32"
        )


def test_an_oversized_window_gives_an_empty_array():
    y = ours.conv_general_dilated(
        jnp.ones((1, 2, 10, 12)), jnp.ones((3, 2, 11, 11)), (1, 1), "VALID"
    )
    assert y.shape == (1, 3, 0, 2)


@pytest.mark.parametrize(
    ("dtype", "preferred"), [("int8", "int32"), ("bfloat16", "float32"), ("bool", None)]
)
def test_dtypes(rng, dtype, preferred):
    args = random(rng, (2, 2, 9), dtype), random(rng, (3, 2, 2), dtype), (1,), [(1, 0)], (2,)
    options = {"preferred_element_type": preferred, "precision": "highest"}
    actual = ours.conv_general_dilated(*args, **options)
    with jax.default_device("cpu"):  # On a GPU, lax takes no integers.
        expected = lax.conv_general_dilated(*args, **options)
    assert actual.dtype == expected.dtype
    assert_close(actual, expected)


@pytest.mark.parametrize(
    "change",
    [
        {"rhs": np.ones((4, 2, 3), "float16")},
        {"rhs": np.ones((4, 2, 3, 3), "float32")},
        {"feature_group_count": 2},
        {"batch_group_count": 3},
        {"feature_group_count": 2, "batch_group_count": 2},
        {"lhs_dilation": (2,)},
        {"padding": [(-9, -9)]},
        {"padding": (1,)},
    ],
)
def test_what_lax_refuses_is_refused_in_its_words(change):
    call = {"lhs": np.ones((2, 2, 9), "float32"), "rhs": np.ones((4, 2, 3), "float32")}
    call |= {"window_strides": (1,), "padding": "SAME"} | change
    with pytest.raises((TypeError, ValueError)) as refusal:
        lax.conv_general_dilated(**call)
    with pytest.raises(refusal.type, match=re.escape(str(refusal.value))):
        ours.conv_general_dilated(**call)


def test_a_refused_call_does_not_spoil_an_equal_one():
    x, w = jnp.ones((1, 2, 13)), jnp.ones((3, 2, 2))
    with pytest.raises(TypeError, match="cannot be interpreted as an integer"):
        ours.conv_general_dilated(x, w, (1,), "SAME", feature_group_count=1.0)
    assert ours.conv_general_dilated(x, w, (1,), "SAME", feature_group_count=1).shape == (1, 3, 13)


def test_local_refuses_weights_that_would_broadcast():
    with pytest.raises(TypeError, match=r"rhs must have 2 input features and spatial shape \(4,\)"):
        ours.conv_general_dilated_local(
            jnp.ones((1, 1, 4)), jnp.ones((3, 2, 1)), (1,), "SAME", (2,)
        )


def test_forward_mode_transposition_and_vmap(rng):
    def run(module, x, w):
        f = functools.partial(
            module.conv_general_dilated, window_strides=(1,), padding=[(2, 1)], lhs_dilation=(2,)
        )
        y, tangent = jax.jvp(f, (x, w), (jnp.cos(x), jnp.cos(w)))
        mapped = jax.vmap(f, (None, 0))(x, jnp.stack([w, w * w]))
        return tangent, jax.linear_transpose(lambda x: f(x, w), x)(y), mapped

    x, w = random(rng, (2, 3, 7)), random(rng, (4, 3, 4))
    assert_close(*(jax.jit(functools.partial(run, module))(x, w) for module in (ours, lax)))


def test_out_sharding(rng):
    x, w = random(rng, (4, 3, 7)), random(rng, (6, 3, 2))
    expected, spec = lax.conv(x, w, (1,), "SAME"), jax.P("data", "model", None)
    with jax.set_mesh(cpu_mesh({"data": 2, "model": 2})):
        operands = jax.device_put((x, w), (jax.P("data"), jax.P("model")))
        y = ours.conv_general_dilated(*operands, (1,), "SAME", out_sharding=spec)
    assert y.sharding.spec == spec
    assert_close(y, expected)
