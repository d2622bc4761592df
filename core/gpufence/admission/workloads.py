"""Judging a built-in workload by its pod template, so that its author hears now what its controller would later."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, cast

from gpufence.admission import advice, gangs, loans
from gpufence.admission.decision import Context, Decision, decide
from gpufence.admission.replicas import pods_at_once, pods_once_resumed, surge_of, unavailable_of
from gpufence.admission.sentences import describe_excesses, quota_owner
from gpufence.admission.verdict import Verdict
from gpufence.api import names
from gpufence.kube.objects import Body, Json, Pod, annotations_of
from gpufence.quota.headroom import Excess, Headroom, InUse, excesses, headroom
from gpufence.quota.policy import Policy
from gpufence.quota.usage import NOTHING, Usage
from gpufence.refusals import MAX_MESSAGES
from gpufence.requests.gangs import gang_size_of, stated_gang_name
from gpufence.requests.grants import resolve
from gpufence.requests.pods import read_request
from gpufence.requests.preemption import is_preemptible
from gpufence.text import counted, quoted

_ROLL_IN_PLACE = "set maxSurge to 0 and maxUnavailable to 1."
_TEMPLATE = ("spec", "template")
TEMPLATE_PATHS: dict[tuple[str, str], tuple[str, ...]] = {
    ("", "ReplicationController"): _TEMPLATE,
    ("apps", "Deployment"): _TEMPLATE,
    ("apps", "StatefulSet"): _TEMPLATE,
    ("apps", "DaemonSet"): _TEMPLATE,
    ("apps", "ReplicaSet"): _TEMPLATE,
    ("batch", "Job"): _TEMPLATE,
    ("batch", "CronJob"): ("spec", "jobTemplate", *_TEMPLATE),
}


def group_and_kind(body: Body) -> tuple[str, str]:
    """Of an object or an owner reference."""
    return str(body.get("apiVersion", "")).rpartition("/")[0], str(body.get("kind", ""))


def resource_of(kind: str) -> str:
    return f"{kind.lower()}s"


def workload_path(namespace: str, resource: str, name: str) -> str:
    group = next(group for group, kind in TEMPLATE_PATHS if resource_of(kind) == resource)
    root = f"/apis/{group}/v1" if group else "/api/v1"
    return f"{root}/namespaces/{namespace}/{resource}/{name}"


def template_of(workload: Json) -> Pod:
    part: Any = workload
    for key in TEMPLATE_PATHS[group_and_kind(workload)]:
        part = part.get(key) or {}
    return cast(Pod, part)


def decide_workload(workload: Json, context: Context, *, in_use: InUse, old: Json | None = None) -> Decision:
    template = template_of(workload)
    grant, verdict = decide(template, context)
    owners = (workload.get("metadata") or {}).get("ownerReferences") or ()
    if any(group_and_kind(owner) in TEMPLATE_PATHS for owner in owners):
        return Decision(grant, Verdict())

    same_request = old is not None and _request_of(old, context) == _request_of(workload, context)
    warnings = list(islice(_annotation_warnings(workload), MAX_MESSAGES))
    if old is not None and same_request:
        known = {*islice(_annotation_warnings(old), MAX_MESSAGES), *advice.spelling_warnings(template_of(old))}
        warnings = [warning for warning in (*warnings, *advice.spelling_warnings(template)) if warning not in known]
        verdict = Verdict()
    if context.policy is not None and grant.uses_gpus and not verdict.refusals:
        if context.waits:
            known = set(_line_warnings(old)) if old else set()
            warnings.extend(each for each in _line_warnings(workload) if each not in known)
        if old is not None and (
            stall := _stall_warning(workload, old, context, context.policy, grant.certain_charge, in_use)
        ):
            warnings.append(stall)
        elif old is None or not same_request or pods_at_once(workload) > pods_at_once(old):
            held = NOTHING if old is None else _held_by(old, context, context.policy)
            if len(grant.models) == 1:
                held = held.plus(held.on_model(grant.models[0].name))
            others = InUse(in_use.project.beyond(held), in_use.user.beyond(held))
            rooms = headroom(context.policy.project, context.user, others)
            warnings.extend(_fit_warnings(workload, context, grant.certain_charge, rooms))
    return Decision(grant, Verdict(verdict.refusals, (*verdict.warnings, *warnings)))


def _request_of(workload: Json, context: Context) -> object:
    template = template_of(workload)
    return read_request(template, context.settings), list(map(annotations_of(template).get, names.LINE_ANNOTATIONS))


def _annotation_warnings(workload: Json) -> Iterator[str]:
    path = ".".join(TEMPLATE_PATHS[group_and_kind(workload)])
    holders = {workload["kind"]: workload, "jobTemplate": (workload.get("spec") or {}).get("jobTemplate") or {}}
    for name, holder in holders.items():
        yield from advice.spelling_warnings(holder)
        for key in filter(names.is_request_key, annotations_of(holder)):
            if key not in annotations_of(template_of(workload)):
                yield f"annotation {quoted(key)} has no effect on the {name}: move it to {path}.metadata.annotations."


def _held_by(workload: Json, context: Context, policy: Policy) -> Usage:
    status = workload.get("status") or {}
    running = status.get("replicas") or status.get("currentNumberScheduled") or status.get("active") or 0
    charge = resolve(read_request(template_of(workload), context.settings), policy.limits).charge
    return charge.times(len(running) if isinstance(running, list) else running)


def _fit_warnings(workload: Json, context: Context, charge: Usage, rooms: list[Headroom]) -> Iterator[str]:
    replicas = pods_at_once(workload)
    surge = surge_of(workload, replicas)
    if found := excesses(rooms, charge.times(replicas)):
        borrows = context.project and context.project.pool and is_preemptible(template_of(workload))
        outcome = "Some will borrow, or wait." if borrows and not found[0].room.user else ""
        if context.waits and gang_size_of(template_of(workload)) >= replicas > 1:
            # One that can never fit has a warning of its own.
            if any(asked > room.limit for room, asked in found):
                return
            outcome = "They will borrow, or wait together." if outcome else "They will wait together."
        yield does_not_fit(counted(replicas, "pod"), found, context, outcome=outcome)
    elif found := excesses(rooms, charge.times(replicas + surge)):
        pods = f"{counted(replicas, 'pod')} and a rollout surge of {surge}"
        yield does_not_fit(pods, found, context, outcome=f"A rollout may stall: {_ROLL_IN_PLACE}")


def does_not_fit(pods: str, found: Sequence[Excess], context: Context, *, outcome: str = "") -> str:
    outcome = outcome or f"Some will {'wait' if context.waits else 'be refused'} until quota is free."
    owner = quota_owner(context.project_name, found)
    return f"{pods} would not fit the free GPU quota of {owner}: {describe_excesses(found)}. {outcome}"


def _stall_warning(
    workload: Json, old: Json, context: Context, policy: Policy, charge: Usage, in_use: InUse
) -> str | None:
    """For a rollout that ends no pod until a new one is ready, and has no room for that."""
    replicas = pods_at_once(workload)
    if template_of(old) == template_of(workload) or not pods_at_once(old) or context.audit:
        return None
    if not surge_of(workload, replicas) or unavailable_of(workload, replicas):
        return None
    if not (found := excesses(headroom(policy.project, context.user, in_use), charge)):
        return None
    outcome = f"The rollout will stall until quota is free: {_ROLL_IN_PLACE}"
    return does_not_fit("the first new pod", found, context, outcome=outcome)


def _line_warnings(workload: Json) -> Iterator[str]:
    yield from _gang_warnings(workload)
    yield from loans.job_warnings(workload, template_of(workload))


def _gang_warnings(workload: Json) -> Iterator[str]:
    template, spec = template_of(workload), workload["spec"]
    if (size := gang_size_of(template)) == 1:
        return
    if workload["kind"] == "StatefulSet" and spec.get("podManagementPolicy") != "Parallel":
        yield gangs.never_forms(size, 1, "Set podManagementPolicy to Parallel.")
    # A gang with a name of its own may have members elsewhere, and a DaemonSet's count is not known yet.
    if stated_gang_name(template) or workload["kind"] == "DaemonSet":
        return
    pods = pods_once_resumed(workload)
    if 0 < pods < size:
        yield gangs.never_forms(size, pods, f"Make more, or lower {names.GANG_SIZE_ANNOTATION}.")
    elif (
        workload["kind"] == "Deployment"
        and 0 < (new := surge_of(workload, pods) + unavailable_of(workload, pods)) < size
    ):
        yield (
            f"a rollout will stall: its new pods are a gang of {size}, and it makes only {new} at a time. "
            "Set the strategy to Recreate."
        )
