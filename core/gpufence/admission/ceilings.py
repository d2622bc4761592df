"""Holding each container of a grant to the ceilings of its namespace."""

from collections.abc import Iterator
from functools import partial

from gpufence.quota.dimensions import EXCLUSIVE_GPUS, GPUS, MEMORY, THREADS
from gpufence.quota.policy import Policy
from gpufence.refusals import AmountRequired, ExclusiveNotAllowed, OverCeiling, Refusal
from gpufence.requests.grants import ContainerGrant, Grant

# No node has this many. The bound keeps the memory variable, with an entry per GPU, short.
MAX_GPUS_PER_CONTAINER = 1024


def ceiling_refusals(grant: Grant, policy: Policy) -> Iterator[Refusal]:
    if grant.exclusive and policy.project.forbids_whole_gpus:
        largest = max((each.request for each in grant.containers), key=lambda request: request.shareable_gpus)
        yield ExclusiveNotAllowed(
            project=policy.project.name,
            container=largest.name,
            gpus=largest.shareable_gpus if grant.why_whole is None else grant.charge[EXCLUSIVE_GPUS],
            why_whole=grant.why_whole,
        )
    for container in grant.containers:
        yield from _over_ceiling(container, policy)
        if container.request.shareable_gpus and not grant.exclusive:
            yield from _unstated(container, policy)


def _over_ceiling(container: ContainerGrant, policy: Policy) -> Iterator[Refusal]:
    limits, request, of_project = policy.limits, container.request, policy.project.spec.per_container
    over = partial(OverCeiling, project=policy.project.name, container=request.name)

    gpus = sum(units.number for units in request.units)
    max_gpus = min(limits.max_gpus or MAX_GPUS_PER_CONTAINER, MAX_GPUS_PER_CONTAINER)
    if gpus > max_gpus:
        yield over(dimension=GPUS, asked=gpus, ceiling=max_gpus, is_from_config=limits.max_gpus != of_project.gpus)
    if max_mib := limits.max_memory_mib:
        over_memory = partial(over, dimension=MEMORY, ceiling=max_mib, is_from_config=max_mib != of_project.memory)
        if request.memory_mib and container.memory_mib > max_mib:
            yield over_memory(asked=container.memory_mib, source=request.memory_mib.source)
        for units in request.units:
            if units.size_mib > max_mib:
                yield over_memory(asked=units.size_mib, sized_resource=units.resource)
    if request.threads and 0 < limits.max_threads < container.threads:
        yield over(
            dimension=THREADS,
            asked=container.threads,
            ceiling=limits.max_threads,
            is_from_config=limits.max_threads != of_project.thread_percentage,
            source=request.threads.source,
        )


def _unstated(container: ContainerGrant, policy: Policy) -> Iterator[Refusal]:
    """An amount that a quota limits cannot be left open: the pod would be charged nothing for it."""
    project, request = policy.project, container.request
    given = {MEMORY: container.memory_mib or request.memory_mib, THREADS: container.threads or request.threads}
    for dimension, amount in given.items():
        if not amount and (dimension in project.quota or dimension in project.user_quota):
            yield AmountRequired(project=project.name, container=request.name, dimension=dimension)
