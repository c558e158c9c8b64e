"""ONNX's own node tests."""

import numpy as np
import pytest

import jaxconv
from tests.onnx_cases import node_cases

CASES = node_cases("Conv", "ConvTranspose", "Col2Im", "ConvInteger")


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
    w_zero = np.reshape(w_zero, (-1, *[1] * (w.ndim - 1)))
    x, w = x.astype(np.int16) - x_zero, w.astype(np.int16) - w_zero
    return conv(attributes, x, w, preferred_element_type="int32")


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
    assert len(CASES) >= 24


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_node(case):
    run = {
        "Conv": conv,
        "ConvInteger": conv_integer,
        "ConvTranspose": conv_transpose,
        "Col2Im": col2im,
    }
    actual = run[case.op](case.attributes, *case.inputs)
    np.testing.assert_allclose(actual, case.outputs[0], rtol=1e-6, strict=True)
