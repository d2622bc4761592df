"""Turning a grant into a JSON patch. A pod that already has its grant gets an empty one."""

from collections.abc import Iterator

from gpufence import names
from gpufence.admission.asks import PLUGIN_VARIABLES, containers_of, variable_of
from gpufence.admission.decision import Context
from gpufence.admission.grants import ContainerGrant, Grant
from gpufence.admission.placement import affinity_operations, placement_of
from gpufence.admission.verdict import Refusal
from gpufence.names import Json
from gpufence.text import listed, quoted

_LIMIT_VARIABLES = (names.MEMORY_VARIABLE, names.THREADS_VARIABLE)


def build_patch(pod: Json, grant: Grant, context: Context) -> list[Json]:
    """For a pod that is admitted: one with no refusals, or any in Audit."""
    patch = list(_identity_operations(pod, grant, context))
    if context.audit:
        return patch
    for path, container, granted in _gpu_containers(pod, grant):
        patch.extend(_env_operations(path, container, wanted_variables(granted, grant, context)))
        patch.extend(_limit_operations(path, container, granted))
    if grant.containers and context.policy is not None:
        patch.extend(affinity_operations(pod, placement_of(grant, context.policy.project)))
    return patch


def wanted_variables(container: ContainerGrant, grant: Grant, context: Context) -> dict[str, str | None]:
    """The variables that gpufence decides in a GPU container. None means that it must be absent."""
    wanted: dict[str, str | None] = {}
    if context.policy is not None:
        wanted[names.QUOTA_VARIABLE] = str(context.policy.project.spec.quota.gpus)
        wanted |= dict.fromkeys(_LIMIT_VARIABLES) | container.limit_variables()
    elif grant.exclusive or not container.ask.shareable_gpus:
        wanted |= dict.fromkeys(_LIMIT_VARIABLES)
    return wanted | dict.fromkeys(PLUGIN_VARIABLES)


def tampering_refusals(pod: Json, grant: Grant, context: Context) -> Iterator[Refusal]:
    """For the final pod: what mutation would still have to change, of the things that bound or charge it."""
    if context.audit:
        return
    wrong = [
        operation["path"].replace("~1", "/")
        for operation in _identity_operations(pod, grant, context)
        # A namespace may have moved since mutation. The label's value decides nothing.
        if not (operation["op"] == "replace" and operation["path"].startswith("/metadata/labels"))
    ]
    for _, container, granted in _gpu_containers(pod, grant):
        for name, value in wanted_variables(granted, grant, context).items():
            entry = variable_of(container, name)
            # Likewise the quota may have been edited since.
            if (entry and entry.get("value", "")) != value and not (entry and name == names.QUOTA_VARIABLE):
                wrong.append(f"{name} in container {quoted(granted.ask.name)}")
    if wrong:
        yield Refusal(
            "NotMutated",
            f"the pod does not carry what gpufence grants it: {listed(wrong)}.\nTry again, in case the project's "
            "policy changed just now. If it recurs, another mutating webhook is undoing gpufence's changes.",
        )


def _gpu_containers(pod: Json, grant: Grant) -> Iterator[tuple[str, Json, ContainerGrant]]:
    granted = {container.ask.name: container for container in grant.containers}
    for field, index, container in containers_of(pod):
        if (own := granted.get(container.get("name", ""))) is not None:
            yield f"/spec/{field}/{index}", container, own


def _identity_operations(pod: Json, grant: Grant, context: Context) -> Iterator[Json]:
    metered = bool(grant.containers) and context.policy is not None
    metadata = pod.get("metadata") or {}
    for section, key, value in (
        ("labels", names.PROJECT_LABEL, context.project_name if metered else None),
        ("annotations", names.USER_ANNOTATION, context.user if metered else None),
    ):
        yield from key_operations(f"/metadata/{section}", metadata.get(section), key, value)


def key_operations(path: str, mapping: Json | None, key: str, value: str | None) -> Iterator[Json]:
    """Set a key in a map that may not exist yet, or remove it if the value is None."""
    if (mapping or {}).get(key) == value:
        return
    if not mapping:
        yield {"op": "add", "path": path, "value": {key: value}}
        return
    path = f"{path}/{key.replace('~', '~0').replace('/', '~1')}"
    if value is None:
        yield {"op": "remove", "path": path}
    else:
        yield {"op": "replace" if key in mapping else "add", "path": path, "value": value}


def _env_operations(path: str, container: Json, wanted: dict[str, str | None]) -> Iterator[Json]:
    env = container.get("env") or []
    missing = {name: {"name": name, "value": value} for name, value in wanted.items() if value is not None}
    if not env:
        if missing:
            yield {"op": "add", "path": f"{path}/env", "value": list(missing.values())}
        return
    surplus = []
    for index, entry in enumerate(env):
        if entry.get("name") in wanted:
            # The first entry keeps its place, for later entries that refer to it with $(VAR).
            replacement = missing.pop(entry["name"], None)
            if replacement is None:
                surplus.append(index)
            elif replacement != entry:
                yield {"op": "replace", "path": f"{path}/env/{index}", "value": replacement}
    for index in reversed(surplus):
        yield {"op": "remove", "path": f"{path}/env/{index}"}
    for entry in missing.values():
        yield {"op": "add", "path": f"{path}/env/-", "value": entry}


def _limit_operations(path: str, container: Json, granted: ContainerGrant) -> Iterator[Json]:
    resources = container.get("resources") or {}
    limits = dict(resources.get("limits") or {})
    for units in granted.ask.units:
        if units.resource not in limits:
            yield from key_operations(f"{path}/resources/limits", limits, units.resource, str(units.number))
            limits[units.resource] = units.number
