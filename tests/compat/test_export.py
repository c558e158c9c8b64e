"""Whatever `jax.export` leaves symbolic, `swap` and `compat.lax` work as lax does."""

import warnings

import jax
import pytest
from jax import lax

from jaxconv import swap
from jaxconv.compat import lax as compat_lax
from tests.helpers import assert_close, random, shaped

# The layout, the symbolic shapes of x and of the kernel, and whether jaxconv computes the call.
CASES = [
    ("NWC", "2, n + 8, 4", "3, 4, 6", False),
    ("NWC", "2, 9, n", "3, n, 6", False),
    ("NWC", "2, 9, 4", "3, 4, n", False),
    ("NCW", "n, 4, n + 8", "3, 4, 6", False),
    ("NWC", "n, 9, 4", "3, 4, 6", True),
    ("CWN", "4, 9, n", "3, 4, 6", True),
    ("CWN", "n, 9, 2", "3, n, 6", True),
]


@pytest.mark.sample(2)
@pytest.mark.parametrize("entrance", ["compat", "swap", "swap of the gradient"])
@pytest.mark.parametrize(("layout", "x", "kernel", "ours"), CASES)
def test_symbolic_sizes(rng, entrance, layout, x, kernel, ours):
    def step(module, **options):
        def loss(x, w):
            numbers = (layout, "WIO", layout)
            y = module.conv_general_dilated(x, w, (1,), [(1, 2)], None, (2,), numbers, **options)
            return (y**2).sum()

        return loss

    def grad(f):
        return jax.value_and_grad(f, (0, 1))

    f = {
        "compat": grad(step(compat_lax, algorithm="im2col")),
        "swap": grad(swap(step(lax), algorithm="im2col")),
        "swap of the gradient": swap(grad(step(lax)), algorithm="im2col"),
    }[entrance]
    scope = jax.export.SymbolicScope()
    types = [shaped(*jax.export.symbolic_shape(shape, scope=scope)) for shape in (x, kernel)]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*only batch axes may be symbolic")
        exported = jax.export.export(jax.jit(f))(*types)
    if entrance != "swap of the gradient":
        assert ("stablehlo.convolution" not in exported.mlir_module()) == ours
    arrays = [random(rng, eval(shape, {"n": 5})) for shape in (x, kernel)]
    assert_close(exported.call(*arrays), grad(step(lax))(*arrays))


@pytest.mark.parametrize("shape", ["2, 3, n + 8", "2, n, 13", "n, 3, 13"])
def test_symbolic_patches(rng, shape):
    def patches(module):
        return jax.jit(lambda x: module.conv_general_dilated_patches(x, (3,), (1,), [(1, 0)]))

    exported = jax.export.export(patches(compat_lax))(shaped(*jax.export.symbolic_shape(shape)))
    x = random(rng, eval(shape, {"n": 5}))
    assert_close(exported.call(x), patches(lax)(x))
