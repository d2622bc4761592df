"""From a device plugin's IDs to allocations."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpufence_agent.allocation import Allocation, Allocations, ContainerKey
from gpufence_agent.sources.gpus.readings import GpuReading

_GKE_DEVICE = re.compile(r"nvidia(\d+)(?:/gi(\d+))?(?:/vgpu\d+)?")


class DeviceIds(NamedTuple):
    """Those of GPU resources, as the device plugin spells them. Each is one unit."""

    held: dict[ContainerKey, list[str]]
    allocatable: list[str]


def allocations_from(ids: DeviceIds, gpus: Sequence[GpuReading]) -> Allocations:
    def units_by_uuid(device_ids: Iterable[str]) -> Counter[str]:
        return Counter(_device_uuid(each, gpus) for each in device_ids)

    held = tuple(
        Allocation(container, uuid, units)
        for container, device_ids in ids.held.items()
        for uuid, units in units_by_uuid(device_ids).items()
    )
    return Allocations(held, units_by_uuid(ids.allocatable))


def _device_uuid(device_id: str, gpus: Iterable[GpuReading]) -> str:
    """NVIDIA's plugin says <uuid> or <uuid>::<n>. GKE's says nvidia<minor>, perhaps with /gi<id> and /vgpu<n>."""
    if match := _GKE_DEVICE.fullmatch(device_id):
        for gpu in gpus:
            if gpu.uuid and gpu.minor_number == int(match[1]):
                if match[2] is None:
                    return gpu.uuid
                return next((mig.uuid for mig in gpu.mig_devices if mig.gpu_instance_id == int(match[2])), device_id)
    return device_id.partition("::")[0]
