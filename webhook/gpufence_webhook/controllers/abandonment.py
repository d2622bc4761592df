"""Finding the waiting pods that no quota concerns any more: their project has gone, or admission is switched off."""

import asyncio
import time
from collections.abc import Callable

import structlog

from gpufence.admission.policy_edits import MOVE_SECONDS
from gpufence.api import names
from gpufence.kube.client import Api
from gpufence.kube.controller import Controller
from gpufence.kube.informer import Informer
from gpufence.kube.objects import labels_of
from gpufence.kube.pods import PodReference
from gpufence.quota.consumers import Consumer
from gpufence_webhook.cache.pods import PodCache
from gpufence_webhook.cache.policies import PolicyCache

# A project or a webhook configuration that is being replaced is gone for a moment.
_GONE_SECONDS = 5
log = structlog.get_logger()


class Abandonment:
    """A controller with one key. It hands each such pod to `release`."""

    def __init__(
        self, api: Api, policies: PolicyCache, pods: PodCache, *, release: Callable[[PodReference], None]
    ) -> None:
        self._api = api
        self._policies = policies
        self._pods = pods
        self._release = release
        self._controller = Controller("abandoned pods", self._find_abandoned)
        self._webhooks: Informer[bool] = Informer(
            api,
            names.VALIDATING_WEBHOOKS_PATH,
            convert=bool,
            on_change=lambda *_: self._controller.queue.add(None),
            params={"fieldSelector": f"metadata.name={names.WEBHOOKS_NAME}"},
        )
        self._abandoned_at: dict[str, float] = {}
        self._given_up: set[str] = set()
        """The namespaces that a live read has shown to be abandoned."""

    async def run(self) -> None:
        with self._policies.subscription(self._project_changed), self._pods.informer.subscription(self._pod_changed):
            async with asyncio.TaskGroup() as group:
                group.create_task(self._webhooks.run())
                await self._webhooks.synced.wait()
                self._controller.queue.add(None)
                await self._controller.run()

    def is_confirmed(self, namespace: str) -> bool:
        return namespace in self._given_up and self._is_abandoned(namespace)

    def _project_changed(self, project: str, *, policy_changed: bool) -> None:
        if policy_changed:
            self._controller.queue.add(None)

    def _pod_changed(self, old: Consumer | None, new: Consumer | None) -> None:
        if new and new.is_waiting and self._is_abandoned(new.namespace):
            self._controller.queue.add(None, after=1)

    def _is_switched_off(self) -> bool:
        return self._webhooks.synced.is_set() and not self._webhooks.records

    def _is_abandoned(self, namespace: str) -> bool:
        return self._is_switched_off() or self._policies.assignments.owner_of(namespace) is None

    async def _find_abandoned(self, _: None) -> float | None:
        now, waiting = time.monotonic(), self._pods.consumers.waiting
        abandoned = set(filter(self._is_abandoned, waiting.namespaces))
        self._abandoned_at = {namespace: self._abandoned_at.get(namespace, now) for namespace in abandoned}
        self._given_up &= abandoned
        for namespace, since in self._abandoned_at.items():
            if namespace not in self._given_up and now - since >= _GONE_SECONDS:
                await self._give_up_if_confirmed(namespace, seconds=now - since)
            for pod in waiting.pods_in(namespace) if namespace in self._given_up else ():
                self._release(pod.reference)
        return _GONE_SECONDS if abandoned else None

    async def _give_up_if_confirmed(self, namespace: str, *, seconds: float) -> None:
        """A gate cannot be put back, so this goes by live reads."""
        if await self._api.find(f"{names.VALIDATING_WEBHOOKS_PATH}/{names.WEBHOOKS_NAME}") is not None:
            if (await self._policies.live_context(namespace)).policy is not None:
                return
            if seconds < MOVE_SECONDS and await self._has_left_a_project(namespace):
                return
        log.warning("releasing pods that no quota concerns any more", namespace=namespace)
        self._given_up.add(namespace)

    async def _has_left_a_project(self, namespace: str) -> bool:
        """As against one whose project has been deleted."""
        for record in self._pods.consumers.waiting.pods_in(namespace)[:1]:
            pod = await self._api.find(record.reference.path)
            return labels_of(pod or {}).get(names.PROJECT_LABEL) in self._policies.projects
        return False
