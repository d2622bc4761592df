"""A small record of each pod on this node."""

import re
from datetime import datetime
from typing import NamedTuple

from gpufence.api import names
from gpufence.kube.objects import Container, Pod, annotations_of, containers_of, labels_of, variable_of
from gpufence.kube.pods import has_ended
from gpufence.quantities import MIB
from gpufence.quota.policy import NO_LIMITS
from gpufence.requests.grants import resolve
from gpufence.requests.pods import read_request
from gpufence.settings import Settings

# Only a plugin for NVIDIA's GPUs can explain a process on one.
_MAY_BE_OURS = re.compile(r"^nvidia\.com/|/.*(gpu|cuda)|^gpu\.", re.I)


class LocalContainer(NamedTuple):
    """A container on this node, with the caps that it was given."""

    name: str
    runtime_id: str
    started_at: datetime | None
    asks_for_gpu: bool
    cap_bytes: int
    """Per GPU, and 0 for none. Likewise `cap_threads`."""
    cap_threads: int
    has_other_devices: bool = False
    """Whether it may have been given a GPU in a way that gpufence does not meter."""
    claims: tuple[tuple[str, str], ...] = ()
    """Each ResourceClaim that it uses, with the request in it, or "" for all."""
    has_claimed_gpus: bool = False
    is_running: bool = True
    is_init: bool = False
    """It ends before the app containers start."""
    hard_cap_bytes: int = 0
    """What the driver has been asked to hold it to."""


class LocalPod(NamedTuple):
    """A live pod on this node."""

    uid: str
    namespace: str
    name: str
    project: str
    user: str
    exempt: bool
    containers: tuple[LocalContainer, ...]
    is_on_loan: bool = False


def local_pod(pod: Pod, settings: Settings) -> LocalPod | None:
    metadata, status = pod["metadata"], pod.get("status") or {}
    if has_ended(pod):
        return None
    grants = {each.request.name: each for each in resolve(read_request(pod, settings), NO_LIMITS).containers}
    lists = (
        status.get("initContainerStatuses"),
        status.get("containerStatuses"),
        status.get("ephemeralContainerStatuses"),
    )
    statuses = {each["name"]: each for its_list in lists for each in its_list or ()}
    init_names = {
        each["name"] for each in pod["spec"].get("initContainers", ()) if each.get("restartPolicy") != "Always"
    }
    claim_names = _claim_names_of(pod)
    containers = []
    for spec in (*(container for _, _, container in containers_of(pod)), *pod["spec"].get("ephemeralContainers", ())):
        grant, state = grants.get(spec["name"]), statuses.get(spec["name"], {})
        # The kubelet gives a pod its devices when it starts the pod, and they stay through container restarts.
        started = status.get("startTime") or metadata.get("creationTimestamp")
        containers.append(
            LocalContainer(
                name=spec["name"],
                runtime_id=state.get("containerID", "").rpartition("//")[2],
                started_at=datetime.fromisoformat(started) if started else None,
                asks_for_gpu=grant is not None,
                # In Audit an annotation states an amount, but only the variable caps anything.
                cap_bytes=grant.memory_mib * MIB if grant and variable_of(spec, names.MEMORY_VARIABLE) else 0,
                cap_threads=grant.threads if grant and variable_of(spec, names.THREADS_VARIABLE) else 0,
                has_other_devices=_has_other_devices(spec, settings),
                claims=tuple(
                    (claim_names[each["name"]], each.get("request", ""))
                    for each in (spec.get("resources") or {}).get("claims") or ()
                    if each["name"] in claim_names
                ),
                is_running="running" in state.get("state", {}),
                is_init=spec["name"] in init_names,
                hard_cap_bytes=_hard_cap_bytes(spec),
            )
        )
    return LocalPod(
        uid=metadata["uid"],
        namespace=metadata["namespace"],
        name=metadata["name"],
        project=labels_of(pod).get(names.PROJECT_LABEL, ""),
        user=annotations_of(pod).get(names.USER_ANNOTATION, ""),
        exempt=metadata["namespace"] in settings.exempt,
        containers=tuple(containers),
        is_on_loan=names.LENDER_LABEL in labels_of(pod),
    )


def _claim_names_of(pod: Pod) -> dict[str, str]:
    """Return the ResourceClaim behind each of the pod's own names for one."""
    entries = (*pod["spec"].get("resourceClaims", ()), *(pod.get("status") or {}).get("resourceClaimStatuses", ()))
    return {each["name"]: each["resourceClaimName"] for each in entries if each.get("resourceClaimName")}


def _hard_cap_bytes(container: Container) -> int:
    value = (variable_of(container, names.HARD_LIMIT_VARIABLE) or {}).get("value", "")
    return int(value) * MIB if re.fullmatch("[0-9]{1,12}", value) else 0


def _has_other_devices(container: Container, settings: Settings) -> bool:
    resources = container.get("resources") or {}
    unmetered = (name for name in resources.get("limits") or () if settings.unit_mib(name) is None)
    return bool(resources.get("claims")) or any(map(_MAY_BE_OURS.search, unmetered))
