"""Who is on each device: the allocations joined with the processes that the driver reports.

Either side can be missing, and a process can belong to nobody that we see. So a container's use is stated only when
nothing unexplained could be its own: an unknown figure must never read as 0, which would count as idle or as free.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from gpufence.inventory import Memory
from gpufence_agent.allocation import Allocation, Allocations, ContainerKey
from gpufence_agent.monitor.sharing import NodeSharing
from gpufence_agent.sources.gpus.readings import GpuReading, MemoryReading, MigReading, ProcessReading
from gpufence_agent.sources.kubelet.pods import LocalContainer, LocalPod
from gpufence_agent.sources.kubelet.processes import ProcessOwner


@dataclass(kw_only=True, eq=False)
class Holder:
    """One container on one device."""

    pod: LocalPod
    container: LocalContainer
    units: int | None = None
    """How many the kubelet gave it here. None without the kubelet's socket."""
    allocations: list[Allocation] = field(default_factory=list)
    processes: list[ProcessReading] = field(default_factory=list)
    granted_bytes: int | None = None
    granted_threads: float = 100
    used_bytes: int | None = None
    share: float | None = None
    """Of the whole GPU."""
    utilization_percent: int | None = None

    @property
    def cap_bytes(self) -> int:
        """What it is held to on this device, and 0 for nothing."""
        if not self.container.has_claimed_gpus:
            return min(self.container.cap_bytes, self.granted_bytes or self.container.cap_bytes)
        shares = [each.claimed_bytes or 0 for each in self.allocations]
        return sum(shares) if all(shares) else 0

    @property
    def id(self) -> tuple[str, str]:
        return self.pod.uid, self.container.name


class Join:
    """The lookups that every device of one sample needs."""

    def __init__(
        self,
        *,
        pods: Iterable[LocalPod],
        allocations: Allocations | None,
        owners: Mapping[int, ProcessOwner],
        sharing: NodeSharing,
    ) -> None:
        self._owners = owners
        self._sharing = sharing
        self._no_units = None if allocations is None else 0
        self._pods = {pod.uid: pod for pod in pods}
        self.given: dict[str, list[tuple[LocalPod, LocalContainer, Allocation]]] = defaultdict(list)
        """By device UUID, including devices that are not there any more."""
        containers = {
            ContainerKey(pod.namespace, pod.name, container.name): (pod, container)
            for pod in self._pods.values()
            for container in pod.containers
        }
        for allocation in allocations.held if allocations else ():
            if found := containers.get(allocation.container):
                self.given[allocation.device_uuid].append((*found, allocation))

    def holders(self, uuid: str, device: GpuReading | MigReading | None) -> list[Holder]:
        holders: dict[tuple[str, str], Holder] = {}
        for pod, container, allocation in self.given.get(uuid, ()):
            holder = holders.setdefault(
                (pod.uid, container.name), Holder(pod=pod, container=container, units=allocation.units)
            )
            holder.allocations.append(allocation)
        processes = device.processes if device else None
        some_unplaced = processes is None
        for process in processes or ():
            owner = self._owners.get(process.pid)
            if found := self._container_of(owner):
                pod, container = found
                holders.setdefault(
                    (pod.uid, container.name), Holder(pod=pod, container=container, units=self._no_units)
                )
                holders[pod.uid, container.name].processes.append(process)
            elif process.used_bytes != 0 and (owner is None or (owner.pod_uid and not owner.is_mps_server)):
                some_unplaced = True

        for holder in holders.values():
            amounts = [process.used_bytes for process in holder.processes]
            # A container with no process uses nothing, unless there are processes that could be anyone's.
            if None not in amounts and (amounts or not some_unplaced):
                holder.used_bytes = sum(amount or 0 for amount in amounts)
            holder.granted_bytes = self._grant(holder, uuid, device.memory if device else None)
            holder.granted_threads = self._threads(holder, uuid)
        return [holders[key] for key in sorted(holders)]

    def _container_of(self, owner: ProcessOwner | None) -> tuple[LocalPod, LocalContainer] | None:
        if owner is None or (pod := self._pods.get(owner.pod_uid)) is None or (owner.is_mps_server and pod.exempt):
            return None
        return next(((pod, each) for each in pod.containers if each.runtime_id == owner.runtime_id != ""), None)

    def _threads(self, holder: Holder, uuid: str) -> float:
        share = 100 / (self._sharing.replicas.get(uuid) or 1)
        cap = holder.container.cap_threads or share
        return min(cap, share) if self._sharing.mode == "mps" else cap

    def _grant(self, holder: Holder, uuid: str, memory: MemoryReading | None) -> int | None:
        if not holder.container.asks_for_gpu:
            return 0
        if holder.container.has_claimed_gpus:
            total = memory.total_bytes if memory else 0
            # Containers that use one claim have a part of it each, so that it counts once in any sum.
            parts = [(each.claimed_bytes or total) // each.sharers for each in holder.allocations]
            return sum(parts) if all(parts) else None
        cap = holder.container.cap_bytes
        if memory is None:
            return cap or None
        replicas = self._sharing.replicas.get(uuid, 0)
        if self._sharing.mode == "none" or replicas == 1:
            return memory.total_bytes
        share = self._sharing.share_bytes(uuid, memory.total_bytes)
        if self._sharing.mode == "mps":
            # The daemon holds each client to one share, however many units it has.
            return min(cap or share, share)
        return min(cap or share * (holder.units or 1), memory.total_bytes)


def device_memory(reading: MemoryReading | None, holders: Sequence[Holder]) -> Memory:
    grants = [holder.granted_bytes for holder in holders]
    allocated = None if None in grants else sum(grant or 0 for grant in grants)
    if reading is None:
        return Memory(allocated_bytes=allocated or None)
    measured = [(holder.granted_bytes or 0, holder.used_bytes) for holder in holders if holder.used_bytes is not None]
    promised = sum(max(0, granted - used) for granted, used in measured)
    # Whatever the measured containers do not explain may be the others' use, which `free` has left out already.
    unmeasured_grants = sum(holder.granted_bytes or 0 for holder in holders if holder.used_bytes is None)
    unexplained = max(0, reading.used_bytes - sum(used for _, used in measured))
    promised += max(0, unmeasured_grants - unexplained)
    return Memory(
        total_bytes=reading.total_bytes,
        used_bytes=reading.used_bytes,
        free_bytes=reading.free_bytes,
        allocated_bytes=allocated,
        available_bytes=max(0, reading.free_bytes - promised),
    )
