"""The user's window options, checked and normalised into a `Geometry`."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jaxconv._spec import INDEX_LIMIT, Axis, Geometry, Shape, is_symbolic

_MODES = {name: name for name in ("zeros", "reflect", "symmetric", "replicate", "circular")}
_MODES |= {"constant": "zeros", "edge": "replicate", "wrap": "circular"}  # NumPy's names


def is_sequence(value: Any) -> bool:
    if isinstance(value, np.ndarray | jax.Array):
        return value.ndim > 0
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def integer(name: str, value: Any, least: int, limit: int = INDEX_LIMIT) -> int:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} must be static, but is traced. List it in jit's static_argnames.")
    dtype = np.dtype(getattr(value, "dtype", type(value)))
    if dtype.kind not in "iu" or is_sequence(value):
        raise TypeError(f"{name} must be an integer, got {value!r}.")
    if not least <= operator.index(value) < limit:
        raise ValueError(f"{name} must be from {least} to {limit - 1}, got {value}.")
    return operator.index(value)


def choice(name: str, value: Any, allowed: Iterable[str]) -> str:
    """The member of `allowed` that `value` names in any letter case."""
    by_lowercase = {option.lower(): option for option in allowed}
    if isinstance(value, str) and value.lower() in by_lowercase:
        return by_lowercase[value.lower()]
    error = ValueError if isinstance(value, str) else TypeError
    raise error(f"{name} must be one of {list(by_lowercase.values())}, got {value!r}.")


def each_axis(name: str, value: Any, rank: int) -> list[Any]:
    if not is_sequence(value):
        return [value] * rank
    if len(value) != rank:
        raise ValueError(f"{name} must have one entry per spatial axis ({rank}), got {value!r}.")
    return list(value)


def per_axis(name: str, value: Any, rank: int, least: int) -> Shape:
    return tuple(integer(name, entry, least) for entry in each_axis(name, value, rank))


def sizes(name: str, value: Any, rank: int | None = None, least: int = 1) -> Shape:
    """A spatial shape. It must be a sequence, since its length may be what gives the rank."""
    if not is_sequence(value):
        raise TypeError(
            f"{name} must be a sequence with one size per spatial axis, got {value!r}. "
            f"Write ({value},) for a signal or ({value}, {value}) for an image."
        )
    if len(value) == 0:
        raise ValueError(f"{name} must have at least one spatial axis, got {value!r}.")
    return per_axis(name, value, rank or len(value), least)


def _padding(value: Any, extents: Shape) -> tuple[str | Shape, ...]:
    """For each axis a `(low, high)` pair, or a name such as "SAME" that waits for the size."""
    rank = len(extents)
    two = is_sequence(value) and len(value) == 2
    if rank == 1 and two and not any(is_sequence(v) or isinstance(v, str) for v in value):
        raise ValueError(
            f"padding must have one entry per spatial axis (1), got {value!r}. "
            f"For a (low, high) pair, write [({value[0]}, {value[1]})]."
        )
    return axis_paddings(value, extents)


def axis_paddings(value: Any, extents: Shape) -> tuple[str | Shape, ...]:
    entries = each_axis("padding", value, len(extents))
    if any(is_sequence(entry) and len(entry) != 2 for entry in entries):
        raise ValueError(f"padding takes an int or a (low, high) pair per axis, got {value!r}.")
    return tuple(map(_axis_padding, entries, extents))


def _axis_padding(entry: Any, span: int) -> str | Shape:
    if not isinstance(entry, str):
        return per_axis("padding", entry, 2, 1 - INDEX_LIMIT)
    if entry.lower() in _MODES:
        raise ValueError(
            f"padding says how much to pad, but {entry!r} says with what. Write "
            f"padding='SAME', padding_mode={entry.lower()!r}."
        )
    name = choice("padding", entry, ("VALID", "SAME", "SAME_LOWER", "CAUSAL", "FULL"))
    return {"VALID": (0, 0), "FULL": (span - 1, span - 1)}.get(name, name)


class Window(NamedTuple):
    """Window options that are yet to meet an input size."""

    axes: tuple[Axis, ...]  # They have no size or padding yet.
    padding: tuple[str | Shape, ...]

    @classmethod
    def parse(
        cls, kernel_size: Any, stride: Any, padding: Any, dilation: Any, padding_mode: Any
    ) -> "Window":
        rank = len(kernel := sizes("kernel_size", kernel_size))
        names = each_axis("padding_mode", padding_mode, rank)
        modes = (_MODES[choice("padding_mode", name, _MODES)] for name in names)
        steps = per_axis("stride", stride, rank, 1), per_axis("dilation", dilation, rank, 1)
        axes = tuple(Axis(0, k, s, d, mode=mode) for k, s, d, mode in zip(kernel, *steps, modes))
        return cls(axes, _padding(padding, Geometry(axes).span))

    @property
    def rank(self) -> int:
        return len(self.axes)

    def over(self, size: Shape) -> Geometry:
        """The windows over an input of spatial shape `size`."""
        return self.place(size).check()

    def place(self, size: Shape) -> Geometry:
        """As `over`, but without checking that a window fits."""
        require_static(size)
        axes = []
        for a, n, entry in zip(self.axes, size, self.padding):
            if entry == "CAUSAL":
                entry = (a.span - 1, 0)
            elif isinstance(entry, str):
                entry = tuple(map(int, lax.padtype_to_pads([n], [a.span], [a.stride], entry)[0]))
            axes.append(a.replace(size=n, low=entry[0], high=entry[1]))
        return Geometry(tuple(axes))

    def source(self, out: Shape, output_shape: Any, output_padding: Any) -> Shape:
        """The input size of a forward convolution whose result has spatial shape `out`."""
        require_static(out)
        if 0 in out:
            raise ValueError(
                f"y needs a position on every spatial axis, but their sizes are {out}."
            )
        extra = per_axis("output_padding", output_padding, self.rank, 0)
        names = [entry for entry, e in zip(self.padding, extra) if e and isinstance(entry, str)]
        if names or (any(extra) and output_shape is not None):
            other = f"padding={names[0]!r}" if output_shape is None else "output_shape"
            raise ValueError(
                f"output_padding={output_padding!r} cannot be combined with {other}, which "
                "already fixes the size. Name the size with output_shape alone."
            )
        stride = Geometry(self.axes).stride
        if any(e >= s for e, s in zip(extra, stride)):
            raise ValueError(
                f"output_padding must be below the stride {stride}, got {output_padding!r}."
            )
        smallest, default = [], []
        for a, n, entry, e in zip(self.axes, out, self.padding, extra):
            smallest.append(a.footprint(n) - (a.span - 1 if isinstance(entry, str) else sum(entry)))
            default.append(n * a.stride if isinstance(entry, str) else smallest[-1] + e)
        if output_shape is None:
            size = tuple(default)
            if min(size) < 1:
                raise ValueError(
                    f"padding={self.padding} crops the whole result: y's spatial shape {out} "
                    f"would give {size}. Use less padding."
                )
            return size
        size = sizes("output_shape", output_shape, self.rank, least=0)
        for axis, (n, least, s) in enumerate(zip(size, smallest, stride)):
            if not least <= n < least + s:
                raise ValueError(
                    f"output_shape={size} does not fit y: the {out[axis]} positions on spatial "
                    f"axis {axis} come from sizes {least} to {least + s - 1}, not {n}."
                )
        return size


def require_static(size: Shape) -> None:
    if any(map(is_symbolic, size)):
        raise TypeError(f"only batch axes may be symbolic, but the spatial shape is {size}.")
