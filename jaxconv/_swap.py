"""`swap`: a function's jaxpr, evaluated with jaxconv in place of XLA's convolution."""

import functools
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax.extend import core, linear_util, source_info_util

from jaxconv._describe import parse_workspace
from jaxconv._plan import parse_algorithm
from jaxconv.compat.lax import conv_general_dilated

_Args = ParamSpec("_Args")
_Result = TypeVar("_Result")

# Primitives that run their inner jaxprs as ordinary JAX code.
_TRANSPARENT = {
    *("jit", "closed_call", "scan", "while", "cond", "checkpoint", "remat2"),
    *("custom_jvp_call", "custom_vjp_call", "custom_linear_solve"),
}
_CONVOLUTION = core.primitives.conv_general_dilated_p


def swap(
    fn: Callable[_Args, _Result], *, algorithm: str = "auto", workspace: int | None = None
) -> Callable[_Args, _Result]:
    """Returns `fn` with every XLA convolution in it computed by jaxconv.

    >>> import jax, jax.numpy as jnp, jaxconv
    >>> def model(kernel, x):
    ...     return jax.nn.relu(jax.lax.conv(x, kernel, (1, 1), "SAME")).sum()
    >>> step = jax.jit(jax.grad(jaxconv.swap(model)))
    >>> step(jnp.ones((8, 3, 3, 3)), jnp.ones((2, 3, 16, 16))).shape
    (8, 3, 3, 3)

    It reaches inside `jit`, `scan`, `cond`, `while_loop`, `checkpoint`, `shard_map` and custom
    derivative rules. A convolution that it cannot reach runs as before, and a warning names it.

    `fn` is traced on every call, so it must be traceable, and is fastest under `jax.jit`. Arrays
    in the arguments and the result are traced; other leaves pass through. Updates to Flax NNX
    variables in the arguments, such as batch statistics, are kept.

    Args:
        fn: A function, or a callable model.
        algorithm: As for `conv`.
        workspace: As for `conv`.
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable, got {type(fn).__name__}.")
    rewriter = _Rewriter(parse_algorithm(algorithm), parse_workspace(workspace))
    return functools.wraps(fn, updated=())(functools.partial(rewriter.call, fn))


class _Rewriter:
    def __init__(self, algorithm: str, workspace: int | None) -> None:
        self.options: dict[str, Any] = {"algorithm": algorithm, "workspace": workspace}
        # JAX caches compilation by a jaxpr's identity, so each must be rewritten only once.
        self.rewritten: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self.warned: set[str] = set()

    def call(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        arrays, rebuild_inputs = _take_arrays((fn, args, kwargs))
        rebuild_outputs: Any = None

        def flat(*tracers: Any) -> list[Any]:
            nonlocal rebuild_outputs
            inputs = rebuild_inputs(tracers)
            variables = _variables(inputs)
            before = [jax.tree.leaves(variable) for variable in variables]
            result = inputs[0](*inputs[1], **inputs[2])
            updates = {
                i: variable.get_value()
                for i, variable in enumerate(variables)
                if any(a is not b for a, b in zip(jax.tree.leaves(variable), before[i]))
            }
            outputs, rebuild_outputs = _take_arrays((result, updates))
            return outputs

        jaxpr = self.rewrite(jax.make_jaxpr(flat)(*arrays))
        result, updates = rebuild_outputs(core.jaxpr_as_fun(jaxpr)(*arrays))
        variables = _variables((fn, args, kwargs))
        for i, value in updates.items():
            variables[i].set_value(value)
        return result

    def rewrite(self, value: Any) -> Any:
        """`value` with each jaxpr in it rewritten."""
        if isinstance(value, tuple) and any(map(_is_jaxpr, value)):
            return getattr(value, "_make", tuple)(map(self.rewrite, value))
        if not _is_jaxpr(value):
            return value
        if value not in self.rewritten:
            if isinstance(value, core.Jaxpr):
                self.rewritten[value] = value.replace(eqns=list(map(self._equation, value.eqns)))
            else:
                self.rewritten[value] = value.replace(jaxpr=self.rewrite(value.jaxpr))
        return self.rewritten[value]

    def _equation(self, eqn: core.JaxprEqn) -> core.JaxprEqn:
        if eqn.primitive is _CONVOLUTION:
            return self._convolution(eqn)
        if eqn.primitive.name == "shard_map":
            return self._shard_map(eqn)
        if eqn.primitive.name in _TRANSPARENT:
            return eqn.replace(params={k: self._parameter(k, v) for k, v in eqn.params.items()})
        for hidden in _convolutions(eqn):
            self._warn(hidden, f"it is inside {eqn.primitive.name}")
        return eqn

    def _shard_map(self, eqn: core.JaxprEqn) -> core.JaxprEqn:
        """Replacements are traced inside a like `shard_map`, which gives them its types."""
        params = dict(eqn.params)
        inside = jax.shard_map(
            lambda: params.update(jaxpr=self.rewrite(params["jaxpr"])),
            mesh=params["mesh"],
            in_specs=(),
            out_specs=None,
            axis_names=params["newly_manual_axes"],
            check_vma=params["check_vma"],
        )
        with eqn.ctx.manager:
            jax.make_jaxpr(inside)()
        return eqn.replace(params=params)

    def _parameter(self, name: str, value: Any) -> Any:
        # Custom derivative rules are traced only when needed, so they are rewritten then.
        if name in ("jvp_jaxpr_fun", "fwd_jaxpr_thunk"):
            return linear_util.wrap_init(
                lambda *args: self.rewrite(value.call_wrapped(*args)), debug_info=value.debug_info
            )
        if name == "bwd":
            rule = functools.partial(self.call, value.call_wrapped)
            return linear_util.wrap_init(rule, debug_info=value.debug_info)
        return self.rewrite(value)

    def _convolution(self, eqn: core.JaxprEqn) -> core.JaxprEqn:
        sharding = eqn.outvars[0].aval.sharding  # type: ignore[attr-defined]
        params = eqn.params | {"out_sharding": sharding if sharding.mesh.explicit_axes else None}
        ours = jax.jit(_replacement, static_argnums=0)
        try:
            with eqn.ctx.manager:
                traced = jax.make_jaxpr(ours, static_argnums=0)
                (call,) = traced(
                    tuple((params | self.options).items()), *(v.aval for v in eqn.invars)
                ).eqns
        except (TypeError, ValueError) as error:
            self._warn(eqn, str(error).splitlines()[0].rstrip("."))
            return eqn
        return eqn.replace(primitive=call.primitive, params=call.params)

    def _warn(self, eqn: core.JaxprEqn, reason: str) -> None:
        operands = " and ".join(v.aval.str_short() for v in eqn.invars)
        where = source_info_util.summarize(eqn.source_info)
        message = f"jaxconv.swap left the convolution of {operands} at {where} to XLA: {reason}."
        if message not in self.warned:
            self.warned.add(message)
            warnings.warn(message, stacklevel=2)


def _replacement(options: tuple[tuple[str, Any], ...], lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    return conv_general_dilated(lhs, rhs, **dict(options))


def _is_jaxpr(value: Any) -> bool:
    """Open or closed."""
    return isinstance(getattr(value, "jaxpr", value), core.Jaxpr)


def _convolutions(eqn: core.JaxprEqn) -> Iterator[core.JaxprEqn]:
    exported = eqn.params.get("exported")
    if eqn.primitive is _CONVOLUTION or (
        exported and "stablehlo.convolution" in exported.mlir_module()
    ):
        yield eqn
    for jaxpr in core.jaxprs_in_params(eqn.params):
        for inner in jaxpr.eqns:
            yield from _convolutions(inner)


def _take_arrays(tree: Any) -> tuple[list[Any], Callable[[Any], Any]]:
    """The arrays in `tree`, and a function that puts others in their place."""
    leaves, structure = jax.tree.flatten(tree)
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array | np.ndarray)]

    def rebuild(arrays: Any) -> Any:
        new = dict(zip(places, arrays))
        return jax.tree.unflatten(structure, [new.get(i, leaf) for i, leaf in enumerate(leaves)])

    return [leaves[i] for i in places], rebuild


def _variables(tree: Any) -> list[Any]:
    """The mutable boxes in `tree`, which is how Flax NNX holds state."""

    def is_variable(node: Any) -> bool:
        return hasattr(type(node), "get_value") and hasattr(type(node), "set_value")

    return list(filter(is_variable, jax.tree.leaves(tree, is_variable)))
