"""A call of every public function, and of each option that changes its program.

`functions.py` has one differentiable call for each kind of function. These have only to run.
"""

import functools
import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np

import jaxconv
from jaxconv._lowerings.registry import LOWERINGS
from jaxconv.compat import image, lax, ndimage, signal
from jaxconv.compat import torch as F
from tests.functions import on_two_devices
from tests.helpers import random

P = functools.partial

# A name starts with the function's, after its module's. Its value is the function, and then its
# operands: the shape of one of floats, or the shape and the dtype of one of small integers.
CALLS = {}


def add(name, f, operands, *options, **common):
    """One call with the `common` options, and one more for each of `options`."""
    for each in ({}, *options):
        label = ",".join(f"{key}={value}" for key, value in each.items())
        CALLS[f"{name} {label}".strip()] = P(f, **common | each), operands


def each(name, *values):
    return [{name: value} for value in values]


def operands_for(name, rng, dtype="float32"):
    return [
        rng.integers(0, 3, a[0], a[1]) if a and isinstance(a[-1], str) else random(rng, a, dtype)
        for a in CALLS[name][1]
    ]


X, KERNEL, Y = (2, 6, 5, 4), (2, 3, 4, 6), (2, 6, 5, 6)
WINDOW = [{"dilation": 2, "padding": [(3, -1), (1, 2)]}]
WINDOW += each("padding_mode", ("reflect", "circular"), ("symmetric", "replicate"))
COMPUTE = [{"stride": 2}, {"exact": False}, {"workspace": 100}, {"precision": "highest"}]
COMPUTE += [{"preferred_element_type": "complex64"}]
ALGORITHMS = each("algorithm", "autotune", "im2col", "xla", "onednn", "fft", "winograd")
ALGORITHMS += each("algorithm", "onednn_winograd", "grouped", "planar", "banded")
SAME, FIRST = {"padding": "SAME"}, {"layout": "channels_first"}

add("conv", jaxconv.conv, [X, KERNEL], *WINDOW, *COMPUTE, *ALGORITHMS, **SAME)
add("conv first", jaxconv.conv, [X, (4, 3, 2, 3)], **FIRST, groups=2)
add("conv depthwise", jaxconv.conv, [X, (2, 3, 1, 4)], groups=4, algorithm="depthwise")
add("conv reshape", jaxconv.conv, [X, KERNEL], stride=(2, 3), algorithm="reshape")
add("conv_transpose", jaxconv.conv_transpose, [Y, KERNEL], *WINDOW, *COMPUTE, **SAME)
add("conv_transpose phases", jaxconv.conv_transpose, [Y, KERNEL], stride=2, algorithm="polyphase")
add("conv_kernel_grad", jaxconv.conv_kernel_grad, [X, Y], *WINDOW[1:], kernel_size=(2, 3), **SAME)
assert {f.keywords.get("algorithm") for f, _ in CALLS.values()} >= LOWERINGS.keys()

TAPS = {"kernel_size": (3, 2), **SAME}
PATCHES = [FIRST, {"flatten": False}, {"fill_value": 2}, {"dtype": "bfloat16"}]
add("im2col", jaxconv.im2col, [X], *WINDOW, *PATCHES, **TAPS)
add("col2im", jaxconv.col2im, [Y], *WINDOW[1:], {"reduce": "mean"}, output_shape=(6, 5), **TAPS)
POOL = [*WINDOW, FIRST, {"stride": 1}, {"kernel_size": (90, 1), "stride": 1}]
add("max_pool", jaxconv.max_pool, [X], *POOL, **TAPS)
add("avg_pool", jaxconv.avg_pool, [X], *POOL, {"count_padding": False}, **TAPS)
add(
    "deform_conv",
    jaxconv.deform_conv,
    [X, KERNEL, (2, 6, 5, 24), (2, 6, 5, 12)],
    *WINDOW[1:],
    **SAME,
)
add("sharded_conv", on_two_devices(jaxconv.sharded_conv), [X, KERNEL], *WINDOW[1:])
add("sharded_conv_transpose", on_two_devices(jaxconv.sharded_conv_transpose), [Y, KERNEL])
BYTES = [(X, "uint8"), (KERNEL, "int8"), ((), "uint8"), ((6,), "int8")]
add("quantized_conv", jaxconv.quantized_conv, BYTES, *WINDOW, **SAME)


def packed(x, kernel, inputs, last, ids):
    return jaxconv.causal_conv_step(x, kernel, (inputs, last), segment_ids=ids)


def scanned(init, x, **options):
    return jaxconv.scan_windows(lambda total, a, tap: (total + a, None), init, x, **options)


add("causal_conv_step", jaxconv.causal_conv_step, [X, KERNEL, (2, 1, 5, 4)])
add(
    "causal_conv_step packed", packed, [X, KERNEL, (2, 1, 5, 4), ((2,), "int32"), ((2, 6), "int32")]
)
add("causal_conv_transpose_step", jaxconv.causal_conv_transpose_step, [Y, KERNEL, (2, 1, 5, 6)])
SCAN = [{"fill_value": 2}, {"footprint": np.eye(3, 2, dtype=bool)}, {"kernel_size": (7, 6)}]
add("scan_windows", scanned, [X, X], *WINDOW[1:], *SCAN, **TAPS)
TILES = [*each("blend", "uniform", "crop"), {"batch_size": 3}, {"scale": 1}, FIRST]
add("map_tiles", P(jaxconv.map_tiles, jnp.sin), [X], *TILES, tile_size=(4, 3), overlap=1)


def plain(x, kernel):
    y = jax.lax.conv(x, kernel, (1, 1), "SAME")
    y = jax.lax.reduce_window(y, -np.inf, jax.lax.max, (1, 1, 2, 2), (1, 1, 1, 1), "SAME")
    return jax.lax.reduce_window(y, 0.0, jax.lax.add, (1, 1, 2, 2), (1, 1, 2, 2), "SAME")


IMAGE, WEIGHT, LAX = (2, 4, 6, 5), (4, 4, 2, 3), {"window_strides": (1, 2), "padding": "SAME"}
HOLES = {"padding": [(1, 2), (0, 1)], "lhs_dilation": (2, 1), "rhs_dilation": (1, 2)}
add("swap", jaxconv.swap(plain), [IMAGE, WEIGHT])
add("lax.conv", lax.conv, [IMAGE, WEIGHT], **LAX)
add("lax.conv_with_general_padding", lax.conv_with_general_padding, [IMAGE, WEIGHT], **LAX | HOLES)
GENERAL = [HOLES, {"batch_group_count": 2}, {"dimension_numbers": ("CNHW", "IOHW", "CNHW")}]
add("lax.conv_general_dilated", lax.conv_general_dilated, [(4, 4, 6, 5), WEIGHT], *GENERAL, **LAX)
TRANSPOSED = [{"transpose_kernel": True}]
add(
    "lax.conv_transpose", lax.conv_transpose, [X, (2, 3, 4, 4)], *TRANSPOSED, strides=(2, 1), **SAME
)
LAX |= {"filter_shape": (2, 3)}
add("lax.conv_general_dilated_patches", lax.conv_general_dilated_patches, [IMAGE], HOLES, **LAX)
add("lax.conv_general_dilated_local", lax.conv_general_dilated_local, [IMAGE, (3, 24, 6, 3)], **LAX)


RESIZE = [*each("method", *jax.image.ResizeMethod), {"antialias": False}]
add("image.resize", image.resize, [X], *RESIZE, shape=(2, 9, 3, 4), method="cubic")

for rank, linear in enumerate(["linear", "bilinear", "trilinear"], 1):
    x, kernel, pooled = (
        (2, 4, *(6, 5, 4)[:rank]),
        (4, 4, *(2, 3, 1)[:rank]),
        (2, 4, *(3, 2, 2)[:rank]),
    )
    ceil, indices = {"ceil_mode": True, "padding": 1}, {"return_indices": True}
    for kind, operands, options, common in [
        ("conv", [x, kernel, (4,)], [{"padding": "same"}], {}),
        ("conv_transpose", [x, kernel, (4,)], [{"output_padding": 1}], {"stride": 2}),
        ("max_pool", [x], [ceil, indices], {"kernel_size": 3}),
        (
            "avg_pool",
            [x],
            [ceil, {"count_include_pad": False}, {"divisor_override": -2}],
            {"kernel_size": 2},
        ),
        ("adaptive_max_pool", [x], [indices], {"output_size": 4}),
        ("adaptive_avg_pool", [x], [{"output_size": 1}], {"output_size": 4}),
        ("max_unpool", [pooled, (pooled, "int32")], [], {"kernel_size": 2}),
    ]:
        name = f"{kind}{rank}d"
        add(f"torch.{name}", getattr(F, name), operands, *options * (rank == 2), **common)
    options = [*each("mode", "nearest", "nearest-exact", "area"), {"align_corners": True}]
    options += [{"mode": "bicubic"}, {"antialias": True}, {"mode": "lanczos", "antialias": True}]
    options += [{"recompute_scale_factor": True}]
    common = {"scale_factor": 0.7, "mode": linear}
    add(f"torch.interpolate {rank}d", F.interpolate, [x], *options * (rank == 2), **common)
WARPS = [*each("mode", "nearest", "bicubic"), *each("padding_mode", "border", "reflection")]
add("torch.grid_sample", F.grid_sample, [IMAGE, (2, 3, 7, 2)], *WARPS)
add("torch.grid_sample 3d", F.grid_sample, [(*IMAGE, 3), (2, 3, 2, 4, 3)], align_corners=True)
add("torch.affine_grid", F.affine_grid, [(2, 2, 3)], size=IMAGE)
add("torch.unfold", F.unfold, [IMAGE], kernel_size=2)
add("torch.fold", F.fold, [(2, 8, 20)], output_size=(6, 5), kernel_size=2)

for name in signal.__all__[:6]:
    takes = inspect.signature(f := getattr(signal, name)).parameters
    options = [
        {"mode": "same"},
        {"method": "fft"},
        {"boundary": "symm"},
        {"fillvalue": 2},
        {"axes": 1},
    ]
    shapes = [(6, 5), (6, 3)]
    add(f"signal.{name}", f, shapes, *(o for o in options if o.keys() <= takes.keys()))
EDGES = ["edge", "line", "smooth", "antisymmetric", "antireflect"]
add(
    "signal.upfirdn",
    signal.upfirdn,
    [(5,), (2, 6)],
    {"cval": 1},
    *each("mode", *EDGES),
    up=3,
    down=2,
)
add(
    "signal.resample_poly",
    signal.resample_poly,
    [(6, 2)],
    *each("padtype", "mean", "median"),
    up=3,
    down=2,
)
add("signal.resample_poly taps", lambda x, h: signal.resample_poly(x, 3, 2, window=h), [(6,), (5,)])
add("signal.resample_poly same", lambda x, h: signal.resample_poly(x, 2, 2, window=h), [(6,), (5,)])

for name in ndimage.__all__:
    takes = inspect.signature(f := getattr(ndimage, name)).parameters
    if "binary" in name:
        continue
    common = {"sigma": 1.2, "size": 3, "mode": "constant", "rank": 2, "percentile": 30}
    common = {key: value for key, value in common.items() if key in takes}
    options = [{"mode": "wrap"}, {"output": "int16"}, {"order": 2}, {"size": 9}]
    options += [{"size": None, "footprint": np.tri(3, 2)}]
    options = [o for o in options if o.keys() <= takes.keys()]
    options = options[:1] if re.search("rank|percent|ing|hat|morph", name) else options
    weights = [(3,) if "1d" in name else (2, 3)] * ("weights" in takes)

    def call(*arrays, f=f, **options):
        return f(*arrays[:-1], cval=arrays[-1], **options)

    add(f"ndimage.{name}", call, [(6, 5), *weights, ()], *options, **common)
    add(f"ndimage.{name} bytes", call, [((6, 5), "uint8"), *weights, ((), "uint8")], **common)


def with_heights(x, heights):
    return ndimage.grey_erosion(x, structure=heights)


def masked(f, x, mask, **options):
    return f(x, mask=mask, **options)


MASK = ((6, 5), "uint8")
add("ndimage.grey_erosion heights", with_heights, [(6, 5), (2, 3)])
add("ndimage.grey_erosion heights bytes", with_heights, [MASK, (2, 3)])
add("ndimage.binary_fill_holes", ndimage.binary_fill_holes, [MASK])
add("ndimage.binary_propagation", P(masked, ndimage.binary_propagation), [MASK, MASK])
for kind in ("erosion", "dilation", "opening", "closing"):
    f, options = getattr(ndimage, f"binary_{kind}"), each("iterations", 3, 0) * (kind == "erosion")
    add(f"ndimage.binary_{kind}", P(masked, f), [MASK, MASK], *options)
