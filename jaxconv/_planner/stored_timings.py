"""Keeps what "autotune" measured beside JAX's persistent compilation cache, where that is on."""

import contextlib
import hashlib
import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jaxlib.version

from jaxconv._planner.plan import Plan
from jaxconv._spec.version import __version__


def cache_folder() -> str | None:
    """Where JAX's persistent compilation cache is, if it is on."""
    config: Any = jax.config
    return config.jax_compilation_cache_dir if config.jax_enable_compilation_cache else None


def locate(plans: Sequence[Plan], device: Any) -> Path | None:
    """The file for the timings of these plans. None if the cache is off, or in a bucket."""
    folder = cache_folder()
    if not folder or "://" in str(folder):
        return None
    versions = [__version__, jax.__version__, jaxlib.version.__version__]
    hardware = [device.device_kind, device.client.platform_version]
    if device.platform == "cpu":  # Every CPU reports the same kind.
        hardware.append(os.cpu_count())
    key = repr([versions, hardware, plans[0].task, [plan.lowering for plan in plans]])
    return Path(folder, "jaxconv", f"{hashlib.sha256(key.encode()).hexdigest()}.json")


def read(path: Path, plans: Sequence[Plan]) -> dict[str, float] | None:
    """The stored seconds, or None if the file is missing or damaged."""
    try:
        seconds = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    known = isinstance(seconds, dict) and seconds.keys() <= {plan.lowering for plan in plans}
    sound = known and all(isinstance(s, float) and 0 < s < math.inf for s in seconds.values())
    return seconds if sound and seconds else None


def write(path: Path, seconds: dict[str, float]) -> None:
    """A folder that is read-only is no error. A reader that meets half a file measures again."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(seconds))
