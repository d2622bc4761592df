"""What is wrong with each container, once it has lasted. A reading that is unknown is never evidence."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from typing import get_args

from gpufence.inventory import Container, Finding, FindingKind, Gpu
from gpufence_agent.monitor.holders import Holder
from gpufence_agent.monitor.snapshot import Snapshot
from gpufence_agent.sources.gpus.readings import OVERUSE_TOLERANCE_BYTES, GpuReading, MigReading, Sample

SUSTAINED_SAMPLES = 3
MAX_FINDINGS = 100

_ContainerId = tuple[str, str]


class Findings:
    """Remembers only unbroken runs of samples, so a gap or a restart starts every count again."""

    def __init__(self) -> None:
        self._runs: dict[tuple[str, ...], int] = {}
        self._idle: dict[_ContainerId, tuple[float, int]] = {}

    def added_to(self, snapshot: Snapshot, *, now: float) -> Snapshot:
        """`now` is monotonic."""
        inventory = snapshot.inventory
        seen = {(each.kind, each.pod_uid, each.container, each.gpu_uuid): each for each in _seen_now(snapshot)}
        self._runs = {key: self._runs.get(key, 0) + 1 for key in seen}
        lasting = [finding for key, finding in seen.items() if self._runs[key] >= SUSTAINED_SAMPLES]
        lasting.sort(key=lambda each: (get_args(FindingKind).index(each.kind), each.pod_uid, each.container))
        notes = inventory.notes
        if len(lasting) > MAX_FINDINGS:
            notes = (*(notes or ()), f"Only the {MAX_FINDINGS} gravest findings are listed.")

        runs = {key: self._idle.get(key, (now, 0)) for key in _idle_now(snapshot)}
        self._idle = {key: (since, samples + 1) for key, (since, samples) in runs.items()}
        dated = partial(self._dated, observed_at=inventory.observed_at, now=now)
        gpus = tuple(
            gpu.model_copy(update={"containers": tuple(map(dated, _with_enforcers(gpu, snapshot)))})
            for gpu in inventory.gpus
        )
        update = {"gpus": gpus, "findings": tuple(lasting[:MAX_FINDINGS]) or None, "notes": notes}
        return replace(snapshot, inventory=inventory.model_copy(update=update))

    def _dated(self, container: Container, *, observed_at: datetime, now: float) -> Container:
        since, samples = self._idle.get((container.pod_uid, container.name), (now, 0))
        if samples < SUSTAINED_SAMPLES:
            return container
        # Counted back from this sample, so that a step of the wall clock moves both dates alike.
        return container.model_copy(update={"idle_since": observed_at - timedelta(seconds=int(now - since))})


def _devices(sample: Sample) -> dict[str, GpuReading | MigReading]:
    return {device.uuid: device for gpu in sample.gpus if not gpu.fault for device in gpu.devices if device.uuid}


def _seen_now(snapshot: Snapshot) -> Iterator[Finding]:
    devices = _devices(snapshot.sample)
    # The kubelet does not list init containers, and may spell a device in a way that we cannot match.
    placed = {holder.id for uuid in devices for holder in snapshot.holders.get(uuid, ()) if holder.units}
    for uuid, holders in snapshot.holders.items():
        for holder in holders:
            if holder.pod.exempt:
                continue
            cap = _cap_beside_its_sharers(holder, holders)
            found: dict[FindingKind, object] = {"GpuGone": holder.units and _is_gone(uuid, snapshot.sample)}
            if device := devices.get(uuid):
                found = {
                    "Overuse": cap and (holder.used_bytes or 0) > cap + OVERUSE_TOLERANCE_BYTES,
                    "UngrantedUse": _is_ungranted(holder, placed),
                    "NotEnforced": _is_not_enforced(holder, device, snapshot),
                }
            for kind in filter(found.__getitem__, found):
                amounts = {"used_bytes": holder.used_bytes, "granted_bytes": cap} if kind == "Overuse" else {}
                yield Finding(
                    kind=kind, pod_uid=holder.pod.uid, container=holder.container.name, gpu_uuid=uuid, **amounts
                )


def _cap_beside_its_sharers(holder: Holder, holders: Sequence[Holder]) -> int:
    """Containers that use one claim have its share between them. Each may use what the others leave, and an even part
    in any case."""
    shares = {each.share_id for each in holder.allocations if each.sharers > 1}
    if not shares or not holder.cap_bytes:
        return holder.cap_bytes
    others = (each for each in holders if each is not holder and any(a.share_id in shares for a in each.allocations))
    return max(holder.granted_bytes or 0, holder.cap_bytes - sum(each.used_bytes or 0 for each in others))


def _is_gone(uuid: str, sample: Sample) -> bool:
    if any(gpu.uuid == uuid and gpu.fault == "lost" for gpu in sample.gpus):
        return True
    hidden = any(
        gpu.fault in ("unreadable", "forbidden") or gpu.mig_unreadable or (gpu.mig_enabled and not gpu.mig_devices)
        for gpu in sample.gpus
    )
    return uuid.startswith(("GPU-", "MIG-")) and uuid not in _devices(sample) and not hidden


def _is_ungranted(holder: Holder, placed: set[_ContainerId]) -> bool:
    container = holder.container
    could_be_its_own = container.has_other_devices or (container.asks_for_gpu and holder.id not in placed)
    return holder.units == 0 and not could_be_its_own and any(each.used_bytes != 0 for each in holder.processes)


def _with_enforcers(gpu: Gpu, snapshot: Snapshot) -> Iterator[Container]:
    reading = _devices(snapshot.sample).get(gpu.uuid)
    holders = {holder.id: holder for holder in snapshot.holders.get(gpu.uuid, ())}
    for container in gpu.containers:
        holder = holders.get((container.pod_uid, container.name))
        if reading is None or holder is None or not holder.cap_bytes or holder.units == 0:
            yield container
        else:
            yield container.model_copy(update={"held_by": _enforcer(holder, reading, snapshot)})


def _enforcer(holder: Holder, device: GpuReading | MigReading, snapshot: Snapshot) -> str | None:
    if _has_its_hard_limit(holder, device):
        return "driver"
    if holder.container.hard_cap_bytes and not holder.container.is_running:
        return None
    # MPS caps only a container's first GPU, and nothing here says which that is.
    if _escapes_mps(holder, device, snapshot) or _devices_held(holder, snapshot) > 1:
        return "nothing"
    return "mps" if snapshot.inventory.sharing == "mps" or holder.processes else None


def _devices_held(holder: Holder, snapshot: Snapshot) -> int:
    return sum(bool(each.units) for holders in snapshot.holders.values() for each in holders if each.id == holder.id)


def _has_its_hard_limit(holder: Holder, device: GpuReading | MigReading) -> bool:
    """Only if it reads back as the grant. An older toolkit sets none, and an image's own variable can win."""
    container = holder.container
    limits = device.hard_limits if isinstance(device, GpuReading) else ()
    grant = holder.cap_bytes if container.has_claimed_gpus else container.hard_cap_bytes
    return (container.runtime_id, grant) in limits


def _is_not_enforced(holder: Holder, device: GpuReading | MigReading, snapshot: Snapshot) -> bool:
    container = holder.container
    if container.hard_cap_bytes:
        return container.is_running and holder.units != 0 and not _has_its_hard_limit(holder, device)
    # Nothing is meant to hold a claim's share but a hard limit.
    capped = (container.cap_bytes or container.cap_threads) and not container.has_claimed_gpus
    return bool(capped) and _escapes_mps(holder, device, snapshot)


def _escapes_mps(holder: Holder, device: GpuReading | MigReading, snapshot: Snapshot) -> bool:
    if any(each.is_mps_client for each in holder.processes):
        return False
    processes = device.processes or ()
    if any(each.pid in snapshot.mps_servers for each in processes) and not any(
        each.is_mps_client for each in processes
    ):
        # There is a server, and this driver does not say who its clients are.
        return False
    return snapshot.inventory.sharing not in ("mps", None) or any(each.used_bytes for each in holder.processes)


def _idle_now(snapshot: Snapshot) -> set[_ContainerId]:
    """Those of pods that are idle on every device that they hold, since it is the pod that would be evicted."""
    devices = _devices(snapshot.sample)
    held = [(uuid, holder) for uuid, holders in snapshot.holders.items() for holder in holders]
    busy = {
        holder.pod.uid
        for uuid, holder in held
        # One without a runtime ID has not started: its image is being pulled, or an init container is at work.
        if not (uuid in devices and holder.container.runtime_id and _is_idle(holder, devices[uuid], snapshot))
    }
    return {holder.id for _, holder in held if holder.container.asks_for_gpu and holder.pod.uid not in busy}


def _is_idle(holder: Holder, device: GpuReading | MigReading, snapshot: Snapshot) -> bool:
    if isinstance(device, MigReading):
        # MIG has no utilization, so only an empty device is known to be idle.
        return device.processes == ()
    processes = device.processes or ()
    if device.utilization_percent == 0 and not any(each.sm_percent for each in processes):
        return True
    under_mps = any(each.is_mps_client or each.pid in snapshot.mps_servers for each in processes)
    if under_mps or snapshot.inventory.sharing == "mps" or holder.used_bytes is None:
        return False
    # A busy GPU with no busy process means that the driver is not telling.
    return any(each.sm_percent for each in processes) and all(each.sm_percent == 0 for each in holder.processes)
