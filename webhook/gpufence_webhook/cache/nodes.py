"""The GPU nodes: for warning about pods with nowhere to go, and for acting on what their agents publish."""

import time
from collections.abc import Collection, Mapping
from functools import lru_cache, partial
from typing import NamedTuple

from gpufence.admission.fleet import Fleet, KnownNode, Reach, known_node
from gpufence.admission.models import find_models
from gpufence.api import names
from gpufence.inventory import STALE_REASON, Inventory
from gpufence.kube.client import Api
from gpufence.kube.conditions import find_condition, is_ready
from gpufence.kube.informer import Informer
from gpufence.kube.objects import Node, Pod, annotations_of, created_at
from gpufence.settings import Settings
from gpufence_webhook.cache.evidence import Evidence, evidence_in


class NodeState(NamedTuple):
    """What the webhook keeps of a Node."""

    known: KnownNode
    ready: bool
    created: float
    inventory_hash: int
    heard_at: float
    """When this process saw the inventory change, on its monotonic clock. The node's own clock may say anything."""
    marked_stale: bool
    evidence: tuple[Evidence, ...] = ()


class NodeCache:
    """The nodes that have GPUs, or have had an agent."""

    def __init__(self, api: Api, settings: Settings) -> None:
        self._settings = settings
        self._fleet: Fleet | None = None
        self.find_models = lru_cache(maxsize=4096)(partial(find_models, reach_of=self.reach_of))
        self.informer = Informer(api, "/api/v1/nodes", convert=self.state_of, on_change=self._changed)

    @property
    def known(self) -> Collection[KnownNode]:
        return [state.known for state in self.states.values()]

    @property
    def states(self) -> Mapping[str, NodeState]:
        return self.informer.records

    def reach_of(self, pod: Pod) -> Reach | None:
        self._fleet = self._fleet or Fleet(self.known)
        return self._fleet.reach_of(pod)

    def is_fresh(self, state: NodeState) -> bool:
        return not state.marked_stale and state.ready and self.seconds_until_silent(state) > 0

    def seconds_until_silent(self, state: NodeState) -> float:
        """Return how long its agent may still say nothing before its inventory is stale."""
        return state.heard_at + self._settings.stale_after_seconds - time.monotonic()

    def state_of(self, node: Node) -> NodeState | None:
        inventory = Inventory.if_readable(node)
        known = known_node(node, self._settings, inventory)
        if not known.units and names.HEALTH_LABEL not in known.labels:
            return None
        # The wait for a new node's agent is timed like any other silence.
        published = hash((annotations_of(node).get(names.INVENTORY_ANNOTATION), known.awaits_its_agent))
        before = self.states.get(known.name)
        return NodeState(
            known=known,
            ready=is_ready(node),
            created=created_at(node),
            inventory_hash=published,
            heard_at=before.heard_at if before and before.inventory_hash == published else time.monotonic(),
            marked_stale=find_condition(node, names.HEALTH_CONDITION).get("reason") == STALE_REASON,
            evidence=tuple(evidence_in(inventory)) if inventory else (),
        )

    def _changed(self, old: NodeState | None, new: NodeState | None) -> None:
        if is_another_kind(old, new):
            self._fleet = None
            self.find_models.cache_clear()


def is_another_kind(old: NodeState | None, new: NodeState | None) -> bool:
    """Whether a change to a node changes which pods it could take."""
    return not (old and new and old.known._replace(free=new.known.free) == new.known)
