"""Holding each container of a grant to the ceilings of its namespace."""

from collections.abc import Iterator

from gpufence.admission.mig import smaller_profile_advice
from gpufence.admission.verdict import Refusal
from gpufence.api import names
from gpufence.quantities import MAX_UNITS, format_mib
from gpufence.quota.policy import Policy
from gpufence.requests.grants import ContainerGrant, Grant
from gpufence.text import counted, quoted

# No node has this many. The bound keeps the memory variable, with an entry per GPU, short.
MAX_GPUS_PER_CONTAINER = 1024


def ceiling_refusals(grant: Grant, policy: Policy, *, pinned: bool) -> Iterator[Refusal]:
    if grant.exclusive and policy.project.quota.exclusive_gpus == 0:
        yield _no_exclusive_gpus(grant, policy, pinned=pinned)
    for container in grant.containers:
        yield from _over_ceiling(container, policy)
        if container.request.shareable_gpus and not grant.exclusive:
            yield from _unstated(container, policy)


def _over_ceiling(container: ContainerGrant, policy: Policy) -> Iterator[Refusal]:
    limits, request = policy.limits, container.request

    own = policy.project.spec.per_container
    from_config = {
        "gpus": limits.max_gpus != own.gpus,
        "memory": limits.max_memory_mib != own.memory,
        "threadPercentage": limits.max_threads != own.thread_percentage,
    }

    def refusal(field: str, asked: object, ceiling: object, advice: str) -> Refusal:
        where = "the namespace's MPSConfig" if from_config[field] else "the GPUProject"
        return Refusal(
            "OverCeiling",
            f'container {quoted(request.name)} is over the ceiling of project "{policy.project.name}": '
            f"{field}: asked {asked}, limit {ceiling} per container.\n{advice}, or have the ceiling raised in {where}.",
        )

    gpus = sum(units.number for units in request.units)
    most_gpus = min(limits.max_gpus or MAX_GPUS_PER_CONTAINER, MAX_GPUS_PER_CONTAINER)
    if gpus > most_gpus:
        yield refusal(
            "gpus",
            gpus if gpus < MAX_UNITS else f"{MAX_UNITS} or more",
            most_gpus,
            f"Ask for {counted(most_gpus, 'GPU')} at most",
        )
    if most_mib := limits.max_memory_mib:
        ceiling = format_mib(most_mib)
        if request.memory_mib and container.memory_mib > most_mib:
            advice = f"Ask for {ceiling} or less ({request.memory_mib.source})"
            yield refusal("memory", format_mib(container.memory_mib), ceiling, advice)
        for units in request.units:
            if units.size_mib > most_mib:
                advice = smaller_profile_advice(units.resource, most_mib=most_mib)
                yield refusal("memory", f"{format_mib(units.size_mib)} ({units.resource})", ceiling, advice)
    if request.threads and 0 < limits.max_threads < container.threads:
        advice = f"Ask for {limits.max_threads} or less ({request.threads.source})"
        yield refusal("threadPercentage", container.threads, limits.max_threads, advice)


def _unstated(container: ContainerGrant, policy: Policy) -> Iterator[Refusal]:
    """An amount that a quota limits cannot be left open: the pod would be charged nothing for it."""
    spec, request = policy.project.spec, container.request
    missing = []
    if (spec.quota.memory or spec.per_user.memory) and not (container.memory_mib or request.memory_mib):
        missing.append(("memory", f"{names.MEMORY_ANNOTATION}: 2Gi"))
    if (spec.quota.thread_percentage or spec.per_user.thread_percentage) and not (container.threads or request.threads):
        missing.append(("threadPercentage", f'{names.THREADS_ANNOTATION}: "25"'))
    for field, example in missing:
        yield Refusal(
            "AmountRequired",
            f'project "{policy.project.name}" has a quota on {field}, and container {quoted(request.name)} states none.\n'
            f"State it in a pod annotation, such as {example}, or have a default set in the namespace's MPSConfig.",
        )


def _no_exclusive_gpus(grant: Grant, policy: Policy, *, pinned: bool) -> Refusal:
    if grant.why_whole:
        waiting = "" if pinned else f" To wait for such a node, state its size (annotation {names.MEMORY_ANNOTATION})."
        return Refusal(
            "ExclusiveNotAllowed",
            f'project "{policy.project.name}" allows no whole GPUs, and this pod would hold '
            f"{grant.charge.exclusive_gpus}: {grant.why_whole}.\nLet it run on a node that shares its GPUs, or have "
            f"quota.exclusiveGpus set.{waiting}",
        )
    container = max(grant.containers, key=lambda container: container.request.shareable_gpus).request
    return Refusal(
        "ExclusiveNotAllowed",
        f'project "{policy.project.name}" allows no exclusive GPUs: container {quoted(container.name)} asked '
        f"{container.shareable_gpus}, limit 0. A pod is exclusive if it is annotated {names.EXCLUSIVE_ANNOTATION}, or "
        "asks for several GPUs and states no memory or threads.\n"
        f"Ask for a capped share (annotation {names.MEMORY_ANNOTATION}), or have quota.exclusiveGpus set.",
    )
