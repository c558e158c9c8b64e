"""Times `compat.ndimage` and the resampling of `compat.signal` against SciPy and OpenCV."""

import argparse
import functools
import re
import statistics
import time

import jax
import numpy as np
import scipy.ndimage
import scipy.signal
from tqdm import tqdm

from benchmarks import contenders, timing
from jaxconv import compat

IMAGE, VOLUME, AUDIO = (1024, 1024), (128, 128, 128), (60 * 44_100,)
GROWTH = ["at 10x the size", "ms", "grows", "compile, s", "grows", "memory grows"]
RATES = [(160, 147), (147, 160), (160, 441), (2, 1), (1, 3), (1, 1), (1001, 1000)]


def filters(rank):
    """Each filter, as a function of SciPy's module or ours and of the input."""
    rng = np.random.default_rng(0)
    side = 3 if rank == 3 else 5
    weights, line = rng.random((side,) * rank) / side**rank, rng.random(9) / 9
    radius = 3 if rank == 3 else 7
    ball = ((np.indices((2 * radius + 1,) * rank) - radius) ** 2).sum(0) <= radius**2
    heights = rng.integers(0, 9, (side,) * rank)
    return {
        "correlate": lambda m, x: m.correlate(x, weights),
        "convolve": lambda m, x: m.convolve(x, weights, mode="constant"),
        "correlate1d": lambda m, x: m.correlate1d(x, line),
        "convolve1d": lambda m, x: m.convolve1d(x, line, 0),
        "gaussian_filter": lambda m, x: m.gaussian_filter(x, 2),
        "gaussian_filter1d": lambda m, x: m.gaussian_filter1d(x, 10),
        "uniform_filter": lambda m, x: m.uniform_filter(x, 9),
        "sobel": lambda m, x: m.sobel(x),
        "laplace": lambda m, x: m.laplace(x),
        "maximum_filter": lambda m, x: m.maximum_filter(x, 9),
        "minimum_filter": lambda m, x: m.minimum_filter(x, 31),
        "median_filter": lambda m, x: m.median_filter(x, side),
        "rank_filter": lambda m, x: m.rank_filter(x, 2, side),
        "percentile_filter": lambda m, x: m.percentile_filter(x, 30, side),
        "uniform_filter1d": lambda m, x: m.uniform_filter1d(x, 9),
        "maximum_filter1d": lambda m, x: m.maximum_filter1d(x, 9),
        "minimum_filter1d": lambda m, x: m.minimum_filter1d(x, 31, 0),
        "prewitt": lambda m, x: m.prewitt(x),
        "gaussian_laplace": lambda m, x: m.gaussian_laplace(x, 2),
        "gaussian_gradient_magnitude": lambda m, x: m.gaussian_gradient_magnitude(x, 2),
        "grey_erosion": lambda m, x: m.grey_erosion(x, footprint=ball),
        "grey_dilation": lambda m, x: m.grey_dilation(x, structure=heights),
        "grey_opening": lambda m, x: m.grey_opening(x, 5),
        "grey_closing": lambda m, x: m.grey_closing(x, footprint=ball),
        "morphological_gradient": lambda m, x: m.morphological_gradient(x, 3),
        "white_tophat": lambda m, x: m.white_tophat(x, 15),
        "black_tophat": lambda m, x: m.black_tophat(x, footprint=ball),
        "binary_erosion": lambda m, x: m.binary_erosion(x),
        "binary_dilation": lambda m, x: m.binary_dilation(x, ball),
        "binary_opening": lambda m, x: m.binary_opening(x, iterations=3),
        "binary_closing": lambda m, x: m.binary_closing(x, np.ones((3,) * rank)),
        "binary_propagation": lambda m, x: m.binary_propagation(x & seeds(x.shape), mask=x),
        "binary_fill_holes": lambda m, x: m.binary_fill_holes(x),
    }


def by_opencv(cv, name):
    """OpenCV's form of one of the 2-D `filters`, if it has one."""
    weights, border = np.random.default_rng(0).random((5, 5)) / 25, cv.BORDER_REFLECT
    disk = np.uint8(((np.indices((15, 15)) - 7) ** 2).sum(0) <= 49)

    def morph(op, element):
        element = np.ones((element,) * 2, "uint8") if isinstance(element, int) else element
        return lambda x: cv.morphologyEx(x, op, element, borderType=border)

    return {
        "correlate": lambda x: cv.filter2D(x, -1, weights, borderType=border),
        "gaussian_filter": lambda x: cv.GaussianBlur(x, (17, 17), 2, borderType=border),
        "uniform_filter": lambda x: cv.blur(x, (9, 9), borderType=border),
        "sobel": lambda x: cv.Sobel(x, -1, 1, 0, borderType=border),
        "laplace": lambda x: cv.Laplacian(x, -1, borderType=border),
        "maximum_filter": morph(cv.MORPH_DILATE, 9),
        "minimum_filter": morph(cv.MORPH_ERODE, 31),
        "median_filter": lambda x: cv.medianBlur(x, 5),
        "grey_erosion": morph(cv.MORPH_ERODE, disk),
        "grey_opening": morph(cv.MORPH_OPEN, 5),
        "morphological_gradient": morph(cv.MORPH_GRADIENT, 3),
        "white_tophat": morph(cv.MORPH_TOPHAT, 15),
    }.get(name)


def beside_opencv(name, theirs, x, rounds):
    """OpenCV's median pads otherwise, and it rounds and clips sums of bytes where SciPy wraps."""
    ours, *_ = compiled(functools.partial(filters(2)[name], compat.ndimage), x)
    calls = {"OpenCV": functools.partial(theirs, x), "jaxconv": ours}
    if x.dtype != np.uint8:
        inner = {each: np.asarray(f())[2:-2, 2:-2] for each, f in calls.items()}
        timing.check_agreement(name, inner, timing.float32_tolerance())
    ms = timing.race(calls, rounds, turn=0.05)
    return ms["OpenCV"] / ms["jaxconv"]


@functools.cache
def seeds(shape):
    return array(shape) < 0.1


@functools.cache
def blobs(shape):
    """A mask as a threshold leaves it: winding regions, about 25 pixels across."""
    smooth = scipy.ndimage.gaussian_filter(array(shape), 8)
    return smooth > np.median(smooth)


def resamplers(up, down):
    h = np.random.default_rng(0).random(20 * max(up, down, 12) + 1, np.float32)
    calls = {"upfirdn": lambda m, x: m.upfirdn(h, x, up, down)}
    return calls | (
        {"resample_poly": lambda m, x: m.resample_poly(x, up, down)} if up != down else {}
    )


def array(shape, dtype="float32"):
    return (255 * np.random.default_rng(1).random(shape, np.float32)).astype(dtype)


def compiled(f, x):
    """A call of `f` on `x`, the seconds to trace and compile it, and its temporary bytes."""
    x, start = jax.device_put(x), time.perf_counter()
    program = jax.jit(f).lower(x).compile()
    seconds = time.perf_counter() - start
    return functools.partial(program, x), seconds, program.memory_analysis().temp_size_in_bytes


def speedup(name, call, module, x, rounds):
    x = blobs(x.shape) if name.startswith("binary") else x
    ours, *_ = compiled(functools.partial(call, getattr(compat, module)), x)
    calls = {"SciPy": functools.partial(call, getattr(scipy, module), x), "jaxconv": ours}
    assert isinstance(ours(), jax.Array)  # Given only NumPy arrays, `compat` would call SciPy.
    tolerance = 0 if x.dtype == np.uint8 else timing.float32_tolerance()
    timing.check_agreement(name, {each: f() for each, f in calls.items()}, tolerance)
    ms = timing.race(calls, rounds, turn=0.05)
    return ms["SciPy"] / ms["jaxconv"]


def growth(f, shape, make, rounds):
    """By how much the time, the compile time and the memory grow at ten times the size."""
    inputs = make(shape), make((10 * shape[0], *shape[1:]))
    calls, seconds, temporaries = zip(*(compiled(f, x) for x in inputs))
    ms = timing.race(dict(enumerate(calls)), rounds, turn=0.05)
    held = [2 * x.nbytes + size for x, size in zip(inputs, temporaries)]
    return [ms[0], ms[1] / ms[0], seconds[0], seconds[1] / seconds[0], held[1] / held[0]]


def main(argv=None, image=IMAGE, volume=VOLUME, audio=AUDIO, rates=RATES):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--filter", default="", help="a regular expression for the functions")
    parser.add_argument("--rounds", type=int, default=3, help="turns that each library takes")
    args = parser.parse_args(argv)
    names = [name for name in filters(1) if re.search(args.filter, name)]
    inputs = {"image": array(image), "volume": array(volume), "audio": array(audio)}
    inputs["uint8 image"] = array(image, "uint8")

    rows = [
        [
            name,
            *(
                speedup(name, filters(x.ndim)[name], "ndimage", x, args.rounds)
                for x in inputs.values()
            ),
        ]
        for name in tqdm(names, unit="filter")
    ]
    means = map(statistics.geometric_mean, list(zip(*rows))[1:])
    timing.show([["vs SciPy", *inputs], *rows, ["geometric mean", *means]])

    if (cv := contenders.peer("cv2")) and any(by_opencv(cv, name) for name in names):
        images = {kind: x for kind, x in inputs.items() if x.ndim == 2}
        rows = [
            [name, *(beside_opencv(name, theirs, x, args.rounds) for x in images.values())]
            for name in names
            if (theirs := by_opencv(cv, name))
        ]
        means = map(statistics.geometric_mean, list(zip(*rows))[1:])
        timing.show([[f"vs OpenCV {cv.__version__}", *images], *rows, ["geometric mean", *means]])

    rows = [["vs SciPy", "upfirdn", "resample_poly"]]
    for up, down in tqdm(rates, unit="rate"):
        calls = resamplers(up, down).items()
        ratios = [speedup(name, f, "signal", inputs["audio"], args.rounds) for name, f in calls]
        rows.append([f"up {up}, down {down}", *ratios, *["-"] * (2 - len(ratios))])
    timing.show(rows)

    grown = {
        f"{name}, {kind}": (
            functools.partial(filters(len(shape))[name], compat.ndimage),
            shape,
            blobs if name.startswith("binary") else array,
        )
        for name, kind, shape in [
            ("gaussian_filter", "volume", volume),
            ("maximum_filter", "image", image),
            ("median_filter", "image", image),
            ("gaussian_laplace", "volume", volume),
            ("black_tophat", "image", image),
            ("binary_fill_holes", "image", image),
        ]
        if name in names
    }
    resample = resamplers(*rates[0])["resample_poly"]
    grown["resample_poly, audio"] = functools.partial(resample, compat.signal), audio, array
    grown["a plain copy, image"] = (lambda x: x + 1), image, array
    rows = [[name, *growth(*case, args.rounds)] for name, case in grown.items()]
    timing.show([GROWTH, *rows])


if __name__ == "__main__":
    main()
