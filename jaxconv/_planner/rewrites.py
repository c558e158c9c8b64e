"""Each rewrite turns a task into another, and computes the first by means of the second."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxconv._arrays import kernels, padding
from jaxconv._arrays.blocks import Block
from jaxconv._arrays.gather import gather_windows
from jaxconv._arrays.loops import branch, materialize
from jaxconv._arrays.schedule import Counts, fit, wide_bytes, workspace
from jaxconv._spec import USUAL, Op, Task

Compute = Callable[..., Array]


@dataclasses.dataclass(frozen=True)
class Rewrite:
    """`run(compute, *operands)` computes the task `outer`, where `compute` computes `inner`."""

    name: str  # What `explain` calls it.
    outer: Task
    inner: Task
    run: Compute = dataclasses.field(compare=False, repr=False)
    copies: int = 0  # The bytes that it holds.
    # The work that it adds. A rewrite that every lowering needs changes no choice, and counts none.
    counts: Counts = dataclasses.field(default_factory=dict, compare=False)
    repeats: int = 1  # How often `inner` is computed.


def reorder_kernel(p: Task) -> Rewrite:
    """The kernel is copied into the usual form, or its gradient out of it."""
    rank, form, moved = p.geometry.rank, p.kernel_form, kernels.moved_weights(p)

    def run(compute: Compute, a: Array, b: Array, *rest: Array) -> Array:
        if p.op is Op.KERNEL_GRAD:
            return kernels.converted(compute(a, b, *rest), rank, USUAL, form)
        return compute(a, kernels.converted(b, rank, form), *rest)

    inner, copies = p.replace(kernel_form=USUAL), p.nbytes("kernel") * bool(moved)
    return Rewrite("kernel reordered", p, inner, run, copies, {"mirrored_weight": moved})


def extend(p: Task) -> Rewrite:
    """Padding other than zeros is added before the lowering, or summed back after it."""
    g, inner = p.geometry, p.replace(geometry=p.geometry.extended())
    inner = inner.as_summand() if p.result_role == "x" else inner

    def run(compute: Compute, a: Array, *rest: Array) -> Array:
        if p.result_role == "x":
            return padding.extend_transpose(compute(a, *rest), g)
        return compute(padding.extend(a, g), *rest)

    # Each axis makes a copy, of which two live at once. XLA joins 16-bit floats as float32.
    count = min(sum(a.extended() != a for a in g.axes), 2)
    copies = count * max(inner.nbytes("x"), 4 * inner.elements("x"))
    return Rewrite("padding mode", p, inner, run, copies)


def skip_padding(p: Task) -> Rewrite:
    """Keeps an infinite weight from meeting zero padding, with which it would make a NaN.

    The rare kernel that is not finite takes a slow loop, which leaves those products out.
    """
    g = p.geometry

    def slowly(x: Array, kernel: Array) -> Array:
        weights = kernel.reshape(g.taps, -1, p.groups, p.group_features).swapaxes(1, 2)
        ones = jnp.ones((p.batch, *g.size, 1), bool)

        def sums(block: Block) -> Array:
            columns = materialize(lambda: gather_windows(x, g, block), p.target)
            columns = columns.reshape(-1, g.taps, p.groups, p.group_channels, 1)
            inside = gather_windows(ones, g, block).reshape(-1, g.taps, 1, 1, 1)
            products = columns.astype(p.accumulator) * weights[None].astype(p.accumulator)
            return jnp.where(inside, products, 0).sum((1, 3))

        blocks = fit(p, g.out, wide_bytes(p, "kernel"), workspace(p)).blocks
        return blocks.map(sums, (p.features,), p.dtype)

    def run(compute: Compute, x: Array, kernel: Array) -> Array:
        return branch(jnp.isfinite(kernel).all(), compute, slowly, p.target, x, kernel)

    return Rewrite("padding skipped", p, p.replace(skips_padding=False), run)


def drop_taps(p: Task) -> Rewrite:
    """Taps that read only padding are left out, as under a dilation wider than the image."""
    dead = [(a.live_taps.start, a.kernel - a.live_taps.stop) for a in p.geometry.axes]

    def run(compute: Compute, a: Array, b: Array, *rest: Array) -> Array:
        if p.op is Op.KERNEL_GRAD:
            return padding.pad_zeros(compute(a, b, *rest), dead, 0)
        return compute(a, padding.crop(b, dead, 0), *rest)

    inner = p.replace(geometry=p.geometry.map(lambda a: a.with_taps(a.live_taps)))
    return Rewrite("live taps", p, inner, run, inner.nbytes("kernel"))


def mirror(p: Task) -> Rewrite:
    """The forward pass and the input gradient are each other's mirror image."""

    def run(compute: Compute, image: Array, kernel: Array) -> Array:
        return compute(image, kernels.mirrored(kernel, p))

    moved = kernels.mirrored_weights(p)
    copies = p.nbytes("kernel") * bool(moved)
    return Rewrite("mirrored", p, p.mirrored(), run, copies, {"mirrored_weight": moved})


def mirror_kernel_grad(p: Task, direct: Compute) -> Rewrite:
    """The kernel gradient from windows of `dy`, where it usually comes from windows of `x`.

    Each tap then meets every pixel of `x`, and multiplies by zero those that it does not read. That
    would spread a NaN or an infinity. So if the result is not finite, it is computed again with
    such pixels zeroed, and the taps that really read one come from `direct`, the unmirrored pass.
    """

    def run(compute: Compute, x: Array, dy: Array) -> Array:
        def mirrored(x: Array) -> Array:
            return kernels.mirrored(compute(dy, x), p.mirrored())

        def again() -> Array:
            exact, finite = direct(x, dy), jnp.where(jnp.isfinite(x), x, jnp.zeros((), x.dtype))
            return jnp.where(jnp.isfinite(exact), mirrored(finite), exact)

        grad = mirrored(x)
        return lax.cond(jnp.isfinite(grad).all(), lambda: grad, again)

    copies = wide_bytes(p, "x") + 3 * p.nbytes("kernel")
    return dataclasses.replace(mirror(p), name="mirrored if finite", run=run, copies=copies)
