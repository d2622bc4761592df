"""Whether the MPS limits in this process's environment really hold, asked of the CUDA driver itself."""

import ctypes
import os
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass

from gpufence.api import names
from gpufence.errors import InputError, UnhealthyError
from gpufence.quantities import MIB, QuantityError, format_mib, parse_mps_memory_mib

MULTIPROCESSOR_COUNT = 16
_MPS_ENABLED = 133
OUT_OF_MEMORY = 2
_MARGIN_MIB = 64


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

    @property
    def problems(self) -> list[str]:
        found = {
            "MPS is not in effect, so no limit applies": self.mps is False,
            f"{names.MEMORY_VARIABLE} is not set, so there is no cap to test": not self.cap_mib,
            f"{format_mib(self.under_mib)} is under the cap, and could not be allocated": self.cap_mib
            and not self.under_allocated,
            f"{format_mib(self.over_mib)} is over the cap, and was allocated": self.over_allocated,
        }
        return [problem for problem, applies in found.items() if applies]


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
        self.call("cuDevicePrimaryCtxRetain", byref(context), self._device)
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

    def can_allocate(self, mib: int) -> bool:
        address = c_uint64()
        allocated = self.call("cuMemAlloc_v2", byref(address), c_size_t(mib * MIB), tolerate=OUT_OF_MEMORY)
        return allocated and self.call("cuMemFree_v2", address)


def probe() -> Report:
    try:
        cap = parse_mps_memory_mib(text) if (text := os.environ.get(names.MEMORY_VARIABLE)) else 0
    except QuantityError as error:
        raise InputError(f"{names.MEMORY_VARIABLE}: {error}") from error
    cuda = Cuda()
    # The context itself counts against the cap.
    under, over, mps = cap // 4, cap + _MARGIN_MIB, cuda.attribute(_MPS_ENABLED)
    return Report(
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
