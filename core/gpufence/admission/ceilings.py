"""Holding each container of a grant to the ceilings of its namespace."""

from collections.abc import Iterator
from functools import partial

from gpufence.quota.dimensions import EXCLUSIVE_GPUS, GPUS, MEMORY, THREADS
from gpufence.quota.policy import Policy
from gpufence.quota.usage import Usage
from gpufence.refusals import AmountRequired, ClaimOverCeiling, ExclusiveNotAllowed, OverCeiling, Refusal
from gpufence.requests.grants import ContainerGrant, Grant

# No node has this many.
MAX_GPUS_PER_CONTAINER = 1024


def ceiling_refusals(grant: Grant, policy: Policy) -> Iterator[Refusal]:
    # Under DRA there is no unit, so a container without a cap on memory can only be given whole GPUs.
    uncapped = [each for each in grant.containers if each.request.shareable_gpus and not each.memory_mib]
    is_whole = grant.exclusive or (policy.project.uses_dra and bool(uncapped))
    must_state_memory = MEMORY in policy.project.limited
    if is_whole and policy.project.forbids_whole_gpus and (grant.exclusive or not must_state_memory):
        largest = max((each.request for each in grant.containers), key=lambda request: request.shareable_gpus)
        yield ExclusiveNotAllowed(
            project=policy.project.name,
            container=largest.name,
            gpus=largest.shareable_gpus if grant.why_whole is None else grant.charge[EXCLUSIVE_GPUS],
            why_whole=grant.why_whole,
        )
    yield from _claims_over_ceiling(grant, policy)
    for container in grant.containers:
        yield from _over_ceiling(container, policy)
        if container.request.shareable_gpus and not grant.exclusive:
            yield from _unstated(container, policy)


def _claims_over_ceiling(grant: Grant, policy: Policy) -> Iterator[Refusal]:
    """Early news. Each claim is judged in full when it is created."""
    for use in grant.claims:
        if use.kind == "own":
            yield from claim_refusals(use.name, use.charge, use.cap_mib, policy)


def claim_refusals(name: str, charge: Usage, largest_mib: int, policy: Policy) -> Iterator[Refusal]:
    limits, project = policy.limits, policy.project
    over = partial(ClaimOverCeiling, project=project.name, claim=name)
    if charge[EXCLUSIVE_GPUS] and project.forbids_whole_gpus:
        yield over(dimension=EXCLUSIVE_GPUS, asked=charge[EXCLUSIVE_GPUS], ceiling=0)
    if 0 < limits.max_gpus < charge[GPUS]:
        yield over(dimension=GPUS, asked=charge[GPUS], ceiling=limits.max_gpus)
    if 0 < limits.max_memory_mib < largest_mib:
        yield over(dimension=MEMORY, asked=largest_mib, ceiling=limits.max_memory_mib)


def _over_ceiling(container: ContainerGrant, policy: Policy) -> Iterator[Refusal]:
    limits, request, of_project = policy.limits, container.request, policy.project.spec.per_container
    over = partial(OverCeiling, project=policy.project.name, container=request.name)

    gpus = sum(units.number for units in request.units)
    max_gpus = min(limits.max_gpus or MAX_GPUS_PER_CONTAINER, MAX_GPUS_PER_CONTAINER)
    if gpus > max_gpus:
        most = min(of_project.gpus or MAX_GPUS_PER_CONTAINER, MAX_GPUS_PER_CONTAINER)
        yield over(dimension=GPUS, asked=gpus, ceiling=max_gpus, project_ceiling=most)
    if max_mib := limits.max_memory_mib:
        over_memory = partial(over, dimension=MEMORY, ceiling=max_mib, project_ceiling=of_project.memory)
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
            project_ceiling=of_project.thread_percentage,
            source=request.threads.source,
        )


def _unstated(container: ContainerGrant, policy: Policy) -> Iterator[Refusal]:
    """An amount that a quota limits cannot be left open: the pod would be charged nothing for it."""
    project, request = policy.project, container.request
    given = {MEMORY: container.memory_mib or request.memory_mib, THREADS: container.threads or request.threads}
    if project.uses_dra:
        # Threads are not charged, and without memory it is charged whole GPUs, where the project has any.
        given = {MEMORY: given[MEMORY]} if project.forbids_whole_gpus else {}
    for dimension, amount in given.items():
        if not amount and dimension in project.limited:
            yield AmountRequired(project=project.name, container=request.name, dimension=dimension)
