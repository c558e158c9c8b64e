"""XLA takes about as long to compile any one kernel, and each holds memory mappings.

So the time to build is tested by counting kernels.
"""

import functools

import jax
import pytest

import jaxconv
from tests.helpers import compiled_text, has_onednn, on_cpu, shaped

pytestmark = [on_cpu, pytest.mark.by_version]
SAME = functools.partial(jaxconv.conv, padding="SAME")


def kernels(f, *operands):
    text = compiled_text(f, *operands)
    assert " conditional(" not in text  # Its other branch would be compiled too.
    return text.count("kind=kLoop")


def test_columns_in_one_block_take_one_kernel():
    f = functools.partial(SAME, algorithm="im2col")
    assert kernels(f, shaped(1, 14, 12, 256), shaped(3, 3, 256, 320)) == 1


def test_partial_sums_take_no_kernels_for_each_block():
    options = {"stride": 2, "padding": "SAME", "groups": 96, "algorithm": "depthwise"}
    f = functools.partial(jaxconv.conv_kernel_grad, kernel_size=(3, 3), **options)
    assert kernels(f, shaped(4, 110, 96, 96), shaped(4, 55, 48, 96)) <= 12


@has_onednn
def test_onednn_takes_a_depthwise_kernel_gradient_with_no_copy():
    options = {"padding": "SAME", "groups": 384, "algorithm": "onednn"}
    f = functools.partial(jaxconv.conv_kernel_grad, kernel_size=(3, 4), **options)
    assert " gather(" not in compiled_text(f, shaped(4, 14, 12, 384), shaped(4, 14, 12, 384))


@has_onednn
def test_the_layers_of_a_mobile_network_add_no_kernel_to_their_activations():
    def network(x, weights):
        for kernel in weights:
            x = jax.nn.relu(SAME(x, kernel, groups=x.shape[-1] // kernel.shape[-2]))
        return x

    block = [shaped(1, 1, 32, 192), shaped(3, 3, 1, 192), shaped(1, 1, 192, 32)]
    assert kernels(network, shaped(1, 28, 24, 32), 2 * block) <= 6


def test_a_derivative_keeps_its_inner_calls_fused():
    def loss(x):
        return jaxconv.compat.ndimage.median_filter(x, 3).sum()

    assert "to_apply=%_where" not in compiled_text(jax.grad(loss), shaped(40, 30))
