"""Reading GPUs through NVML. Any call may be unsupported, missing or find its GPU lost; each costs one reading.

Any call may also hang for good, so the agent runs this only in a child process.
"""

import ctypes
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

import pynvml

from gpufence_agent.sources.gpus.cgroups import Cgroups
from gpufence_agent.sources.gpus.readings import (
    GpuReading,
    GpusUnavailableError,
    MemoryReading,
    MigReading,
    ProcessReading,
    Sample,
    has_hard_limits,
)

# NVML 11 came with driver 450, the first that knows MIG and the process lists that we read.
_OLDEST_NVML = 11
_MAX_EVENTS_PER_SAMPLE = 1000
# Any other value is a placeholder or a margin, not a temperature.
_PLAUSIBLE_THRESHOLDS = range(50, 151)
_ABSENT = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
_THROTTLE_REASONS = {
    pynvml.nvmlClocksEventReasonSwPowerCap: "SwPowerCap",
    pynvml.nvmlClocksEventReasonHwSlowdown: "HwSlowdown",
    pynvml.nvmlClocksEventReasonSwThermalSlowdown: "SwThermalSlowdown",
    pynvml.nvmlClocksEventReasonHwThermalSlowdown: "HwThermalSlowdown",
    pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown: "HwPowerBrakeSlowdown",
}
_START_FAILURES = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: (
        "libnvidia-ml.so.1 is not in this container. Set the chart's agent.runtimeClassName to the NVIDIA runtime "
        "(usually nvidia), or agent.driverRoot to the driver's folder on the host (GKE: /home/kubernetes/bin/nvidia). "
        "With agent.nri, add this namespace to the container toolkit's NRI_MANAGEMENT_CDI_DEVICE_NAMESPACES"
    ),
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: (
        "the NVIDIA driver is not loaded, or its devices are not in this container. If this node has no GPU, keep the "
        "agent off it with the chart's agent.nodeSelector; otherwise check agent.runtimeClassName"
    ),
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: (
        "the library and the kernel module differ in version. Reboot the node after a driver upgrade, and check the "
        "chart's agent.driverRoot"
    ),
}
_NO_DEVICE_ACCESS = (
    "this container cannot open the GPU devices. After a `systemctl daemon-reload` on the host a restart cures that; "
    "otherwise set the chart's agent.runtimeClassName, or agent.privileged where there is no NVIDIA runtime"
)


class Nvml:
    """An open handle on the driver."""

    def __init__(self, *, driver_root: Path | None = None, cgroup_root: Path = Path("/sys/fs/cgroup")) -> None:
        self._cgroups = Cgroups(cgroup_root)
        if driver_root is not None:
            _load_library(driver_root)
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError as error:
            raise _unavailable(error) from error
        version = _Queries()(pynvml.nvmlSystemGetNVMLVersion)
        if version and int(version.partition(".")[0]) < _OLDEST_NVML:
            pynvml.nvmlShutdown()
            raise GpusUnavailableError(
                f"NVML {version} is too old: upgrade to driver 450 or later, or keep the agent off this node with the "
                "chart's agent.nodeSelector"
            )
        self._events = _Queries()(pynvml.nvmlEventSetCreate)
        self._reports_xids: dict[str, bool] = {}
        self._utilization_since: dict[str, int] = defaultdict(lambda: time.time_ns() // 1000)

    def close(self) -> None:
        if self._events is not None:
            _Queries()(pynvml.nvmlEventSetFree, self._events)
        _Queries()(pynvml.nvmlShutdown)

    def sample(self, containers: Sequence[str] = ()) -> Sample:
        try:
            count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            raise _unavailable(error) from error
        xids = self._drain_xids()
        cgroups = self._cgroups.of(containers)
        gpus = tuple(self._read_gpu(index, xids, cgroups) for index in range(count))
        if gpus and all(gpu.fault in ("unreadable", "forbidden") for gpu in gpus):
            raise GpusUnavailableError(f"NVML cannot read any GPU: {_NO_DEVICE_ACCESS}")
        query = _Queries()
        cuda = query(pynvml.nvmlSystemGetCudaDriverVersion)
        driver = query(pynvml.nvmlSystemGetDriverVersion)
        return Sample(
            driver_version=driver,
            can_set_hard_limits=has_hard_limits(driver) and self._cgroups.is_v2,
            cuda_version=f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None,
            gpus=gpus,
        )

    def _read_gpu(self, index: int, xids: dict[str, list[int]], cgroups: Mapping[str, Path]) -> GpuReading:
        query = _Queries()
        handle = query(pynvml.nvmlDeviceGetHandleByIndex, index)
        uuid = None if handle is None else query(pynvml.nvmlDeviceGetUUID, handle)
        if uuid is None:
            if query.found_lost:
                return GpuReading(index=index, fault="lost")
            return GpuReading(index=index, fault="forbidden" if query.found_forbidden else "unreadable")

        def read(*functions: Callable[..., Any], arguments: tuple[Any, ...] = ()) -> Any:
            return query.first(functions, handle, *arguments)

        def volatile_ecc(kind: int) -> Any:
            return read(pynvml.nvmlDeviceGetTotalEccErrors, arguments=(kind, pynvml.NVML_VOLATILE_ECC))

        def threshold(which: int) -> int | None:
            celsius = read(pynvml.nvmlDeviceGetTemperatureThreshold, arguments=(which,))
            return celsius if celsius in _PLAUSIBLE_THRESHOLDS else None

        capability = read(pynvml.nvmlDeviceGetCudaComputeCapability)
        pci = read(pynvml.nvmlDeviceGetPciInfo)
        utilization = read(pynvml.nvmlDeviceGetUtilizationRates)
        throttled = read(
            pynvml.nvmlDeviceGetCurrentClocksEventReasons, pynvml.nvmlDeviceGetCurrentClocksThrottleReasons
        )
        rows = read(pynvml.nvmlDeviceGetRemappedRows)
        layout = _Queries()
        mig_enabled = (layout(pynvml.nvmlDeviceGetMigMode, handle) or [0])[0] == pynvml.NVML_DEVICE_MIG_ENABLE
        max_mig_devices = layout(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle) if mig_enabled else None
        mig_devices = _read_mig_devices(layout, query, handle, max_mig_devices or 0)
        return GpuReading(
            index=index,
            uuid=uuid,
            minor_number=read(pynvml.nvmlDeviceGetMinorNumber),
            model=read(pynvml.nvmlDeviceGetName),
            compute_capability=capability and f"{capability[0]}.{capability[1]}",
            pci_bus_id=pci and pci.busId,
            persistence_mode=_equals(read(pynvml.nvmlDeviceGetPersistenceMode), pynvml.NVML_FEATURE_ENABLED),
            exclusive_process_mode=_equals(
                read(pynvml.nvmlDeviceGetComputeMode), pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS
            ),
            memory=_read_memory(query, handle),
            temperature_celsius=read(
                pynvml.nvmlDeviceGetTemperatureV,
                pynvml.nvmlDeviceGetTemperature,
                arguments=(pynvml.NVML_TEMPERATURE_GPU,),
            ),
            max_operating_celsius=threshold(pynvml.NVML_TEMPERATURE_THRESHOLD_GPU_MAX),
            slowdown_celsius=threshold(pynvml.NVML_TEMPERATURE_THRESHOLD_SLOWDOWN),
            shutdown_celsius=threshold(pynvml.NVML_TEMPERATURE_THRESHOLD_SHUTDOWN),
            utilization_percent=utilization and utilization.gpu,
            memory_utilization_percent=utilization and utilization.memory,
            power_watts=_from_milli(read(pynvml.nvmlDeviceGetPowerUsage)),
            energy_joules=_from_milli(read(pynvml.nvmlDeviceGetTotalEnergyConsumption)),
            ecc_corrected=volatile_ecc(pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED),
            ecc_uncorrected=volatile_ecc(pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED),
            throttle_reasons=_throttle_reasons(throttled),
            remapped_rows=rows and (rows[0], rows[1], bool(rows[2]), bool(rows[3])),
            page_retirement_pending=_equals(
                read(pynvml.nvmlDeviceGetRetiredPagesPendingStatus), pynvml.NVML_FEATURE_ENABLED
            ),
            new_xids=tuple(xids[uuid]) if self._watch_xids(uuid, handle) else None,
            needs_recovery=_read_needs_recovery(query, handle),
            mig_enabled=mig_enabled,
            mig_unreadable=layout.found_error,
            max_mig_devices=max_mig_devices,
            mig_devices=mig_devices,
            processes=None if mig_enabled else _read_processes(query, handle, self._read_sm_percent(uuid, handle)),
            hard_limits=tuple(_read_hard_limits(handle, cgroups)),
            # Last, because any query above may have found it out.
            fault="lost" if query.found_lost else None,
        )

    def _watch_xids(self, uuid: str, handle: Any) -> bool:
        if self._events is not None and uuid not in self._reports_xids:
            try:
                pynvml.nvmlDeviceRegisterEvents(handle, pynvml.nvmlEventTypeXidCriticalError, self._events)
                self._reports_xids[uuid] = True
            except (pynvml.NVMLError_NotSupported, pynvml.NVMLError_FunctionNotFound):
                self._reports_xids[uuid] = False
            except pynvml.NVMLError:
                return False
        return self._reports_xids.get(uuid, False)

    def _drain_xids(self) -> dict[str, list[int]]:
        xids: dict[str, list[int]] = defaultdict(list)
        query = _Queries()
        for _ in range(_MAX_EVENTS_PER_SAMPLE if any(self._reports_xids.values()) else 0):
            if (event := query(pynvml.nvmlEventSetWait_v2, self._events, 0)) is None:
                break
            if uuid := query(pynvml.nvmlDeviceGetUUID, event.device):
                xids[uuid].append(event.eventData)
        return xids

    def _read_sm_percent(self, uuid: str, handle: Any) -> dict[int, float] | None:
        # The driver's timestamps are on the wall clock, which may have been set back.
        since = self._utilization_since[uuid] = min(self._utilization_since[uuid], time.time_ns() // 1000)
        try:
            samples = pynvml.nvmlDeviceGetProcessUtilization(handle, since)
        except pynvml.NVMLError as error:
            # Either of these is how a driver says that nothing ran.
            return {} if error.value in (pynvml.NVML_SUCCESS, pynvml.NVML_ERROR_NOT_FOUND) else None
        by_pid: dict[int, dict[int, int]] = defaultdict(dict)
        for sample in samples:
            if sample.timeStamp > since:
                by_pid[sample.pid][sample.timeStamp] = sample.smUtil
                self._utilization_since[uuid] = max(self._utilization_since[uuid], sample.timeStamp)
        return {pid: fmean(percents.values()) for pid, percents in by_pid.items()}


class _Queries:
    """Calls whose failure gives None."""

    def __init__(self) -> None:
        self.found_lost = False
        self.found_forbidden = False
        self.found_error = False
        """Other than that there is no such thing."""

    def __call__(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except pynvml.NVMLError as error:
            self.found_lost |= error.value == pynvml.NVML_ERROR_GPU_IS_LOST
            self.found_forbidden |= error.value == pynvml.NVML_ERROR_NO_PERMISSION
            self.found_error |= error.value not in _ABSENT
        except (pynvml.NVMLLibraryMismatchError, UnicodeDecodeError):
            pass
        return None

    def first(self, functions: tuple[Callable[..., Any], ...], *arguments: Any) -> Any:
        """From the newest version of a function that this driver has."""
        return next((result for each in functions if (result := self(each, *arguments)) is not None), None)


def _load_library(driver_root: Path) -> None:
    """pynvml then finds it loaded. LD_LIBRARY_PATH would also put that folder's libc in front of our own."""
    for folder in ("lib64", "usr/lib64", "usr/lib/*-linux-gnu"):
        for library in driver_root.glob(f"{folder}/libnvidia-ml.so.1"):
            with suppress(OSError):
                ctypes.CDLL(str(library))
                return


def _unavailable(error: Any) -> GpusUnavailableError:
    return GpusUnavailableError(f"NVML failed ({error}): {_START_FAILURES.get(error.value, _NO_DEVICE_ACCESS)}")


def _equals(value: int | None, expected: int) -> bool | None:
    return None if value is None else value == expected


def _from_milli(value: int | None) -> float | None:
    return None if value is None else value / 1000


def _throttle_reasons(bits: int | None) -> tuple[str, ...] | None:
    return None if bits is None else tuple(name for bit, name in _THROTTLE_REASONS.items() if bits & bit)


def _read_memory(query: _Queries, handle: Any) -> MemoryReading | None:
    # Version 2 leaves the driver's own reserve out of `used`, as nvidia-smi does.
    memory = query(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    memory = memory or query(pynvml.nvmlDeviceGetMemoryInfo, handle)
    if memory is None or not memory.total:
        return None
    return MemoryReading(total_bytes=memory.total, used_bytes=memory.used, free_bytes=memory.free)


def _read_needs_recovery(query: _Queries, handle: Any) -> bool | None:
    values = query(pynvml.nvmlDeviceGetFieldValues, handle, [pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION])
    if values is None or values[0].nvmlReturn != pynvml.NVML_SUCCESS:
        return None
    return bool(values[0].value.uiVal != pynvml.NVML_GPU_RECOVERY_ACTION_NONE)


def _read_processes(
    query: _Queries, handle: Any, sm_percent: dict[int, float] | None
) -> tuple[ProcessReading, ...] | None:
    compute, graphics, mps = (
        query.first(tuple(getattr(pynvml, f"nvmlDeviceGet{kind}RunningProcesses_v{v}") for v in (3, 2)), handle)
        for kind in ("Compute", "Graphics", "MPSCompute")
    )
    if compute is None:
        return None
    # One process can be on several lists, each time with all of its memory.
    used: dict[int, int | None] = {}
    for process in (*compute, *(graphics or ()), *(mps or ())):
        known = (each for each in (used.get(process.pid), process.usedGpuMemory) if each is not None)
        used[process.pid] = max(known, default=None)
    # One that has just exited is on no list, but its share of the activity is not the others'.
    for pid in sm_percent or ():
        used.setdefault(pid, 0)
    clients = {process.pid for process in mps or ()}
    return tuple(
        ProcessReading(
            pid=pid,
            used_bytes=used_bytes,
            is_mps_client=pid in clients,
            sm_percent=None if sm_percent is None else sm_percent.get(pid, 0.0),
        )
        for pid, used_bytes in used.items()
    )


def _read_mig_devices(layout: _Queries, query: _Queries, parent: Any, most: int) -> tuple[MigReading, ...]:
    devices = []
    for index in range(most):
        handle = layout(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, parent, index)
        if handle is None or (uuid := layout(pynvml.nvmlDeviceGetUUID, handle)) is None:
            continue
        profile = None
        with suppress(IndexError):
            profile = (query(pynvml.nvmlDeviceGetName, handle) or "").split(" MIG ")[1]
        devices.append(
            MigReading(
                uuid=uuid,
                index=index,
                profile=profile,
                gpu_instance_id=query(pynvml.nvmlDeviceGetGpuInstanceId, handle),
                memory=_read_memory(query, handle),
                processes=_read_processes(query, handle, None),
            )
        )
    return tuple(devices)


def _read_hard_limits(handle: Any, cgroups: Mapping[str, Path]) -> Iterator[tuple[str, int]]:
    for runtime_id, folder in cgroups.items():
        limits = pynvml.c_nvmlGetMemoryLimits_v1_t(nameSpace=bytes(folder))
        # A GPU that the container does not have answers with an error, which says nothing of its health.
        with suppress(pynvml.NVMLError):
            pynvml.nvmlDeviceGetMemoryLimits_v1(handle, limits)
            yield runtime_id, limits.hardLimit
