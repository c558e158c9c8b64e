import contextlib
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxconv
from jaxconv._spec.target import Target
from tests.reference import widen

# As a string, so that importing this module starts no backend: `jax.distributed` must come first.
on_cpu = pytest.mark.skipif(
    "__import__('jax').default_backend() != 'cpu'", reason="it is about the CPU's plans"
)

has_onednn = pytest.mark.skipif(
    "__import__('jax').default_backend() != 'cpu' or __import__('platform').machine() != 'x86_64'",
    reason="jaxlib has oneDNN only for x86-64",
)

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


def assert_ours(actual):
    """Given only NumPy arrays, a drop-in calls SciPy, which would then be compared with itself."""
    assert all(isinstance(a, jax.Array) for a in jax.tree.leaves(actual)), "it is no JAX array"


def assert_close(actual, expected, tolerance=None, dtype=None):
    """Compares pytrees in shape, dtype and value, at that dtype's tolerance. Integers are equal.

    `dtype` is one for all leaves, or a list. By default it is that of the expected leaf, but 32
    bits wide for NumPy's 64, in which the oracles compute.
    """
    assert_ours(actual)
    actual, expected = jax.tree.leaves(actual), jax.tree.leaves(expected)
    dtypes = dtype if isinstance(dtype, list) else [dtype] * len(expected)
    for a, e, wanted in zip(actual, expected, dtypes, strict=True):
        name = jnp.dtype(wanted or e.dtype).name
        if wanted is None and not isinstance(e, jax.Array):
            name = {"float64": "float32", "complex128": "complex64", "int64": "int32"}.get(
                name, name
            )
        assert (a.shape, a.dtype.name) == (np.shape(e), name)
        e, relative = widen(e), tolerance or TOLERANCE.get(name, 0)
        assert np.isfinite(e).all(), "a NaN or an infinity would match anything"
        np.testing.assert_allclose(widen(a), e, rtol=0, atol=relative * np.abs(e).max(initial=0))


def assert_same_bits(actual, expected, where=True):
    assert_ours(actual)
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    where, bits = np.broadcast_to(where, actual.shape), f"u{actual.itemsize}"
    np.testing.assert_array_equal(actual.view(bits)[where], expected.view(bits)[where])


def with_gradients(f, repeatable=False):
    """`(*operands, cotangent) -> (result, *gradients)`, as one program.

    Unless it must be `repeatable`, a GPU may add the same terms in another order on each call.
    """

    def step(*arrays):
        result, pull_back = jax.vjp(f, *arrays[:-1])
        return result, *pull_back(arrays[-1])

    options = {"xla_gpu_exclude_nondeterministic_ops": True} if repeatable else None
    return jax.jit(step, compiler_options=options)


@contextlib.contextmanager
def planned_for(platform, needed=True):
    """Programs get that platform's plans, which are ordinary JAX code that any device can run.

    Call only newly jitted functions inside: JAX's caches do not know of the change. Unless
    `needed` is false, it is a fault if no program asks for a plan.
    """
    target = mock.Mock(side_effect=lambda _, *rest, **more: Target(platform, *rest, **more))
    with mock.patch("jaxconv._primitive.compiling.Target", target):
        yield
    assert target.called or not needed


@contextlib.contextmanager
def budget(size):
    """Programs are cut into slices whose temporaries take `size` bytes."""
    jax.clear_caches()
    with (
        mock.patch("jaxconv._arrays.slices.budget", lambda *_: size),
        mock.patch("jaxconv._planner.arrange.budget", lambda *_: size),
    ):
        yield
    jax.clear_caches()


@contextlib.contextmanager
def compilations():
    """Yields a list that gains an entry for each program that XLA compiles."""
    found = []

    def note(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            found.append(details)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield found
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


def shaped(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def compiled_text(f, *args):
    return jax.jit(f).lower(*args).compile().as_text()


def has_xla_convolution(f, *args):
    return "stablehlo.convolution" in jax.jit(f).lower(*args).as_text()


def calls_onednn(f, *args):
    return "__onednn" in jax.jit(lambda *a: f(*a)).lower(*args).as_text()


# The sign that `swap` has reached a layer is that no XLA convolution is left. "auto" may pick one.
swap = functools.partial(jaxconv.swap, algorithm="im2col")


def cpu_mesh(sizes, axis_type=jax.sharding.AxisType.Explicit):
    types = (axis_type,) * len(sizes)
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), types, devices=jax.devices("cpu"))
