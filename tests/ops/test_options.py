"""What the options accept and refuse."""

import functools
import inspect
import re
from importlib import metadata

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxconv
from jaxconv import col2im, conv, conv_kernel_grad, conv_transpose, im2col
from tests.functions import FUNCTIONS
from tests.helpers import assert_close, random
from tests.reference import lax_conv

X, KERNEL, Y = (np.ones(shape, np.float32) for shape in [(2, 6, 7, 4), (3, 2, 4, 6), (2, 4, 6, 6)])
P = functools.partial

ERRORS = {
    "x must be an array, got list": P(conv, [[1.0]], KERNEL),
    "x needs 2 spatial axes and a channel axis": P(conv, X[0, 0], KERNEL),
    "kernel must have shape (*K, C/groups, O)": P(conv, X, KERNEL[0, 0]),
    "has 4 channels, but a kernel of shape (3, 2, 4, 6) with groups=2 takes 8": P(
        conv, X, KERNEL, groups=2
    ),
    "groups=4 must divide": P(conv, X, KERNEL[:, :, :1], groups=4),
    "stride must have one entry per spatial axis (2)": P(conv, X, KERNEL, stride=(1, 2, 3)),
    "stride must be an integer, got True": P(conv, X, KERNEL, stride=True),
    "stride must be static": P(jax.jit(conv), X, KERNEL, stride=2),
    "write [(1, 2)]": P(conv, X[0], KERNEL[0], padding=(1, 2)),
    "an int or a (low, high) pair per axis": P(conv, X, KERNEL, padding=[(1, 2, 3), 1]),
    "padding must be one of ['VALID', 'SAME'": P(conv, X, KERNEL, padding="half"),
    "padding_mode must be one of": P(conv, X, KERNEL, padding_mode="mirror"),
    "has nothing to repeat": P(conv, X[:, :0], KERNEL, padding=2, padding_mode="wrap"),
    "layout must be one of": P(conv, X, KERNEL, layout="NHWC"),
    "algorithm must be one of": P(conv, X, KERNEL, algorithm="strassen"),
    "'depthwise' does not apply: it needs one channel": P(conv, X, KERNEL, algorithm="depthwise"),
    "'reshape' does not apply: its windows must be": P(conv, X, KERNEL, algorithm="reshape"),
    "'winograd' does not apply: it needs stride 1": P(
        conv, X, KERNEL, stride=2, algorithm="winograd"
    ),
    "it needs an axis of 2 to 5 taps": P(conv, X, KERNEL[:1, :1], algorithm="winograd"),
    "cannot be exact in int32": P(conv, X > 0, KERNEL > 0, algorithm="winograd"),
    "each group maps 4 to 12": P(conv, X, np.tile(KERNEL, 2), algorithm="grouped"),
    "must be at most 32": P(conv, X, KERNEL, stride=33, algorithm="planar"),
    "workspace must be from 1": P(conv, X, KERNEL, workspace=0),
    "precision must be None": P(conv, X, KERNEL, precision="exact"),
    "int32 cannot hold sums of float32": P(conv, X, KERNEL, preferred_element_type="int32"),
    "would drop the imaginary part": P(im2col, X * 1j, (2, 2), dtype="float32"),
    "dtype must be a dtype": P(im2col, X, (2, 2), dtype="wide"),
    "y has 4 channels": P(conv_transpose, X, KERNEL),
    "come from sizes 9 to 10, not 11": P(
        conv_transpose, Y, KERNEL, stride=2, output_shape=(11, 12)
    ),
    "output_shape must have one entry": P(conv_transpose, Y, KERNEL, output_shape=X.shape),
    "output_padding must be below the stride": P(conv_transpose, Y, KERNEL, output_padding=1),
    "combined with padding='SAME'": P(
        conv_transpose, Y, KERNEL, stride=2, padding="same", output_padding=1
    ),
    "combined with output_shape": P(
        conv_transpose, Y, KERNEL, stride=2, output_padding=1, output_shape=(10, 13)
    ),
    "crops the whole result": P(conv_transpose, Y, KERNEL, padding=3),
    "spatial shape (4, 5) of conv's result": P(conv_kernel_grad, X, Y, (3, 3)),
    "Write (3,) for a signal or (3, 3) for an image": P(im2col, X, 3),
    "fill_value=-inf is not a value of int32": P(im2col, X, (2, 2), dtype=int, fill_value=-np.inf),
    "fill_value must be a scalar": P(im2col, X, (2, 2), fill_value=np.ones(4)),
    "multiple of the 4 taps": P(col2im, Y, (5, 7), (2, 2)),
    "cols needs at least 5 axes": P(col2im, Y, (5, 7), (2, 2), flatten=False),
    "reduce must be one of": P(col2im, Y, (6, 7), (3, 2), reduce="max"),
    "dtype=int32 cannot hold a sum of float32": P(col2im, Y, (6, 7), (3, 2), dtype="int32"),
    "dtype=bool cannot hold a sum of bool": P(col2im, Y > 0, (6, 7), (3, 2), dtype=bool),
    "x must hold numbers, got PRNG keys": P(
        im2col, jax.random.split(jax.random.key(0), (5, 1)), (2,)
    ),
    "y needs a position on every spatial axis": P(conv_transpose, Y[:, :0], KERNEL),
    "kernel_size must have at least one spatial axis": P(im2col, X, ()),
    "none of them empty, got (0, 2, 4, 6)": P(conv, X, KERNEL[:0]),
    "cols has tap axes (2, 3)": P(col2im, np.ones((4, 6, 2, 3, 1)), (6, 7), (3, 2), flatten=False),
    "dy must have the batch shape (2,)": P(conv_kernel_grad, X, Y[:1], (3, 2)),
    "groups=3 must divide both the 4 input": P(conv_kernel_grad, X, Y, (3, 2), groups=3),
    "there must be fewer than 2**31": P(conv, X, KERNEL, padding=2**15),
    "exact must be True or False": P(conv, X, KERNEL, exact=None),
    "dtype=uint8 cannot hold a mean": P(col2im, Y, (6, 7), (3, 2), reduce="mean", dtype="uint8"),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors_name_the_cause(message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        ERRORS[message]()


@pytest.mark.parametrize(
    ("dtype", "held", "refused"),
    [
        ("float8_e4m3fn", [np.nan, -448], [-np.inf, np.inf, 1e6]),
        ("float4_e2m1fn", [-6], [np.nan, np.inf, 8]),
        ("float16", [np.nan, -np.inf, 65504], [1j]),
        ("uint8", [255, 3.0], [-1, 256, 0.5, np.nan, 1j]),
        ("bool", [True], [2]),
    ],
)
def test_a_fill_value_must_be_a_value_of_the_dtype(dtype, held, refused):
    f = P(im2col, np.ones((1, 1), jnp.dtype(dtype)), (1,), padding=1)
    for value in held:
        np.testing.assert_array_equal(np.asarray(f(fill_value=value), float)[0], value)
    for value in refused:
        with pytest.raises(ValueError, match=f"is not a value of {dtype}"):
            f(fill_value=value)


def test_a_fill_value_may_round_to_infinity():
    lowest = np.finfo("float32").min
    assert im2col(jnp.ones((1, 1), "bfloat16"), (1,), padding=1, fill_value=lowest)[0] == -np.inf


def test_the_version_is_the_installed_one():
    assert jaxconv.__version__ == metadata.version("jaxconv")


def test_spellings_of_one_call(rng):
    x, kernel = random(rng, X.shape), random(rng, KERNEL.shape)
    expected = conv(x, kernel, stride=2, padding=((1, 1), (0, 2)), padding_mode="circular")
    for stride, padding, mode in [
        ([2, 2], [1, [0, 2]], "WRAP"),
        (np.int64(2), np.array([[1, 1], [0, 2]]), ["wrap", "Circular"]),
        (np.array([2, 2], np.uint8), (np.int8(1), (0, 2)), "circular"),
    ]:
        y = conv(
            x, kernel, stride=stride, padding=padding, padding_mode=mode, layout="Channels_Last"
        )
        np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({}, (9, 17)),
        ({"padding": 1, "output_padding": (1, 2)}, (8, 17)),
        ({"padding": "SAME"}, (8, 18)),
        ({"padding": "SAME_LOWER"}, (8, 18)),
        ({"padding": "CAUSAL", "dilation": 2}, (8, 18)),
        ({"padding": "FULL", "output_padding": (1, 0)}, (6, 15)),
        ({"padding": ("CAUSAL", (1, 0)), "output_padding": (0, 2)}, (8, 18)),
    ],
)
def test_default_transposed_size(options, size):
    assert jax.eval_shape(P(conv_transpose, stride=(2, 3), **options), Y, KERNEL).shape[1:3] == size


def test_full_padding_and_a_name_per_axis(rng):
    x, kernel = random(rng, X.shape), random(rng, KERNEL.shape)
    for names, numbers in [
        ("FULL", [(4, 4), (1, 1)]),
        (("causal", "SAME"), [(4, 0), (0, 1)]),
        (((1, 2), "FULL"), [(1, 2), (1, 1)]),
        (("VALID", 3), [(0, 0), (3, 3)]),
    ]:
        expected = lax_conv(x, kernel, padding=numbers, dilation=(2, 1))
        assert_close(conv(x, kernel, padding=names, dilation=(2, 1)), expected)


def test_operands_promote_and_gradients_keep_their_types(rng):
    x, kernel = random(rng, X.shape, "bfloat16"), random(rng, KERNEL.shape)
    assert_close(conv(x, kernel), conv(x.astype("float32"), kernel))
    grads = jax.grad(lambda *a: conv(*a).sum(), (0, 1))(x, kernel)
    assert [g.dtype for g in grads] == ["bfloat16", "float32"]
    pixels = random(rng, X.shape, "uint8")
    grad = jax.grad(lambda kernel: conv(pixels, kernel).sum())(kernel)
    assert_close(grad, conv_kernel_grad(pixels.astype("float32"), Y, (3, 2)))


def test_integer_sums_wrap_and_bool_sums_count(rng):
    x, kernel = random(rng, X.shape, "int8"), random(rng, KERNEL.shape, "int8")
    exact = np.asarray(conv(x, kernel, preferred_element_type="int32"))
    np.testing.assert_array_equal(conv(x, kernel), exact.astype("int8"), strict=True)
    assert_close(conv(x, kernel, preferred_element_type="float32"), exact, dtype="float32")
    np.testing.assert_array_equal(
        conv(X > 0, KERNEL > 0), np.full(Y.shape, 24, "int32"), strict=True
    )


def test_precision_reaches_the_gemm():
    def ambient(x, kernel):
        with jax.default_matmul_precision("highest"):
            return conv(x, kernel)

    for f in (P(conv, precision="highest"), ambient):
        assert "HIGHEST" in jax.jit(f).lower(X, KERNEL).as_text()


@pytest.mark.parametrize(
    ("call", "way_out"),
    [
        (lambda x: jaxconv.conv(x[..., 0], x[:3, :3, 0]), r"compat\.signal\.correlate"),
        (lambda x: jaxconv.conv(x, x[None, :2, :2], padding="CIRCULAR"), "padding_mode='circular'"),
        (lambda x: jaxconv.max_pool(x, (2, 2), padding="reflect"), "padding_mode='reflect'"),
        (lambda x: jaxconv.explain(np.sin, x), r"swap\(model\)\.explain"),
    ],
)
def test_a_common_mistake_names_the_call_that_works(call, way_out):
    with pytest.raises((TypeError, ValueError), match=way_out):
        call(np.ones((5, 4, 2), "float32"))


# These would get no JAX array, and so be SciPy's calls. `swap` passes on what JAX cannot hold.
NOT_OURS = ("compat.ndimage.", "swap", "compat.torch.grid_sample")  # That takes no integers.


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if not name.startswith(NOT_OURS)])
def test_integers_that_jax_would_narrow_are_refused(name):
    f, shapes = FUNCTIONS[name]
    if "scale" in inspect.signature(f).parameters:
        f, shapes = functools.partial(f, scale=1), shapes[:1]
    # `ndimage` keeps all bits of its weights, and `scan_windows` never sees them.
    for i in range(1 if name in ("compat.ndimage", "scan_windows") else len(shapes)):
        operands = [jax.numpy.ones(shape, int) for shape in shapes]
        operands[i] = np.full(shapes[i], 2**32, ">i8" if i else "<i8")
        with pytest.raises(ValueError, match="holds 4294967296, but JAX would narrow"):
            f(*operands)
