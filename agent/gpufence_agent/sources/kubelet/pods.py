"""A small record of each pod on this node."""

from datetime import datetime
from typing import NamedTuple

from gpufence.api import names
from gpufence.kube.objects import Container, Pod, annotations_of, containers_of, labels_of, variable_of
from gpufence.kube.pods import has_ended
from gpufence.quantities import MIB
from gpufence.quota.policy import NO_LIMITS
from gpufence.requests.grants import resolve
from gpufence.requests.pods import read_request
from gpufence.settings import LOOKS_LIKE_A_GPU, Settings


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


class LocalPod(NamedTuple):
    """A live pod on this node."""

    uid: str
    namespace: str
    name: str
    project: str
    user: str
    exempt: bool
    containers: tuple[LocalContainer, ...]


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
    )


def _has_other_devices(container: Container, settings: Settings) -> bool:
    resources = container.get("resources") or {}
    unmetered = (name for name in resources.get("limits") or () if settings.unit_mib(name) is None)
    return bool(resources.get("claims")) or any(map(LOOKS_LIKE_A_GPU.search, unmetered))
