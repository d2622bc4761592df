"""When a pipeline needs another look.

A look costs several API calls for each service, so a pipeline at rest gets none. It gets one when something that it
depends on changes, and on a timer only while it waits for something that no watch here reports.
"""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from gpufence.api import names
from gpufence.kube.client import Api
from gpufence.kube.informer import Informer
from gpufence.kube.objects import Json
from gpufence_pipelines import status
from gpufence_pipelines.cluster import Cluster, ProjectRecord
from gpufence_pipelines.holds import Hold
from gpufence_pipelines.observed import Observed
from gpufence_pipelines.resource import Pipeline, pipelines_path

RETRY_SECONDS = 5.0
# A busy project's use changes many times a second.
_QUOTA_PAUSE_SECONDS = 1.0


class Followed:
    """A pipeline, and the time of its next look."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self.is_deleted = False
        self._due_at = math.inf
        self._moved = asyncio.Event()

    def look_again(self, *, after: float = 0) -> None:
        """Of several requests, the earliest counts."""
        self._due_at = min(self._due_at, time.monotonic() + after)
        self._moved.set()

    def begin_look(self) -> None:
        self._due_at = math.inf

    async def wait_until_due(self) -> None:
        while time.monotonic() < self._due_at:
            self._moved.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(None if self._due_at == math.inf else self._due_at - time.monotonic()):
                    await self._moved.wait()


def seconds_until_next_look(observed: Observed, *, now: float) -> float:
    """For what passes with time alone, and for pods that are going, which their workload no longer counts."""
    services = observed.services.values()
    pods_are_going = any("deletionTimestamp" in pod["metadata"] for service in services for pod in service.pods)
    if pods_are_going or any(service.state in ("Stopping", "WarmingUp") for service in services):
        return RETRY_SECONDS
    if status.failure_of(observed.pipeline) == "Unavailable":
        return RETRY_SECONDS
    return min((hold.seconds_left(now) for service in services for hold in service.holds), default=math.inf)


class _Version(NamedTuple):
    namespace: str
    name: str
    version: str


class Following:
    """The pipelines, and the watches that tell of changes to what they depend on."""

    def __init__(self, api: Api, cluster: Cluster, *, on_new: Callable[[Followed], None]) -> None:
        self._on_new = on_new
        self._by_namespace: defaultdict[str, dict[str, Followed]] = defaultdict(dict)
        self.informers: list[Informer[Any]] = [
            Informer(api, pipelines_path(), convert=_pipeline, on_change=self._pipeline_changed),
            cluster.watch_projects(self._project_changed),
            cluster.holds.watch(self._hold_changed),
            Informer(api, names.CONFIGS_PATH, convert=_spec_version, on_change=self._config_changed),
            *(
                Informer(
                    api,
                    f"/apis/apps/v1/{kind.lower()}s",
                    convert=_version,
                    on_change=partial(self._workload_changed, kind),
                )
                for kind in ("Deployment", "StatefulSet")
            ),
        ]

    def __iter__(self) -> Iterator[Followed]:
        return iter([each for own in self._by_namespace.values() for each in own.values()])

    def _pipeline_changed(self, old: Pipeline | None, new: Pipeline | None) -> None:
        if (pipeline := new or old) is None:
            return
        own = self._by_namespace[pipeline.namespace]
        if old is None:
            own[pipeline.path] = Followed(pipeline)
            self._on_new(own[pipeline.path])
            return
        followed = own[pipeline.path] if new else own.pop(pipeline.path)
        followed.pipeline, followed.is_deleted = pipeline, new is None
        followed.look_again()
        if new is None or new.spec != old.spec:
            # Another may have been waiting for one of its targets.
            self._retry_in(pipeline.namespace, "InvalidService")

    def _in(self, namespace: str) -> list[Followed]:
        return list(self._by_namespace.get(namespace, {}).values())

    def _retry_in(self, namespace: str, failure: str, *, after: float = 0) -> None:
        for followed in self._in(namespace):
            if status.failure_of(followed.pipeline) == failure:
                followed.look_again(after=after)

    def _workload_changed(self, kind: str, old: _Version | None, new: _Version | None) -> None:
        if workload := new or old:
            for followed in self._in(workload.namespace):
                targets = (each.target for each in followed.pipeline.spec.services)
                if any(target.kind == kind and target.name == workload.name for target in targets):
                    followed.look_again()

    def _config_changed(self, old: _Version | None, new: _Version | None) -> None:
        if config := new or old:
            for followed in self._in(config.namespace):
                followed.look_again()

    def _project_changed(self, old: ProjectRecord | None, new: ProjectRecord | None) -> None:
        only_use_changed = old and new and old._replace(use=new.use) == new
        for namespace in {name for project in (old, new) if project for name in project.namespaces}:
            if only_use_changed:
                self._retry_in(namespace, "InsufficientVRAM", after=_QUOTA_PAUSE_SECONDS)
            else:
                for followed in self._in(namespace):
                    followed.look_again()

    def _hold_changed(self, old: Hold | None, new: Hold | None) -> None:
        """A renewal changes nothing."""
        if (hold := new or old) and not (old and new):
            for followed in self:
                if followed.pipeline.uid == hold.pipeline_uid:
                    followed.look_again()


def _pipeline(body: Json) -> Pipeline:
    """Only enough to know when to look. A look reads the pipeline afresh."""
    metadata = {key: body["metadata"][key] for key in ("name", "namespace", "uid", "resourceVersion")}
    return Pipeline.from_object({**body, "metadata": metadata})


def _version(body: Json) -> _Version:
    metadata = body["metadata"]
    return _Version(metadata["namespace"], metadata["name"], metadata["resourceVersion"])


def _spec_version(body: Json) -> _Version:
    return _version(body)._replace(version=f"{body['metadata']['uid']}/{body['metadata']['generation']}")
