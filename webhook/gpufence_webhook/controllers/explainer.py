"""Telling each waiting pod why: in its PodScheduled message, and in an Event, which is what `describe` shows.

A line can have thousands of pods, and each costs two writes. So this goes slowly, from the front of each lane, and
leaves alone the pods that are released at once. Further back, a message is not rewritten just because another limit
binds now.
"""

from collections.abc import Iterator
from contextlib import suppress

from gpufence.admission.line_view import pod_message, topic_of
from gpufence.kube.client import Api
from gpufence.kube.controller import Controller
from gpufence.kube.errors import ApiError
from gpufence.kube.events import post_event
from gpufence.quota.consumers import Consumer
from gpufence.quota.lanes import Cause
from gpufence.quota.line import Line
from gpufence_webhook.cache.pods import PodCache
from gpufence_webhook.cache.policies import PolicyCache, StoredProject

_PAUSE_SECONDS = 1.0
_PODS_PER_LOOK = 20
_FRONT = 10


class Explainer:
    """A controller whose keys are the names of projects."""

    def __init__(self, api: Api, policies: PolicyCache, pods: PodCache) -> None:
        self._api = api
        self._policies = policies
        self._pods = pods
        self._controller = Controller("explanations", self._reconcile, pause_seconds=_PAUSE_SECONDS)
        self._refused: set[str] = set()
        """The UIDs of pods that may not be written to, which must not use up the others' turns."""

    async def run(self) -> None:
        for project in self._policies.projects:
            self._project_changed(project, policy_changed=False)
        with self._policies.subscription(self._project_changed), self._pods.informer.subscription(self._pod_changed):
            await self._controller.run()

    def _project_changed(self, project: str, *, policy_changed: bool) -> None:
        stored = self._policies.projects.get(project)
        if stored and stored.ledger and stored.ledger.line.pods:
            self._controller.queue.add(project, after=_PAUSE_SECONDS)

    def _pod_changed(self, old: Consumer | None, new: Consumer | None) -> None:
        if old and not (new and new.is_waiting):
            self._refused.discard(old.uid)
        if new and new.is_waiting and (project := self._policies.assignments.owner_of(new.namespace)):
            self._controller.queue.add(project, after=_PAUSE_SECONDS)

    async def _reconcile(self, project: str) -> float | None:
        stored = self._policies.projects.get(project)
        untold = sorted(self._untold(stored), key=lambda each: (each[0], each[1].created)) if stored else []
        settled_at = self._api.clock.now() - _PAUSE_SECONDS
        for _, pod, message in untold[:_PODS_PER_LOOK]:
            if pod.created <= settled_at:
                await self._tell(pod, message)
        return _PAUSE_SECONDS if untold else None

    def _untold(self, stored: StoredProject) -> Iterator[tuple[int, Consumer, str]]:
        """Yield the first few pods of each lane whose message is out of date, with their position there."""
        if stored.ledger is None or not stored.ledger.line.pods:
            return
        line = Line(stored.ledger, stored.project, self._pods.consumers, now=self._api.clock.now())
        for lane, obstacle in line.obstacles():
            if obstacle.cause is Cause.OTHER_GATE:
                continue
            message, found = pod_message(lane, obstacle, stored.project, namespace=lane.pods[0].namespace), 0
            topic = topic_of(message)
            for position, pod in enumerate(lane.pods):
                is_told = pod.message == message if position < _FRONT else pod.message.startswith(topic)
                if not is_told and pod.uid not in self._refused:
                    yield position, pod, message
                    if (found := found + 1) == _PODS_PER_LOOK:
                        break

    async def _tell(self, pod: Consumer, message: str) -> None:
        # The reason stays SchedulingGated, by which autoscalers know not to add a node.
        status = {"conditions": [{"type": "PodScheduled", "message": message}]}
        try:
            # Our admission policy refuses this once the gate is gone, so it never overwrites the scheduler's word.
            await self._api.patch(
                f"{pod.reference.path}/status", {"metadata": {"uid": pod.uid}, "status": status}, strategic=True
            )
        except ApiError as error:
            if error.status not in (403, 404, 409, 422):
                raise
            if (latest := self._pods.consumers.get(pod.namespace, pod.name)) and latest.is_waiting:
                self._refused.add(latest.uid)
            return
        with suppress(ApiError):
            await post_event(
                self._api, pod.reference, reason="GPUQueued", message=message, identity=message, kind="Normal"
            )
