import jax
import jax.numpy as jnp
import numpy as np

from tests.reference import widen

# Relative to the largest expected value. Narrow floats are summed in float32 and rounded once.
TOLERANCE = {
    "float16": 2**-10,
    "bfloat16": 2**-7,
    "float32": 1e-5,
    "complex64": 1e-5,
    "float64": 1e-12,
    "complex128": 1e-12,
}


def random(rng, shape, dtype="float32"):
    dtype = jnp.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    values = rng.standard_normal(shape)
    if dtype.kind == "c":
        values = values + 1j * rng.standard_normal(shape)
    return np.asarray(values).astype(dtype)


def assert_close(actual, expected, tolerance=None):
    """Compares pytrees at the tolerance of each actual leaf's dtype. Integers must be equal."""
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert a.shape == np.shape(e)
        e = widen(e)
        relative = tolerance or TOLERANCE.get(a.dtype.name, 0)
        np.testing.assert_allclose(widen(a), e, rtol=0, atol=relative * np.abs(e).max(initial=0))


def with_gradients(f):
    """`(*operands, cotangent) -> (result, *gradients)`, as one program."""

    def step(*arrays):
        result, pull_back = jax.vjp(f, *arrays[:-1])
        return result, *pull_back(arrays[-1])

    return jax.jit(step)


def shaped(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def compiled_text(f, *args):
    return jax.jit(f).lower(*args).compile().as_text()


def cpu_mesh(sizes, axis_type=jax.sharding.AxisType.Explicit):
    types = (axis_type,) * len(sizes)
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), types, devices=jax.devices("cpu"))
