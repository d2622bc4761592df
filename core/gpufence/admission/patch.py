"""Turning a grant into a JSON patch. A pod that already has its grant gets an empty one."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

from gpufence.admission.affinity import affinity_operations
from gpufence.admission.decision import Context
from gpufence.admission.placement import has_lost_its_placement
from gpufence.api import names
from gpufence.kube.objects import (
    Body,
    Container,
    EnvVar,
    Json,
    Pod,
    annotations_of,
    containers_of,
    gates_of,
    variable_of,
)
from gpufence.quantities import QuantityError, parse_mps_memory_mib, parse_percentage
from gpufence.quota.models import GpuModel
from gpufence.refusals import NotMutated, Refusal
from gpufence.requests.grants import ContainerGrant, Grant
from gpufence.requests.pod_claims import encode_uses
from gpufence.requests.pods import HARD_LIMIT_VARIABLES, PLUGIN_VARIABLES

_LIMIT_VARIABLES = (names.MEMORY_VARIABLE, names.THREADS_VARIABLE)


def build_patch(pod: Pod, grant: Grant, context: Context, *, now: str = "") -> list[Json]:
    """For a pod that is admitted: one with no refusals, or any in Audit. `now` is a timestamp with microseconds."""
    patch, pod = (list(grant.conversion.operations), grant.conversion.pod) if grant.conversion else ([], pod)
    is_gated = context.gates(pod, grant)
    joins_the_line = is_gated and context.waits and names.QUOTA_GATE not in gates_of(pod)
    queued = {names.QUEUED_AT_ANNOTATION: now} if now and joins_the_line else {}
    model = next(iter(grant.models), None) if not is_gated and not context.audit else None
    patch += [*_identity_operations(pod, grant, context, queued, model), *gate_operations(pod, is_wanted=is_gated)]
    if model:
        patch += map_operations(
            "/spec/nodeSelector", pod["spec"].get("nodeSelector") or {}, dict(sorted(model.selector))
        )
    if context.audit:
        return patch
    variables, granted = variables_by_container(grant, context), {each.request.name: each for each in grant.containers}
    for field, index, container in containers_of(pod):
        path, name = f"/spec/{field}/{index}", container.get("name", "")
        if name in variables:
            patch.extend(_env_operations(path, container, variables[name]))
        if name in granted:
            patch.extend(_limit_operations(path, container, granted[name]))
    # Our affinity is told from the user's by our variables, which only a container that has a GPU gets.
    patch.extend(affinity_operations(pod, grant.placement if variables else None))
    return patch


def variables_by_container(grant: Grant, context: Context) -> dict[str, dict[str, str | None]]:
    """The variables that gpufence decides in each GPU container. None means that one must be absent."""
    variables = {name: _common_variables(cap_mib, context) for name, cap_mib in grant.claim_caps}
    for container in grant.containers:
        wanted = _common_variables(container.memory_mib_in_force, context)
        if context.policy is not None:
            wanted |= dict.fromkeys(_LIMIT_VARIABLES) | container.limit_variables()
        elif grant.exclusive or not container.request.shareable_gpus:
            wanted |= dict.fromkeys(_LIMIT_VARIABLES)
        variables[container.request.name] = wanted | dict.fromkeys(PLUGIN_VARIABLES)
    return variables


def _common_variables(cap_mib: int, context: Context) -> dict[str, str | None]:
    if context.project is None:
        return {}
    wanted = {names.QUOTA_VARIABLE: str(context.project.spec.quota.gpus), **dict.fromkeys(HARD_LIMIT_VARIABLES)}
    if cap_mib and context.project.spec.hard_memory_limit:
        # A soft limit would leak into the parent cgroups.
        wanted |= {names.HARD_LIMIT_VARIABLE: str(cap_mib), names.SOFT_LIMIT_VARIABLE: "0"}
    return wanted


def tampering_refusals(pod: Pod, grant: Grant, context: Context) -> Iterator[Refusal]:
    """For the final pod: what mutation would still have to change, of the things that bound or charge it."""
    if context.audit:
        return
    model = next(iter(grant.models), None) if names.QUOTA_GATE not in gates_of(pod) else None
    paths = [
        operation["path"].replace("~1", "/")
        for operation in _identity_operations(pod, grant, context, {}, model)
        # A namespace may have moved since mutation. The label's value decides nothing.
        if not (operation["op"] == "replace" and operation["path"].startswith("/metadata/labels"))
    ]
    containers = {container.get("name", ""): container for _, _, container in containers_of(pod)}
    lowered = tuple(_as_lowered_in(containers[each.request.name], each) for each in grant.containers)
    variables, wanted_variables = [], variables_by_container(grant._replace(containers=lowered), context)
    for container, wanted in wanted_variables.items():
        for name, value in wanted.items():
            entry = variable_of(containers[container], name)
            # Likewise the quota may have been edited since.
            if (entry and entry.get("value", "")) != value and not (entry and name == names.QUOTA_VARIABLE):
                variables.append((name, container))
    if wanted_variables and has_lost_its_placement(pod, grant, context.reach_of):
        paths.append("/spec/affinity")
    if paths or variables:
        yield NotMutated(project=context.project_name, paths=tuple(paths), variables=tuple(variables))


def _as_lowered_in(container: Container, granted: ContainerGrant) -> ContainerGrant:
    """Mutation may have fitted the variables to a node's share. Less than the grant harms nobody else."""
    memory, threads = ((variable_of(container, name) or {}).get("value") or "" for name in _LIMIT_VARIABLES)
    with suppress(QuantityError):
        granted = granted._replace(node_memory_mib=parse_mps_memory_mib(memory) if memory else 0)
        granted = granted._replace(node_threads=parse_percentage(threads) if threads else 0)
    return granted


def gate_operations(pod: Pod, *, is_wanted: bool) -> Iterator[Json]:
    gates, ours = gates_of(pod), {"name": names.QUOTA_GATE}
    if is_wanted and not gates:
        yield {"op": "add", "path": "/spec/schedulingGates", "value": [ours]}
    elif is_wanted and names.QUOTA_GATE not in gates:
        yield {"op": "add", "path": "/spec/schedulingGates/-", "value": ours}
    elif not is_wanted and names.QUOTA_GATE in gates:
        yield {"op": "remove", "path": f"/spec/schedulingGates/{gates.index(names.QUOTA_GATE)}"}


def _identity_operations(
    pod: Pod, grant: Grant, context: Context, more: Mapping[str, str], model: GpuModel | None
) -> Iterator[Json]:
    metered = grant.uses_gpus and context.policy is not None
    metadata, project = pod.get("metadata") or {}, context.project_name if metered else None
    labels = {names.PROJECT_LABEL: project, names.LENDER_LABEL: None, names.MODEL_LABEL: model.name if model else None}
    yield from map_operations("/metadata/labels", metadata.get("labels") or {}, labels)
    # A claim that cannot be found yet may turn out to be for GPUs, and must then have a user.
    recorded = metered or (bool(grant.claims) and context.policy is not None)
    wanted = {names.USER_ANNOTATION: context.user if recorded else None, **more}
    wanted[names.CLAIMS_ANNOTATION] = encode_uses(grant.claims) if recorded else None
    # A copy of a pod has these from the original.
    wanted |= {names.RELEASED_AT_ANNOTATION: None, names.PREEMPTED_AT_ANNOTATION: None}
    if not context.audit:
        wanted.update(grant.added_annotations)
    yield from annotation_operations(pod, wanted)


def annotation_operations(body: Body, wanted: Mapping[str, str | None]) -> Iterator[Json]:
    return map_operations("/metadata/annotations", annotations_of(body), wanted)


def map_operations(path: str, mapping: Mapping[str, str], wanted: Mapping[str, str | None]) -> Iterator[Json]:
    current: Json = dict(mapping)
    for key, value in wanted.items():
        yield from key_operations(path, current, key, value)
        if value is not None:
            current[key] = value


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


def _env_operations(path: str, container: Container, wanted: dict[str, str | None]) -> Iterator[Json]:
    env = container.get("env") or []
    missing: dict[str, EnvVar] = {
        name: {"name": name, "value": value} for name, value in wanted.items() if value is not None
    }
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


def _limit_operations(path: str, container: Container, granted: ContainerGrant) -> Iterator[Json]:
    resources = container.get("resources") or {}
    limits = dict(resources.get("limits") or {})
    for units in granted.request.units:
        if units.resource not in limits:
            yield from key_operations(f"{path}/resources/limits", limits, units.resource, str(units.number))
            limits[units.resource] = units.number
