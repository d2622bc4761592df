"""Judging a built-in workload by its pod template, so that its author hears now what its controller would later."""

import math
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any, cast

from gpufence.admission import advice
from gpufence.admission.decision import Context, Decision, decide
from gpufence.admission.sentences import describe_excesses, quota_owner
from gpufence.admission.verdict import Verdict
from gpufence.kube.objects import Body, Json, Pod, annotations_of
from gpufence.quota.headroom import Headroom, InUse, excesses, headroom
from gpufence.quota.policy import Policy
from gpufence.quota.usage import NOTHING, Usage
from gpufence.refusals import MAX_MESSAGES
from gpufence.requests.grants import resolve
from gpufence.requests.pods import read_request
from gpufence.text import counted, quoted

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

    same_request = old is not None and read_request(template_of(old), context.settings) == read_request(
        template, context.settings
    )
    warnings = list(islice(_annotation_warnings(workload), MAX_MESSAGES))
    if old is not None and same_request:
        known = {*islice(_annotation_warnings(old), MAX_MESSAGES), *advice.spelling_warnings(template_of(old))}
        warnings = [warning for warning in (*warnings, *advice.spelling_warnings(template)) if warning not in known]
        verdict = Verdict()
    grows = old is None or not same_request or pods_at_once(workload) > pods_at_once(old)
    if grows and context.policy is not None and not verdict.refusals:
        held = NOTHING if old is None else _held_by(old, context, context.policy)
        others = InUse(in_use.project.beyond(held), in_use.user.beyond(held))
        rooms = headroom(context.policy.project, context.user, others)
        warnings.extend(_fit_warnings(workload, context.project_name, grant.charge, rooms))
    return Decision(grant, Verdict(verdict.refusals, (*verdict.warnings, *warnings)))


def _annotation_warnings(workload: Json) -> Iterator[str]:
    path = ".".join(TEMPLATE_PATHS[group_and_kind(workload)])
    holders = {workload["kind"]: workload, "jobTemplate": (workload.get("spec") or {}).get("jobTemplate") or {}}
    for name, holder in holders.items():
        yield from advice.spelling_warnings(holder)
        for key in filter(advice.is_request_key, annotations_of(holder)):
            if key not in annotations_of(template_of(workload)):
                yield f"annotation {quoted(key)} has no effect on the {name}: move it to {path}.metadata.annotations."


def pods_at_once(workload: Json) -> int:
    spec = workload.get("spec") or {}
    match workload["kind"]:
        case "DaemonSet":
            return int((workload.get("status") or {}).get("desiredNumberScheduled") or 1)
        case "Job" | "CronJob":
            # A suspended Job is waiting for a queue, such as Kueue, to find it room.
            if spec.get("suspend"):
                return 0
            job = (spec.get("jobTemplate") or {}).get("spec") or spec
            parallelism = _or_one(job.get("parallelism"))
            return min(parallelism, int(job.get("completions") or parallelism))
        case _:
            return _or_one(spec.get("replicas"))


def _or_one(count: int | None) -> int:
    return 1 if count is None else int(count)


def surge_of(workload: Json, replicas: int) -> int:
    spec = workload.get("spec") or {}
    strategy = spec.get("strategy") or spec.get("updateStrategy") or {}
    if not replicas or strategy.get("type", "RollingUpdate") != "RollingUpdate":
        return 0
    surge = (strategy.get("rollingUpdate") or {}).get("maxSurge")
    if surge is None:
        surge = "25%" if workload["kind"] == "Deployment" else 0
    # A mutating webhook sees values that validation goes on to refuse.
    if not (match := re.fullmatch("([0-9]{1,10})(%?)", str(surge))):
        return 0
    return math.ceil(replicas * int(match[1]) / 100) if match[2] else int(match[1])


def _held_by(workload: Json, context: Context, policy: Policy) -> Usage:
    status = workload.get("status") or {}
    running = status.get("replicas") or status.get("currentNumberScheduled") or status.get("active") or 0
    charge = resolve(read_request(template_of(workload), context.settings), policy.limits).charge
    return charge.times(len(running) if isinstance(running, list) else running)


def _fit_warnings(workload: Json, project: str, charge: Usage, rooms: list[Headroom]) -> Iterator[str]:
    replicas = pods_at_once(workload)
    surge = surge_of(workload, replicas)
    if found := excesses(rooms, charge.times(replicas)):
        pods, outcome = counted(replicas, "pod"), "Some will be refused until quota is free."
    elif found := excesses(rooms, charge.times(replicas + surge)):
        pods = f"{counted(replicas, 'pod')} and a rollout surge of {surge}"
        outcome = "A rollout may stall: set maxSurge to 0 and maxUnavailable to 1."
    else:
        return
    amounts = describe_excesses(found)
    yield f"{pods} would not fit the free GPU quota of {quota_owner(project, found)}: {amounts}. {outcome}"
