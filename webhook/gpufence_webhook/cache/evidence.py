"""What a node's inventory says against its containers, which is all that the watchdog needs of it."""

from collections.abc import Iterator
from typing import NamedTuple

from gpufence.inventory import Inventory
from gpufence.quantities import MIB


class Evidence(NamedTuple):
    """One finding, or one container's idleness."""

    kind: str
    pod_uid: str
    container: str
    gpu_uuid: str
    used_mib: int = 0
    granted_mib: int = 0
    idle_seconds: float = 0


def evidence_in(inventory: Inventory) -> Iterator[Evidence]:
    for each in inventory.findings or ():
        used, granted = (-(-(amount or 0) // MIB) for amount in (each.used_bytes, each.granted_bytes))
        yield Evidence(each.kind, each.pod_uid, each.container, each.gpu_uuid, used, granted)
    for gpu in inventory.gpus:
        for container in gpu.containers:
            if container.idle_since is not None:
                seconds = (inventory.observed_at - container.idle_since).total_seconds()
                yield Evidence("Idle", container.pod_uid, container.name, gpu.uuid, idle_seconds=seconds)
