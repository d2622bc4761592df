"""The GPU pods and claims, as consumers of quota. Only the Lease holder watches them.

A pod's charge can change with no news of the pod: its grace period ends, or its node turns out to share its GPUs
differently. So the index follows the nodes and the clock too.
"""

import asyncio
from functools import partial
from typing import Protocol

from gpufence.api import names
from gpufence.kube.client import Api
from gpufence.kube.controller import Controller
from gpufence.kube.informer import Informer
from gpufence.kube.pods import stuck_at
from gpufence.quota.claim_index import Claim
from gpufence.quota.consumer_index import ConsumerIndex
from gpufence.quota.consumers import Consumer
from gpufence.requests.claims import claim_record
from gpufence.requests.consumers import pod_consumer
from gpufence.settings import Settings
from gpufence_webhook.cache.nodes import NodeCache, NodeState

# The API server's clock, which the deadlines are on, can be set forward.
_MAX_WAIT_SECONDS = 30


class Listener(Protocol):
    """Hears that a namespace's pods are charged something else now, or that its waiting pods have changed."""

    def __call__(self, namespace: str, *, frees_quota: bool, is_waiting: bool, lender: str = "") -> None: ...


class PodCache:
    """An index of the pods as they are counted at this moment."""

    def __init__(self, api: Api, settings: Settings, nodes: NodeCache, on_change: Listener) -> None:
        self._clock = api.clock
        self._nodes = nodes
        self._on_change = on_change
        self._by_node = Controller("pod charges", self._count_pods_on, component="ledger")
        self._wanted = asyncio.Event()
        self.consumers = ConsumerIndex(nodes.find_models)
        self._model_keys: frozenset[str] = frozenset()
        self._released_at: dict[str, float] = {}
        self._preempted_at: dict[str, float | None] = {}
        """These two by UID. They stand whatever a pod's annotations say, since a write to those can be refused."""
        convert = partial(pod_consumer, settings=settings)
        self.informer = Informer(api, "/api/v1/pods", convert=convert, on_change=self._pod_changed)
        self.claims = Informer(
            api, f"{names.DRA_PATH}/resourceclaims", convert=claim_record, on_change=self._claim_changed, optional=True
        )

    async def relist(self) -> None:
        """Return once a list that began after this call is in the index. The first call starts the informer."""
        self._wanted.set()
        await asyncio.gather(self.informer.relist(), self.claims.relist())

    async def run(self) -> None:
        await self._wanted.wait()
        with self._nodes.informer.subscription(self._node_changed):
            async with asyncio.TaskGroup() as group:
                group.create_task(self.informer.run())
                group.create_task(self.claims.run())
                group.create_task(self._by_node.run())

    def follow_labels(self, model_keys: frozenset[str]) -> None:
        """Count by these node labels from now on. It takes effect at once, for a sum that is about to be written."""
        if model_keys != self._model_keys:
            self._model_keys = model_keys
            for pod in self.informer.records.values():
                self._count(pod.namespace, pod.name, pod, version=self.informer.version + 1)

    def note_released(self, pod: Consumer, *, at: float) -> None:
        if self._is_known(pod):
            self._released_at[pod.uid] = at
            self._count_again(pod)

    def note_preempted(self, pod: Consumer, *, at: float | None) -> None:
        """None if it is spared after all."""
        if self._is_known(pod):
            self._preempted_at[pod.uid] = at
            self._count_again(pod)

    def spared_but_marked(self) -> list[Consumer]:
        spared = {uid for uid, at in self._preempted_at.items() if at is None}
        stored = self.informer.records.values() if spared else ()
        return [pod for pod in stored if pod.uid in spared and pod.preempted_at is not None and pod.grace_end is None]

    def _is_known(self, pod: Consumer) -> bool:
        latest = self.consumers.get(pod.namespace, pod.name)
        return latest is not None and latest.uid == pod.uid

    def _count_again(self, pod: Consumer) -> None:
        stored = self.informer.records[f"{pod.namespace}/{pod.name}"]
        self._count(pod.namespace, pod.name, stored, version=self.informer.version + 1)

    def _pod_changed(self, old: Consumer | None, new: Consumer | None) -> None:
        if old and not (new and new.uid == old.uid):
            self._released_at.pop(old.uid, None)
            self._preempted_at.pop(old.uid, None)
        if pod := new or old:
            # In the first list, a pod's beginning is no news.
            version = self.informer.version if self.informer.synced.is_set() else 0
            self._count(pod.namespace, pod.name, new, version=version)

    def _claim_changed(self, old: Claim | None, new: Claim | None) -> None:
        self.consumers.observe_claim(old, new, now=self._clock.now())
        # One that goes with its pod is no news. But its reservation may be waiting for one that came and went.
        if (claim := new or old) and any(each and (each.is_charged or not each.pod_uid) for each in (old, new)):
            self._on_change(claim.namespace, frees_quota=new is None or not new.is_charged, is_waiting=False)

    def _node_changed(self, old: NodeState | None, new: NodeState | None) -> None:
        before, after = (self._what_counts(state) if state else None for state in (old, new))
        if before != after and (state := new or old):
            self._by_node.queue.add(state.known.name)

    def _what_counts(self, node: NodeState) -> object:
        return node.known.share, node.ready, [node.known.labels.get(key) for key in self._model_keys]

    async def _count_pods_on(self, node: str) -> None:
        for pod in self.informer.records.values():
            if pod.node == node:
                # One past the last version, or a ledger that was counted at that version would miss the pod's end.
                self._count(pod.namespace, pod.name, pod, version=self.informer.version + 1)

    def _count(self, namespace: str, name: str, pod: Consumer | None, *, version: int) -> None:
        now, before = self._clock.now(), self.consumers.get(namespace, name)
        if pod is not None:
            if pod.uid in self._released_at or pod.uid in self._preempted_at:
                pod = pod._replace(
                    released_at=None if pod.is_waiting else self._released_at.get(pod.uid, pod.released_at),
                    preempted_at=self._preempted_at.get(pod.uid, pod.preempted_at),
                )
            node = self._nodes.states.get(pod.node)
            ready = node is not None and node.ready
            pod = pod.as_of(
                now,
                node=node.known.share if node else None,
                node_ready=ready,
                node_labels=node.known.labels if node else {},
                model_keys=self._model_keys,
            )
            if pod.is_charged and pod.grace_end is not None:
                seconds = stuck_at(pod.grace_end, node_ready=ready) - now
                self._by_node.queue.add(pod.node, after=min(seconds, _MAX_WAIT_SECONDS))
        if pod != before:
            self.consumers.observe(before, pod, now=now, version=version)
            if pod and before and pod == before._replace(message=pod.message):
                return
            is_waiting = pod is not None and pod.is_waiting
            has_ended = not is_waiting and (pod is None or not pod.is_charged)
            was_waiting = before is not None and before.is_waiting
            lent_before, lent_now = (each.shape.lender if each else "" for each in (before, pod))
            frees_quota = (has_ended and not was_waiting) or (bool(lent_before) and not lent_now)
            self._on_change(namespace, frees_quota=frees_quota, is_waiting=is_waiting, lender=lent_before or lent_now)
