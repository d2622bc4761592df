"""Acting on what the agents find: an Event for each violation, and an eviction where the project asks for that.

An eviction cannot be undone, so every doubt counts against it. A Node is believed only about the pods that are bound
to it, and only while its inventory is fresh. A pod is warned first, and evicted only on evidence that arrives after its
grace period. Cases are kept in memory, so a takeover or an error starts them again, and can only delay an eviction.
"""

import time
from typing import NamedTuple

import structlog

from gpufence.kube.client import Api
from gpufence.kube.controller import Controller
from gpufence.kube.errors import ApiError
from gpufence.kube.events import post_event
from gpufence.kube.eviction import Evictor
from gpufence.quantities import format_duration
from gpufence_webhook.cache.evidence import Evidence
from gpufence_webhook.cache.nodes import NodeCache, NodeState
from gpufence_webhook.cache.policies import PolicyCache
from gpufence_webhook.controllers.violations import BoundPod, Case, Violation, bound_pod, describe, violation_for
from gpufence_webhook.metrics import Metrics

_PAUSE_SECONDS = 1.0
_EVICTION_RETRY_SECONDS = 60
_REASONS = {"GpuGone": "GPUGone"}
log = structlog.get_logger()


class _Listed(NamedTuple):
    looked_for: set[tuple[str, str]]
    """Pod UIDs and containers. A list serves until a node names another."""
    pods: dict[str, BoundPod]


class Watchdog:
    """A controller whose keys are the names of nodes."""

    def __init__(self, api: Api, policies: PolicyCache, nodes: NodeCache, evictor: Evictor, metrics: Metrics) -> None:
        self._api = api
        self._policies = policies
        self._nodes = nodes
        self._evictor = evictor
        self._metrics = metrics
        self._controller = Controller("watchdog", self._reconcile, pause_seconds=_PAUSE_SECONDS)
        self._listed: dict[str, _Listed] = {}
        self._cases: dict[str, dict[Violation, Case | None]] = {}
        """By node. A violation has no case until its Event has been posted."""

    async def run(self) -> None:
        self._look_at_all()
        try:
            with (
                self._nodes.informer.subscription(self._node_changed),
                self._policies.subscription(self._project_changed),
            ):
                await self._controller.run()
        finally:
            self._metrics.set_findings("watchdog", ())

    def _look_at_all(self) -> None:
        for name, state in self._nodes.states.items():
            if state.evidence:
                self._controller.queue.add(name)

    def _node_changed(self, old: NodeState | None, new: NodeState | None) -> None:
        for state in (old, new):
            if state and state.evidence:
                self._controller.queue.add(state.known.name)

    def _project_changed(self, project: str, *, policy_changed: bool) -> None:
        if policy_changed:
            self._look_at_all()

    async def _reconcile(self, node: str) -> float | None:
        before = self._cases.pop(node, {})
        try:
            cases = await self._pursue_all(node, before)
            if cases:
                self._cases[node] = cases
        finally:
            if before.keys() != self._cases.get(node, {}).keys():
                self._export_findings()
        if any(case is None or violation.evicts for violation, case in cases.items()):
            return _PAUSE_SECONDS
        # Its findings end when it goes stale.
        state = self._nodes.states.get(node)
        return self._nodes.seconds_until_silent(state) if cases and state else None

    async def _pursue_all(self, node: str, before: dict[Violation, Case | None]) -> dict[Violation, Case | None]:
        state = self._nodes.states.get(node)
        if state is None or not self._nodes.is_fresh(state) or not (evidence := self._worth_a_look(state)):
            self._listed.pop(node, None)
            return {}
        pods = await self._pods_on(node, evidence)
        cases: dict[Violation, Case | None] = {}
        for each in evidence:
            if (pod := pods.get(each.pod_uid)) is None:
                continue
            violation = violation_for(each, pod, self._policies.context(pod.reference.namespace))
            if violation is None or violation in cases:
                continue
            case = cases[violation] = before.get(violation)
            try:
                if case is None:
                    cases[violation] = await self._warn(violation, each)
                elif violation.evicts:
                    await self._evict_if_ripe(violation, case, each, state)
            except ApiError as error:
                # One pod, such as one that a disruption budget protects, must not hold up the others on its node.
                log.warning("cannot act on a finding", pod=pod.reference.name, status=error.status, error=str(error))
        return cases

    def _worth_a_look(self, state: NodeState) -> list[Evidence]:
        """Most containers are idle now and then, and listing a node's pods is costly."""
        afters = (stored.project.spec.idle.after for stored in self._policies.projects.values())
        shortest_idle = min(filter(None, afters), default=float("inf"))
        return [each for each in state.evidence if each.kind != "Idle" or each.idle_seconds >= shortest_idle]

    async def _pods_on(self, node: str, evidence: list[Evidence]) -> dict[str, BoundPod]:
        named = {(each.pod_uid, each.container) for each in evidence}
        if node not in self._listed or not named <= self._listed[node].looked_for:
            uids, pods = {uid for uid, _ in named}, {}
            async for body in self._api.each("/api/v1/pods", {"fieldSelector": f"spec.nodeName={node}"}):
                if body["metadata"]["uid"] in uids and (pod := bound_pod(body)):
                    pods[pod.reference.uid] = pod
            self._listed[node] = _Listed(named, pods)
        return self._listed[node].pods

    async def _warn(self, violation: Violation, evidence: Evidence) -> Case:
        message = describe(evidence)
        if violation.evicts:
            grace = format_duration(self._policies.settings.eviction_grace_seconds)
            message += f" If this lasts for {grace}, the pod will be evicted."
        await self._post_event(violation, _REASONS.get(violation.kind, f"GPU{violation.kind}"), message)
        return Case(warned_at=time.monotonic())

    async def _evict_if_ripe(self, violation: Violation, case: Case, evidence: Evidence, state: NodeState) -> None:
        grace, now = self._policies.settings.eviction_grace_seconds, time.monotonic()
        if not case.is_ripe(heard_at=state.heard_at, now=now, grace_seconds=grace) or not self._evictor.may_evict():
            return
        case.retry_at = now + _EVICTION_RETRY_SECONDS
        pod, listed = violation.pod.reference, self._listed[state.known.name]
        # The list may be old. Since then the pod may have begun to end, or have lost its controller.
        body = await self._api.find(pod.path)
        if body is None or bound_pod(body) != violation.pod:
            listed.looked_for.clear()
            return
        await self._evictor.evict(pod)
        listed.pods.pop(pod.uid, None)
        self._metrics.evictions.labels(violation.project, violation.kind).inc()
        log.info("evicted", namespace=pod.namespace, name=pod.name, project=violation.project, finding=violation.kind)
        await self._post_event(violation, "GPUEvicted", f"Evicted by gpufence. {describe(evidence)}")

    async def _post_event(self, violation: Violation, reason: str, message: str) -> None:
        identity = f"{violation.container}/{reason}/{violation.evicts}"
        await post_event(self._api, violation.pod.reference, reason=reason, message=message, identity=identity)

    def _export_findings(self) -> None:
        findings = (
            (each.project, each.pod.reference.namespace, each.pod.reference.name, each.container, each.kind)
            for cases in self._cases.values()
            for each in cases
        )
        self._metrics.set_findings("watchdog", findings)
