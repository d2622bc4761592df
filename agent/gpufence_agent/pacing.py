"""When the Node is worth writing. Every write reaches each scheduler and controller that watches Nodes."""

import math
import random

from gpufence.inventory import SEVERITY, Inventory
from gpufence_agent.health import THERMAL_REASONS

_DRIFT_SECONDS = 60
# A GPU that hovers at a temperature threshold is published as cooler only this often.
_COOLING_SECONDS = 120
_HEARTBEAT_SECONDS = (75, 105)
_LONGEST_SILENCE_SECONDS = 115
# An eviction needs a new finding to be confirmed, so for this long it is published more often.
_CONFIRMING_SECONDS = 180
_MEMORY_FRACTION = 0.02


class Pacing:
    """A change of fact or health goes out at once. Readings that move go out at most once a minute."""

    def __init__(self, *, interval_seconds: float) -> None:
        self._interval_seconds = interval_seconds
        self.published: Inventory | None = None
        self._heartbeat_at = self._drift_allowed_at = self._cooling_allowed_at = self._confirming_until = -math.inf

    def is_due(self, inventory: Inventory, *, now: float) -> bool:
        if self.published is None or now >= self._heartbeat_at or _is_news(self.published, inventory):
            return True
        if now >= self._cooling_allowed_at and _has_cooled(self.published, inventory):
            return True
        return now >= self._drift_allowed_at and _has_drifted(self.published, inventory)

    def note_published(self, inventory: Inventory, *, now: float) -> None:
        if self.published is not None and _has_cooled(self.published, inventory):
            self._cooling_allowed_at = now + _COOLING_SECONDS
        fresh = _findings(inventory) - (_findings(self.published) if self.published else set())
        if any(kind != "NotEnforced" for kind, _, _ in fresh):
            self._confirming_until = now + _CONFIRMING_SECONDS
        self.published = inventory
        # Jittered, so that the agents of a rollout do not stay in step.
        self._drift_allowed_at = now + _DRIFT_SECONDS * random.uniform(1, 1.2)
        pause = min(random.uniform(*_HEARTBEAT_SECONDS), _LONGEST_SILENCE_SECONDS - self._interval_seconds)
        if inventory.findings and now < self._confirming_until:
            pause = min(pause, 3 * self._interval_seconds)
        self._heartbeat_at = now + pause


def _facts(inventory: Inventory) -> object:
    gpus = [
        (
            gpu.uuid,
            gpu.model,
            gpu.memory.total_bytes,
            set(gpu.health.reasons) - THERMAL_REASONS,
            gpu.health.xids,
            [mig.uuid for mig in gpu.mig_devices],
            [(each.pod_uid, each.name, each.granted_bytes, each.mig_uuid) for each in gpu.containers],
        )
        for gpu in inventory.gpus
    ]
    node = inventory.driver_version, inventory.fault, inventory.sharing, inventory.share_bytes, inventory.notes
    return node, gpus, _findings(inventory)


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
