"""The agent's Prometheus metrics, read from the latest snapshot so that nothing outlives what it describes."""

from collections.abc import Callable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gpufence.inventory import SEVERITY, Gpu
from gpufence_agent.monitor.energy.meter import Meter, Series
from gpufence_agent.monitor.holders import Holder
from gpufence_agent.monitor.snapshot import Snapshot

_READINGS: dict[str, tuple[str, Callable[[Gpu], float | None]]] = {
    "memory_total_bytes": ("All of the GPU's memory.", lambda gpu: gpu.memory.total_bytes),
    "memory_used_bytes": ("Memory in use, by anyone.", lambda gpu: gpu.memory.used_bytes),
    "memory_free_bytes": ("Memory that the driver reports free.", lambda gpu: gpu.memory.free_bytes),
    "memory_allocated_bytes": ("The sum of the grants on the GPU.", lambda gpu: gpu.memory.allocated_bytes),
    "memory_available_bytes": ("Free memory that is not granted.", lambda gpu: gpu.memory.available_bytes),
    "temperature_celsius": ("Core temperature.", lambda gpu: gpu.health.temperature_celsius),
    "utilization_percent": ("Share of time that a kernel ran.", lambda gpu: gpu.health.utilization_percent),
    "memory_utilization_percent": (
        "Share of time that memory was read or written.",
        lambda gpu: gpu.health.memory_utilization_percent,
    ),
    "power_watts": ("Power draw.", lambda gpu: gpu.health.power_watts),
    "ecc_uncorrected_errors": (
        "Uncorrected ECC errors since the driver was loaded.",
        lambda gpu: gpu.health.ecc_errors.uncorrected if gpu.health.ecc_errors else None,
    ),
}
_HOLDINGS: dict[str, tuple[str, Callable[[Holder], float | None]]] = {
    "memory_used_bytes": ("What a container's processes use on one GPU, together.", lambda each: each.used_bytes),
    "memory_granted_bytes": (
        "Its cap; without one, its share; on an unshared GPU, all of it.",
        lambda each: each.granted_bytes,
    ),
    "share_ratio": ("The part of the GPU that it holds. They add up to 1 at most.", lambda each: each.share),
    "borrowed_share_ratio": (
        "The same, while it runs on another project's quota.",
        lambda each: each.share if each.pod.is_on_loan else None,
    ),
    "utilization_percent": (
        "Share of time that its kernels ran, where the driver tells.",
        lambda each: each.utilization_percent,
    ),
}


class DeviceCollector(Collector):
    """Each GPU's readings, from the latest snapshot."""

    def __init__(self, latest: Callable[[], Snapshot | None]) -> None:
        self._latest = latest

    def collect(self) -> Iterator[Metric]:
        snapshot = self._latest()
        gpus = snapshot.inventory.gpus if snapshot else ()
        info = GaugeMetricFamily(
            "gpufence_gpu_info", "Always 1. Describes a GPU.", labels=["gpu_uuid", "index", "model", "simulated"]
        )
        health = GaugeMetricFamily("gpufence_gpu_health", "1 for the GPU's status.", labels=["gpu_uuid", "status"])
        simulated = "true" if snapshot and snapshot.inventory.simulated else "false"
        for gpu in gpus:
            info.add_metric([gpu.uuid, str(gpu.index), gpu.model or "", simulated], 1)
            for status in SEVERITY:
                health.add_metric([gpu.uuid, status], gpu.health.status == status)
        yield from (info, health)
        for name, (meaning, read) in _READINGS.items():
            family = GaugeMetricFamily(f"gpufence_gpu_{name}", meaning, labels=["gpu_uuid"])
            for gpu in gpus:
                if (value := read(gpu)) is not None:
                    family.add_metric([gpu.uuid], value)
            yield family


class UsageCollector(Collector):
    """Energy, and what each container holds and uses."""

    def __init__(self, latest: Callable[[], Snapshot | None], meter: Meter) -> None:
        self._latest = latest
        self._meter = meter

    def collect(self) -> Iterator[Metric]:
        yield from self._gpu_energy()
        estimated = CounterMetricFamily(
            "gpufence_container_gpu_estimated_joules_total",
            "A container's share of its GPU's active energy. method is sm_utilization, granted_threads or slice_size.",
            labels=[*Series._fields, "method"],
        )
        for series, account in self._meter.containers.items():
            for method, joules in account.joules.items():
                estimated.add_metric([*series, method], joules)
        yield estimated
        yield from self._containers()

    def _gpu_energy(self) -> Iterator[Metric]:
        device, measured, idle, unattributed = (
            CounterMetricFamily(f"gpufence_gpu_{name}_total", meaning, labels=["gpu_uuid"])
            for name, meaning in (
                ("device_joules", "The device's own counter, since its driver was loaded."),
                ("joules", "Energy drawn since the agent started."),
                ("idle_joules", "The part of it that the GPU would have drawn at rest."),
                ("unattributed_joules", "The active part of it that no container explains."),
            )
        )
        at_rest = GaugeMetricFamily("gpufence_gpu_idle_watts", "Idle power, once it is known.", labels=["gpu_uuid"])
        for uuid, account in self._meter.gpus.items():
            if account.reading.energy_joules is not None:
                device.add_metric([uuid], account.reading.energy_joules)
            measured.add_metric([uuid], account.measured_joules)
            idle.add_metric([uuid], account.idle_joules)
            unattributed.add_metric([uuid], account.unattributed_joules)
            if (watts := self._meter.idle_watts(account)) is not None:
                at_rest.add_metric([uuid], watts)
        yield from (device, measured, idle, unattributed, at_rest)

    def _containers(self) -> Iterator[Metric]:
        holders: dict[Series, list[Holder]] = {}
        for uuid, holder in snapshot.holders_by_gpu() if (snapshot := self._latest()) else ():
            holders.setdefault(Series.of(uuid, holder), []).append(holder)
        for name, (meaning, read) in _HOLDINGS.items():
            family = GaugeMetricFamily(f"gpufence_container_gpu_{name}", meaning, labels=Series._fields)
            for series, own in holders.items():
                if known := [amount for amount in map(read, own) if amount is not None]:
                    family.add_metric(series, sum(known))
            yield family
