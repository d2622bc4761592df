"""Answering `gpufence queue` for someone who may list pods in only one of a project's namespaces.

Any replica may be asked, and only the leader watches pods, so this lists them. Anyone who may create a pod can ask, so
an answer is used again for several times as long as it took to make.
"""

import asyncio
import time
from collections import defaultdict
from typing import NamedTuple

from gpufence.admission.line_view import Place, places_in
from gpufence.api import names
from gpufence.kube.client import Api
from gpufence.quota.models import ModelFinder
from gpufence.requests.consumers import pod_consumer
from gpufence_webhook.cache.policies import PolicyCache
from gpufence_webhook.cache.shared_read import SharedRead

_MAX_PLACES = 1000
_REUSE_FACTOR = 4
_MAX_LISTED_APART = 10
# A short line is quick to read, and its reader should see the pod that they have just created.
_QUICK_SECONDS = 0.1


class _Answer(NamedTuple):
    places: dict[str, list[Place]]
    """By namespace."""
    until: float


class LineReader:
    """The first places in each namespace of a project."""

    def __init__(self, api: Api, policies: PolicyCache, find_models: ModelFinder) -> None:
        self._find_models = find_models
        self._api = api
        self._policies = policies
        self._answers: dict[str, _Answer] = {}
        self._read = SharedRead(self._read_places)

    async def places(self, project: str, namespace: str) -> list[Place]:
        return (await self._read(project)).get(namespace, [])

    async def _read_places(self, project: str) -> dict[str, list[Place]]:
        began, stored = time.monotonic(), self._policies.projects.get(project)
        self._answers = {name: answer for name, answer in self._answers.items() if answer.until > began}
        if project in self._answers:
            return self._answers[project].places
        if stored is None or stored.ledger is None:
            return {}
        namespaces = stored.ledger.namespaces
        paths = [f"/api/v1/namespaces/{name}/pods" for name in namespaces]
        pods = [
            record
            for path in (paths if len(paths) <= _MAX_LISTED_APART else ["/api/v1/pods"])
            async for pod in self._api.each(path, {"labelSelector": names.PROJECT_LABEL})
            if pod["metadata"]["namespace"] in namespaces and (record := pod_consumer(pod, self._policies.settings))
        ]
        places: defaultdict[str, list[Place]] = defaultdict(list)
        in_order = places_in(
            stored.ledger, stored.project, pods, now=self._api.clock.now(), find_models=self._find_models
        )
        for number, place in enumerate(in_order):
            if len(places[place.namespace]) < _MAX_PLACES:
                places[place.namespace].append(place)
            if not number % 100:
                # Let other reviews through.
                await asyncio.sleep(0)
        if (took := time.monotonic() - began) > _QUICK_SECONDS:
            self._answers[project] = _Answer(places, time.monotonic() + _REUSE_FACTOR * took)
        return places
