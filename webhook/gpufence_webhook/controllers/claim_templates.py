"""Keeping the claim templates that live pods name, and removing the others.

Admission makes a template before its first pod is stored, since a pod that misses it waits twice as long. This puts
back any that is deleted while it is needed, and so it is safe to remove one that admission has just relied on.
"""

import time
from collections import Counter

from gpufence.api import names
from gpufence.kube.client import Api
from gpufence.kube.controller import Controller
from gpufence.kube.informer import Informer
from gpufence.quota.consumers import Consumer, State
from gpufence_webhook.cache.dra import DraCache

_UNUSED_SECONDS = 30


class ClaimTemplates:
    """A controller whose keys are a namespace and a template's name."""

    def __init__(self, api: Api, dra: DraCache, pods: Informer[Consumer]) -> None:
        self._api = api
        self._dra = dra
        self._pods = pods
        self._controller = Controller("claim templates", self._reconcile, max_backoff_seconds=60)
        self._users: Counter[tuple[str, str]] = Counter()
        self._unused_since: dict[tuple[str, str], float] = {}

    async def run(self) -> None:
        for pod in self._pods.records.values():
            self._pod_changed(None, pod)
        for template in self._dra.templates.records.values():
            self._template_changed(None, template)
        with self._pods.subscription(self._pod_changed), self._dra.templates.subscription(self._template_changed):
            await self._controller.run()

    def _pod_changed(self, old: Consumer | None, new: Consumer | None) -> None:
        for pod, change in ((new, 1), (old, -1)):
            if pod is None or pod.state is State.ENDED:
                continue
            for key in ((pod.namespace, name) for name in pod.shape.templates):
                self._users[key] += change
                self._unused_since.pop(key, None)
                self._controller.queue.add(key)

    def _template_changed(self, old: tuple[str, str, str] | None, new: tuple[str, str, str] | None) -> None:
        if template := new or old:
            self._controller.queue.add(template[:2])

    async def _reconcile(self, key: tuple[str, str]) -> float | None:
        namespace, name = key
        if self._users[key]:
            await self._dra.ensure_template(namespace, name)
            return None
        del self._users[key]
        if (template := self._dra.templates.records.get(f"{namespace}/{name}")) is None:
            self._unused_since.pop(key, None)
            return None
        if (seconds := self._unused_since.setdefault(key, time.monotonic()) + _UNUSED_SECONDS - time.monotonic()) > 0:
            return seconds
        if name.startswith(names.TEMPLATE_PREFIX):
            path = f"{names.DRA_PATH}/namespaces/{namespace}/resourceclaimtemplates/{name}"
            await self._api.request("DELETE", path, {"preconditions": {"uid": template[2]}})
        return None
