"""The GPU nodes: for warning about pods with nowhere to go, and for acting on what their agents publish."""

import asyncio
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import NamedTuple

import structlog

from gpufence.admission.fleet import Fleet, KnownNode, Reach, known_node
from gpufence.api import names
from gpufence.bugs import contained
from gpufence.inventory import STALE_PREFIX, STALE_REASON, Inventory
from gpufence.kube.client import Api
from gpufence.kube.conditions import condition, find_condition, is_ready
from gpufence.kube.errors import ApiError
from gpufence.kube.informer import Informer
from gpufence.kube.objects import Json, annotations_of
from gpufence.quantities import format_duration
from gpufence.settings import Settings
from gpufence_webhook.controllers.violations import Evidence, evidence_in

_STALE_CHECK_SECONDS = 2.0
log = structlog.get_logger()


class NodeState(NamedTuple):
    known: KnownNode
    ready: bool
    inventory_hash: int
    heard_at: float
    """When this process saw the inventory change, on its monotonic clock. The node's own clock may say anything."""
    marked_stale: bool
    evidence: tuple[Evidence, ...] = ()


class NodeCache:
    def __init__(self, api: Api, settings: Settings) -> None:
        self._api = api
        self._settings = settings
        self._known: dict[str, KnownNode] = {}
        self._fleet: Fleet | None = None
        self.informer = Informer(api, "/api/v1/nodes", convert=self._state, on_change=self._changed)

    @property
    def known(self) -> Collection[KnownNode]:
        return self._known.values()

    @property
    def states(self) -> Mapping[str, NodeState]:
        return self.informer.records

    def reach_of(self, pod: Json) -> Reach | None:
        self._fleet = self._fleet or Fleet(self.known)
        return self._fleet.reach_of(pod)

    def is_fresh(self, state: NodeState) -> bool:
        return not (state.marked_stale or self._why_stale(state))

    async def mark_stale_nodes(self) -> None:
        """An agent that is gone cannot say so itself, and its last word must not stand for ever."""
        while True:
            for name, state in list(self.states.items()):
                if names.HEALTH_LABEL in state.known.labels and not state.marked_stale and self._why_stale(state):
                    with contained("controller", node=name), suppress(ApiError):
                        await self._mark_stale(name)
            await asyncio.sleep(_STALE_CHECK_SECONDS)

    def _why_stale(self, state: NodeState) -> str | None:
        if not state.ready:
            return "the Node is not Ready"
        if time.monotonic() - state.heard_at > self._settings.stale_after_seconds:
            return f"its agent has been silent for over {format_duration(self._settings.stale_after_seconds)}"
        return None

    async def _mark_stale(self, name: str) -> None:
        node = await self._api.get(f"/api/v1/nodes/{name}")
        state = self._state(node)
        if state is None or not (why := self._why_stale(state)):
            return
        # Silence is no evidence that a failed GPU works again.
        health, status = ("failed", "False") if state.known.has_failed else ("unknown", "Unknown")
        stale = condition(node, names.HEALTH_CONDITION, status=status, reason=STALE_REASON, message=STALE_PREFIX + why)
        patch = {
            # The version keeps this from overwriting an agent that has just come back.
            "metadata": {
                "resourceVersion": node["metadata"]["resourceVersion"],
                "labels": {names.HEALTH_LABEL: health},
            },
            "status": {"conditions": [stale]},
        }
        self.informer.offer(await self._api.patch(f"/api/v1/nodes/{name}/status", patch, strategic=True))
        log.warning("stale node", node=name, why=why)

    def _state(self, node: Json) -> NodeState | None:
        inventory = Inventory.if_readable(node)
        known = known_node(node, self._settings, inventory)
        if not known.units and names.HEALTH_LABEL not in known.labels:
            return None
        published, before = hash(annotations_of(node).get(names.INVENTORY_ANNOTATION)), self.states.get(known.name)
        return NodeState(
            known=known,
            ready=is_ready(node),
            inventory_hash=published,
            heard_at=before.heard_at if before and before.inventory_hash == published else time.monotonic(),
            marked_stale=find_condition(node, names.HEALTH_CONDITION).get("reason") == STALE_REASON,
            evidence=tuple(evidence_in(inventory)) if inventory else (),
        )

    def _changed(self, old: NodeState | None, new: NodeState | None) -> None:
        if not (old and new and old.known._replace(free=new.known.free) == new.known):
            self._fleet = None
        if new is not None:
            self._known[new.known.name] = new.known
        elif old is not None:
            del self._known[old.known.name]
