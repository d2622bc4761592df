"""Gangs that have their quota, and do not all find a node. Those that did find one then hold GPUs for nothing."""

from collections.abc import Callable

import structlog

from gpufence.kube.client import Api
from gpufence.kube.controller import Controller
from gpufence.kube.errors import ApiError
from gpufence.kube.events import post_event
from gpufence.kube.eviction import evict
from gpufence.quantities import format_duration
from gpufence.quota.consumers import Consumer
from gpufence.quota.gangs import FINDING, Muster, muster
from gpufence.quota.policy import Project
from gpufence.text import quoted
from gpufence_webhook.cache.pods import PodCache
from gpufence_webhook.cache.policies import PolicyCache
from gpufence_webhook.metrics import Metrics

_PAUSE_SECONDS = 1.0
_EVICTION_RETRY_SECONDS = 60
log = structlog.get_logger()


class GangStarts:
    """A controller whose keys are a namespace and a gang's name."""

    def __init__(
        self, api: Api, policies: PolicyCache, pods: PodCache, metrics: Metrics, *, leads: Callable[[], bool]
    ) -> None:
        self._api = api
        self._policies = policies
        self._pods = pods
        self._metrics = metrics
        self._leads = leads
        self._controller = Controller("gang starts", self._reconcile, pause_seconds=_PAUSE_SECONDS)
        self._late: dict[tuple[str, str], list[tuple[str, ...]]] = {}

    async def run(self) -> None:
        self._project_changed("", policy_changed=True)
        try:
            with (
                self._policies.subscription(self._project_changed),
                self._pods.informer.subscription(self._pod_changed),
            ):
                await self._controller.run()
        finally:
            self._metrics.set_findings("gangs", ())

    def _project_changed(self, project: str, *, policy_changed: bool) -> None:
        for key in self._pods.consumers.waiting.gangs if policy_changed else ():
            self._controller.queue.add(key)

    def _pod_changed(self, old: Consumer | None, new: Consumer | None) -> None:
        for pod in (old, new):
            if pod and pod.membership and not pod.is_waiting:
                self._controller.queue.add((pod.namespace, pod.membership.gang.name))

    async def _reconcile(self, key: tuple[str, str]) -> float | None:
        context, members = self._policies.context(key[0]), self._pods.consumers.waiting.members_of(*key)
        if not members or context.project is None or not context.waits:
            self._set_late(key, [])
            return None
        gang, project = muster(members), context.project
        deadline = gang.start_deadline(project.spec.queue.gang_start_timeout)
        if deadline is None or (seconds := deadline - self._api.clock.now()) > 0:
            self._set_late(key, [])
            return None if deadline is None else seconds
        self._set_late(key, [(project.name, pod.namespace, pod.name, "", FINDING) for pod in gang.running])
        return await self._report_and_evict(gang, project)

    async def _report_and_evict(self, gang: Muster, project: Project) -> float | None:
        timeout = format_duration(project.spec.queue.gang_start_timeout)
        name, size = gang.gang
        cause = f"Gang {quoted(name)} has its GPU quota, but not all {size} of its pods found a node in {timeout}."
        evicted = [pod for pod in gang.running if pod.shape.is_preemptible]
        for pod in gang.running:
            outcome = "This pod is preemptible, and is evicted." if pod in evicted else "See why its Pending pods wait."
            await post_event(
                self._api, pod.reference, reason=f"GPU{FINDING}", message=f"{cause} {outcome}", identity=FINDING
            )
        again = None
        # Those without a node go last. They keep the gang late, so that a refused eviction is tried again.
        for pod in sorted(evicted, key=lambda pod: not pod.node):
            if not self._leads() or (again and not pod.node):
                break
            try:
                await evict(self._api, pod.reference)
            except ApiError as error:
                log.warning("cannot evict", pod=pod.name, status=error.status, error=str(error))
                again = again if error.status == 404 else _EVICTION_RETRY_SECONDS
                continue
            self._metrics.evictions.labels(project.name, FINDING).inc()
            log.info("evicted", namespace=pod.namespace, name=pod.name, project=project.name, finding=FINDING)
        return again

    def _set_late(self, key: tuple[str, str], findings: list[tuple[str, ...]]) -> None:
        if self._late.pop(key, None) or findings:
            if findings:
                self._late[key] = findings
            self._metrics.set_findings("gangs", (row for rows in self._late.values() for row in rows))
