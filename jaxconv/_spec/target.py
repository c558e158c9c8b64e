"""What a program is lowered for."""

import dataclasses

from jaxconv._spec.sizes import MIB

PLATFORMS = ("cpu", "gpu", "tpu")


@dataclasses.dataclass(frozen=True)
class Target:
    """Made once, when a program is lowered. Code asks it for a property, not for its platform."""

    platform: str  # One of `PLATFORMS`, or "other".
    device_kind: str | None = None  # Unknown where the program is for another machine.
    devices: int = 1  # Over how many XLA may spread an array. Inside `shard_map` that is one.
    split_images: bool = False  # Whether an operand's type says that a spatial axis is split.
    # How many parts of the batch, and how many problems made by `vmap`, run side by side.
    shards: int = 1
    lanes: int = 1

    @property
    def workspace(self) -> tuple[int, int]:
        """The default size of a block of columns, in bytes: the least to aim for, and the most."""
        if self.cheap_loops:
            # Columns should stay in cache, and a buffer past 32 MB is page-faulted on every call.
            return 4 * MIB, 8 * MIB
        return 1024 * MIB, 1024 * MIB  # Split only to save memory.

    @property
    def copies_per_device(self) -> int:
        """How many copies of a computation share one device's memory."""
        return max(self.shards * self.lanes // self.devices, 1)

    @property
    def cheap_loops(self) -> bool:
        """Whether a step of a loop or a branch costs little. On an accelerator it is a launch."""
        return self.platform == "cpu"

    @property
    def runs_in_turn(self) -> bool:
        """Whether any axis may be looped over. One that is split over devices must not be."""
        return self.cheap_loops and self.devices == 1

    @property
    def vectorizes_rows(self) -> bool:
        """Whether a copy is fast only as a loop of its own over long, contiguous rows."""
        return self.platform == "cpu"

    @property
    def fuses_slices(self) -> bool:
        """Whether many slices and pads of an array cost less than a gather, which needs indices."""
        return self.platform != "cpu"

    @property
    def pools_fast(self) -> bool:
        """Whether `reduce_window` and its transpose are fast for any window."""
        return self.platform != "cpu"

    @property
    def calls_cudnn(self) -> bool:
        """Whether XLA's convolution is a call to a library, which takes only some of them."""
        return self.platform == "gpu"

    @property
    def has_matrix_units(self) -> bool:
        """Whether dot algorithms mean something, and narrow floats are summed wide unasked."""
        return self.platform != "cpu"
