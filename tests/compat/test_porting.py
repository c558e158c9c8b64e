"""The calls in docs/porting.md, against loops that do what each classic implementation does."""

import itertools

import jax
import numpy as np
import pytest

import jaxconv
from tests.helpers import assert_close, random

CF = {"layout": "channels_first"}


def caffe_cells(size, kernel, pad, stride, dilation):
    """The output size, and each `(tap, position, pixel)` with the first two flattened."""
    axes = list(zip(size, kernel, pad, stride, dilation))
    out = [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, p, s, d in axes]
    cells = []
    for t, tap in enumerate(np.ndindex(*kernel)):
        for i, at in enumerate(np.ndindex(*out)):
            pixel = [o * s - p + j * d for o, j, (_, _, p, s, d) in zip(at, tap, axes)]
            if all(0 <= q < n for q, n in zip(pixel, size)):
                cells.append((t, i, pixel))
    return out, cells


def caffe_im2col(image, kernel, *window):
    out, cells = caffe_cells(image.shape[1:], kernel, *window)
    columns = np.zeros((len(image), np.prod(kernel), np.prod(out)), image.dtype)
    for tap, position, pixel in cells:
        columns[:, tap, position] = image[:, *pixel]
    return columns.reshape(-1, *out)


def caffe_col2im(columns, image, kernel, *window):
    """Adds into `image`, in its type."""
    columns = columns.reshape(len(image), np.prod(kernel), -1)
    for tap, position, pixel in caffe_cells(image.shape[1:], kernel, *window)[1]:
        image[:, *pixel] += columns[:, tap, position].astype(image.dtype)
    return image


def test_mxnet_and_caffe(rng):
    kernel, *window = (2, 3, 2), (1, 0, 2), (1, 2, 3), (2, 1, 1)
    options = dict(zip(["padding", "stride", "dilation"], window)) | CF
    image = random(rng, (2, 5, 6, 7))
    expected = caffe_im2col(image, kernel, *window)
    np.testing.assert_array_equal(jaxconv.im2col(image, kernel, **options), expected)

    columns = random(rng, expected.shape)
    written = jaxconv.col2im(columns, image.shape[1:], kernel, **options)
    assert_close(written, caffe_col2im(columns, np.zeros_like(image), kernel, *window))
    assert_close(image + written, caffe_col2im(columns, image.copy(), kernel, *window))
    skipped = jax.grad(lambda scale: (scale * jaxconv.im2col(image, kernel, **options)).sum())
    assert "COL2IM" not in str(jax.make_jaxpr(skipped)(1.0))


def test_paddle_gemm_conv(rng):
    x, filters, groups = random(rng, (2, 6, 7, 9)), random(rng, (4, 3, 2, 3)), 2
    expected = np.zeros((2, 4, 4, 11))
    for n, g in np.ndindex(2, groups):
        columns = caffe_im2col(x[n, 3 * g : 3 * g + 3], (2, 3), (1, 2), (2, 1), (1, 1))
        expected[n, 2 * g : 2 * g + 2] = np.tensordot(
            filters[2 * g : 2 * g + 2].reshape(2, -1), columns, 1
        )
    assert_close(jaxconv.conv(x, filters, stride=(2, 1), padding=(1, 2), groups=2, **CF), expected)


def test_lbann(rng):
    x, filters = random(rng, (3, 2, 4, 5, 6)), random(rng, (4, 2, 2, 3, 2))
    window = (1, 0, 1), (1, 2, 2), (1, 1, 1)
    samples = [caffe_im2col(sample, (2, 3, 2), *window) for sample in x]
    expected = np.stack([np.tensordot(filters.reshape(4, -1), columns, 1) for columns in samples])
    options = {"padding": window[0], "stride": window[1], **CF}
    options |= {"algorithm": "im2col", "workspace": samples[0].nbytes}
    assert jaxconv.explain(x, filters, **options).steps[0].blocks == len(x)
    assert_close(jaxconv.conv(x, filters, **options), expected)

    def deconvolution(y):
        return jaxconv.conv_transpose(y, filters, output_shape=x.shape[2:], **options)

    assert_close(jax.vjp(deconvolution, random(rng, expected.shape))[1](x)[0], expected)


@pytest.mark.parametrize(("source", "target"), [("float16", "float32"), ("int8", "int32")])
def test_miopen(rng, source, target):
    image, kernel, pad, stride, out = random(rng, (2, 6, 7), source), (3, 2), (1, 1), (2, 1), (4, 5)
    expected = np.zeros((2, *kernel, *out), target)
    for (i, j), (h, w) in itertools.product(np.ndindex(kernel), np.ndindex(out)):
        row, column = h * stride[0] - pad[0] + i, w * stride[1] - pad[1] + j
        if 0 <= row < 6 and 0 <= column < 7:
            expected[:, i, j, h, w] = image[:, row, column]
    axes = zip(out, stride, kernel, (6, 7), pad)
    padding = [(low, (o - 1) * s + k - n - low) for o, s, k, n, low in axes]
    columns = jaxconv.im2col(image, kernel, stride=stride, padding=padding, dtype=target, **CF)
    np.testing.assert_array_equal(columns, expected.reshape(-1, *out), strict=True)

    columns = random(rng, (12, 3, 8), source)
    summed = jaxconv.col2im(columns, (6, 7), kernel, stride=stride, padding=pad, dtype=target, **CF)
    assert summed.dtype == target
    assert_close(
        summed, caffe_col2im(columns, np.zeros((2, 6, 7), target), kernel, pad, stride, (1, 1))
    )


@pytest.mark.parametrize("size", [(7, 11), (3, 4), (12, 17)])
def test_tflite_transpose_conv(rng, size):
    y, ohwi = random(rng, (2, 3, 4, 5)), random(rng, (6, 3, 4, 5))
    stride, top_left = (2, 3), (1, 2)
    expected = np.zeros((2, *size, 6))
    for h, w, i, j in np.ndindex(3, 4, 3, 4):
        row, column = h * stride[0] - top_left[0] + i, w * stride[1] - top_left[1] + j
        if 0 <= row < size[0] and 0 <= column < size[1]:
            expected[:, row, column] += y[:, h, w] @ ohwi[:, i, j].T
    axes = zip(y.shape[1:3], stride, ohwi.shape[1:3], size, top_left)
    padding = [(low, (o - 1) * s + k - n - low) for o, s, k, n, low in axes]
    kernel = ohwi.transpose(1, 2, 0, 3)
    assert_close(jaxconv.conv_transpose(y, kernel, stride=stride, padding=padding), expected)
