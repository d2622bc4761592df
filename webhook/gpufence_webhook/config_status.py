"""An MPSConfig's status, which is how people without access to the GPUProject see what applies to them."""

import asyncio
from collections import defaultdict

import structlog

from gpufence import names
from gpufence.admission.saves import config_overruns
from gpufence.bugs import contained
from gpufence.errors import UnreadableError
from gpufence.kube.client import Api
from gpufence.kube.conditions import condition
from gpufence.kube.errors import ApiError
from gpufence.names import Json
from gpufence.policy import config_of, policy_for
from gpufence.usage import Quota
from gpufence_webhook.policies import PolicyCache, StoredProject

# A project's use changes with every pod, and showing it costs a write in each namespace.
_MAX_NAMESPACES_SHOWING_USE = 5
_PAUSE_SECONDS = 0.5
_METADATA_KEPT = ("name", "namespace", "uid", "resourceVersion", "generation")
log = structlog.get_logger()


def config_status(body: Json, stored: StoredProject | None, *, shows_use: bool) -> Json:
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
        "mode": project.spec.mode,
        "defaults": _set_amounts(memory_mib=limits.default_memory_mib, threads=limits.default_threads),
        "max": _set_amounts(gpus=limits.max_gpus, memory_mib=limits.max_memory_mib, threads=limits.max_threads),
        "quota": project.quota.to_json(),
    }
    if stored.ledger and shows_use:
        fields["used"] = stored.ledger.used.to_json()
    if overruns := list(config_overruns(config, project)):
        return with_ready(fields, "True", "Clamped", f"The tighter values are in force. {' '.join(overruns)}")
    return with_ready(fields, "True", "InForce", f'In force under project "{project.name}".')


def _set_amounts(**amounts: int) -> Json:
    return Quota(**{name: amount for name, amount in amounts.items() if amount}).to_json()


class ConfigStatuses:
    """kopf reports the configs to every replica, and the Lease holder writes."""

    def __init__(self, api: Api, policies: PolicyCache) -> None:
        self._api = api
        self._policies = policies
        self._bodies: dict[str, Json] = {}
        self._shown_in: defaultdict[str, set[str]] = defaultdict(set)
        self._stale: set[str] = set()
        self._wake = asyncio.Event()

    def observe(self, body: Json, *, deleted: bool) -> None:
        namespace = body["metadata"]["namespace"]
        if deleted:
            self._bodies.pop(namespace, None)
        else:
            # A write to the status ignores the rest, and the namespace's admin can make it large.
            metadata = {key: body["metadata"][key] for key in _METADATA_KEPT}
            self._bodies[namespace] = {**body, "metadata": metadata}
            self._stale.add(namespace)
            self._wake.set()

    async def run(self) -> None:
        self._stale.update(self._bodies)
        with self._policies.subscription(self._project_changed):
            while True:
                self._wake.clear()
                stale, self._stale = self._stale, set()
                for namespace in stale:
                    with contained("controller", namespace=namespace):
                        await self._write(namespace)
                await asyncio.sleep(_PAUSE_SECONDS)
                if not self._stale:
                    await self._wake.wait()

    def _project_changed(self, project: str, *, policy_changed: bool) -> None:
        if policy_changed or self._shows_use(project):
            self._stale.update(self._shown_in.pop(project, ()), self._policies.assignments.namespaces_of(project))
            self._wake.set()

    def _shows_use(self, project: str) -> bool:
        return len(self._policies.assignments.namespaces_of(project)) <= _MAX_NAMESPACES_SHOWING_USE

    async def _write(self, namespace: str) -> None:
        if (body := self._bodies.get(namespace)) is None:
            return
        owner = self._policies.assignments.owner_of(namespace)
        if owner is not None:
            self._shown_in[owner].add(namespace)
        try:
            status = config_status(
                body, self._policies.projects.get(owner or ""), shows_use=self._shows_use(owner or "")
            )
            if status != body.get("status"):
                await self._api.request("PUT", f"{names.config_path(namespace)}/status", {**body, "status": status})
        except ApiError as error:
            # After a conflict, kopf brings the newer copy. It does not always report a deletion.
            if error.status == 404 and self._bodies.get(namespace) is body:
                del self._bodies[namespace]
            elif error.status not in (404, 409):
                self._stale.add(namespace)
        except UnreadableError as error:
            log.error("ignoring an unreadable MPSConfig", namespace=namespace, error=str(error))
