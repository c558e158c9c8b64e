"""What takes the place of one XLA convolution or pooling, and the warning where nothing can."""

import dataclasses
import functools
import itertools
import os
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array, lax
from jax.extend import core, source_info_util

from jaxconv._ops.arguments import Planning
from jaxconv._ops.general.parameters import general
from jaxconv._spec import dtypes
from jaxconv._swap import pooling

TARGETS = {lax.conv_general_dilated_p, *pooling.NAMES}

# A user knows a layer by the line that calls it, not by the line in its library.
_LIBRARIES = ("jax", "jaxconv", "flax", "equinox", "haiku", "keras", "functools", "contextlib")


class Site(NamedTuple):
    """One use of a primitive."""

    primitive: core.Primitive
    types: list[Any]
    params: dict[str, Any]
    source: source_info_util.SourceInfo
    flipped: bool = False  # Whether a convolution's kernel is still to be reversed.

    @property
    def operands(self) -> str:
        return " and ".join(aval.str_short() for aval in self.types)

    @property
    def line(self) -> str:
        """`file:line` of the innermost caller outside the libraries."""
        modules = [sys.modules[name] for name in _LIBRARIES if name in sys.modules]
        skipped = tuple(str(module.__file__).removesuffix("__init__.py") for module in modules)
        frames: list[Any] = self.source.traceback.frames if self.source.traceback else []
        # JAX's traceback stops where tracing began, so Python's own goes on from there.
        places = itertools.chain(
            ((frame.file_name, frame.line_num) for frame in frames),
            ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None)),
        )
        lines = (f"{os.path.basename(f)}:{line}" for f, line in places if not f.startswith(skipped))
        return next(lines, "unknown")

    def traced(self, replacement: Callable[..., Array]) -> core.JaxprEqn:
        """The one `jit` call that `replacement` makes."""
        with jax.disable_jit(False):
            (call,) = jax.make_jaxpr(replacement)(*self.types).eqns
        return call


@dataclasses.dataclass(frozen=True)
class Replacer:
    planning: Planning
    _warned: set[str] = dataclasses.field(default_factory=set, compare=False, repr=False)

    def replace(self, site: Site) -> Callable[..., Array] | None:
        """One `jit` call on the operands, or None if jaxconv cannot compute it."""
        if site.primitive not in pooling.NAMES:
            return self._convolution(site)
        try:
            return pooling.replacement(site.primitive, site.types, site.params)
        except (TypeError, ValueError) as error:
            self.leave(site, _reason(error))
            return None

    def _convolution(self, site: Site) -> Callable[..., Array] | None:
        result, _ = lax.conv_general_dilated_p.abstract_eval(*site.types, **site.params)
        options, how = dict(site.params), (self.planning, site.flipped)
        options["out_sharding"] = result.sharding if result.sharding.mesh.explicit_axes else None
        # lax already resolved the precision, so None must not pick up a later default.
        options["precision"] = options["precision"] or lax.Precision.DEFAULT

        def ours(lhs: Array, rhs: Array) -> Array:
            with dtypes.enabled(site.types[0].dtype, result.dtype):
                return jaxconv_convolution(tuple(options.items()), how, lhs, rhs)

        try:
            call = site.traced(ours)
        except (TypeError, ValueError) as error:
            self.leave(site, _reason(error))
            return None
        if any(eqn.primitive is lax.conv_general_dilated_p for eqn in call.params["jaxpr"].eqns):
            self.leave(site, "only batch axes may be symbolic")  # `general` handed it back.
            return None
        return ours

    def leave(self, site: Site, reason: str) -> None:
        if site.primitive in pooling.NAMES:  # A pool that is left gets no warning.
            return
        self.warn(
            f"jaxconv left the convolution of {site.operands} at {site.line} to XLA: {reason}."
        )

    def warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)


def _reason(error: Exception) -> str:
    return str(error).splitlines()[0].rstrip(".")


@functools.partial(jax.jit, static_argnums=(0, 1))
def jaxconv_convolution(params: Any, how: tuple[Planning, bool], lhs: Array, rhs: Array) -> Array:
    return general(lhs, rhs, dict(params), *how)
