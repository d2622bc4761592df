"""A stored pod as a consumer of quota."""

import sys
from datetime import datetime

from gpufence.api import names
from gpufence.kube.conditions import find_condition
from gpufence.kube.objects import (
    Pod,
    annotations_of,
    containers_of,
    controller_of,
    created_at,
    gates_of,
    labels_of,
    variable_of,
)
from gpufence.kube.pods import grace_end_of, has_ended
from gpufence.quota.charges import ChargeBasis
from gpufence.quota.consumers import Consumer, Membership, Shape, SharedClaim, State, bounded_name, interned
from gpufence.quota.dimensions import GPUS, MEMORY, THREADS
from gpufence.quota.models import NO_LABELS, Labels
from gpufence.quota.policy import NO_LIMITS
from gpufence.quota.usage import NOTHING
from gpufence.requests.gangs import gang_of
from gpufence.requests.grants import ContainerGrant, Grant, charge_of, resolve
from gpufence.requests.models import needs_of, pinned_model, wanted_model
from gpufence.requests.pods import GpuRequest, read_request
from gpufence.requests.preemption import is_preemptible, lender_of
from gpufence.requests.templates import templates_named_by
from gpufence.settings import Settings

_MAX_MESSAGE = 1024
_MAX_SELECTED_LABELS = 16


def pod_consumer(pod: Pod, settings: Settings) -> Consumer | None:
    """Return None for a pod that no quota concerns, unless it has our gate, which someone must remove."""
    metadata, spec, gates = pod["metadata"], pod["spec"], gates_of(pod)
    is_gated = names.QUOTA_GATE in gates
    if metadata["namespace"] in settings.exempt and not is_gated:
        return None
    if not (request := read_request(pod, settings)).uses_gpus and not is_gated:
        return _with_late_claims(pod) if may_strand_a_claim(pod) else None
    basis = basis_of(pod, request)
    shape = Shape(
        basis if is_gated else basis._replace(model=pinned_model(pod)),
        user=bounded_name(annotations_of(pod).get(names.USER_ANNOTATION, "")),
        priority=spec.get("priority", 0),
        is_endless=spec.get("restartPolicy", "Always") == "Always",
        has_controller=controller_of(pod) is not None,
        owns_claims=any(use.kind == "own" for use in request.claims),
        shared_claims=tuple(
            SharedClaim(use.uid, use.charge, use.pod_uid) for use in request.claims if use.kind == "shared"
        ),
        templates=templates_named_by(pod),
        is_preemptible=is_preemptible(pod),
        lender=lender_of(pod),
        wanted_model=wanted_model(pod) if is_gated else "",
        needs=needs_of(pod, resolve(request, NO_LIMITS)) if is_gated else None,
    )
    state = State.WAITING if is_gated else State.ADMITTED
    # No scheduler binds a pod that is being deleted.
    if has_ended(pod) or (is_gated and "deletionTimestamp" in metadata):
        state = State.ENDED
    return Consumer(
        uid=metadata["uid"],
        namespace=sys.intern(metadata["namespace"]),
        name=metadata["name"],
        shape=interned(shape),
        state=state,
        node=sys.intern(spec.get("nodeName", "")),
        grace_end=grace_end_of(pod),
        created=_exactly_created(pod),
        membership=_membership_of(pod),
        released_at=_time_in(pod, names.RELEASED_AT_ANNOTATION),
        preempted_at=_time_in(pod, names.PREEMPTED_AT_ANNOTATION) if shape.is_preemptible else None,
        node_selector=NO_LABELS if is_gated else _node_selector_of(pod),
        behind_other_gate=is_gated and len(gates) > 1,
        message=sys.intern(find_condition(pod, "PodScheduled").get("message", "")[:_MAX_MESSAGE]) if is_gated else "",
    )


def may_strand_a_claim(pod: Pod) -> bool:
    """Even one that is charged nothing may have got a GPU claim since. ClaimIndex must know if it is stuck."""
    return bool(pod["spec"].get("resourceClaims")) and "deletionTimestamp" in pod["metadata"]


def _with_late_claims(pod: Pod) -> Consumer:
    metadata, shape = pod["metadata"], Shape(ChargeBasis(NOTHING, 0, 0, 0, mutated=True), user="")
    state, node = State.ENDED if has_ended(pod) else State.ADMITTED, pod["spec"].get("nodeName", "")
    return Consumer(metadata["uid"], metadata["namespace"], metadata["name"], shape, state, node, grace_end_of(pod))


def _node_selector_of(pod: Pod) -> Labels:
    """One that is too long to keep leaves the pod's model to its label and its node."""
    selector = pod["spec"].get("nodeSelector") or {}
    return frozenset(selector.items()) if 0 < len(selector) <= _MAX_SELECTED_LABELS else NO_LABELS


def _exactly_created(pod: Pod) -> float:
    created = created_at(pod)
    queued = _time_in(pod, names.QUEUED_AT_ANNOTATION) or created
    # Our clock is believed only about the fraction.
    return min(max(queued, created - 1), created + 1)


def _membership_of(pod: Pod) -> Membership | None:
    if (gang := gang_of(pod)) is None:
        return None
    has_succeeded = (pod.get("status") or {}).get("phase") == "Succeeded" and "deletionTimestamp" not in pod["metadata"]
    return Membership(gang, has_succeeded)


def _time_in(pod: Pod, annotation: str) -> float | None:
    try:
        return datetime.fromisoformat(annotations_of(pod)[annotation]).timestamp()
    except (KeyError, ValueError):
        return None


def basis_of(pod: Pod, request: GpuRequest) -> ChargeBasis:
    return basis_of_grant(resolve(request, NO_LIMITS), mutated=_was_mutated(pod, request))


def basis_of_grant(grant: Grant, *, mutated: bool) -> ChargeBasis:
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
    return ChargeBasis(
        grant.charge, missing[GPUS], missing[MEMORY], missing[THREADS], mutated, named_claims=grant.named_claims
    )


def _was_mutated(pod: Pod, request: GpuRequest) -> bool:
    """False for a pod older than the installation or admitted in Audit."""
    gpu_containers = {container.name for container in request.containers}
    return names.PROJECT_LABEL in labels_of(pod) and all(
        variable_of(container, names.QUOTA_VARIABLE)
        for _, _, container in containers_of(pod)
        if container.get("name") in gpu_containers
    )
