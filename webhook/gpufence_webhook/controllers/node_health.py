"""Nodes whose agent is silent. Its last word must not stand, and a new node must not wait for it for ever."""

import structlog

from gpufence.api import names
from gpufence.inventory import STALE_PREFIX, STALE_REASON
from gpufence.kube.client import Api
from gpufence.kube.conditions import condition
from gpufence.kube.controller import Controller
from gpufence.kube.objects import Node, labels_of
from gpufence.quantities import format_duration
from gpufence.settings import Settings
from gpufence_webhook.cache.nodes import NodeCache, NodeState

_RECHECK_SECONDS = 2.0
log = structlog.get_logger()


class NodeHealth:
    """A controller whose keys are the names of nodes."""

    def __init__(self, api: Api, nodes: NodeCache, settings: Settings) -> None:
        self._api = api
        self._nodes = nodes
        self._settings = settings
        self._controller = Controller("node health", self._reconcile)

    async def run(self) -> None:
        for name in self._nodes.states:
            self._controller.queue.add(name)
        with self._nodes.informer.subscription(self._node_changed):
            await self._controller.run()

    def _node_changed(self, _: NodeState | None, new: NodeState | None) -> None:
        if new is not None:
            self._controller.queue.add(new.known.name)

    async def _reconcile(self, name: str) -> float | None:
        state = self._nodes.states.get(name)
        if state is not None and state.known.awaits_its_agent:
            return await self._stop_waiting_when_due(state)
        if state is None or state.marked_stale or names.HEALTH_LABEL not in state.known.labels:
            return None
        if not self._why_stale(state):
            return self._nodes.seconds_until_silent(state)
        # It may be our watch that has fallen silent, and not the agent. What this read shows is of unknown age, so it
        # stays out of the cache, where the watchdog would take it for fresh evidence.
        node = await self._api.find(f"/api/v1/nodes/{name}")
        if node is None or (live := self._nodes.state_of(node)) is None:
            return None
        if not (why := self._why_stale(live)):
            return _RECHECK_SECONDS
        await self._mark_stale(node, why, has_failed=live.known.has_failed)
        return None

    async def _stop_waiting_when_due(self, state: NodeState) -> float | None:
        if (seconds := self._nodes.seconds_until_silent(state)) > 0:
            return seconds
        path = f"/api/v1/nodes/{state.known.name}"
        node = await self._api.find(path)
        if node is not None and labels_of(node).get(names.SHARING_LABEL) == names.SHARING_PENDING:
            metadata = {"resourceVersion": node["metadata"]["resourceVersion"], "labels": {names.SHARING_LABEL: None}}
            await self._api.patch(f"{path}/status", {"metadata": metadata})
            log.warning("no agent has published on a new node", node=state.known.name)
        return None

    def _why_stale(self, state: NodeState) -> str | None:
        if not state.ready:
            return "the Node is not Ready"
        if self._nodes.seconds_until_silent(state) <= 0:
            return f"its agent has been silent for over {format_duration(self._settings.stale_after_seconds)}"
        return None

    async def _mark_stale(self, node: Node, why: str, *, has_failed: bool) -> None:
        # Silence is no evidence that a failed GPU works again.
        health, status = ("failed", "False") if has_failed else ("unknown", "Unknown")
        stale = condition(node, names.HEALTH_CONDITION, status=status, reason=STALE_REASON, message=STALE_PREFIX + why)
        name, version = node["metadata"]["name"], node["metadata"]["resourceVersion"]
        patch = {
            # The version keeps this from overwriting an agent that has just come back.
            "metadata": {"resourceVersion": version, "labels": {names.HEALTH_LABEL: health}},
            "status": {"conditions": [stale]},
        }
        self._nodes.informer.offer(await self._api.patch(f"/api/v1/nodes/{name}/status", patch, strategic=True))
        log.warning("stale node", node=name, why=why)
