"""An MPSConfig's status, which is how people without access to the GPUProject see what applies to them."""

from collections import defaultdict

from gpufence.admission.policy_edits import config_overruns
from gpufence.admission.sentences import describe
from gpufence.api import names
from gpufence.api.statuses import ConfigStatus
from gpufence.kube.client import Api
from gpufence.kube.conditions import condition
from gpufence.kube.controller import Controller
from gpufence.kube.objects import Json
from gpufence.quota.dimensions import GPUS, MEMORY, THREADS, Dimension, amounts_to_json
from gpufence.quota.policy import policy_for
from gpufence.settings import Settings
from gpufence_webhook.cache.policies import PolicyCache, StoredConfig, StoredProject

# A project's use changes with every pod, and showing it costs a write in each namespace.
_MAX_NAMESPACES_SHOWING_USE = 5
_PAUSE_SECONDS = 0.5


def config_status(
    config: StoredConfig, stored: StoredProject | None, settings: Settings, *, shows_use: bool
) -> ConfigStatus:
    body = config.body
    generation = body["metadata"]["generation"]

    def with_ready(fields: ConfigStatus, status: str, reason: str, message: str) -> ConfigStatus:
        ready = condition(body, "Ready", status=status, reason=reason, message=message)
        return {**fields, "observedGeneration": generation, "conditions": [ready | {"observedGeneration": generation}]}

    if stored is None:
        return with_ready({}, "False", "NoProject", "This namespace belongs to no GPUProject.")
    project, limits = policy_for(stored.project, config.spec)
    fields: ConfigStatus = {
        "project": project.name,
        "mode": settings.mode_of(project.spec.mode),
        "defaults": _set_amounts({MEMORY: limits.default_memory_mib, THREADS: limits.default_threads}),
        "max": _set_amounts({GPUS: limits.max_gpus, MEMORY: limits.max_memory_mib, THREADS: limits.max_threads}),
        "quota": amounts_to_json(project.quota),
    }
    if stored.ledger and shows_use:
        fields["used"] = stored.ledger.used.to_json()
    if overruns := list(config_overruns(config.spec, project)):
        return with_ready(
            fields, "True", "Clamped", f"The tighter values are in force. {' '.join(map(describe, overruns))}"
        )
    return with_ready(fields, "True", "InForce", f'In force under project "{project.name}".')


def _set_amounts(amounts: dict[Dimension, int]) -> Json:
    return amounts_to_json({dimension: amount for dimension, amount in amounts.items() if amount})


class ConfigStatuses:
    """A controller whose keys are namespaces."""

    def __init__(self, api: Api, policies: PolicyCache) -> None:
        self._api = api
        self._policies = policies
        self._controller = Controller("config status", self._reconcile, pause_seconds=_PAUSE_SECONDS)
        self._shown_in: defaultdict[str, set[str]] = defaultdict(set)

    async def run(self) -> None:
        configs = self._policies.configs
        for config in configs.records.values():
            self._controller.queue.add(config.namespace)
        with self._policies.subscription(self._project_changed), configs.subscription(self._config_changed):
            await self._controller.run()

    def _config_changed(self, _: StoredConfig | None, new: StoredConfig | None) -> None:
        if new is not None:
            self._controller.queue.add(new.namespace)

    def _project_changed(self, project: str, *, policy_changed: bool) -> None:
        if policy_changed or self._shows_use(project):
            for namespace in self._policies.assignments.namespaces_of(project).union(self._shown_in.pop(project, ())):
                self._controller.queue.add(namespace)

    def _shows_use(self, project: str) -> bool:
        return len(self._policies.assignments.namespaces_of(project)) <= _MAX_NAMESPACES_SHOWING_USE

    async def _reconcile(self, namespace: str) -> None:
        if (config := self._policies.config_in(namespace)) is None:
            return
        owner = self._policies.assignments.owner_of(namespace) or ""
        if owner:
            self._shown_in[owner].add(namespace)
        stored = self._policies.projects.get(owner)
        status = config_status(config, stored, self._policies.settings, shows_use=self._shows_use(owner))
        if status != config.body.get("status"):
            await self._api.request("PUT", f"{names.config_path(namespace)}/status", {**config.body, "status": status})
