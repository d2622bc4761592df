"""`allocation: DRA`: a pod's GPU counts, made into claims.

Each container that runs for the pod's life gets a claim of its own. An init container borrows those of the app
containers, which have not started yet, as it would borrow their units from a device plugin.
"""

from collections.abc import Iterator
from typing import NamedTuple, cast

from gpufence.api import names
from gpufence.kube.objects import Container, Json, Pod, containers_of, labels_of
from gpufence.kube.selectors import PREFERRED
from gpufence.quota.policy import Project
from gpufence.refusals import CannotAllocate, Refusal
from gpufence.requests.grants import ContainerGrant, Conversion, Grant
from gpufence.requests.pod_claims import MAX_RECORDED, ClaimUse
from gpufence.requests.pods import PLUGIN_VARIABLES, ContainerRequest, read_request
from gpufence.requests.templates import MAX_GPUS_PER_CLAIM, Template, request_name
from gpufence.settings import Settings
from gpufence.text import quoted

_REMOVED_VARIABLES = (names.MEMORY_VARIABLE, names.THREADS_VARIABLE, *PLUGIN_VARIABLES)
# The scheduler spreads pods over nodes, which would leave no GPU whole.
_BESIDE_OTHER_SHARES = {
    "weight": 100,
    "podAffinityTerm": {
        "labelSelector": {"matchLabels": {names.CONVERTED_LABEL: "shares"}},
        "namespaceSelector": {},
        "topologyKey": "kubernetes.io/hostname",
    },
}


class DraSupport(NamedTuple):
    """What a cluster has of the things that `allocation: DRA` needs."""

    has_api: bool
    has_class: bool
    has_gpus: bool
    has_shareable_gpus: bool

    def lack(self, *, for_shares: bool) -> str | None:
        """Having no GPU at all is no lack, since an autoscaler may add one."""
        if not self.has_api:
            return "the cluster does not serve resource.k8s.io/v1, which needs Kubernetes 1.34"
        if not self.has_class:
            return f"there is no DeviceClass {names.GPU_CLASS}: NVIDIA's DRA driver is not installed"
        if for_shares and self.has_gpus and not self.has_shareable_gpus:
            return (
                "no GPU can be shared by memory: that needs Kubernetes' feature gate DRAConsumableCapacity, and "
                "NVIDIA's DRA driver with ConsumableShares and --consumable-shares=memory"
            )
        return None


def is_shareable_gpu(device: Json) -> bool:
    return is_gpu(device) and bool(device.get("allowMultipleAllocations"))


def is_gpu(device: Json) -> bool:
    return bool(((device.get("attributes") or {}).get("type") or {}).get("string") == "gpu")


def for_claims(grant: Grant) -> Grant:
    """There is no MPS on the driver's shared devices, so nothing could cap threads."""
    return grant._replace(containers=tuple(each._replace(threads=0) for each in grant.containers))


def dra_refusals(pod: Pod, grant: Grant, project: Project, support: DraSupport | None) -> Iterator[Refusal]:
    converted = [each for each in grant.containers if each.request.shareable_gpus]
    for_shares = any(each.memory_mib for each in converted)
    if support and (lack := support.lack(for_shares=for_shares)):
        yield CannotAllocate(project=project.name, lack=lack, cure="Ask a platform admin")
    if pod["spec"].get("nodeName"):
        lack = "only the scheduler allocates claims, and a pod with a nodeName never meets it"
        yield CannotAllocate(project=project.name, lack=lack, cure="Use a nodeSelector on kubernetes.io/hostname")
    if len(converted) + len(grant.claims) > MAX_RECORDED:
        lack = f"a pod can have {MAX_RECORDED} claims, one for each GPU container"
        yield CannotAllocate(project=project.name, lack=lack, cure="Split the pod")
    for each in converted:
        if (gpus := each.request.shareable_gpus) > MAX_GPUS_PER_CLAIM:
            lack = (
                f"container {quoted(each.request.name)} asks for {gpus} GPUs, and a claim can have {MAX_GPUS_PER_CLAIM}"
            )
            yield CannotAllocate(project=project.name, lack=lack, cure="Ask for fewer")


def dra_warnings(grant: Grant, support: DraSupport | None) -> Iterator[str]:
    if support and not support.has_gpus:
        yield "no node publishes a GPU through DRA, so this pod may stay Pending. An autoscaler may yet add one."
    for container in grant.containers:
        if container.request.threads:
            yield (
                f"container {quoted(container.request.name)} states its threads, but under this project's "
                "allocation: DRA they are neither capped nor charged."
            )


def convert(pod: Pod, grant: Grant) -> tuple[Conversion, tuple[ClaimUse, ...]]:
    """Return the pod with claims, and their records."""
    taken = {each.get("name") for each in pod["spec"].get("resourceClaims") or ()}
    free_names = (
        name for n in range(len(taken) + MAX_RECORDED + 1) if (name := f"{names.TEMPLATE_PREFIX}{n}") not in taken
    )
    claims: dict[str, Template] = {}
    slots: dict[str, list[tuple[str, int]]] = {}
    converted = [each for each in grant.containers if each.request.shareable_gpus]
    lendable: list[str] = []
    for container in sorted(converted, key=lambda each: each.request.role == "init"):
        wanted = _template_for(container)
        own = slots[container.request.name] = (
            _borrowed(wanted, claims, lendable) if container.request.role == "init" else []
        )
        if lacking := wanted.gpus - len(own):
            claims[name := next(free_names)] = wanted._replace(gpus=lacking)
            own += ((name, number) for number in range(lacking))
            if container.request.role != "sidecar":
                lendable.append(name)

    spec, operations = dict(pod["spec"]), list[Json]()
    granted = {each.request.name: each for each in converted}
    for field, index, original in containers_of(pod):
        if (name := original.get("name", "")) in slots:
            changes = _container_changes(original, granted[name], slots[name], claims)
            spec[field] = [*cast(list[Json], spec[field])]
            cast(list[Json], spec[field])[index] = {**original, **changes}
            operations += ({"op": "add", "path": f"/spec/{field}/{index}/{k}", "value": v} for k, v in changes.items())
    entries = [{"name": name, "resourceClaimTemplateName": template.name} for name, template in claims.items()]
    added: Json = {"resourceClaims": [*(pod["spec"].get("resourceClaims") or ()), *entries]}
    has_shares = not all(template.is_whole for template in claims.values())
    if has_shares:
        added["affinity"] = _beside_other_shares(pod["spec"].get("affinity") or {})
    labels = labels_of(pod) | {names.CONVERTED_LABEL: "shares" if has_shares else "whole"}
    metadata = {**(pod.get("metadata") or {}), "labels": labels}
    operations.append({"op": "add", "path": "/metadata/labels", "value": labels})
    operations += ({"op": "add", "path": f"/spec/{field}", "value": value} for field, value in added.items())
    result = cast(Pod, {**pod, "metadata": metadata, "spec": spec | added})
    return Conversion(tuple(operations), result), tuple(template.use(name) for name, template in claims.items())


def reapply_operations(pod: Pod, old: Pod, settings: Settings) -> Iterator[Json]:
    """Applying a pod's manifest again puts its GPU counts back, and Kubernetes refuses any change to them. So take out
    again those that its claims were made from."""
    named = {
        each["name"]: Template.named(each.get("resourceClaimTemplateName", ""))
        for each in old["spec"].get("resourceClaims", ())
    }
    before = {container["name"]: container.get("resources", {}) for _, _, container in containers_of(old)}
    asked = {each.name: each for each in read_request(pod, settings).containers}
    for field, index, container in containers_of(pod):
        if (request := asked.get(container["name"])) is None:
            continue
        uses = ((named.get(each["name"]), "request" in each) for each in before.get(request.name, {}).get("claims", ()))
        if sum(1 if is_one else template.gpus for template, is_one in uses if template) == request.shareable_gpus:
            value = _without_counts(container, request)
            yield {"op": "add", "path": f"/spec/{field}/{index}/resources", "value": value}


def _without_counts(container: Container, request: ContainerRequest) -> Json:
    replaced = {units.resource for units in request.units if not units.size_mib}
    resources: Json = dict(container.get("resources") or {})
    for section in resources.keys() & {"limits", "requests"}:
        resources[section] = {name: count for name, count in (resources[section] or {}).items() if name not in replaced}
    return resources


def _template_for(container: ContainerGrant) -> Template:
    gpus, stated = container.request.shareable_gpus, container.request.memory_mib
    if container.memory_mib:
        return Template(gpus, is_whole=False, memory_mib=container.memory_mib)
    return Template(gpus, is_whole=True, memory_mib=stated.amount if stated else 0)


def _borrowed(wanted: Template, claims: dict[str, Template], lendable: list[str]) -> list[tuple[str, int]]:
    """Return the requests that an init container can use, the largest first. Those too small are enlarged."""
    alike = sorted(
        (name for name in lendable if claims[name].is_whole == wanted.is_whole),
        key=lambda name: -claims[name].memory_mib,
    )
    slots = [(name, number) for name in alike for number in range(claims[name].gpus)][: wanted.gpus]
    for name, _ in slots:
        claims[name] = claims[name]._replace(memory_mib=max(claims[name].memory_mib, wanted.memory_mib))
    return slots


def _container_changes(
    container: Container, granted: ContainerGrant, slots: list[tuple[str, int]], claims: dict[str, Template]
) -> Json:
    resources = _without_counts(container, granted.request)
    references: list[Json] = list(resources.get("claims") or ())
    for name in dict.fromkeys(name for name, _ in slots):
        numbers = [number for claim, number in slots if claim == name]
        if len(numbers) == claims[name].gpus:
            references.append({"name": name})
        else:
            references += ({"name": name, "request": request_name(number)} for number in numbers)
    changes: Json = {"resources": resources | {"claims": references}}
    if env := container.get("env"):
        changes["env"] = [entry for entry in env if entry.get("name") not in _REMOVED_VARIABLES]
    return changes


def without_our_preference(affinity: Json) -> Json:
    own = dict(affinity.get("podAffinity") or {})
    own[PREFERRED] = [each for each in own.get(PREFERRED) or () if each != _BESIDE_OTHER_SHARES]
    return affinity | {"podAffinity": {key: terms for key, terms in own.items() if terms}}


def _beside_other_shares(affinity: Json) -> Json:
    own = without_our_preference(affinity)["podAffinity"]
    return affinity | {"podAffinity": own | {PREFERRED: [*own.get(PREFERRED, ()), _BESIDE_OTHER_SHARES]}}
