"""Counters of joules. For each GPU, attributed + idle + unattributed = measured, and none ever falls."""

from collections import deque
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

from gpufence_agent.monitor.energy.weights import Method, activity_weights
from gpufence_agent.monitor.holders import Holder
from gpufence_agent.monitor.snapshot import Snapshot
from gpufence_agent.sources.gpus.readings import GpuReading

# Long enough for Prometheus to scrape an ended container's last values.
LINGER_SECONDS = 300
_QUIET_INTERVALS_NEEDED = 3
_QUIET_INTERVALS_KEPT = 30


class Series(NamedTuple):
    """The labels of one container on one GPU."""

    gpu_uuid: str
    namespace: str
    pod: str
    container: str
    project: str
    user: str

    @classmethod
    def of(cls, gpu_uuid: str, holder: Holder) -> "Series":
        pod = holder.pod
        return cls(gpu_uuid, pod.namespace, pod.name, holder.container.name, pod.project, pod.user)


@dataclass(kw_only=True)
class ContainerAccount:
    """What one container has used of one GPU so far."""

    seen_at: float
    joules: dict[Method, float] = field(default_factory=dict)


@dataclass(kw_only=True)
class GpuAccount:
    """What one GPU has drawn so far, and what is needed to divide its next interval."""

    reading: GpuReading
    read_at: float
    measured_joules: float = 0
    idle_joules: float = 0
    unattributed_joules: float = 0
    quiet_watts: deque[float] = field(default_factory=lambda: deque(maxlen=_QUIET_INTERVALS_KEPT))


class Meter:
    """Adds up time and energy from one snapshot to the next, by GPU and by container."""

    def __init__(self, *, idle_watts: float | None = None) -> None:
        self._idle_watts = idle_watts
        self._updated_at = 0.0
        self.gpus: dict[str, GpuAccount] = {}
        self.containers: dict[Series, ContainerAccount] = {}

    def idle_watts(self, account: GpuAccount) -> float | None:
        if self._idle_watts is None and len(account.quiet_watts) >= _QUIET_INTERVALS_NEEDED:
            return median(account.quiet_watts)
        return self._idle_watts

    def update(self, snapshot: Snapshot, *, now: float) -> None:
        for uuid, holder in snapshot.holders_by_gpu():
            self.containers.setdefault(Series.of(uuid, holder), ContainerAccount(seen_at=now)).seen_at = now
        self.containers = {key: each for key, each in self.containers.items() if now - each.seen_at < LINGER_SECONDS}
        for gpu in snapshot.sample.gpus:
            if gpu.uuid and not gpu.fault and (gpu.energy_joules is not None or gpu.power_watts is not None):
                if account := self.gpus.get(gpu.uuid):
                    self._account(gpu.uuid, account, gpu, snapshot, seconds=now - account.read_at)
                    account.reading, account.read_at = gpu, now
                else:
                    self.gpus[gpu.uuid] = GpuAccount(reading=gpu, read_at=now)
        self._updated_at = now

    def _account(self, uuid: str, account: GpuAccount, gpu: GpuReading, snapshot: Snapshot, *, seconds: float) -> None:
        # Over samples that were missed, the counter still says how much, but nothing says whose.
        unbroken = account.read_at == self._updated_at
        measured = _measured_joules(account.reading, gpu, seconds=seconds if unbroken else 0)
        if unbroken and seconds > 0 and measured > 0 and _is_quiet(account.reading) and _is_quiet(gpu):
            account.quiet_watts.append(measured / seconds)
        idle = min(measured, (self.idle_watts(account) or 0) * seconds)
        account.measured_joules += measured
        account.idle_joules += idle

        weights = activity_weights(gpu, snapshot) if unbroken else []
        if not (total := sum(weight.amount for weight in weights)):
            account.unattributed_joules += measured - idle
            return
        for holder, amount, method in weights:
            share = (measured - idle) * amount / total
            if holder is None:
                account.unattributed_joules += share
            else:
                joules = self.containers[Series.of(uuid, holder)].joules
                joules[method] = joules.get(method, 0) + share


def _measured_joules(before: GpuReading, after: GpuReading, *, seconds: float) -> float:
    """A counter that fell was reset by a driver reload."""
    if (
        before.energy_joules is not None
        and after.energy_joules is not None
        and after.energy_joules >= before.energy_joules
    ):
        return after.energy_joules - before.energy_joules
    watts = [each.power_watts for each in (before, after) if each.power_watts is not None]
    return sum(watts) / len(watts) * seconds if watts else 0


def _is_quiet(gpu: GpuReading) -> bool:
    if gpu.mig_enabled:
        return bool(gpu.mig_devices) and all(mig.processes == () for mig in gpu.mig_devices)
    return gpu.utilization_percent == 0 and not any(each.sm_percent for each in gpu.processes or ())
