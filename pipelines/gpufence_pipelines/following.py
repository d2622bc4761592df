"""When a pipeline needs another look.

A look costs several API calls for each service, so a pipeline at rest gets none. It gets one when something that it
depends on changes, and on a timer only while it waits for something that no watch here reports.
"""

from collections import defaultdict
from functools import partial
from typing import Any, NamedTuple

from gpufence.api import names
from gpufence.kube.client import Api
from gpufence.kube.informer import Informer
from gpufence.kube.objects import Json
from gpufence.kube.work_queue import WorkQueue
from gpufence_pipelines import status
from gpufence_pipelines.cluster import Cluster, ProjectRecord
from gpufence_pipelines.holds import Hold
from gpufence_pipelines.observed import Observed
from gpufence_pipelines.resource import Pipeline, pipelines_path

_POLL_SECONDS = 5.0
# A busy project's use changes many times a second.
_QUOTA_PAUSE_SECONDS = 1.0


def seconds_until_next_look(observed: Observed, *, now: float) -> float | None:
    """For what passes with time alone, and for pods that are going, which their workload no longer counts."""
    services = observed.services.values()
    pods_are_going = any("deletionTimestamp" in pod["metadata"] for service in services for pod in service.pods)
    if pods_are_going or any(service.state in ("Stopping", "WarmingUp") for service in services):
        return _POLL_SECONDS
    if status.failure_of(observed.pipeline) == "Unavailable":
        return _POLL_SECONDS
    return min((hold.seconds_left(now) for service in services for hold in service.holds), default=None)


class _Version(NamedTuple):
    namespace: str
    name: str
    version: str


class Following:
    """The pipelines, and the informers that put a pipeline's path in the queue when something it depends on changes."""

    def __init__(self, api: Api, cluster: Cluster) -> None:
        self.queue: WorkQueue[str] = WorkQueue()
        self.pipelines: dict[str, Pipeline] = {}
        self._by_namespace: defaultdict[str, set[str]] = defaultdict(set)
        self.informers: list[Informer[Any]] = [
            Informer(api, pipelines_path(), convert=_pipeline, on_change=self._pipeline_changed),
            cluster.watch_projects(self._project_changed),
            cluster.holds.watch(self._hold_changed),
            Informer(api, names.CONFIGS_PATH, convert=_spec_version, on_change=self._config_changed),
        ]
        for kind in ("Deployment", "StatefulSet"):
            path, on_change = f"/apis/apps/v1/{kind.lower()}s", partial(self._workload_changed, kind)
            self.informers.append(Informer(api, path, convert=_version, on_change=on_change))

    def _pipeline_changed(self, old: Pipeline | None, new: Pipeline | None) -> None:
        if new is not None:
            self.pipelines[new.path] = new
            self._by_namespace[new.namespace].add(new.path)
            self.queue.add(new.path)
        elif old is not None:
            del self.pipelines[old.path]
            self._by_namespace[old.namespace].remove(old.path)
        if old is not None and (new is None or new.spec != old.spec):
            # Another may have been waiting for one of its targets.
            self._retry_in(old.namespace, "InvalidService")

    def _in(self, namespace: str) -> list[Pipeline]:
        return [self.pipelines[path] for path in self._by_namespace.get(namespace, ())]

    def _retry_in(self, namespace: str, failure: str, *, after: float = 0) -> None:
        for pipeline in self._in(namespace):
            if status.failure_of(pipeline) == failure:
                self.queue.add(pipeline.path, after=after)

    def _workload_changed(self, kind: str, old: _Version | None, new: _Version | None) -> None:
        if workload := new or old:
            for pipeline in self._in(workload.namespace):
                targets = (each.target for each in pipeline.spec.services)
                if any(target.kind == kind and target.name == workload.name for target in targets):
                    self.queue.add(pipeline.path)

    def _config_changed(self, old: _Version | None, new: _Version | None) -> None:
        if config := new or old:
            for pipeline in self._in(config.namespace):
                self.queue.add(pipeline.path)

    def _project_changed(self, old: ProjectRecord | None, new: ProjectRecord | None) -> None:
        only_use_changed = old and new and old._replace(use=new.use) == new
        for namespace in {name for project in (old, new) if project for name in project.namespaces}:
            if only_use_changed:
                self._retry_in(namespace, "InsufficientVRAM", after=_QUOTA_PAUSE_SECONDS)
            else:
                for pipeline in self._in(namespace):
                    self.queue.add(pipeline.path)

    def _hold_changed(self, old: Hold | None, new: Hold | None) -> None:
        """A renewal changes nothing."""
        if (hold := new or old) and not (old and new):
            for pipeline in self.pipelines.values():
                if pipeline.uid == hold.pipeline_uid:
                    self.queue.add(pipeline.path)


def _pipeline(body: Json) -> Pipeline:
    """Only enough to know when to look. A look reads the pipeline afresh."""
    metadata = {key: body["metadata"][key] for key in ("name", "namespace", "uid", "resourceVersion")}
    return Pipeline.from_object({**body, "metadata": metadata})


def _version(body: Json) -> _Version:
    metadata = body["metadata"]
    return _Version(metadata["namespace"], metadata["name"], metadata["resourceVersion"])


def _spec_version(body: Json) -> _Version:
    return _version(body)._replace(version=f"{body['metadata']['uid']}/{body['metadata']['generation']}")
