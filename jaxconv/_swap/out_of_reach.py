"""Warnings where `swap` can tell that a model will run as it did before."""

import inspect
import warnings
from typing import Any

import jax

from jaxconv._primitive import lowering_table


def check_callable(fn: Any) -> None:
    if isinstance(fn, jax.stages.Compiled):
        _warn("an executable that is compiled already", "before you compile it")
    model = fn.__self__ if inspect.ismethod(fn) and fn.__name__ == "call" else None
    if any(getattr(model, f"{step}_function", None) for step in ("train", "test", "predict")):
        _warn("what Keras has compiled for fit, evaluate or predict", "instead")


def check_arguments(leaves: list[Any]) -> None:
    if any(type(leaf).__name__ == "KerasTensor" for leaf in leaves):
        _warn("the new model that Keras builds from this call", "instead")


def _warn(what: str, when: str) -> None:
    if not lowering_table.current():
        message = f"jaxconv.swap has no effect on {what}. Call jaxconv.install() {when}."
        warnings.warn(message, stacklevel=4)
