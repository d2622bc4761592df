"""The one function that judges a pod: for the webhook, the workload check and `gpufence check`."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from gpufence.admission import advice, node_advice, whole_gpus
from gpufence.admission.ceilings import ceiling_refusals
from gpufence.admission.fleet import Reach, ReachOf
from gpufence.admission.placement import fitted_to_nodes, placement_of
from gpufence.admission.quota import never_fits_refusal
from gpufence.admission.verdict import MAX_MESSAGES, Refusal, Verdict
from gpufence.api.names import Json
from gpufence.quota.policy import NO_LIMITS, Limits, Policy, Project
from gpufence.requests.grants import Grant, resolve
from gpufence.requests.pods import annotations_of, read_request
from gpufence.settings import Settings
from gpufence.text import quoted


class Context(NamedTuple):
    """Everything besides the object that a verdict depends on."""

    namespace: str
    policy: Policy | None
    settings: Settings
    reach_of: ReachOf | None = None
    """None where the cluster's nodes are not known."""
    user: str | None = None

    @property
    def audit(self) -> bool:
        return self.settings.mode == "Audit" or (self.policy is not None and self.policy.project.spec.mode == "Audit")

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
    grant: Grant
    verdict: Verdict


def decide(pod: Json, context: Context, *, mutated: bool = False) -> Decision:
    """Judge a pod or template by everything except what the project has in use now.

    A mutated pod already carries all that depends on the nodes, and is not placed again.
    """
    policy = context.policy
    request = read_request(pod, context.settings)
    grant, reach = resolve(request, context.limits), None

    refusals = [in_project(problem, context) for problem in request.problems]
    if request.containers and policy is not None:
        if mutated:
            grant = grant._replace(placement=placement_of(pod, grant, policy.project, context.settings))
        else:
            reach = context.reach_of(pod) if context.reach_of else None
            grant = _place(pod, grant, policy.project, reach, context.settings)
        refusals.extend(
            islice(_policy_refusals(pod, grant, policy, reach, context.settings), MAX_MESSAGES - len(refusals))
        )
        if not refusals and (excesses := policy.project.excess(asked=grant.charge, user=context.user)):
            refusals.append(never_fits_refusal(policy.project.name, grant, excesses))
    elif request.containers and context.settings.unassigned_namespaces == "Deny":
        refusals.append(_no_project(context.namespace, grant))

    warnings = advice.spelling_warnings(pod) if refusals else _warnings(pod, grant, context, reach)
    return Decision(grant, Verdict(tuple(refusals), tuple(islice(warnings, MAX_MESSAGES))))


def _place(pod: Json, grant: Grant, project: Project, reach: Reach | None, settings: Settings) -> Grant:
    grant = grant._replace(placement=placement_of(pod, grant, project, settings))
    if whole_gpus.may_be_made_whole(pod) and (why := whole_gpus.why_whole(pod, grant, project, reach)):
        # Read again as it will be stored, so that every later reading agrees with this one.
        added = whole_gpus.annotations_of_whole(grant)
        annotations = annotations_of(pod) | added
        whole = resolve(read_request({**pod, "metadata": {"annotations": annotations}}, settings), NO_LIMITS)
        grant = whole._replace(
            placement=placement_of(pod, whole, project, settings), why_whole=why, added_annotations=tuple(added.items())
        )
    return fitted_to_nodes(pod, grant, reach, settings)


def _policy_refusals(
    pod: Json, grant: Grant, policy: Policy, reach: Reach | None, settings: Settings
) -> Iterator[Refusal]:
    yield from ceiling_refusals(grant, policy, pinned=bool(pod["spec"].get("nodeName")))
    yield from node_advice.several_units_refusals(pod, grant, policy.project, reach, settings)
    # Without a nodeName, affinity keeps such a pod off unshared nodes.
    if pod["spec"].get("nodeName") and (why := whole_gpus.why_whole(pod, grant, policy.project, reach)):
        yield whole_gpus.declined_refusal(policy.project, why)


def _warnings(pod: Json, grant: Grant, context: Context, reach: Reach | None) -> Iterator[str]:
    yield from advice.spelling_warnings(pod)
    yield from advice.unused_key_warnings(pod, grant)
    if not context.audit:
        yield from advice.removed_variable_warnings(pod, grant)
    if context.project is None or not grant.containers:
        return
    prefix = "Audit: under Enforce, " if context.audit else ""
    if grant.why_whole:
        yield prefix + whole_gpus.made_whole_warning(grant)
    for warning in node_advice.node_warnings(pod, grant, context.project, reach):
        yield prefix + warning
    for container in () if context.audit else grant.containers:
        yield from advice.cap_warnings(container)


def in_project(refusal: Refusal, context: Context) -> Refusal:
    if context.policy is None:
        return refusal
    return refusal._replace(message=f'project "{context.project_name}": {refusal.message}')


def _no_project(namespace: str, grant: Grant) -> Refusal:
    return Refusal(
        "NoProject",
        f"container {quoted(grant.containers[0].request.name)} asks for a GPU, but namespace {quoted(namespace)} belongs "
        "to no GPUProject.\nUse one of your project's namespaces, or ask a platform admin to add this one.",
    )
