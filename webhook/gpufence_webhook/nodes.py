"""The GPU nodes: for warning about pods with nowhere to go, and for acting on what their agents publish."""

import asyncio
from collections.abc import Collection, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

import structlog

from gpufence import names
from gpufence.admission.fleet import Fleet, KnownNode, Reach, known_node
from gpufence.bugs import contained
from gpufence.inventory import Inventory, observed_at_of, staleness
from gpufence.kube.client import Api
from gpufence.kube.conditions import condition, is_ready
from gpufence.kube.errors import ApiError
from gpufence.kube.reflector import Reflector
from gpufence.names import Json
from gpufence.settings import Settings
from gpufence_webhook.watchdog.cases import Evidence, evidence_in

_STALE_CHECK_SECONDS = 2.0
log = structlog.get_logger()


class NodeState(NamedTuple):
    known: KnownNode
    ready: bool
    observed_at: datetime | None
    evidence: tuple[Evidence, ...] = ()

    def staleness(self, now: datetime) -> str | None:
        if self.observed_at is None:
            return "it has no readable inventory"
        return staleness(self.observed_at, node_ready=self.ready, now=now)


class NodeCache:
    def __init__(self, api: Api, settings: Settings) -> None:
        self._api = api
        self._settings = settings
        self._known: dict[str, KnownNode] = {}
        self._fleet: Fleet | None = None
        self.reflector = Reflector(api, "/api/v1/nodes", convert=self._state, on_change=self._changed)

    @property
    def known(self) -> Collection[KnownNode]:
        return self._known.values()

    @property
    def states(self) -> Mapping[str, NodeState]:
        return self.reflector.records

    def reach_of(self, pod: Json) -> Reach | None:
        self._fleet = self._fleet or Fleet(self.known)
        return self._fleet.reach_of(pod)

    async def mark_stale_nodes(self) -> None:
        """An agent that is gone cannot say so itself, and its last word must not stand for ever."""
        while True:
            for name, state in list(self.states.items()):
                why = state.staleness(datetime.now(UTC))
                if why and state.known.labels.get(names.HEALTH_LABEL, "unknown") != "unknown":
                    with contained("controller", node=name), suppress(ApiError):
                        await self._mark_unknown(name)
            await asyncio.sleep(_STALE_CHECK_SECONDS)

    async def _mark_unknown(self, name: str) -> None:
        node = await self._api.get(f"/api/v1/nodes/{name}")
        state = self._state(node)
        if state is None or not (why := state.staleness(datetime.now(UTC))):
            return
        message = f"The inventory is stale: {why}"
        patch = {
            # The version keeps this from overwriting an agent that has just come back.
            "metadata": {
                "resourceVersion": node["metadata"]["resourceVersion"],
                "labels": {names.HEALTH_LABEL: "unknown"},
            },
            "status": {
                "conditions": [
                    condition(node, names.HEALTH_CONDITION, status="Unknown", reason="Stale", message=message)
                ]
            },
        }
        self.reflector.offer(await self._api.patch(f"/api/v1/nodes/{name}/status", patch, strategic=True))
        log.warning("stale node", node=name, why=why)

    def _state(self, node: Json) -> NodeState | None:
        inventory = Inventory.if_readable(node)
        known = known_node(node, self._settings, inventory)
        if not known.units and names.HEALTH_LABEL not in known.labels:
            return None
        if inventory is None:
            return NodeState(known, is_ready(node), observed_at_of(node))
        return NodeState(known, is_ready(node), inventory.observed_at, tuple(evidence_in(inventory)))

    def _changed(self, old: NodeState | None, new: NodeState | None) -> None:
        if not (old and new and old.known._replace(free=new.known.free) == new.known):
            self._fleet = None
        if new is not None:
            self._known[new.known.name] = new.known
        elif old is not None:
            del self._known[old.known.name]
