"""The platform and the devices that a program is compiled for."""

import dataclasses

from jaxconv._spec.sizes import MIB

PLATFORMS = ("cpu", "gpu", "tpu")


@dataclasses.dataclass(frozen=True)
class Target:
    """What is known of the hardware once JAX compiles a program."""

    platform: str  # One of `PLATFORMS`, or "other".
    devices: int = 1  # How many devices XLA may spread an array over. Inside `shard_map`, one.
    split_images: bool = False  # Whether an operand's type splits a spatial axis over devices.
    shards: int = 1  # How many parts of the batch run side by side.
    lanes: int = 1  # How many independent problems, made by `vmap`, run side by side.
    exported: bool = False  # Whether it may be run by something other than this process's jaxlib.
    # The calls that a plan may make to oneDNN. The planner strikes out any that proves unsafe.
    onednn: tuple[str, ...] = ("float32", "bfloat16", "uint8", "matmul")

    @property
    def is_cpu(self) -> bool:
        """A CPU runs loops and branches cheaply, and gathers whole rows fast.

        On an accelerator each step of a loop is a kernel launch, and slices cost less than a gather
        because XLA fuses them into whatever reads them.
        """
        return self.platform == "cpu"

    @property
    def calls_cudnn(self) -> bool:
        """Whether XLA hands its convolutions to cuDNN, which refuses some of them."""
        return self.platform == "gpu"

    @property
    def runs_in_turn(self) -> bool:
        """Whether any axis may be looped over. A loop would all-gather an axis that is split."""
        return self.is_cpu and self.devices == 1

    @property
    def workspace(self) -> tuple[int, int]:
        """The default size of a block of columns, in bytes: the least to aim for, and the most."""
        if self.is_cpu:
            # Columns should stay in cache, and a buffer past 32 MB is page-faulted on every call.
            return 4 * MIB, 8 * MIB
        return 1024 * MIB, 1024 * MIB  # An accelerator uses blocks only to save memory.

    @property
    def copies_per_device(self) -> int:
        """How many shards and lanes share one device's memory."""
        return max(self.shards * self.lanes // self.devices, 1)
