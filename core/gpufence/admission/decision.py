"""The one function that judges a pod: for the webhook, the workload check and `gpufence check`."""

from collections.abc import Collection, Iterator
from itertools import islice
from typing import NamedTuple

from gpufence.admission import advice
from gpufence.admission.asks import read_ask
from gpufence.admission.ceilings import ceiling_refusals
from gpufence.admission.fleet import KnownNode, nowhere_warnings
from gpufence.admission.grants import Grant, resolve
from gpufence.admission.placement import placement_of
from gpufence.admission.quota import never_fits_refusal
from gpufence.admission.verdict import MAX_MESSAGES, Refusal, Verdict
from gpufence.names import Json
from gpufence.policy import NO_LIMITS, Limits, Policy, Project
from gpufence.settings import Settings
from gpufence.text import quoted


class Context(NamedTuple):
    """Everything besides the object that a verdict depends on."""

    namespace: str
    policy: Policy | None
    settings: Settings
    nodes: Collection[KnownNode] | None = None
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


def decide(pod: Json, context: Context) -> Decision:
    """Judge a pod or template by everything except what the project has in use now."""
    policy = context.policy
    ask = read_ask(pod, context.settings)
    grant = resolve(ask, context.limits)

    refusals = [in_project(problem, context) for problem in ask.problems]
    if ask.containers and policy is not None:
        refusals.extend(islice(ceiling_refusals(grant, policy), MAX_MESSAGES - len(refusals)))
        if not refusals and (excesses := policy.project.excess(asked=grant.charge, user=context.user)):
            refusals.append(never_fits_refusal(policy.project.name, grant, excesses))
    elif ask.containers and context.settings.unassigned_namespaces == "Deny":
        refusals.append(_no_project(context.namespace, grant))

    warnings = advice.spelling_warnings(pod) if refusals else _warnings(pod, grant, context)
    return Decision(grant, Verdict(tuple(refusals), tuple(islice(warnings, MAX_MESSAGES))))


def _warnings(pod: Json, grant: Grant, context: Context) -> Iterator[str]:
    yield from advice.spelling_warnings(pod)
    yield from advice.unused_key_warnings(pod, grant)
    if context.audit:
        return
    yield from advice.removed_variable_warnings(pod, grant)
    if context.policy is None:
        return
    for container in grant.containers:
        yield from advice.cap_warnings(container)
    if grant.containers and context.nodes is not None:
        yield from nowhere_warnings(pod, grant, placement_of(grant, context.policy.project), context.nodes)


def in_project(refusal: Refusal, context: Context) -> Refusal:
    if context.policy is None:
        return refusal
    return refusal._replace(message=f'project "{context.project_name}": {refusal.message}')


def _no_project(namespace: str, grant: Grant) -> Refusal:
    return Refusal(
        "NoProject",
        f"container {quoted(grant.containers[0].ask.name)} asks for a GPU, but namespace {quoted(namespace)} belongs "
        "to no GPUProject.\nUse one of your project's namespaces, or ask a platform admin to add this one.",
    )
