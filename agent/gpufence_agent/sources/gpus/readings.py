"""Raw readings. Standard library only, since the NVML child loads this. None is a reading that cannot be had."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

# On an H100, MPS holds a client to within a few MiB of its cap, context included. The rest is a margin for other GPUs
# and drivers, and for programs that limit themselves, since a finding can evict.
OVERUSE_TOLERANCE_BYTES = 512 * 2**20

# On an older driver, NVIDIA's toolkit fails a container that asks for a hard limit.
_OLDEST_DRIVER_WITH_HARD_LIMITS = 615


def has_hard_limits(driver_version: str | None) -> bool:
    major = (driver_version or "").partition(".")[0]
    return major.isdecimal() and int(major) >= _OLDEST_DRIVER_WITH_HARD_LIMITS


class GpusUnavailableError(Exception):
    """NVML cannot be used from here. The message names the likely cause and its cure."""


class GpusHungError(Exception):
    """The driver does not answer."""


@dataclass(frozen=True, kw_only=True)
class MemoryReading:
    """A device's memory."""

    total_bytes: int
    used_bytes: int
    free_bytes: int


@dataclass(frozen=True, kw_only=True)
class ProcessReading:
    """One process on a device, by its PID on the host."""

    pid: int
    used_bytes: int | None = None
    is_mps_client: bool = False
    sm_percent: float | None = None
    """Averaged since the previous sample."""


@dataclass(frozen=True, kw_only=True)
class MigReading:
    """One MIG device."""

    uuid: str
    index: int
    profile: str | None = None
    gpu_instance_id: int | None = None
    memory: MemoryReading | None = None
    processes: tuple[ProcessReading, ...] | None = None


@dataclass(frozen=True, kw_only=True)
class GpuReading:
    """One GPU."""

    index: int
    uuid: str | None = None
    fault: Literal["lost", "unreadable", "forbidden"] | None = None
    """A GPU that gives only errors is unreadable. One that this process may not open is forbidden."""
    minor_number: int | None = None
    model: str | None = None
    compute_capability: str | None = None
    pci_bus_id: str | None = None
    persistence_mode: bool | None = None
    exclusive_process_mode: bool | None = None
    memory: MemoryReading | None = None
    temperature_celsius: int | None = None
    max_operating_celsius: int | None = None
    slowdown_celsius: int | None = None
    shutdown_celsius: int | None = None
    utilization_percent: int | None = None
    memory_utilization_percent: int | None = None
    power_watts: float | None = None
    energy_joules: float | None = None
    """Since the driver was loaded."""
    ecc_corrected: int | None = None
    ecc_uncorrected: int | None = None
    throttle_reasons: tuple[str, ...] | None = None
    remapped_rows: tuple[int, int, bool, bool] | None = None
    """Correctable, uncorrectable, pending, failed."""
    page_retirement_pending: bool | None = None
    new_xids: tuple[int, ...] | None = None
    """Since the previous sample."""
    needs_recovery: bool | None = None
    """The driver's own verdict."""
    mig_enabled: bool = False
    mig_unreadable: bool = False
    """There may be MIG devices that are not listed."""
    max_mig_devices: int | None = None
    """As many as it has compute slices."""
    mig_devices: tuple[MigReading, ...] = ()
    processes: tuple[ProcessReading, ...] | None = None
    hard_limits: tuple[tuple[str, int], ...] = ()
    """The runtime ID of each container that was asked about and has a limit here, with that limit in bytes."""

    @property
    def devices(self) -> "tuple[GpuReading | MigReading, ...]":
        return self, *self.mig_devices


@dataclass(frozen=True, kw_only=True)
class Sample:
    """All of a node's GPUs, read once."""

    driver_version: str | None = None
    cuda_version: str | None = None
    gpus: tuple[GpuReading, ...] = ()
    simulated: bool = False
    can_set_hard_limits: bool = False


class Gpus(Protocol):
    """A source of samples."""

    async def sample(self, containers: Sequence[str] = ()) -> Sample:
        """With the hard limits of the containers of these runtime IDs. Raises GpusUnavailableError or GpusHungError."""

    async def aclose(self) -> None: ...
