"""What admission says about preemptible pods: whether one could borrow, and what its eviction would run into."""

from collections.abc import Iterable, Iterator, Sequence

from gpufence.admission.models import could_lend_a_model
from gpufence.admission.replicas import pods_once_resumed
from gpufence.admission.sentences import describe_whole_quota
from gpufence.api import names
from gpufence.api.specs import LabelSelector
from gpufence.kube.objects import Json, Pod, labels_of
from gpufence.quota.headroom import Excess
from gpufence.quota.lending import can_count
from gpufence.quota.policy import Project
from gpufence.quota.usage import Usage
from gpufence.requests.consumers import basis_of_grant
from gpufence.requests.grants import Grant
from gpufence.requests.preemption import is_preemptible
from gpufence.text import quoted

_IGNORE_RULE = "{action: Ignore, onPodConditions: [{type: DisruptionTarget}]}"


def could_borrow(pod: Pod, grant: Grant, charge: Usage, project: Project, lenders: Sequence[Project] | None) -> bool:
    """If no other pod ran anywhere."""
    if not is_preemptible(pod) or pod["spec"].get("nodeName") or _names_a_claim(grant):
        return False
    return could_be_lent(charge, project, lenders) and (
        lenders is None
        or any(
            _could_lend(each, charge)
            and can_count(each, basis_of_grant(grant, mutated=True), home=project)
            and could_lend_a_model(pod, charge, project, each)
            for each in lenders
        )
    )


def could_be_lent(charge: Usage, project: Project, lenders: Sequence[Project] | None) -> bool:
    """Going by the amounts alone."""
    if not project.pool or not charge.is_within(project.most_borrowed):
        return False
    return lenders is None or any(_could_lend(each, charge) for each in lenders)


def only_on_a_loan(found: Sequence[Excess]) -> str:
    return f"this is more than its project's own quota ({describe_whole_quota(found)}), so it waits for a loan."


def template_only_for_loans(found: Sequence[Excess]) -> str:
    return (
        f"this is more than its project's own quota ({describe_whole_quota(found)}), "
        "so only a preemptible pod can use it, on a loan."
    )


def pod_warnings(pod: Pod, grant: Grant, project: Project) -> Iterator[str]:
    if not is_preemptible(pod):
        return
    if not project.waits:
        yield f"annotation {names.PREEMPTIBLE_ANNOTATION} has no effect: the project does not have whenFull: Wait."
    elif project.pool and _names_a_claim(grant):
        yield "a pod that names a ResourceClaim cannot borrow quota, since the claim can outlast it. Use a template."


def budget_warnings(pod: Pod, budgets: Iterable[Json]) -> Iterator[str]:
    """For a preemptible pod or template."""
    for budget in budgets:
        selector = budget["spec"].get("selector")
        if selector is not None and LabelSelector.model_validate(selector).matches(labels_of(pod)):
            yield (
                f"it is preemptible, but the disruption budget {quoted(budget['metadata']['name'])} covers it. "
                "gpufence never forces an eviction, so it may keep quota from a pod that has a right to it."
            )


def job_warnings(workload: Json, template: Pod) -> Iterator[str]:
    """Kubernetes counts an evicted pod as a failed one."""
    if workload["kind"] not in ("Job", "CronJob") or not is_preemptible(template):
        return
    spec = (workload["spec"].get("jobTemplate") or {}).get("spec") or workload["spec"]
    rules = (spec.get("podFailurePolicy") or {}).get("rules") or ()
    action = next((rule.get("action") for rule in rules if _is_about_disruptions(rule)), "Count")
    if spec.get("backoffLimitPerIndex") is not None:
        runs_out = spec["backoffLimitPerIndex"] == 0
    else:
        runs_out = pods_once_resumed(workload) > (6 if spec.get("backoffLimit") is None else spec["backoffLimit"])
    if action in ("FailJob", "FailIndex") or (action == "Count" and runs_out):
        yield (
            "its pods are preemptible, and their eviction would fail this Job. "
            f"Make {_IGNORE_RULE} the first of its podFailurePolicy.rules."
        )


def _could_lend(lender: Project, charge: Usage) -> bool:
    return charge.is_within(lender.quota) and charge.is_within(lender.most_lent)


def _is_about_disruptions(rule: Json) -> bool:
    return any(each.get("type") == "DisruptionTarget" for each in rule.get("onPodConditions") or ())


def _names_a_claim(grant: Grant) -> bool:
    return any(use.kind == "shared" for use in grant.claims)
