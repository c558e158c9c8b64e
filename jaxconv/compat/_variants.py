"""Drop-ins that share a signature and a body, such as `conv1d`, `conv2d` and `conv3d`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

Rest = ParamSpec("Rest")
Result = TypeVar("Result")


def variant(
    f: Callable[Concatenate[Any, Rest], Result], first: Any, original: str
) -> Callable[Rest, Result]:
    """`f` with `first` as its first argument, named after the function `original`."""

    def function(*args: Rest.args, **kwargs: Rest.kwargs) -> Result:
        return f(first, *args, **kwargs)

    function.__name__ = function.__qualname__ = original.split(".")[-1]
    function.__doc__ = f"`{original}`. {f.__doc__}"
    function.__module__ = f"jaxconv.compat.{original.removeprefix('scipy.').split('.')[0]}"
    vars(function)["__signature__"] = inspect.signature(functools.partial(f, first))
    return function


def by_rank(f: Callable[Concatenate[int, Rest], Result]) -> list[Callable[Rest, Result]]:
    """From `conv(rank, ...)`, PyTorch's functions `conv1d`, `conv2d` and `conv3d`."""
    return [variant(f, n, f"torch.nn.functional.{f.__name__.lstrip('_')}{n}d") for n in (1, 2, 3)]
