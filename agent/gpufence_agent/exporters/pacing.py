"""When the Node is worth writing. Every write reaches each scheduler and controller that watches Nodes."""

import math
import random

from gpufence.inventory import SEVERITY, Inventory
from gpufence_agent.monitor.health import PASSING_REASONS

_DRIFT_SECONDS = 60
_HEARTBEAT_SECONDS = (75, 105)
_MAX_SILENCE_SECONDS = 120
# A GPU that is published as cooler twice within this time is hovering at a threshold.
_HOVERING_SECONDS = 600
# An eviction needs a new finding to be confirmed, so for this long it is published more often.
_CONFIRMING_SECONDS = 180
_MEMORY_FRACTION = 0.02


class Pacing:
    """A change of fact or health goes out at once. Readings that move go out at most once a minute.

    To publish a hovering GPU as cooler costs two writes, since it is hot again at once. So that waits for two minutes,
    and its other readings wait for the heartbeat.
    """

    def __init__(self, *, interval_seconds: float) -> None:
        self._interval_seconds = interval_seconds
        self.published: Inventory | None = None
        self._deadline = self._heartbeat_at = self._drift_allowed_at = -math.inf
        self._hovering_until = self._confirming_until = -math.inf

    def is_due(self, inventory: Inventory, *, now: float) -> bool:
        if self.published is None or now >= self._deadline or _is_news(self.published, inventory):
            return True
        if _has_cooled(self.published, inventory):
            return now >= self._hovering_until
        if now >= self._heartbeat_at:
            return True
        return now >= max(self._drift_allowed_at, self._hovering_until) and _has_drifted(self.published, inventory)

    def note_published(self, inventory: Inventory, *, now: float) -> None:
        if self.published is not None and _has_cooled(self.published, inventory):
            self._hovering_until = now + _HOVERING_SECONDS
        fresh = _findings(inventory) - (_findings(self.published) if self.published else set())
        if any(kind != "NotEnforced" for kind, _, _ in fresh):
            self._confirming_until = now + _CONFIRMING_SECONDS
        self.published = inventory
        # Jittered, so that the agents of a rollout do not stay in step.
        self._drift_allowed_at = now + _DRIFT_SECONDS * random.uniform(1, 1.2)
        self._heartbeat_at = now + random.uniform(*_HEARTBEAT_SECONDS)
        # Just before the last sample that falls within the longest silence.
        self._deadline = now + (_MAX_SILENCE_SECONDS // self._interval_seconds - 0.5) * self._interval_seconds
        if inventory.findings and now < self._confirming_until:
            self._deadline = min(self._deadline, now + 3 * self._interval_seconds)


def _facts(inventory: Inventory) -> object:
    gpus = [
        (
            gpu.uuid,
            gpu.model,
            gpu.memory.total_bytes,
            set(gpu.health.reasons) - PASSING_REASONS,
            gpu.health.xids,
            [(device.uuid, device.units) for device in (gpu, *gpu.mig_devices)],
            [(each.pod_uid, each.name, each.granted_bytes, each.mig_uuid, each.held_by) for each in gpu.containers],
        )
        for gpu in inventory.gpus
    ]
    node = inventory.driver_version, inventory.fault, inventory.sharing, inventory.share_bytes, inventory.notes
    return node, inventory.allocation, inventory.hard_limits, gpus, _findings(inventory)


def _findings(inventory: Inventory) -> set[tuple[str, str, str]]:
    return {(each.kind, each.pod_uid, each.container) for each in inventory.findings or ()}


def _severity_changes(old: Inventory, new: Inventory) -> list[int]:
    before = {gpu.uuid: SEVERITY.index(gpu.health.status) for gpu in old.gpus}
    return [SEVERITY.index(gpu.health.status) - before.get(gpu.uuid, 0) for gpu in new.gpus]


def _is_news(old: Inventory, new: Inventory) -> bool:
    return _facts(old) != _facts(new) or any(change > 0 for change in _severity_changes(old, new))


def _has_cooled(old: Inventory, new: Inventory) -> bool:
    return any(change < 0 for change in _severity_changes(old, new))


def _has_drifted(old: Inventory, new: Inventory) -> bool:
    return any(
        abs((after.memory.free_bytes or 0) - (before.memory.free_bytes or 0))
        > (after.memory.total_bytes or 0) * _MEMORY_FRACTION
        for before, after in zip(old.gpus, new.gpus, strict=True)
    )
