"""How much of a GPU each container holds, and how busy it keeps it. One GPU's shares add up to 1 at most."""

import re
from collections.abc import Mapping, Sequence, Set

from gpufence_agent.monitor.holders import Holder
from gpufence_agent.monitor.sharing import NodeSharing
from gpufence_agent.sources.gpus.readings import GpuReading, MigReading

_USUAL_MIG_SLICES = 7


def slices_of(mig: MigReading) -> int:
    """Its compute slices: 3 for 3g.40gb, and 1 for 1c.3g.40gb."""
    return int(size[0]) if (size := re.match(r"\d+", mig.profile or "")) else 1


def add_shares(
    gpu: GpuReading, holders: Mapping[str, Sequence[Holder]], sharing: NodeSharing, mps_servers: Set[int]
) -> None:
    all_slices = max(gpu.max_mig_devices or _USUAL_MIG_SLICES, sum(map(slices_of, gpu.mig_devices)))
    for device in gpu.mig_devices or (gpu,):
        own = holders[device.uuid or ""]
        part = slices_of(device) / all_slices if isinstance(device, MigReading) else 1
        for holder, share in zip(own, _shares_of(device, own, sharing), strict=True):
            # Nobody pays for a GPU that does not work.
            holder.share = 0 if gpu.fault else part * share
            holder.utilization_percent = _utilization_of(holder, device, mps_servers)


def _shares_of(device: GpuReading | MigReading, holders: Sequence[Holder], sharing: NodeSharing) -> list[float]:
    """By granted memory. Time-slicing can grant more than there is, and the device is then divided in proportion."""
    if device.memory:
        amounts, whole = [each.granted_bytes or 0 for each in holders], device.memory.total_bytes
    else:
        amounts = [each.units or int(each.container.asks_for_gpu) for each in holders]
        whole = sharing.replicas.get(device.uuid or "", 1)
    return [amount / max(whole, sum(amounts), 1) for amount in amounts]


def _utilization_of(holder: Holder, device: GpuReading | MigReading, mps_servers: Set[int]) -> int | None:
    """None where the driver does not say whose the activity is."""
    if not holder.processes:
        return 0 if holder.used_bytes == 0 else None
    if isinstance(device, MigReading):
        return None
    processes = device.processes or ()
    is_alone = all(each in holder.processes or each.pid in mps_servers for each in processes)
    is_telling = any(each.sm_percent for each in processes)
    if is_alone and device.utilization_percent is not None:
        return device.utilization_percent
    if not is_telling:
        return 0 if device.utilization_percent == 0 else None
    if any(each.sm_percent for each in processes if each.pid in mps_servers):
        return None
    return min(100, round(sum(each.sm_percent or 0 for each in holder.processes)))
