"""An MPSConfig's status, which is how people without access to the GPUProject see what applies to them."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable

import structlog

from gpufence.admission.policies import config_overruns
from gpufence.admission.sentences import describe
from gpufence.api import names
from gpufence.bugs import contained
from gpufence.errors import UnreadableError
from gpufence.kube.client import Api
from gpufence.kube.conditions import condition
from gpufence.kube.errors import ApiError
from gpufence.kube.informer import Informer
from gpufence.kube.objects import Json
from gpufence.quota.dimensions import GPUS, MEMORY, THREADS, Dimension, amounts_to_json
from gpufence.quota.policy import config_of, policy_for
from gpufence.settings import Settings
from gpufence_webhook.cache.policies import PolicyCache, StoredProject

# A project's use changes with every pod, and showing it costs a write in each namespace.
_MAX_NAMESPACES_SHOWING_USE = 5
_PAUSE_SECONDS = 0.5
_METADATA_KEPT = ("name", "namespace", "uid", "resourceVersion", "generation")
log = structlog.get_logger()


def config_status(body: Json, stored: StoredProject | None, settings: Settings, *, shows_use: bool) -> Json:
    generation = body["metadata"]["generation"]

    def with_ready(fields: Json, status: str, reason: str, message: str) -> Json:
        ready = condition(body, "Ready", status=status, reason=reason, message=message)
        return fields | {"observedGeneration": generation, "conditions": [ready | {"observedGeneration": generation}]}

    if stored is None:
        return with_ready({}, "False", "NoProject", "This namespace belongs to no GPUProject.")
    config = config_of(body)
    project, limits = policy_for(stored.project, config)
    fields = {
        "project": project.name,
        "mode": settings.mode_of(project.spec.mode),
        "defaults": _set_amounts({MEMORY: limits.default_memory_mib, THREADS: limits.default_threads}),
        "max": _set_amounts({GPUS: limits.max_gpus, MEMORY: limits.max_memory_mib, THREADS: limits.max_threads}),
        "quota": amounts_to_json(project.quota),
    }
    if stored.ledger and shows_use:
        fields["used"] = stored.ledger.used.to_json()
    if overruns := list(config_overruns(config, project)):
        return with_ready(
            fields, "True", "Clamped", f"The tighter values are in force. {' '.join(map(describe, overruns))}"
        )
    return with_ready(fields, "True", "InForce", f'In force under project "{project.name}".')


def _slim(body: Json) -> Json:
    """A write to the status ignores the rest of the metadata, and the namespace's admin can make that large."""
    return {**body, "metadata": {key: body["metadata"][key] for key in _METADATA_KEPT}}


class ConfigStatuses:
    """Lives for one term of the Lease."""

    def __init__(self, api: Api, policies: PolicyCache) -> None:
        self._api = api
        self._policies = policies
        self._configs = Informer(api, names.CONFIGS_PATH, convert=_slim, on_change=self._config_changed)
        self._shown_in: defaultdict[str, set[str]] = defaultdict(set)
        self._stale: set[str] = set()
        self._wake = asyncio.Event()

    async def run(self) -> None:
        with self._policies.subscription(self._project_changed):
            async with asyncio.TaskGroup() as group:
                group.create_task(self._configs.run())
                while True:
                    await self._wake.wait()
                    self._wake.clear()
                    stale, self._stale = self._stale, set()
                    for namespace in stale:
                        with contained("controller", namespace=namespace):
                            await self._write(namespace)
                    await asyncio.sleep(_PAUSE_SECONDS)

    def _mark_stale(self, namespaces: Iterable[str]) -> None:
        self._stale.update(namespaces)
        self._wake.set()

    def _config_changed(self, _: Json | None, new: Json | None) -> None:
        if new is not None:
            self._mark_stale([new["metadata"]["namespace"]])

    def _project_changed(self, project: str, *, policy_changed: bool) -> None:
        if policy_changed or self._shows_use(project):
            self._mark_stale(self._policies.assignments.namespaces_of(project).union(self._shown_in.pop(project, ())))

    def _shows_use(self, project: str) -> bool:
        return len(self._policies.assignments.namespaces_of(project)) <= _MAX_NAMESPACES_SHOWING_USE

    async def _write(self, namespace: str) -> None:
        if (body := self._configs.records.get(f"{namespace}/{names.CONFIG_NAME}")) is None:
            return
        owner = self._policies.assignments.owner_of(namespace)
        if owner is not None:
            self._shown_in[owner].add(namespace)
        try:
            stored, shows_use = self._policies.projects.get(owner or ""), self._shows_use(owner or "")
            status = config_status(body, stored, self._policies.settings, shows_use=shows_use)
            if status != body.get("status"):
                await self._api.request("PUT", f"{names.config_path(namespace)}/status", {**body, "status": status})
        except ApiError as error:
            # After a conflict or a deletion, the watch brings the news.
            if error.status not in (404, 409):
                self._mark_stale([namespace])
        except UnreadableError as error:
            log.error("ignoring an unreadable MPSConfig", namespace=namespace, error=str(error))


def _set_amounts(amounts: dict[Dimension, int]) -> Json:
    return amounts_to_json({dimension: amount for dimension, amount in amounts.items() if amount})
