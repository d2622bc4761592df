"""Keeping the census in step with the pods, their nodes and the clock."""

import asyncio
from collections.abc import Mapping
from functools import partial
from typing import Protocol

from gpufence.bugs import contained
from gpufence.kube.client import Api
from gpufence.kube.informer import Informer
from gpufence.quota.consumers import Consumer, ConsumerIndex
from gpufence.requests.consumers import pod_consumer
from gpufence.settings import Settings
from gpufence_webhook.cache.nodes import NodeCache

_REVIEW_SECONDS = 1.0


class Listener(Protocol):
    def __call__(self, namespace: str, *, frees_quota: bool) -> None: ...


class LivePods:
    def __init__(self, api: Api, settings: Settings, nodes: NodeCache, on_change: Listener) -> None:
        self._clock = api.clock
        self._nodes = nodes
        self._on_change = on_change
        self._terminating: dict[tuple[str, str], Consumer] = {}
        self._shares: Mapping[str, tuple[object, ...]] = {}
        self.consumers = ConsumerIndex()
        self.informer = Informer(
            api, "/api/v1/pods", convert=partial(pod_consumer, settings=settings), on_change=self._pod_changed
        )

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self.informer.run())
            while True:
                await asyncio.sleep(_REVIEW_SECONDS)
                with contained("ledger"):
                    self._review()

    def _pod_changed(self, old: Consumer | None, new: Consumer | None) -> None:
        if (pod := new or old) is None:
            return
        key = pod.namespace, pod.name
        if new is not None and new.grace_end is not None and new.is_charged:
            self._terminating[key] = new
        else:
            self._terminating.pop(key, None)
        # In the first list, a pod's beginning is no news.
        self._count(key, new, version=self.informer.version if self.informer.synced.is_set() else 0)

    def _review(self) -> None:
        """A charge can change with no news of the pod: its grace period ends, or its node changes."""
        shares = {node.name: (node.sharing, node.share_mib, node.share_threads) for node in self._nodes.known}
        resized = {name for name, _ in shares.items() ^ self._shares.items()}
        self._shares = shares
        pods = list(self._terminating.values())
        if resized:
            pods += (pod for pod in self.informer.records.values() if pod.node in resized)
        for pod in pods:
            # One past the last version, or a ledger that was counted at that version would miss the pod's end.
            self._count((pod.namespace, pod.name), pod, version=self.informer.version + 1)

    def _count(self, key: tuple[str, str], pod: Consumer | None, *, version: int) -> None:
        now, before = self._clock.now(), self.consumers.get(*key)
        if pod is not None:
            node = self._nodes.states.get(pod.node)
            pod = pod.as_of(now, node=node.known.share if node else None, node_ready=bool(node and node.ready))
        if pod != before:
            self.consumers.observe(before, pod, now=now, version=version)
            self._on_change(key[0], frees_quota=pod is None or not pod.is_charged)
