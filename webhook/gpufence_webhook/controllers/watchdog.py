"""The Lease holder's round of the nodes. A Node is believed only about the pods that are bound to it."""

import asyncio
import hashlib
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import structlog

from gpufence.bugs import contained
from gpufence.kube.client import Api
from gpufence.kube.conditions import timestamp
from gpufence.kube.errors import ApiError
from gpufence.quantities import format_duration
from gpufence_webhook.cache.nodes import NodeCache
from gpufence_webhook.cache.policies import PolicyCache
from gpufence_webhook.controllers.violations import (
    BoundPod,
    Case,
    Evidence,
    Violation,
    bound_pod,
    describe,
    violation_for,
)
from gpufence_webhook.metrics import Metrics

_ROUND_SECONDS = 1.0
_MINUTE = 60
_REASONS = {"GpuGone": "GPUGone"}
log = structlog.get_logger()


class _Listed(NamedTuple):
    looked_for: set[tuple[str, str]]
    """Pod UIDs and containers. A list serves until a node names another."""
    pods: dict[str, BoundPod]


class Watchdog:
    """Lives for one term. A new one warns before it evicts, so a takeover can only delay an eviction."""

    def __init__(
        self, api: Api, policies: PolicyCache, nodes: NodeCache, metrics: Metrics, *, leads: Callable[[], bool]
    ) -> None:
        self._api = api
        self._policies = policies
        self._nodes = nodes
        self._metrics = metrics
        self._leads = leads
        self._listed: dict[str, _Listed] = {}
        self._cases: dict[Violation, Case] = {}
        self._evicted_at: deque[float] = deque()

    async def run(self) -> None:
        try:
            while True:
                with contained("controller"):
                    await self._round()
                await asyncio.sleep(_ROUND_SECONDS)
        finally:
            self._metrics.findings.clear()

    async def _round(self) -> None:
        afters = (stored.project.spec.idle.after for stored in self._policies.projects.values())
        shortest_idle = min(filter(None, afters), default=float("inf"))
        standing: set[Violation] = set()
        for node, state in list(self._nodes.states.items()):
            evidence = [each for each in state.evidence if each.kind != "Idle" or each.idle_seconds >= shortest_idle]
            if not evidence or not self._nodes.is_fresh(state):
                continue
            with contained("controller", node=node), suppress(ApiError):
                pods = await self._pods_on(node, evidence)
                for each in evidence:
                    pod = pods.get(each.pod_uid)
                    if pod and (violation := violation_for(each, pod, self._policies.context(pod.namespace))):
                        standing.add(violation)
                        await self._pursue(violation, each, node, state.heard_at)
        self._cases = {violation: case for violation, case in self._cases.items() if violation in standing}
        self._listed = {node: listed for node, listed in self._listed.items() if node in self._nodes.states}
        self._metrics.findings.clear()
        for violation in standing:
            self._metrics.findings.labels(
                violation.project, violation.pod.namespace, violation.pod.name, violation.container, violation.kind
            ).set(1)

    async def _pods_on(self, node: str, evidence: list[Evidence]) -> dict[str, BoundPod]:
        named = {(each.pod_uid, each.container) for each in evidence}
        if node not in self._listed or not named <= self._listed[node].looked_for:
            uids, pods = {uid for uid, _ in named}, {}
            async for body in self._api.each("/api/v1/pods", {"fieldSelector": f"spec.nodeName={node}"}):
                if body["metadata"]["uid"] in uids and (pod := bound_pod(body)):
                    pods[pod.uid] = pod
            self._listed[node] = _Listed(named, pods)
        return self._listed[node].pods

    async def _pursue(self, violation: Violation, evidence: Evidence, node: str, heard_at: float) -> None:
        grace, now = self._policies.settings.eviction_grace_seconds, time.monotonic()
        try:
            if (case := self._cases.get(violation)) is None:
                threat = f" If this lasts for {format_duration(grace)}, the pod will be evicted." * violation.evicts
                await self._post_event(
                    violation, _REASONS.get(violation.kind, f"GPU{violation.kind}"), describe(evidence) + threat
                )
                self._cases[violation] = Case(warned_at=time.monotonic())
            elif (
                violation.evicts
                and case.is_ripe(heard_at=heard_at, now=now, grace_seconds=grace)
                and self._may_evict(now)
            ):
                case.retry_at = now + _MINUTE
                if await self._is_unchanged(violation.pod):
                    await self._evict(violation, evidence)
                    self._listed[node].pods.pop(violation.pod.uid, None)
                else:
                    self._listed[node].looked_for.clear()
        except ApiError as error:
            # A 429 is a disruption budget that forbids the eviction for now.
            log.warning("cannot act on a finding", pod=violation.pod.name, status=error.status, error=str(error))

    async def _is_unchanged(self, pod: BoundPod) -> bool:
        """The list may be old. Since then the pod may have begun to end, or have lost its controller."""
        body = await self._api.find(f"/api/v1/namespaces/{pod.namespace}/pods/{pod.name}")
        return body is not None and bound_pod(body) == pod

    def _may_evict(self, now: float) -> bool:
        while self._evicted_at and now - self._evicted_at[0] > _MINUTE:
            self._evicted_at.popleft()
        return len(self._evicted_at) < self._policies.settings.evictions_per_minute and self._leads()

    async def _evict(self, violation: Violation, evidence: Evidence) -> None:
        pod = violation.pod
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": pod.name, "namespace": pod.namespace},
            "deleteOptions": {"preconditions": {"uid": pod.uid}},
        }
        await self._api.request("POST", f"/api/v1/namespaces/{pod.namespace}/pods/{pod.name}/eviction", eviction)
        self._evicted_at.append(time.monotonic())
        self._metrics.evictions.labels(violation.project, violation.kind).inc()
        log.info("evicted", namespace=pod.namespace, name=pod.name, project=violation.project, finding=violation.kind)
        await self._post_event(violation, "GPUEvicted", f"Evicted by gpufence. {describe(evidence)}")

    async def _post_event(self, violation: Violation, reason: str, message: str) -> None:
        """Its name follows from what it says, so the API server refuses a repeat, from any replica."""
        pod = violation.pod
        digest = hashlib.sha256(f"{pod.uid}/{violation.container}/{reason}/{violation.evicts}".encode()).hexdigest()
        event = {
            "metadata": {"name": f"gpufence.{digest[:32]}"},
            "involvedObject": {
                "apiVersion": "v1",
                "kind": "Pod",
                "namespace": pod.namespace,
                "name": pod.name,
                "uid": pod.uid,
            },
            "type": "Warning",
            "reason": reason,
            "message": message,
            "source": {"component": "gpufence"},
            "count": 1,
            **dict.fromkeys(("firstTimestamp", "lastTimestamp"), timestamp()),
        }
        try:
            await self._api.request("POST", f"/api/v1/namespaces/{pod.namespace}/events", event)
        except ApiError as error:
            if error.status != 409:
                raise
