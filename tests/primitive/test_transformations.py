"""JAX's transformations give what they give on lax."""

import re

import chex
import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxconv
from jaxconv._lowerings.registry import LOWERINGS
from tests.helpers import assert_close, compiled_text, random, shaped
from tests.layers import LAYERS, layer


def loss(f):
    return lambda x, w: jnp.sin(f(x, w)).sum()


def grads(f):
    return jax.grad(loss(f), (0, 1))


def derivative(f):
    """A scalar function of both gradients, so that it can be differentiated again."""
    return lambda x, w: sum(jnp.sin(g / 8).sum() for g in jax.grad(f, (0, 1))(x, w))


def stack(a, axis=0):
    return jnp.stack([a, jnp.cos(a), a * a], axis)


def scanned(f):
    def run(x, w):
        return lax.scan(lambda w, x: (w * 0.9, f(x, w)), w, stack(x))[1]

    return run


def over(f, x_axis, w_axis):
    def run(x, w):
        arrays = (a if axis is None else stack(a, axis) for a, axis in [(x, x_axis), (w, w_axis)])
        return jax.vmap(f, (x_axis, w_axis))(*arrays)

    return run


REVERSE = {
    "second order": lambda f: jax.grad(derivative(loss(f)), (0, 1)),
    "third order": lambda f: jax.grad(derivative(derivative(loss(f))), (0, 1)),
    "hessian": lambda f: jax.hessian(loss(f), (0, 1)),
    "grad of vmap over inputs": lambda f: grads(over(f, 2, None)),
    "grad of vmap over kernels": lambda f: grads(over(f, None, 1)),
    "grad of vmap over both": lambda f: grads(over(over(f, None, 0), 1, 2)),
    "vmap of grad over inputs": lambda f: over(grads(f), 0, None),
    "vmap of grad over kernels": lambda f: over(grads(f), None, 0),
    "checkpoint": lambda f: grads(jax.checkpoint(f)),
    "scan": lambda f: grads(scanned(f)),
    "vmap of scan": lambda f: over(grads(scanned(f)), 0, None),
}
FORWARD = {
    "jvp": lambda f: lambda x, w: jax.jvp(f, (x, w), (jnp.cos(x), jnp.cos(w))),
    "jvp of grad": lambda f: lambda x, w: jax.jvp(grads(f), (x, w), (jnp.cos(x), jnp.cos(w))),
    "transpose in x": lambda f: lambda x, w: jax.linear_transpose(lambda x: f(x, w), x)(f(x, w)),
    "transpose in w": lambda f: lambda x, w: jax.linear_transpose(lambda w: f(x, w), w)(f(x, w)),
}


def compare(rng, transform, algorithm):
    ours, theirs, shapes = layer(algorithm, workspace=2000)
    x, w = random(rng, shapes[0], "float64"), random(rng, shapes[1], "float64") / 3
    assert_close(jax.jit(transform(ours))(x, w), jax.jit(transform(theirs))(x, w), 1e-10)


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", REVERSE)
def test_reverse_mode(rng, x64, name):
    compare(rng, REVERSE[name], "reshape" if name == "third order" else "im2col")


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", FORWARD)
def test_forward_mode(rng, x64, name):
    compare(rng, FORWARD[name], "im2col")


@pytest.mark.sample(1)
@pytest.mark.parametrize("algorithm", LOWERINGS)
def test_every_lowering_under_vmap_and_grad(rng, x64, algorithm):
    assert algorithm in LAYERS
    compare(rng, lambda f: over(grads(jax.checkpoint(f)), 0, 0), algorithm)


@pytest.mark.sample(2)
@pytest.mark.parametrize("name", ["second order", "vmap of grad over inputs", "jvp"])
def test_patches(rng, x64, name):
    options = {"kernel_size": (2, 3), "stride": (1, 2)}

    def by_lax(x):
        return lax.conv_general_dilated_patches(x, (2, 3), (1, 2), "VALID")

    def theirs(x, w):
        return jax.linear_transpose(by_lax, x)(jnp.tanh(by_lax(x) * w))[0]

    def ours(x, w):
        columns = jaxconv.im2col(x, layout="channels_first", **options)
        return jaxconv.col2im(jnp.tanh(columns * w), (4, 7), layout="channels_first", **options)

    x, w = random(rng, (2, 2, 4, 7), "float64"), random(rng, (3,), "float64")
    transform = (REVERSE | FORWARD)[name]
    assert_close(jax.jit(transform(ours))(x, w), jax.jit(transform(theirs))(x, w), 1e-10)


@pytest.mark.parametrize("wanted", [(0,), (1,), (0, 1)])
def test_backward_reads_and_computes_only_what_is_asked_for(wanted):
    operands = shaped(2, 9, 4), shaped(3, 4, 5)

    def backward(x, w, dy):
        def f(*some):
            arrays = dict(enumerate((x, w))) | dict(zip(wanted, some))
            return jaxconv.conv(*arrays.values(), algorithm="im2col")

        return jax.vjp(f, *((x, w)[i] for i in wanted))[1](dy)

    text = compiled_text(backward, *operands, shaped(2, 7, 5))
    assert text.count(" dot(") == len(wanted)
    inputs = re.search(r"entry_computation_layout=\{\((.*)\)->", text)[1]
    assert ("[2,9,4]" in inputs, "[3,4,5]" in inputs) == (1 in wanted, 0 in wanted)


def test_backward_saves_the_operands_and_no_columns():
    x, w = jnp.ones((2, 9, 4)), jnp.ones((3, 4, 5))
    assert {a.shape for a in jax.tree.leaves(jax.vjp(jaxconv.conv, x, w)[1])} == {x.shape, w.shape}
    assert jax.tree.leaves(jax.vjp(lambda x: jaxconv.im2col(x, (3,)), x)[1]) == []


def test_a_frozen_kernel_under_scan_saves_no_inputs():
    def loss(x, w):
        return lax.scan(lambda x, _: (jaxconv.conv(x, w, padding=1), None), x, length=13)[0].sum()

    assert "f32[13," not in compiled_text(jax.grad(loss), shaped(2, 9, 4), shaped(3, 4, 4))


def test_an_unused_result_adds_nothing_to_a_gradient():
    x, w = jnp.full((1, 5, 1), jnp.nan), jnp.ones((2, 1, 1))
    stop = jax.custom_vjp(lambda y: y)
    stop.defvjp(lambda y: (y, None), lambda *_: (None,))
    assert (jax.grad(lambda w: stop(jaxconv.conv(x, w)).sum() + w.sum())(w) == 1).all()


@pytest.mark.parametrize("algorithm", ["auto", *LOWERINGS])
def test_no_scatter_and_no_unplanned_convolution(algorithm):
    f, _, shapes = layer(algorithm, workspace=2000, padding_mode="reflect")
    text = (
        jax.jit(jax.value_and_grad(loss(f), (0, 1))).lower(*(shaped(*s) for s in shapes)).as_text()
    )
    assert "scatter" not in text
    steps = jaxconv.explain(*(shaped(*s) for s in shapes), **f.keywords).steps
    assert text.count("stablehlo.convolution") == sum(step.lowering == "xla" for step in steps)


@pytest.mark.sample(1)
@pytest.mark.parametrize("algorithm", ["auto", "autotune", *LOWERINGS])
def test_export_for_accelerators_with_a_symbolic_batch(rng, algorithm):
    ours, theirs, (x, w) = layer(algorithm, workspace=2000)
    (batch,) = jax.export.symbolic_shape("batch")
    export = jax.export.export(jax.jit(grads(ours)), platforms=["cpu", "cuda", "tpu"])
    assert export(shaped(*x), shaped(*w)).platforms == ("cpu", "cuda", "tpu")
    exported = export(shaped(batch, *x[1:]), shaped(*w))
    x, w = random(rng, (5, *x[1:])), random(rng, w) / 3
    assert_close(exported.call(x, w), jax.jit(grads(theirs))(x, w))


def test_symbolic_spatial_size_is_refused():
    x = shaped(*jax.export.symbolic_shape("2, n, 4"))
    with pytest.raises(TypeError, match="only batch axes may be symbolic"):
        jax.eval_shape(jaxconv.conv, x, shaped(3, 4, 4))


def test_repeated_eager_calls_do_not_trace_again(rng):
    x, w = jnp.asarray(random(rng, (2, 9, 4))), jnp.asarray(random(rng, (3, 4, 5)))

    def calls():
        y = jaxconv.conv(x, w, stride=[2], padding="same")
        columns = jaxconv.im2col(x, [3], padding=1, fill_value=float("nan"))
        return (
            jaxconv.conv_transpose(y, w, stride=[2], padding="same"),
            jaxconv.conv_kernel_grad(x, y, [3], stride=[2], padding="same"),
            jaxconv.col2im(columns, [9], [3], padding=1),
        )

    expected = calls()
    with jax.no_tracing():
        actual = calls()
    chex.assert_trees_all_equal(actual, expected)


def test_without_jit(rng):
    ours, theirs, shapes = layer("auto")
    x, w = (random(rng, shape) / 3 for shape in shapes)
    with jax.disable_jit():
        actual = grads(ours)(x, w)
    assert_close(actual, grads(theirs)(x, w))
