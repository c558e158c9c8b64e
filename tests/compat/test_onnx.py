"""ONNX's own node tests."""

import doctest
from pathlib import Path

import numpy as np
import pytest

import jaxconv
from tests.helpers import assert_close
from tests.onnx_cases import node_cases

OPS = ("Conv", "ConvTranspose", "Col2Im", "ConvInteger", "QLinearConv", "MaxPool", "AveragePool")
CASES = [case for case in node_cases(*OPS) if len(case.outputs) == 1]  # Not MaxPool's indices.


def window(attributes, rank):
    pads = attributes.get("pads", [0] * 2 * rank)
    named = {b"SAME_UPPER": "SAME", b"SAME_LOWER": "SAME_LOWER", b"VALID": "VALID"}
    return {
        "stride": attributes.get("strides", 1),
        "dilation": attributes.get("dilations", 1),
        "padding": named.get(attributes.get("auto_pad"), list(zip(pads[:rank], pads[rank:]))),
        "layout": "channels_first",
    }


def conv(attributes, x, w, **options):
    options |= window(attributes, w.ndim - 2)
    return jaxconv.conv(x, w, groups=attributes.get("group", 1), **options)


def conv_integer(attributes, x, w, x_zero=0, w_zero=0):
    options = window(attributes, w.ndim - 2) | {"groups": attributes.get("group", 1)}
    return jaxconv.quantized_conv(x, w, x_zero, w_zero, **options)


def qlinear_conv(attributes, x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero):
    """By the function that the docs show, which is channels last."""
    page = (Path(__file__).parents[2] / "docs" / "quantization.md").read_text()
    names = {}
    for example in doctest.DocTestParser().get_examples(page):
        if example.source.startswith(("import", "def ")):
            exec(example.source, names)
    assert not attributes
    x, w = np.moveaxis(x, 1, -1), np.moveaxis(w, (0, 1), (-1, -2))
    y = names["qlinear_conv"](x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero)
    return np.moveaxis(y, -1, 1)


def pool_window(attributes, size):
    """`ceil_mode` is more padding, for a last window that starts before the given padding does."""
    kernel = attributes["kernel_shape"]
    options = window(attributes, len(kernel)) | {"kernel_size": kernel}
    if attributes.get("ceil_mode") and not isinstance(options["padding"], str):
        (low, high), stride = np.transpose(options["padding"]), np.array(options["stride"])
        room = size + low + high - (np.array(kernel) - 1) * options["dilation"] - 1
        last = -(-room // stride) * stride
        options["padding"] = np.transpose([low, high + (last < size + low) * (last - room)])
    return options


def max_pool(attributes, x):
    return jaxconv.max_pool(x, **pool_window(attributes, x.shape[2:]))


def average_pool(attributes, x):
    counts = bool(attributes.get("count_include_pad"))
    return jaxconv.avg_pool(x, **pool_window(attributes, x.shape[2:]), count_padding=counts)


def conv_transpose(attributes, y, w):
    options = window(attributes, w.ndim - 2) | {"groups": attributes.get("group", 1)}
    if "output_shape" in attributes:
        return jaxconv.conv_transpose(y, w, output_shape=attributes["output_shape"], **options)
    return jaxconv.conv_transpose(
        y, w, output_padding=attributes.get("output_padding", 0), **options
    )


def col2im(attributes, columns, image_shape, block_shape):
    options = window(attributes, len(block_shape))
    grid = jaxconv.im2col(np.empty((0, 1, *image_shape)), block_shape, **options).shape[2:]
    return jaxconv.col2im(
        columns.reshape(*columns.shape[:2], *grid), image_shape, block_shape, **options
    )


def test_all_cases_are_found():
    assert len(CASES) >= 60 and {case.op for case in CASES} == set(OPS)


@pytest.mark.sample(7)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_node(case):
    run = {
        "Conv": conv,
        "ConvInteger": conv_integer,
        "ConvTranspose": conv_transpose,
        "Col2Im": col2im,
        "QLinearConv": qlinear_conv,
        "MaxPool": max_pool,
        "AveragePool": average_pool,
    }
    actual = run[case.op](case.attributes, *case.inputs)
    if case.op == "AveragePool":  # Its inputs are random, or printed to four decimals.
        assert_close(actual, case.outputs[0], case.rtol if "ceil_last" in case.name else None)
    else:
        np.testing.assert_allclose(actual, case.outputs[0], rtol=1e-6, strict=True)
