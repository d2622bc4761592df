"""Projects, configs and namespaces: from the informers, and live for confirming a refusal.

Which project has a namespace depends on all three, and a list reports thousands of objects in one go. So changes are
collected, and settled together before anyone reads the assignments.
"""

import asyncio
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import structlog

from gpufence.admission.decision import Context
from gpufence.api import names
from gpufence.api.specs import ConfigSpec
from gpufence.api.statuses import project_status_of
from gpufence.bugs import contained
from gpufence.errors import UnreadableError
from gpufence.kube.client import Api
from gpufence.kube.controller import Controller
from gpufence.kube.informer import Informer, listening
from gpufence.kube.objects import Json, labels_of
from gpufence.quota.assignments import Assignments
from gpufence.quota.codec import decode_ledger, is_of_later_format
from gpufence.quota.ledger import Ledger, Reservation
from gpufence.quota.models import label_keys_of
from gpufence.quota.ownership import Ownership
from gpufence.quota.policy import Project, config_of, lenders_of, policy_for
from gpufence.settings import Settings
from gpufence_webhook.cache.dra import DraCache
from gpufence_webhook.cache.shared_read import SharedRead

_ORPHAN_SECONDS = 120
_MAX_LOOKED_UP = 10
_MAX_WAIT_SECONDS = 30
log = structlog.get_logger()


@dataclass(frozen=True, kw_only=True, eq=False)
class StoredProject:
    """A GPUProject as it was last read, with its ledger decoded."""

    project: Project
    ledger: Ledger | None
    body: Json
    has_later_ledger: bool = False
    """One in the format of a later release, which must be left as it is."""

    def is_revision_of(self, project: Project) -> bool:
        return (self.project.uid, self.project.generation) == (project.uid, project.generation)


class _Namespace(NamedTuple):
    name: str
    labels: dict[str, str]


class StoredConfig(NamedTuple):
    """An MPSConfig, with as much of the object as a write to its status needs."""

    namespace: str
    spec: ConfigSpec
    body: Json


class Listener(Protocol):
    """Hears that a project, or anything that applies to it, has changed."""

    def __call__(self, project: str, *, policy_changed: bool) -> None:
        """`policy_changed` is False when only the project's status changed."""


class PolicyCache:
    """What applies in each namespace."""

    def __init__(self, api: Api, settings: Settings) -> None:
        self._api = api
        self.settings = settings
        self.dra = DraCache(api)
        self._projects = Informer(api, names.PROJECTS_PATH, convert=self._stored, on_change=self._project_changed)
        self.configs = Informer(api, names.CONFIGS_PATH, convert=_config, on_change=self._config_changed)
        self._namespaces = Informer(api, "/api/v1/namespaces", convert=_namespace, on_change=self._namespace_changed)
        self.informers: dict[str, Informer[Any]] = {
            "gpuprojects": self._projects,
            "mpsconfigs": self.configs,
            "namespaces": self._namespaces,
            **self.dra.informers,
        }
        self._assignments = Assignments(settings.exempt)
        self._changed_projects: set[str] = set()
        self._changed_namespaces: set[str] = set()
        self._orphans: list[tuple[float, str, Ledger]] = []
        self.extra_quota = Controller("extra quota", self._end_extra_quota)
        self.model_keys: frozenset[str] = frozenset()
        """The node labels that any project's models go by."""
        self._later_ledgers: dict[str, list[str]] = {}
        self._listeners: list[Listener] = []
        self._live_projects = SharedRead(self._read_projects)
        self._live_object = SharedRead(api.find)

    @property
    def projects(self) -> Mapping[str, StoredProject]:
        return self._projects.records

    @property
    def assignments(self) -> Assignments:
        self._settle()
        return self._assignments

    def subscription(self, listener: Listener) -> AbstractContextManager[None]:
        return listening(self._listeners, listener)

    async def relist(self) -> None:
        await asyncio.gather(*(informer.relist() for informer in self.informers.values()))

    def context(self, namespace: str) -> Context:
        owner = self.assignments.owner_of(namespace)
        if owner is None:
            return Context(namespace, None, self.settings, dra=self.dra.support)
        config = self.config_in(namespace)
        policy = policy_for(self.projects[owner].project, config.spec if config else None)
        lenders = lenders_of(policy.project, (stored.project for stored in self.projects.values()))
        return Context(namespace, policy, self.settings, dra=self.dra.support, lenders=lenders)

    def config_in(self, namespace: str) -> StoredConfig | None:
        return self.configs.records.get(f"{namespace}/{names.CONFIG_NAME}")

    def namespaces_in_later_ledgers(self) -> set[str]:
        """They may have reservations there, so no other project can take them over."""
        return {namespace for namespaces in self._later_ledgers.values() for namespace in namespaces}

    def ledgers(self, *, besides: str = "") -> Iterator[Ledger]:
        """With those of projects deleted lately, whose reservations may still become pods."""
        for name, stored in self.projects.items():
            if stored.ledger is not None and name != besides:
                yield stored.ledger
        yield from (ledger for until, _, ledger in self._orphans if time.monotonic() < until)

    def orphaned_loans(self) -> Iterator[tuple[str, Reservation]]:
        """The firm loans of projects deleted lately, each with its lender. One that is made again takes them up."""
        for until, name, ledger in self._orphans:
            if time.monotonic() < until and not (name in self.projects and self.projects[name].ledger):
                yield from ((name, loan) for loan in ledger.firm_loans)

    def offer(self, body: Json) -> None:
        """Take a project from a read or write. One that was re-created must come through the watch, in order."""
        known = self.projects.get(body["metadata"]["name"])
        if known is not None and known.project.uid == body["metadata"]["uid"]:
            self._projects.offer(body)

    async def live_projects(self) -> list[Project]:
        return await self._live_projects(names.PROJECTS_PATH)

    async def missing_namespaces(self, wanted: Iterable[str]) -> list[str]:
        """The first few. The cache may not have heard yet of one that was applied just before."""
        unknown = [name for name in wanted if name not in self._namespaces.records][:_MAX_LOOKED_UP]
        return [name for name in unknown if await self._live_object(f"/api/v1/namespaces/{name}") is None]

    async def live_context(self, namespace: str) -> Context:
        projects, namespace_body, config_body = await asyncio.gather(
            self.live_projects(),
            self._live_object(f"/api/v1/namespaces/{namespace}"),
            self._live_object(names.config_path(namespace)),
        )
        labels = labels_of(namespace_body) if namespace_body else None
        owner = Ownership(projects, exempt=self.settings.exempt).owner(namespace, labels)
        config = _config(config_body) if config_body else None
        policy = policy_for(owner, config.spec if config else None) if owner else None
        lenders = lenders_of(owner, projects) if owner else ()
        return Context(namespace, policy, self.settings, dra=self.dra.support, lenders=lenders)

    async def _end_extra_quota(self, name: str) -> float | None:
        """Runs on every replica. A project changes then with no write to it."""
        if (stored := self.projects.get(name)) is None or not stored.project.extras:
            return None
        if (seconds := stored.project.valid_until - self._api.clock.now()) > 0:
            # The API server's clock can be set forward.
            return min(seconds, _MAX_WAIT_SECONDS)
        self._projects.convert_again(stored.body)
        return None

    async def _read_projects(self, path: str) -> list[Project]:
        bodies = await self._api.items(path)
        for body in bodies:
            self.offer(body)
        return [project for body in bodies if (project := self._project(body))]

    def _project(self, body: Json) -> Project | None:
        metadata = body["metadata"]
        known, now = self.projects.get(metadata["name"]), self._api.clock.now()
        is_same = known and (known.project.uid, known.project.generation) == (metadata["uid"], metadata["generation"])
        if known and is_same and now < known.project.valid_until:
            return known.project
        try:
            return Project.from_object(body, now=now)
        except UnreadableError as error:
            log.error("ignoring an unreadable GPUProject", project=metadata["name"], error=str(error))
            return None

    def _stored(self, body: Json) -> StoredProject | None:
        if (project := self._project(body)) is None:
            return None
        # A write without managedFields leaves them as they are.
        body["metadata"].pop("managedFields", None)
        text = project_status_of(body).get("ledger", "")
        ledger = decode_ledger(text)
        is_later = ledger is None and is_of_later_format(text)
        return StoredProject(project=project, ledger=ledger, body=body, has_later_ledger=is_later)

    def _project_changed(self, old: StoredProject | None, new: StoredProject | None) -> None:
        if old:
            self._later_ledgers.pop(old.project.name, None)
        if new and new.has_later_ledger:
            self._later_ledgers[new.project.name] = project_status_of(new.body).get("namespaces", [])
        if old and old.ledger and (new is None or new.project.uid != old.project.uid):
            now = time.monotonic()
            self._orphans = [orphan for orphan in self._orphans if now < orphan[0]]
            self._orphans.append((now + _ORPHAN_SECONDS, old.project.name, replace(old.ledger, namespaces=frozenset())))
        if (old.project.models if old else ()) != (new.project.models if new else ()):
            self.model_keys = label_keys_of(model for each in self.projects.values() for model in each.project.models)
        if new and new.project.extras and not (old and old.project is new.project):
            self.extra_quota.queue.add(new.project.name)
        if old and new and old.is_revision_of(new.project):
            self._notify(new.project.name, policy_changed=old.project.extras != new.project.extras)
        elif stored := old or new:
            self._settle_soon(self._changed_projects, stored.project.name)

    def _namespace_changed(self, old: _Namespace | None, new: _Namespace | None) -> None:
        if namespace := old or new:
            self._settle_soon(self._changed_namespaces, namespace.name)

    def _config_changed(self, old: StoredConfig | None, new: StoredConfig | None) -> None:
        if old and new and old.spec == new.spec:
            return
        if (config := old or new) and (owner := self._assignments.owner_of(config.namespace)):
            self._notify(owner, policy_changed=True)

    def _settle_soon(self, changed: set[str], name: str) -> None:
        """A list reports all its objects in one go, and is then settled once."""
        if not self._changed_projects and not self._changed_namespaces:
            asyncio.get_running_loop().call_soon(self._settle)
        changed.add(name)

    def _settle(self) -> None:
        if not self._changed_projects and not self._changed_namespaces:
            return
        touched = self._assignments.update(
            projects={name: stored.project for name, stored in self.projects.items()},
            labels=dict(self._namespaces.records.values()),
            changed_projects=self._changed_projects,
            changed_namespaces=self._changed_namespaces,
        )
        self._changed_projects.clear()
        self._changed_namespaces.clear()
        for name in touched:
            self._notify(name, policy_changed=True)

    def _notify(self, project: str, *, policy_changed: bool) -> None:
        for listener in self._listeners:
            with contained("cache", project=project):
                listener(project, policy_changed=policy_changed)


def _namespace(body: Json) -> _Namespace:
    return _Namespace(body["metadata"]["name"], labels_of(body))


def _config(body: Json) -> StoredConfig | None:
    try:
        # A write to the status ignores the rest of the metadata, and the namespace's admin can make that large.
        metadata = {key: body["metadata"][key] for key in ("name", "namespace", "uid", "resourceVersion", "generation")}
        return StoredConfig(metadata["namespace"], config_of(body), {**body, "metadata": metadata})
    except UnreadableError as error:
        log.error("ignoring an unreadable MPSConfig", namespace=body["metadata"]["namespace"], error=str(error))
        return None
