"""Judging a ResourceClaim or its template, and marking a claim with how it is metered."""

from collections.abc import Iterator
from typing import cast

from gpufence.admission import loans
from gpufence.admission.ceilings import claim_refusals
from gpufence.admission.decision import Context
from gpufence.admission.patch import annotation_operations, key_operations
from gpufence.admission.users import UNRECORDED, user_of_pod
from gpufence.admission.verdict import Verdict
from gpufence.api import names
from gpufence.kube.objects import Body, Json, Pod, annotations_of, containers_of, labels_of
from gpufence.quantities import MIN_CONTAINER_MIB, QuantityError
from gpufence.quota.headroom import Excess, InUse, excesses, headroom
from gpufence.quota.usage import NOTHING
from gpufence.refusals import ClaimOverQuota, Malformed, NoProject, Refusal, UnmeteredClaim
from gpufence.requests.claims import ClaimRequest, Metering, read_claim
from gpufence.requests.pod_claims import ClaimUse, recorded_uses
from gpufence.requests.pods import read_request
from gpufence.settings import Settings

CLAIM_KINDS = (("resource.k8s.io", "ResourceClaim"), ("resource.k8s.io", "ResourceClaimTemplate"))
SCHEDULER = "system:kube-scheduler"
MAKERS = ("system:serviceaccount:kube-system:resource-claim-controller", "system:kube-controller-manager", SCHEDULER)
"""Only these are believed about which pod a claim is for."""
_POD_CLAIM_ANNOTATION = "resource.kubernetes.io/pod-claim-name"
_CLASS_AS_RESOURCE = {f"deviceclass.resource.kubernetes.io/{name}" for name in names.GPU_CLASSES}


def decide_claim(claim: Body, context: Context) -> tuple[ClaimRequest | None, Verdict]:
    """Judge by everything except what the project has in use now. The request is None unless it is to be charged."""
    try:
        request = read_claim(claim)
    except QuantityError as error:
        problem = Malformed(project=context.project_name, container=None, source="capacity", problem=str(error))
        return None, Verdict((problem,))
    if request is None:
        return None, Verdict()
    name = _name_of(claim)
    if unbounded := request.unbounded or ("this cluster's API" if context.dra and not context.dra.has_api else None):
        refusal = UnmeteredClaim(
            project=context.project_name, kind=claim["kind"], device_class=request.device_class, cause=unbounded
        )
        return None, Verdict(() if context.settings.unmetered_claims == "Allow" else (refusal,))
    if context.policy is None:
        is_denied = context.settings.unassigned_namespaces == "Deny"
        return None, Verdict(
            (NoProject(namespace=context.namespace, container=name, kind=claim["kind"]),) if is_denied else ()
        )
    is_with_pod = labels_of(claim).get(names.METERING_LABEL) == "with-pod"
    # The scheduler has made it for a pod's GPU count, which has been judged.
    if is_with_pod and _POD_CLAIM_ANNOTATION not in annotations_of(claim):
        return request, Verdict()
    largest_mib = max(request.most_share_mib, request.largest_mig_mib)
    refusals: list[Refusal] = list(claim_refusals(name, request.charge, largest_mib, context.policy))
    if 0 < request.least_share_mib < MIN_CONTAINER_MIB:
        problem_text = "that is too little: ask for at least 512Mi"
        refusals.append(
            Malformed(project=context.project_name, container=None, source="capacity", problem=problem_text)
        )
    # Its pod has been held to a quota, which may be a lender's. Only a pod that joins it needs this project's.
    if refusals or (is_with_pod and not (claim.get("status") or {}).get("reservedFor")):
        return request, Verdict(tuple(refusals))
    project = context.policy.project
    if not (found := excesses(headroom(project, context.user, InUse()), request.charge)):
        return request, Verdict()
    could_be_lent = not found[0].room.user and loans.could_be_lent(request.charge, project, context.lenders)
    if could_be_lent and claim["kind"] == "ResourceClaimTemplate":
        return request, Verdict(warnings=(loans.template_only_for_loans(found),))
    return request, Verdict((claim_over_quota(claim, context, found, could_fit=False, could_be_lent=could_be_lent),))


def claim_over_quota(
    claim: Body, context: Context, found: list[Excess], *, could_fit: bool, could_be_lent: bool = False
) -> Refusal:
    return ClaimOverQuota(
        project=context.project_name,
        namespace=context.namespace,
        claim=_name_of(claim),
        excesses=tuple(found),
        could_fit=could_fit,
        could_be_lent=could_be_lent,
    )


def use_of(entry_name: str, source: Body, *, is_in_use: bool) -> ClaimUse | None:
    """Return the record of one of a pod's claims, given the template or claim that it names.

    `is_in_use` is false for a claim whose pods are all past their grace period, and may no longer be paying for it.
    """
    request = read_claim(source)
    if request is None or request.unbounded:
        return None
    fields: Json = {"name": entry_name, "kind": "own", "cap_mib": request.cap_mib}
    if source["kind"] == "ResourceClaim":
        fields |= {"kind": "charged", "uid": source["metadata"]["uid"]}
        if names.METERING_LABEL in labels_of(source):
            fields |= {
                "kind": "shared",
                "pod_uid": annotations_of(source).get(names.POD_UID_ANNOTATION, "")[:64],
                "is_allocated": is_in_use and bool((source.get("status") or {}).get("allocation")),
            }
    return ClaimUse.charging(request.charge, **fields)


def mark_operations(claim: Json, context: Context, *, requester: str, owner: Pod | None) -> Iterator[Json]:
    """`owner` is the pod that one of MAKERS has made it for."""
    metering: Metering | None = "in-use" if (context.waits or owner) and requester != SCHEDULER else None
    pod_uid, user = None, user_of_pod(cast(Pod, claim), requester=requester, workload=None, settings=context.settings)
    if requester in MAKERS:
        user = annotations_of(owner or {}).get(
            names.USER_ANNOTATION, None if owner and _is_metered(owner) else UNRECORDED
        )
    if owner is not None and _is_charged_to(owner, claim, context.settings, by_scheduler=requester == SCHEDULER):
        metering, pod_uid = "with-pod", owner["metadata"]["uid"]
    yield from key_operations("/metadata/labels", labels_of(claim), names.METERING_LABEL, metering)
    yield from annotation_operations(claim, {names.USER_ANNOTATION: user, names.POD_UID_ANNOTATION: pod_uid})


def is_recorded_by(pod: Pod, claim: Body) -> bool:
    return any(use.uid == claim["metadata"]["uid"] for use in recorded_uses(pod))


def _is_metered(pod: Pod) -> bool:
    return names.PROJECT_LABEL in labels_of(pod) or bool(recorded_uses(pod))


def _is_charged_to(pod: Pod, claim: Json, settings: Settings, *, by_scheduler: bool) -> bool:
    if by_scheduler:
        limits = ((container.get("resources") or {}).get("limits") or () for _, _, container in containers_of(pod))
        return bool(read_request(pod, settings).containers) and not any(map(_CLASS_AS_RESOURCE.intersection, limits))
    request, name = read_claim(claim), annotations_of(claim).get(_POD_CLAIM_ANNOTATION)
    recorded = (use for use in recorded_uses(pod) if use.kind == "own" and use.name == name)
    return request is not None and any(request.charge.beyond(use.charge) == NOTHING for use in recorded)


def _name_of(claim: Body) -> str:
    metadata = claim.get("metadata") or {}
    return str(metadata.get("name") or metadata.get("generateName") or "")
