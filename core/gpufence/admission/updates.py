"""Keeping what gpufence gave a pod through updates that would undo it by accident.

Applying a manifest again puts back what its author wrote, and some controllers replace all labels or annotations.
Kubernetes, or the chart's policies, would refuse either. So whatever would come out as it did at creation is put back
as it is stored. A real change is left in, to be refused. Nothing here guards anything: the policies do that.
"""

from collections.abc import Iterator, Set

from gpufence.admission import dra
from gpufence.admission.affinity import own_node_affinity
from gpufence.admission.patch import gate_operations, map_operations
from gpufence.api import names
from gpufence.kube.objects import Body, Container, Json, Pod, containers_of, gates_of
from gpufence.requests.models import pinned_model
from gpufence.requests.pods import HARD_LIMIT_VARIABLES, PLUGIN_VARIABLES, GpuRequest, read_request
from gpufence.settings import Settings

_OUR_VARIABLES = (
    names.QUOTA_VARIABLE,
    names.MEMORY_VARIABLE,
    names.THREADS_VARIABLE,
    *PLUGIN_VARIABLES,
    *HARD_LIMIT_VARIABLES,
)
_OUR_LABELS = (
    names.PROJECT_LABEL,
    names.LENDER_LABEL,
    names.MODEL_LABEL,
    names.CONVERTED_LABEL,
    names.METERING_LABEL,
    names.TICKET_LABEL,
)
_OUR_ANNOTATIONS = (*names.RECORD_ANNOTATIONS, names.POD_UID_ANNOTATION, names.TICKET_ANNOTATION)


def pod_operations(pod: Pod, old: Pod, settings: Settings, *, model_keys: Set[str]) -> Iterator[Json]:
    """`model_keys` are the labels that any project's models go by."""
    yield from metadata_operations(pod, old)
    yield from dra.reapply_operations(pod, old, settings)
    yield from _env_operations(pod, old, settings)
    if pod["spec"].get("affinity") != old["spec"].get("affinity") and _own_affinity(pod) == _own_affinity(old):
        yield _putting_back("/spec/affinity", old["spec"].get("affinity"))
    selector, stored = (each["spec"].get("nodeSelector") or {} for each in (pod, old))
    if pinned_model(old) and selector.items() < stored.items() and stored.keys() - selector.keys() <= model_keys:
        yield _putting_back("/spec/nodeSelector", stored)
    if names.QUOTA_GATE not in gates_of(old):
        yield from gate_operations(pod, is_wanted=False)


def metadata_operations(body: Body, old: Body) -> Iterator[Json]:
    """For a pod or claim."""
    for section, ours in (("labels", _OUR_LABELS), ("annotations", _OUR_ANNOTATIONS)):
        now, before = (each["metadata"].get(section) or {} for each in (body, old))
        wanted: dict[str, str | None] = {
            key: value for key, value in before.items() if key not in now and _is_kept(key, section, ours)
        }
        wanted |= {key: before.get(key) for key in ours if key in now and _its_author_wrote(old, section, key)}
        yield from map_operations(f"/metadata/{section}", now, wanted)


def _is_kept(key: str, section: str, ours: tuple[str, ...]) -> bool:
    return key in ours or (section == "annotations" and names.is_request_key(key))


def _its_author_wrote(old: Body, section: str, key: str) -> bool:
    """What mutation sets has no manager, and what the releaser sets has ours."""
    return any(
        f"f:{key}" in each.get("fieldsV1", {}).get("f:metadata", {}).get(f"f:{section}", {})
        for each in old["metadata"].get("managedFields", ())
        if each.get("manager") != names.FIELD_MANAGER
    )


def _own_affinity(pod: Pod) -> Json:
    affinity: Json = dict(pod["spec"].get("affinity") or {})
    own = dra.without_our_preference(affinity) | {"nodeAffinity": own_node_affinity(pod)}
    return {key: part for key, part in own.items() if part}


def _env_operations(pod: Pod, old: Pod, settings: Settings) -> Iterator[Json]:
    stored = {container["name"]: container for _, _, container in containers_of(old)}
    request = read_request(pod, settings)
    if request.problems or _asks_for_other_amounts(request, read_request(old, settings)):
        return
    for field, index, container in containers_of(pod):
        before = stored.get(container["name"], container)
        is_ours = any(each.name == container["name"] for each in request.containers) or request.claim_caps
        if is_ours and container.get("env") != before.get("env") and _others_in(container) == _others_in(before):
            yield _putting_back(f"/spec/{field}/{index}/env", before.get("env"))


def _others_in(container: Container) -> list[object]:
    return [each for each in container.get("env") or () if each["name"] not in _OUR_VARIABLES]


def _asks_for_other_amounts(request: GpuRequest, old: GpuRequest) -> bool:
    """Only a share that MPS caps keeps its variables. Any other container's were removed, and say nothing."""
    before = _amounts_in(old)
    shares = {each.name for each in old.containers if each.shareable_gpus and not old.exclusive}
    return any(
        before.get((name, what), 0 if name in shares else amount) != amount
        for (name, what), amount in _amounts_in(request).items()
    )


def _amounts_in(request: GpuRequest) -> dict[tuple[str, str], int]:
    return {(name, "memory"): cap for name, cap in request.claim_caps if cap} | {
        (container.name, what): stated.amount
        for container in request.containers
        for what, stated in (("memory", container.memory_mib), ("threads", container.threads))
        if stated and stated.amount
    }


def _putting_back(path: str, value: object) -> Json:
    return {"op": "add", "path": path, "value": value} if value else {"op": "remove", "path": path}
