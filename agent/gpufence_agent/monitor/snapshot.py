"""One sample and what the kubelet knows, made into an inventory. Pure: the same inputs give the same output."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from gpufence.inventory import Container, Gpu, Health, Inventory, Memory, MigDevice
from gpufence_agent.allocation import Allocations
from gpufence_agent.monitor import health
from gpufence_agent.monitor.holders import Holder, Join, device_memory
from gpufence_agent.monitor.shares import add_shares
from gpufence_agent.monitor.sharing import detect_sharing, most_per_unit, threads_per_unit
from gpufence_agent.sources.gpus.readings import GpuReading, Sample
from gpufence_agent.sources.kubelet.pods import LocalPod
from gpufence_agent.sources.kubelet.processes import ProcessOwner

_NO_SOCKET = (
    "The kubelet's pod-resources socket cannot be read (chart: agent.kubeletRoot), so containers are found by their "
    "running processes. One that holds a GPU without using it is missing."
)
_HIDDEN_PROCESSES = "No GPU process can be seen from here (the agent needs hostPID), so use per container is missing."


@dataclass(frozen=True, kw_only=True)
class NodeFacts:
    """All that a snapshot needs besides the driver's sample."""

    labels: Mapping[str, str] = field(default_factory=dict)
    capacity: int = 0
    boot_id: str | None = None
    pods: Sequence[LocalPod] = ()
    allocations: Allocations | None = None
    owners: Mapping[int, ProcessOwner] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """A node at one moment: its inventory, and the detail behind it."""

    inventory: Inventory
    sample: Sample = field(default_factory=Sample)
    holders: Mapping[str, Sequence[Holder]] = field(default_factory=dict)
    """By the UUID of a GPU or MIG device."""
    mps_servers: frozenset[int] = frozenset()

    def holders_by_gpu(self) -> Iterator[tuple[str, Holder]]:
        """Those of a MIG device come under its GPU."""
        for gpu in self.sample.gpus:
            for device in gpu.devices:
                yield from ((gpu.uuid, holder) for holder in self.holders.get(device.uuid or "", ()) if gpu.uuid)


def process_ids(sample: Sample) -> set[int]:
    return {process.pid for gpu in sample.gpus for device in gpu.devices for process in device.processes or ()}


def take_snapshot(sample: Sample, facts: NodeFacts, *, previous: Snapshot | None, now: datetime) -> Snapshot:
    known = {gpu.uuid: gpu for gpu in _remembered(previous, facts.boot_id) or _still_failed(previous, sample)}
    offered = facts.allocations.offered_units if facts.allocations else {}
    units = Counter(offered) if offered else None
    mps_servers = frozenset(pid for pid, owner in facts.owners.items() if owner.is_mps_server)
    sharing = detect_sharing(
        sample.gpus,
        labels=facts.labels,
        capacity=facts.capacity,
        offered_units=offered,
        mps_seen=bool(mps_servers),
    )
    dra_devices = facts.allocations.dra_devices if facts.allocations else {}
    if dra_devices and not offered:
        # The scheduler gives a plain nvidia.com/gpu request a whole device here.
        sharing = sharing._replace(mode="mig" if sharing.mode == "mig" else "none")
    join = Join(pods=facts.pods, allocations=facts.allocations, owners=facts.owners, sharing=sharing)
    holders: dict[str, Sequence[Holder]] = {uuid: join.holders(uuid, None) for uuid in join.given}

    gpus = []
    for reading in sample.gpus:
        if reading.uuid is None:
            continue
        holders[reading.uuid] = join.holders(reading.uuid, reading)
        holders |= {mig.uuid: join.holders(mig.uuid, mig) for mig in reading.mig_devices}
        add_shares(reading, holders, sharing, mps_servers)
        before = known.pop(reading.uuid, None)
        # The energy counter starts again with the driver.
        counted = (before.energy_joules if before else None) or 0
        reloaded = reading.energy_joules is not None and reading.energy_joules < counted
        status = health.judge_health(reading, previous=before.health if before else None, driver_reloaded=reloaded)
        if reading.fault and before:
            gpus.append(_without_readings(before, status, holders))
        else:
            if _is_overcommitted(reading, holders[reading.uuid]):
                status = health.with_warning(status, "Overcommitted")
            gpu = _gpu(reading, reading.uuid, status, holders, units)
            gpus.append(gpu.model_copy(update={"shareable": dra_devices.get(reading.uuid)}))
    gpus += _missing_gpus(sample, list(known.values()), holders)

    notes = []
    if facts.allocations is None:
        notes.append(_NO_SOCKET)
    if len(process_ids(sample)) > 1 and not facts.owners:
        notes.append(_HIDDEN_PROCESSES)
    inventory = Inventory(
        observed_at=now,
        simulated=sample.simulated or None,
        driver_version=sample.driver_version,
        cuda_version=sample.cuda_version,
        boot_id=facts.boot_id,
        sharing=sharing.mode,
        allocation="DRA" if dra_devices else None,
        hard_limits=sample.can_set_hard_limits or None,
        share_bytes=most_per_unit(sample.gpus, sharing),
        share_thread_percentage=threads_per_unit(sample.gpus, sharing),
        gpus=tuple(sorted(gpus, key=lambda gpu: (gpu.index or 0, gpu.uuid))),
        notes=tuple(notes) or None,
    )
    return Snapshot(inventory=inventory, sample=sample, holders=holders, mps_servers=mps_servers)


def fault_snapshot(
    fault: Health, why: str, *, previous: Snapshot | None, boot_id: str | None, now: datetime
) -> Snapshot:
    """For when NVML gives no sample: the GPUs stay listed, without readings, and what had failed stays failed."""
    known = _remembered(previous, boot_id)
    if previous and previous.inventory.status == "failed":
        # Not even a reboot is evidence. Keeping the old boot's ID makes the next sample forget them.
        known, boot_id = previous.inventory.gpus, previous.inventory.boot_id
    gpus = tuple(_without_readings(gpu, health.without_evidence(fault, previous=gpu.health), {}) for gpu in known)
    if previous and previous.inventory.fault and previous.inventory.fault.status == "failed":
        fault = fault.model_copy(update={"status": "failed"})
    inventory = Inventory(
        observed_at=now,
        boot_id=boot_id,
        fault=fault,
        sharing=previous.inventory.sharing if previous else None,
        allocation=previous.inventory.allocation if previous else None,
        hard_limits=previous.inventory.hard_limits if previous else None,
        share_bytes=previous.inventory.share_bytes if previous else None,
        share_thread_percentage=previous.inventory.share_thread_percentage if previous else None,
        gpus=gpus,
        notes=(why,),
    )
    return Snapshot(inventory=inventory)


def _is_overcommitted(reading: GpuReading, holders: Sequence[Holder]) -> bool:
    """DRA's capacity includes what the driver keeps for itself, and nothing on the node checks the shares' sum."""
    claimed = [each for holder in holders for each in holder.allocations if each.claimed_bytes is not None]
    shares = sum((each.claimed_bytes or 0) // each.sharers for each in claimed)
    if reading.memory is None or not shares:
        return False
    has_whole = any(each.claimed_bytes == 0 for each in claimed)
    return has_whole or shares > reading.memory.used_bytes + reading.memory.free_bytes


def _remembered(previous: Snapshot | None, boot_id: str | None) -> Sequence[Gpu]:
    """A reboot is how GPUs are repaired, replaced and removed, so it forgets them."""
    return previous.inventory.gpus if previous and previous.inventory.boot_id == boot_id else ()


def _still_failed(previous: Snapshot | None, sample: Sample) -> Sequence[Gpu]:
    """After a reboot: the failed GPUs, unless the driver now shows every GPU that there is."""
    if previous is None or (sample.gpus and all(reading.uuid for reading in sample.gpus)):
        return ()
    return [
        # The reboot has reset their Xids.
        gpu.model_copy(update={"health": Health(status="failed", reasons=gpu.health.reasons)})
        for gpu in previous.inventory.gpus
        if gpu.health.status == "failed"
    ]


def _missing_gpus(sample: Sample, vanished: list[Gpu], holders: Mapping[str, Sequence[Holder]]) -> list[Gpu]:
    """A GPU that was there before keeps its UUID. One that has never given its UUID is listed by its index."""
    nameless = {reading.index: reading for reading in sample.gpus if reading.uuid is None}
    named = [gpu for gpu in vanished if not gpu.uuid.startswith("unknown-")]
    gpus = []
    # Those that are still at their index first. Indexes can shift, so the others take any that is left.
    for gpu in sorted(named, key=lambda gpu: gpu.index not in nameless):
        index = gpu.index if gpu.index in nameless else next(iter(nameless), None)
        reading = None if index is None else nameless.pop(index)
        gpus.append(_without_readings(gpu, _health_of_missing(reading, gpu), holders))
    for index, reading in nameless.items():
        before = next((gpu for gpu in vanished if gpu.uuid == f"unknown-{index}"), None)
        gpus.append(Gpu(uuid=f"unknown-{index}", index=index, health=_health_of_missing(reading, before)))
    return gpus


def _health_of_missing(reading: GpuReading | None, before: Gpu | None) -> Health:
    if reading is None or reading.fault != "forbidden":
        return health.LOST
    return health.without_evidence(health.FORBIDDEN, previous=before.health if before else None)


def _without_readings(gpu: Gpu, status: Health, holders: Mapping[str, Sequence[Holder]]) -> Gpu:
    migs = tuple(mig.model_copy(update={"memory": Memory()}) for mig in gpu.mig_devices)
    return gpu.model_copy(
        update={
            "health": Health(status=status.status, reasons=status.reasons, xids=status.xids or gpu.health.xids),
            "memory": Memory(),
            "persistence_mode": None,
            "mig_devices": migs,
            "containers": _containers(gpu.uuid, [mig.uuid for mig in migs], holders),
        }
    )


def _gpu(
    reading: GpuReading, uuid: str, status: Health, holders: Mapping[str, Sequence[Holder]], units: Counter[str] | None
) -> Gpu:
    migs = tuple(
        MigDevice(
            uuid=mig.uuid,
            index=mig.index,
            profile=mig.profile,
            memory=device_memory(mig.memory, holders[mig.uuid]),
            units=None if units is None else units[mig.uuid],
        )
        for mig in reading.mig_devices
    )
    memory = device_memory(reading.memory, holders[uuid])
    if reading.mig_enabled:
        # Only what lies in a MIG device can be given out. The parent's own figures need privileges.
        summed = {name: total_of([getattr(mig.memory, name) for mig in migs]) for name in Memory.model_fields}
        own = memory.model_dump(include={"total_bytes", "used_bytes", "free_bytes"}, exclude_none=True)
        memory = Memory(**summed | own)
    return Gpu(
        uuid=uuid,
        index=reading.index,
        model=reading.model,
        compute_capability=reading.compute_capability,
        pci_bus_id=reading.pci_bus_id,
        persistence_mode=reading.persistence_mode,
        memory=memory,
        units=None if units is None else units[uuid],
        health=status,
        energy_joules=reading.energy_joules if status.xids else None,
        mig_devices=migs,
        containers=_containers(uuid, [mig.uuid for mig in migs], holders),
    )


def total_of(amounts: Sequence[int | None]) -> int | None:
    """The sum of those that are known."""
    known = [amount for amount in amounts if amount is not None]
    return sum(known) if known else None


def _containers(uuid: str, mig_uuids: list[str], holders: Mapping[str, Sequence[Holder]]) -> tuple[Container, ...]:
    return tuple(
        Container(
            pod_uid=holder.pod.uid,
            name=holder.container.name,
            granted_bytes=holder.granted_bytes,
            used_bytes=holder.used_bytes,
            utilization=holder.utilization_percent,
            since=holder.container.started_at,
            units=None if holder.units == 1 else holder.units,
            mig_uuid=None if device == uuid else device,
        )
        for device in (uuid, *mig_uuids)
        for holder in holders.get(device, ())
    )
