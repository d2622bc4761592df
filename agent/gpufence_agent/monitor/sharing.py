"""How this node shares its GPUs, and what one unit of each is worth."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from gpufence.api import names
from gpufence.inventory import Sharing
from gpufence_agent.sources.gpus.readings import GpuReading

_STRATEGY_LABELS = (names.NVIDIA_SHARING_LABEL, names.GKE_SHARING_LABEL)
_REPLICAS_LABELS = (names.NVIDIA_REPLICAS_LABEL, names.GKE_CLIENTS_LABEL)
_STRATEGIES: dict[str, Sharing] = {
    "none": "none",
    "mps": "mps",
    "time-slicing": "time-slicing",
    "time-sharing": "time-slicing",
}


class NodeSharing(NamedTuple):
    """A node's way of sharing its GPUs. `mode` is None where that cannot be told."""

    mode: Sharing | None
    replicas: Mapping[str, int]
    """Units per GPU or MIG device, where known."""

    def share_bytes(self, uuid: str, total_bytes: int) -> int:
        return total_bytes // self.replicas.get(uuid, 1)


def detect_sharing(
    gpus: Sequence[GpuReading],
    *,
    labels: Mapping[str, str],
    capacity: int,
    offered_units: Mapping[str, int],
    mps_seen: bool,
) -> NodeSharing:
    """`capacity` is the Node's count of shareable units, and `offered_units` what the kubelet has of each GPU."""
    whole = [gpu for gpu in gpus if not gpu.mig_enabled]
    replicas = Counter(offered_units)
    if len(whole) < len(gpus) and all(gpu.fault for gpu in whole):
        return NodeSharing("mig", replicas)

    # Feature discovery labels a node from its own config, which need not be the device plugin's. So what the kubelet
    # really hands out comes first.
    most = max((replicas[gpu.uuid] for gpu in whole if gpu.uuid), default=0)
    mode = next((_STRATEGIES.get(labels[key].lower()) for key in _STRATEGY_LABELS if key in labels), None)
    if most == 1:
        mode = "none"
    elif not most and whole:
        stated = next((int(labels[key]) for key in _REPLICAS_LABELS if re.fullmatch("[0-9]+", labels.get(key, ""))), 0)
        most = max(stated, capacity // len(whole))
    for gpu in whole:
        if gpu.uuid and most:
            replicas[gpu.uuid] = replicas[gpu.uuid] or most

    if mode in (None, "none") and most > 1:
        # Device IDs look the same either way, but NVIDIA's MPS daemon puts its GPUs in exclusive-process mode.
        mode = "mps" if mps_seen or any(gpu.exclusive_process_mode for gpu in whole) else "time-slicing"
    elif mode is None and most == 1:
        mode = "none"
    return NodeSharing(mode, replicas)


def most_per_unit(gpus: Iterable[GpuReading], sharing: NodeSharing) -> int | None:
    """Only MPS and MIG divide memory. A time slice can use all of its GPU's."""
    sizes = []
    for gpu in gpus:
        sizes += [mig.memory.total_bytes for mig in gpu.mig_devices if mig.memory]
        if gpu.uuid and gpu.memory and not gpu.mig_enabled:
            total = gpu.memory.total_bytes
            sizes.append(sharing.share_bytes(gpu.uuid, total) if sharing.mode == "mps" else total)
    return max(sizes, default=None)


def threads_per_unit(gpus: Iterable[GpuReading], sharing: NodeSharing) -> int | None:
    """Only MPS divides threads. Both NVIDIA's plugin and GKE's round down."""
    counts = [sharing.replicas.get(gpu.uuid or "") for gpu in gpus if sharing.mode == "mps" and not gpu.mig_enabled]
    return max((max(1, 100 // count) for count in counts if count), default=None)
