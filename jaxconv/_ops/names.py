"""The types of the public arguments, with the names that each option takes."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxconv._lowerings.registry import LoweringName

Operand = Array | np.ndarray
Values = ArrayLike | Sequence[Any]  # For a drop-in whose original takes lists too.
Sizes = Sequence[int] | np.ndarray
PerAxis = int | np.integer | Sizes

Algorithm = Literal["auto", "autotune"] | LoweringName
LayoutName = Literal["channels_last", "channels_first", "CHANNELS_LAST", "CHANNELS_FIRST"]
_Amount = (
    Literal["VALID", "SAME", "SAME_LOWER", "CAUSAL", "FULL"]
    | Literal["valid", "same", "same_lower", "causal", "full"]
)
Padding = _Amount | int | np.integer | Sequence[_Amount | PerAxis] | np.ndarray
_Mode = (
    Literal["zeros", "reflect", "symmetric", "replicate", "circular", "constant", "edge", "wrap"]
    | Literal["ZEROS", "REFLECT", "SYMMETRIC", "REPLICATE", "CIRCULAR", "CONSTANT", "EDGE", "WRAP"]
)
PaddingMode = _Mode | Sequence[_Mode]
