"""Whether a program may call oneDNN, which is private to XLA and ends the process on a refusal."""

import contextlib
import functools
import os
import platform
import re
import subprocess
import sys
import tempfile
import threading
from typing import NamedTuple

import jaxlib.version

from jaxconv._planner.stored_timings import cache_folder
from jaxconv._spec import Target

_TIME_LIMIT = 30  # seconds for the check

_PREFIXES = ("ONEDNN_", "DNNL_")  # of oneDNN's environment variables
_INSTRUCTIONS = ("MAX_CPU_ISA", "CPU_ISA_HINTS")  # The settings that make it run other code.
_CACHE_CAPACITY = 1024  # oneDNN's default


class Verdict(NamedTuple):
    fault: str | None  # Why the call must not be made, if so.
    can_store: bool = False  # Whether jaxlib can serialise a program that makes it.


# The builds of jaxlib for x86-64 Linux that CI tests, by version and commit. Each has the
# instructions that its fast float32 convolution and matrix product need, and then `can_store`.
# Without AVX-512, the matrix product of 0.10.2 corrupts the heap.
TESTED = {
    ("0.10.2", "990e6a0b84138346e6a38785412f36356e0e5dc3"): ("avx2", "avx512bw", False),
    ("0.12.2", "bf35a677e6f51fbe7f7355c20dc35f86859a493c"): ("avx2", "avx2", True),
}

NO_FAST_CODE = "it has no fast code for this processor"


def refusal(call: str, target: Target) -> str | None:
    """Why a program for `target` must not make `call`, one of `Target.onednn`, if so."""
    if os.environ.get("JAXCONV_ONEDNN") == "0":
        return "JAXCONV_ONEDNN is 0"
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return "the processor is not x86-64"
    if target.exported:
        return "the program is for export"
    if target.devices > 1:
        return "XLA would gather a split batch, unless the call is inside shard_map"
    for name, value in _variables("DEFAULT_FPMATH_MODE").items():
        if value.lower() != "strict":
            return f"{name} would let it round the operands"
    # XLA queues the packing of a kernel, and leaves oneDNN's cache as the only owner of its code.
    for name, value in _variables("PRIMITIVE_CACHE_CAPACITY").items():
        if not re.fullmatch("[0-9]{4,9}", value) or int(value) < _CACHE_CAPACITY:
            return f"{name} under {_CACHE_CAPACITY} would let it free code that is yet to run"
    verdict = _verdict(call)
    if cache_folder() and not verdict.fault and not verdict.can_store:
        return "this jaxlib cannot store the call in the compilation cache"
    return verdict.fault


def _variables(*settings: str) -> dict[str, str]:
    """Those of oneDNN's `settings` that the environment holds, under either of their names."""
    names = (prefix + setting for prefix in _PREFIXES for setting in settings)
    return {name: os.environ[name] for name in names if os.environ.get(name)}


def build() -> tuple[str, str]:
    """Which jaxlib this is. A distribution's build of the same version may lack oneDNN."""
    return jaxlib.version.__version__, getattr(jaxlib.version, "_git_hash", "")


_lock = threading.Lock()


def _verdict(call: str) -> Verdict:
    if verdict := listed(call):
        return verdict
    with _lock:
        return checked(call)


def listed(call: str) -> Verdict | None:
    """The verdict on a tested build, if oneDNN may use all of the processor's instructions."""
    *needs, can_store = TESTED.get(build(), [False])
    flag = dict(zip(("float32", "matmul"), needs)).get(call)
    if not flag or _variables(*_INSTRUCTIONS) or not _cpu_flags():
        return None
    return Verdict(None if flag in _cpu_flags() else NO_FAST_CODE, bool(can_store))


@functools.cache
def _cpu_flags() -> list[str]:
    """The processor's instructions. Only Linux lists them."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        return next((line.split() for line in lines if line.startswith("flags")), [])
    return []


@functools.cache
def checked(call: str) -> Verdict:
    """Runs `onednn_check` in a child process, which may die in our place."""
    if getattr(sys, "frozen", False):  # There `sys.executable` would start the application again.
        return Verdict("a frozen application cannot start its check")
    # The user's flags could give the child more devices, or have it write dumps and profiles.
    settings = ("JAX_", "XLA_", "TF_", *_PREFIXES)
    env = {name: value for name, value in os.environ.items() if not name.startswith(settings)}
    env |= _variables(*_INSTRUCTIONS)
    env |= {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": "", "ONEDNN_VERBOSE": "1"}
    env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    if call == "matmul":  # Its slow code would hang with more than one thread.
        env["NPROC"] = env["PJRT_NPROC"] = "1"
    try:
        with tempfile.TemporaryDirectory() as scratch:  # A core dump goes with it.
            output = subprocess.run(
                [sys.executable, "-m", f"{__package__}.onednn_check", call],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                cwd=scratch,
                env=env,
                timeout=_TIME_LIMIT,
                check=False,
            ).stdout
    except subprocess.TimeoutExpired:
        return Verdict(f"its check took over {_TIME_LIMIT} seconds")
    except (OSError, TypeError):  # An embedded Python may have no executable.
        return Verdict("its check could not start")
    if b"check: agrees" not in output:
        differs = b"check: differs" in output
        return Verdict("it differs from NumPy here" if differs else "its check did not finish")
    # oneDNN logs which code it ran. The fastest is "brg", and "ref" and "gemm" are fallbacks.
    ran = b" ".join(re.findall(rb",(?:convolution|matmul),([^,]*),", output))
    if ran and (b"brg" not in ran or re.search(rb"ref|gemm:jit", ran)):
        return Verdict(NO_FAST_CODE)
    return Verdict(None, b"check: stores" in output)
