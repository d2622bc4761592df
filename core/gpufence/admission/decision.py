"""The one function that judges a pod: for the webhook, the workload check, pipelines and the commands.

They can foretell admission only because this is pure, and is all there is to it. It reads the request, applies the
namespace's defaults, places the pod, and collects the refusals. It must give a mutated pod the same charge as the
original, because validation and the accountant see only the stored form.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import NamedTuple

from gpufence.admission import advice, dra, gangs, loans, models, node_advice, unmetered, whole_gpus
from gpufence.admission.ceilings import ceiling_refusals
from gpufence.admission.dra import DraSupport
from gpufence.admission.fleet import Reach, ReachOf
from gpufence.admission.placement import fitted_to_nodes, placement_of
from gpufence.admission.verdict import Verdict
from gpufence.kube.objects import Pod, annotations_of
from gpufence.quota.dimensions import GPUS
from gpufence.quota.headroom import Excess, InUse, excesses, excesses_of_each, headroom
from gpufence.quota.policy import NO_LIMITS, Limits, Policy, Project
from gpufence.quota.usage import NOTHING
from gpufence.refusals import (
    MAX_MESSAGES,
    ExclusiveDeclined,
    NoHardLimit,
    NoModel,
    NoProject,
    NotMutated,
    QuotaExceeded,
    Refusal,
)
from gpufence.requests.gangs import gang_problems
from gpufence.requests.grants import Grant, resolve
from gpufence.requests.pod_claims import ClaimUse
from gpufence.requests.pods import read_request
from gpufence.settings import Settings

_UNDER_ENFORCE = "Audit: under Enforce, "


class Context(NamedTuple):
    """Everything besides the object that a verdict depends on."""

    namespace: str
    policy: Policy | None
    settings: Settings
    reach_of: ReachOf | None = None
    """None where the cluster's nodes are not known."""
    user: str | None = None
    creates_may_fail: bool = False
    """After we have admitted them. gpufence.quota.reserving says why that calls for the gate."""
    claims: tuple[ClaimUse, ...] | None = None
    """The pod's GPU claims, as they have just been read. None for those that it records."""
    dra: DraSupport | None = None
    """None where that is not known."""
    lenders: tuple[Project, ...] | None = None
    """The others in its project's pool. None where they are not known."""

    @property
    def audit(self) -> bool:
        return self.settings.mode == "Audit" or (self.policy is not None and self.policy.project.spec.mode == "Audit")

    @property
    def waits(self) -> bool:
        return self.project is not None and self.project.waits and not self.audit

    def gates(self, pod: Pod, grant: Grant) -> bool:
        """Whether a pod is created behind our gate. Kubernetes allows none with a nodeName."""
        if self.project is None or self.audit or not grant.uses_gpus or pod["spec"].get("nodeName"):
            return False
        return self.waits or self.creates_may_fail or models.chooses_at_release(grant, self.project)

    @property
    def limits(self) -> Limits:
        return self.policy.limits if self.policy else NO_LIMITS

    @property
    def project(self) -> Project | None:
        return self.policy.project if self.policy else None

    @property
    def project_name(self) -> str:
        return self.policy.project.name if self.policy else ""


class Decision(NamedTuple):
    """What a pod would be granted, and whether it is admitted."""

    grant: Grant
    verdict: Verdict


_Allocation = tuple[Grant, Iterator[Refusal], Iterator[str]]


def decide(pod: Pod, context: Context, *, mutated: bool = False) -> Decision:
    """Judge a pod or template by everything except what the project has in use now.

    A mutated pod already carries all that depends on the nodes, and is not placed again.
    """
    policy = context.policy
    request = read_request(pod, context.settings, context.claims)
    grant = resolve(request, context.limits)
    refusals = [replace(problem, project=context.project_name) for problem in request.problems]

    if policy is not None:
        refusals.extend(_unknown_claim_refusals(grant, policy.project))

    if policy is None or not request.uses_gpus:
        if request.uses_gpus and context.settings.unassigned_namespaces == "Deny":
            refusals.append(NoProject(namespace=context.namespace, container=next(iter(grant.container_names), "")))
        warnings = _warnings(pod, grant, context, None)
    else:
        converts = policy.project.uses_dra and any(each.shareable_gpus for each in request.containers)
        allocate = _with_claims if converts else _as_it_asks
        grant, found_refusals, warnings = allocate(pod, grant, policy, _on_its_models(pod, context), mutated)
        if policy.project.models:
            grant = models.with_models(pod, grant, policy.project, context.reach_of, mutated=mutated)
            found_refusals = chain(found_refusals, models.model_refusals(pod, grant, policy.project, mutated=mutated))
        refusals.extend(islice(found_refusals, max(0, MAX_MESSAGES - len(refusals))))
        about_gang = gangs.pod_warnings(pod, grant, policy.project, context.user, context.lenders)
        warnings = chain((_UNDER_ENFORCE + each if context.audit else each for each in about_gang), warnings)

    if policy is not None and grant.uses_gpus and not refusals:
        rooms = headroom(policy.project, context.user, InUse())
        charges = [charge.plus(grant.unallocated_claims) for charge in grant.charges]
        if found := excesses_of_each(rooms, charges):
            if found[0].room.user or not loans.could_borrow(pod, grant, grant.charge, policy.project, context.lenders):
                refusals.append(quota_refusal(context, grant, found, could_fit=False))
            else:
                warnings = chain([loans.only_on_a_loan(found)], warnings)
        elif grant.models:
            fitting = (each for each, charge in zip(grant.models, charges, strict=True) if not excesses(rooms, charge))
            grant = grant._replace(models=tuple(fitting))
    if refusals:
        warnings = chain(advice.spelling_warnings(pod), unmetered.share_warnings(pod))
    return Decision(grant, Verdict(tuple(refusals), tuple(islice(warnings, MAX_MESSAGES))))


def _unknown_claim_refusals(grant: Grant, project: Project) -> Iterator[Refusal]:
    """It may turn out to be for GPUs, and by then the pod cannot be limited or pinned any more."""
    for use in islice((use for use in grant.claims if use.kind == "unknown"), 1):
        if project.spec.hard_memory_limit:
            yield NoHardLimit(project=project.name, claim=use.name)
        elif project.models:
            allowed = tuple(model.name for model in project.models)
            yield NoModel(project=project.name, models=allowed, cause="claim", subject=use.name)


def _on_its_models(pod: Pod, context: Context) -> Context:
    if context.project is None or not context.project.models or context.reach_of is None:
        return context
    return context._replace(
        reach_of=models.reach_within(models.models_in_its_words(pod, context.project), context.reach_of)
    )


def quota_refusal(context: Context, grant: Grant, found: Sequence[Excess], *, could_fit: bool) -> Refusal:
    if could_fit and context.project and grant.named_claims != NOTHING:
        # What fills the quota may be a claim that this very pod needs. It may be someone else's, so not perUser.
        rooms = headroom(context.project, None, InUse())
        if never := excesses_of_each(rooms, [charge.plus(grant.named_claims) for charge in grant.charges]):
            found, could_fit = never, False
    units = (each for container in grant.containers for each in container.request.units)
    return QuotaExceeded(
        project=context.project_name,
        namespace=context.namespace,
        excesses=tuple(found),
        could_fit=could_fit,
        containers=grant.container_names,
        gpus=max(1, grant.charge[GPUS]),
        sized_resource=next((each.resource for each in units if each.size_mib), ""),
    )


def _as_it_asks(pod: Pod, grant: Grant, policy: Policy, context: Context, mutated: bool) -> _Allocation:
    """From the device plugin, or through the claims that it has already."""
    reach = None
    if mutated or not grant.containers:
        grant = grant._replace(placement=placement_of(pod, grant, policy.project, context.settings))
    else:
        reach = context.reach_of(pod) if context.reach_of else None
        grant = _place(pod, grant, policy.project, reach, context.settings)
    refusals = _policy_refusals(pod, grant, policy, reach, context.settings)
    return grant, refusals, _warnings(pod, grant, context, reach)


def _with_claims(pod: Pod, asked: Grant, policy: Policy, context: Context, mutated: bool) -> _Allocation:
    asked, project = dra.for_claims(asked), policy.project
    found = chain(_limit_refusals(pod, asked, policy), dra.dra_refusals(pod, asked, project, context.dra))
    refusals = list(islice(found, MAX_MESSAGES))
    if mutated and not refusals:
        refusals.append(NotMutated(project=project.name, paths=("/spec/resourceClaims",), variables=()))
    warnings = chain(dra.dra_warnings(asked, context.dra), _warnings(pod, asked, context, None))
    # In Audit a pod is left as it is, and so is charged as it is.
    if refusals or context.audit:
        return asked, iter(refusals), warnings
    conversion, uses = dra.convert(pod, asked)
    grant = resolve(read_request(conversion.pod, context.settings, (*asked.claims, *uses)), context.limits)
    placement = placement_of(conversion.pod, grant, project, context.settings)
    return grant._replace(conversion=conversion, placement=placement), iter(()), warnings


def _place(pod: Pod, grant: Grant, project: Project, reach: Reach | None, settings: Settings) -> Grant:
    grant = grant._replace(placement=placement_of(pod, grant, project, settings))
    if whole_gpus.may_be_made_whole(pod) and (why := whole_gpus.why_whole(pod, grant, project, reach)):
        # Read again as it will be stored, so that every later reading agrees with this one.
        added = whole_gpus.annotations_of_whole(grant)
        annotations = annotations_of(pod) | added
        whole = resolve(
            read_request({**pod, "metadata": {"annotations": annotations}}, settings, grant.claims), NO_LIMITS
        )
        grant = whole._replace(
            placement=placement_of(pod, whole, project, settings), why_whole=why, added_annotations=tuple(added.items())
        )
    return fitted_to_nodes(pod, grant, reach, settings)


def _limit_refusals(pod: Pod, grant: Grant, policy: Policy) -> Iterator[Refusal]:
    yield from ceiling_refusals(grant, policy)
    if policy.project.waits:
        yield from (replace(problem, project=policy.project.name) for problem in gang_problems(pod))


def _policy_refusals(
    pod: Pod, grant: Grant, policy: Policy, reach: Reach | None, settings: Settings
) -> Iterator[Refusal]:
    yield from _limit_refusals(pod, grant, policy)
    yield from node_advice.several_units_refusals(pod, grant, policy.project, reach, settings)
    # Without a nodeName, affinity keeps such pods off such nodes.
    if (
        pod["spec"].get("nodeName")
        and reach
        and grant.placement
        and grant.placement.needs_hard_limits
        and not any(node.has_hard_limits for node in reach.selected)
    ):
        yield NoHardLimit(project=policy.project.name, node=pod["spec"]["nodeName"])
    if pod["spec"].get("nodeName") and (why := whole_gpus.why_whole(pod, grant, policy.project, reach)):
        yield ExclusiveDeclined(project=policy.project.name, why_whole=why)


def _warnings(pod: Pod, grant: Grant, context: Context, reach: Reach | None) -> Iterator[str]:
    yield from advice.spelling_warnings(pod)
    yield from unmetered.share_warnings(pod)
    yield from advice.unused_key_warnings(pod, grant)
    if not context.audit:
        yield from advice.removed_variable_warnings(pod, grant)
    if context.project is None or not grant.uses_gpus:
        return
    prefix = _UNDER_ENFORCE if context.audit else ""
    yield from advice.replaced_user_warnings(pod, context.user)
    yield from loans.pod_warnings(pod, grant, context.project)
    yield from models.pod_warnings(pod, context.project)
    if grant.why_whole:
        yield prefix + whole_gpus.made_whole_warning(grant, grant.why_whole)
    for warning in node_advice.node_warnings(pod, grant, context.project, reach) if grant.placement else ():
        yield prefix + warning
    for container in () if context.audit else grant.containers:
        yield from advice.cap_warnings(container)
