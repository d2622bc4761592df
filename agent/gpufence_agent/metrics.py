"""The agent's Prometheus metrics, read from the latest snapshot so that nothing outlives what it describes."""

from collections.abc import Callable, Iterator

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gpufence.inventory import SEVERITY, Gpu
from gpufence_agent.snapshot import Snapshot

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


class DeviceCollector(Collector):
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
