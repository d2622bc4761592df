"""A stored pod as a consumer of quota."""

import sys

from gpufence.api import names
from gpufence.kube.objects import Pod, annotations_of, containers_of, created_at, labels_of, variable_of
from gpufence.kube.pods import grace_end_of, has_ended
from gpufence.quota.charges import ChargeBasis
from gpufence.quota.consumers import Consumer, Shape, State, bounded_name, interned
from gpufence.quota.dimensions import GPUS, MEMORY, THREADS
from gpufence.quota.policy import NO_LIMITS
from gpufence.requests.grants import ContainerGrant, charge_of, resolve
from gpufence.requests.pods import GpuRequest, read_request
from gpufence.settings import Settings


def pod_consumer(pod: Pod, settings: Settings) -> Consumer | None:
    """Return None for a pod that no quota concerns."""
    metadata = pod["metadata"]
    if metadata["namespace"] in settings.exempt or not (request := read_request(pod, settings)).containers:
        return None
    user = bounded_name(annotations_of(pod).get(names.USER_ANNOTATION, ""))
    return Consumer(
        uid=metadata["uid"],
        namespace=sys.intern(metadata["namespace"]),
        name=metadata["name"],
        shape=interned(Shape(basis_of(pod, request), user)),
        state=State.ENDED if has_ended(pod) else State.ADMITTED,
        node=sys.intern(pod["spec"].get("nodeName", "")),
        grace_end=grace_end_of(pod),
        created=created_at(pod),
    )


def basis_of(pod: Pod, request: GpuRequest) -> ChargeBasis:
    grant = resolve(request, NO_LIMITS)
    # Charging 1 for each amount that is missing counts those GPUs, by the same rule for init containers.
    missing = charge_of(
        [
            ContainerGrant(
                each.request._replace(units=tuple(units for units in each.request.units if not units.size_mib)),
                memory_mib=int(not each.memory_mib),
                threads=int(not each.threads),
            )
            for each in (() if grant.exclusive else grant.containers)
        ],
        exclusive=False,
    )
    return ChargeBasis(grant.charge, missing[GPUS], missing[MEMORY], missing[THREADS], _was_mutated(pod, request))


def _was_mutated(pod: Pod, request: GpuRequest) -> bool:
    """False for a pod older than the installation or admitted in Audit."""
    gpu_containers = {container.name for container in request.containers}
    return names.PROJECT_LABEL in labels_of(pod) and all(
        variable_of(container, names.QUOTA_VARIABLE)
        for _, _, container in containers_of(pod)
        if container.get("name") in gpu_containers
    )
