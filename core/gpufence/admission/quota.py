"""Saying why a pod does not fit its project's quota, and what would."""

import shlex

from gpufence.admission.mig import smaller_profile_advice
from gpufence.admission.verdict import Refusal
from gpufence.api import names
from gpufence.quantities import MIN_CONTAINER_MIB, format_mib
from gpufence.quota.usage import Excess
from gpufence.requests.grants import Grant
from gpufence.text import counted, listed, quoted

# Argo Workflows, Tekton, Flyte and Airflow wait and try again only if a 403 has the words "exceeded quota", as
# Kubernetes' own does. A pod that could never fit must not get them, or its workflow would wait for ever.
WORTH_RETRYING = "exceeded quota for now"


def quota_refusal(project: str, grant: Grant, excesses: list[Excess]) -> Refusal:
    """For a pod that would fit if others ended."""
    advice, user = [_advice(grant, excess) for excess in excesses], excesses[0].user
    if all(excess.reserved and excess.asked <= excess.limit - excess.used + excess.reserved for excess in excesses):
        waiting = "Try again in a minute, when the reservations of creates that failed have expired"
    else:
        waiting = "End one of these pods" if user else "Wait for one of the project's GPU pods to end"
    # A smaller ask helps only if every amount has some room left.
    fix = "; ".join(filter(None, advice)) if all(advice) else waiting
    command = f"gpufence pods --project {project}" + (f" --user {shlex.quote(user)}" if user else "")
    return Refusal(
        "UserQuotaExceeded" if user else "QuotaExceeded",
        f"GPU quota of {quota_owner(project, excesses)} exceeded: {'; '.join(map(str, excesses))}.\n"
        f"{fix}, or see who holds it: {command}\n({WORTH_RETRYING}: {_containers(grant)})",
    )


def never_fits_refusal(project: str, grant: Grant, excesses: list[Excess]) -> Refusal:
    """For excesses over an empty project."""
    amounts = "; ".join(str(excess).replace("in use 0 of", "the whole quota is") for excess in excesses)
    fix = "; ".join(filter(None, (_advice(grant, excess) for excess in excesses))) or "Ask for less"
    return Refusal(
        "UserQuotaExceeded" if excesses[0].user else "QuotaExceeded",
        f"GPU quota of {quota_owner(project, excesses)} exceeded: {amounts}.\n"
        f"{fix}, or have the quota raised.\n({_containers(grant)})",
    )


def quota_owner(project: str, excesses: list[Excess]) -> str:
    return (f"user {quoted(user)} in " if (user := excesses[0].user) else "") + f'project "{project}"'


def _containers(grant: Grant) -> str:
    containers = [quoted(container.request.name) for container in grant.containers]
    return f"container{'s' if len(containers) > 1 else ''} {listed(containers)}"


def _advice(grant: Grant, excess: Excess) -> str | None:
    if excess.field in ("gpus", "exclusiveGpus"):
        return f"Ask for {counted(excess.free, 'GPU')} at most" if excess.free else None
    per_gpu = excess.free // grant.charge.gpus
    each = " per GPU" if grant.charge.gpus > 1 else ""
    if excess.field == "threadPercentage" and per_gpu:
        return f"Ask for {per_gpu} or less{each} (annotation {names.THREADS_ANNOTATION})"
    if excess.field == "memory" and per_gpu >= MIN_CONTAINER_MIB:
        sized = [units for container in grant.containers for units in container.request.units if units.size_mib]
        if sized:
            return smaller_profile_advice(sized[0].resource, most_mib=per_gpu) if per_gpu >= 1024 else None
        return f"Ask for {format_mib(per_gpu)} or less{each} (annotation {names.MEMORY_ANNOTATION})"
    return None
