"""Whether the limits in this process's environment really hold, asked of the CUDA driver itself."""

import ctypes
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass, replace

from gpufence.api import names
from gpufence.errors import InputError, UnhealthyError
from gpufence.quantities import MIB, QuantityError, format_mib, parse_mps_memory_mib
from gpufence.text import quoted

MULTIPROCESSOR_COUNT = 16
_MPS_ENABLED = 133
OUT_OF_MEMORY = 2
_MARGIN_MIB = 64
# A context counts against the cap. An H100's takes up to 518 MiB, and a larger GPU's may take more.
_CONTEXT_MIB = 768
_LEAST_ALLOCATION_MIB = 2


@dataclass(frozen=True, kw_only=True)
class Report:
    """What the probe saw."""

    device: str
    mps: bool | None
    """None from a driver that cannot say."""
    multiprocessors: int
    thread_percentage: str | None
    cap_mib: int
    under_mib: int
    under_allocated: bool
    over_mib: int
    over_allocated: bool
    hard_limit_mib: int = 0
    each_process_mib: int = 0
    """Two of these are over the hard limit. 0 if that is too small to hold one beside its context."""
    first_allocated: bool = False
    second_allocated: bool = False

    @property
    def problems(self) -> list[str]:
        each, hard = format_mib(self.each_process_mib), self.hard_limit_mib
        found = {
            "MPS is not in effect, so no limit applies": self.mps is False and not hard,
            f"{names.MEMORY_VARIABLE} is not set, so there is no cap to test": not self.cap_mib,
            f"{format_mib(self.under_mib)} is under the cap, and could not be allocated": self.cap_mib
            and not self.under_allocated,
            f"{format_mib(self.over_mib)} is over the cap, and was allocated": self.over_allocated,
            f"{each} is under the hard limit, and could not be allocated": self.each_process_mib
            and not self.first_allocated,
            f"two processes together held more than the hard limit of {format_mib(hard)}": self.second_allocated,
        }
        return [problem for problem, applies in found.items() if applies]


class NoRoomForContextError(UnhealthyError):
    """CUDA ran out of memory before anything was allocated."""


class Cuda:
    """A context on the first visible GPU, until the process ends."""

    def __init__(self) -> None:
        try:
            self.library = ctypes.CDLL("libcuda.so.1")
        except OSError as error:
            raise UnhealthyError(
                "libcuda.so.1 is not here: run this where a GPU is, with compute among NVIDIA_DRIVER_CAPABILITIES"
            ) from error
        self._device, context = c_int(), c_void_p()
        self.call("cuInit", 0)
        self.call("cuDeviceGet", byref(self._device), 0)
        if not self.call("cuDevicePrimaryCtxRetain", byref(context), self._device, tolerate=OUT_OF_MEMORY):
            raise NoRoomForContextError("there is no room for a CUDA context")
        self.call("cuCtxSetCurrent", context)

    def call(self, function: str, *arguments: object, tolerate: int = 0) -> bool:
        code = getattr(self.library, function)(*arguments)
        if code not in (0, tolerate):
            name = ctypes.c_char_p()
            self.library.cuGetErrorName(code, byref(name))
            raise UnhealthyError(f"{function} failed: {(name.value or b'CUDA error').decode()} ({code})")
        return not code

    def name(self) -> str:
        self.call("cuDeviceGetName", text := ctypes.create_string_buffer(256), len(text), self._device)
        return text.value.decode()

    def attribute(self, number: int) -> int | None:
        value = c_int()
        return None if self.library.cuDeviceGetAttribute(byref(value), number, self._device) else value.value

    @contextmanager
    def holding(self, mib: int) -> Iterator[bool]:
        """Yield whether it could be allocated."""
        address = c_uint64()
        allocated = self.call("cuMemAlloc_v2", byref(address), c_size_t(mib * MIB), tolerate=OUT_OF_MEMORY)
        yield allocated
        if allocated:
            self.call("cuMemFree_v2", address)

    def can_allocate(self, mib: int) -> bool:
        with self.holding(mib) as allocated:
            return allocated


def probe() -> Report:
    try:
        cap = parse_mps_memory_mib(text) if (text := os.environ.get(names.MEMORY_VARIABLE)) else 0
    except QuantityError as error:
        raise InputError(f"{names.MEMORY_VARIABLE}: {error}") from error
    if not (text := os.environ.get(names.HARD_LIMIT_VARIABLE) or "0").isdecimal():
        raise InputError(f"{names.HARD_LIMIT_VARIABLE}: {quoted(text)} is not a number of MiB")
    hard_limit = int(text)
    cap = cap or hard_limit
    try:
        cuda = Cuda()
    except NoRoomForContextError as error:
        if not cap:
            raise
        raise UnhealthyError(
            f"{error} under the cap of {format_mib(cap)}, or on the GPU: ask for more memory, or fewer threads"
        ) from error
    under = min(cap // 4, max(cap - _CONTEXT_MIB, _LEAST_ALLOCATION_MIB))
    over, mps = cap + _MARGIN_MIB, cuda.attribute(_MPS_ENABLED)
    report = Report(
        device=cuda.name(),
        mps=None if mps is None else bool(mps),
        multiprocessors=cuda.attribute(MULTIPROCESSOR_COUNT) or 0,
        thread_percentage=os.environ.get(names.THREADS_VARIABLE),
        cap_mib=cap,
        under_mib=under,
        under_allocated=bool(cap) and cuda.can_allocate(under),
        over_mib=over,
        over_allocated=bool(cap) and cuda.can_allocate(over),
    )
    return _with_two_processes(report, cuda, hard_limit) if hard_limit else report


def _with_two_processes(report: Report, cuda: Cuda, hard_limit_mib: int) -> Report:
    """MPS would let each of them have its own cap. The hard limit is on their sum."""
    each = hard_limit_mib // 2 + 1
    with cuda.holding(each) as first:
        second = first and _another_process_can_allocate(each)
    if not first and each + _CONTEXT_MIB > hard_limit_mib:
        return replace(report, hard_limit_mib=hard_limit_mib)
    return replace(
        report, hard_limit_mib=hard_limit_mib, each_process_mib=each, first_allocated=first, second_allocated=second
    )


def _another_process_can_allocate(mib: int) -> bool:
    done = subprocess.run([sys.executable, "-P", "-m", __name__, str(mib)], capture_output=True, text=True, check=False)
    if done.returncode:
        raise UnhealthyError(f"the second process failed: {done.stderr.strip().rpartition(': ')[2]}")
    return done.stdout.strip() == "True"


if __name__ == "__main__":
    # Under a small limit, there may be no room for this second context either.
    with suppress(NoRoomForContextError):
        print(Cuda().can_allocate(int(sys.argv[1])))
