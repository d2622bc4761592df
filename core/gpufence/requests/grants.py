"""What each GPU container is granted, and what the pod is charged for it."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpufence.api import names
from gpufence.kube.objects import Json, Pod
from gpufence.quantities import MAX_CONTAINER_MIB, format_mps_memory
from gpufence.quota.dimensions import EXCLUSIVE_GPUS, GPUS, MEMORY, PODS, THREADS
from gpufence.quota.models import GpuModel
from gpufence.quota.policy import Limits, tighter
from gpufence.quota.usage import NOTHING, Usage, total
from gpufence.refusals import WhyWhole
from gpufence.requests.placement import Placement
from gpufence.requests.pod_claims import ClaimUse
from gpufence.requests.pods import ContainerRequest, GpuRequest, Stated, Units

_ONE_POD = Usage({PODS: 1})


class ContainerGrant(NamedTuple):
    """The caps that one container gets."""

    request: ContainerRequest
    memory_mib: int
    """Per shareable GPU; 0 is no cap. Likewise `threads`."""
    threads: int
    node_memory_mib: int = 0
    """The most that the variable may say, on nodes where more would raise their own limit. Likewise `node_threads`."""
    node_threads: int = 0

    @property
    def threads_in_force(self) -> int:
        return tighter(self.threads, self.node_threads) if self.threads else 0

    @property
    def memory_mib_in_force(self) -> int:
        return tighter(self.memory_mib, self.node_memory_mib) if self.memory_mib else 0

    def limit_variables(self) -> dict[str, str]:
        variables = {}
        if self.memory_mib:
            variables[names.MEMORY_VARIABLE] = format_mps_memory(self.memory_mib_in_force)
        if self.threads:
            variables[names.THREADS_VARIABLE] = str(self.threads_in_force)
        return variables


class Conversion(NamedTuple):
    """A pod's GPU counts made into claims, under `allocation: DRA`."""

    operations: tuple[Json, ...]
    pod: Pod
    """After those."""


class Grant(NamedTuple):
    """What a pod gets, where it may run, and what it is charged."""

    containers: tuple[ContainerGrant, ...]
    exclusive: bool
    charge: Usage
    placement: Placement | None = None
    """None until it is placed, and for a pod without a GPU or a project."""
    why_whole: WhyWhole | None = None
    """Set if gpufence has made the pod exclusive."""
    added_annotations: tuple[tuple[str, str], ...] = ()
    """Those by which it has, and those that keep what a changed variable stated."""
    claims: tuple[ClaimUse, ...] = ()
    claim_caps: tuple[tuple[str, int], ...] = ()
    conversion: Conversion | None = None
    models: tuple[GpuModel, ...] = ()
    """Those that it may get, in their order."""

    @property
    def uses_gpus(self) -> bool:
        return bool(self.containers) or any(use.gpus for use in self.claims)

    @property
    def container_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*(each.request.name for each in self.containers), *dict(self.claim_caps))))

    @property
    def unallocated_claims(self) -> Usage:
        """The charge of the claims that it names, and that nothing may be paying for yet."""
        return _each_once(use for use in self.claims if use.kind == "shared" and not use.is_allocated)

    @property
    def named_claims(self) -> Usage:
        return _each_once(use for use in self.claims if use.kind != "own")

    @property
    def charges(self) -> tuple[Usage, ...]:
        """On each model that it may get."""
        counted = self.charge.plus(self.named_claims)
        return tuple(self.charge.plus(counted.on_model(model.name)) for model in self.models) or (self.charge,)

    @property
    def certain_charge(self) -> Usage:
        """With its model's part, if only one will do."""
        return self.charges[0] if len(self.models) == 1 else self.charge

    @property
    def capped(self) -> bool:
        return any(container.memory_mib or container.threads for container in self.containers)


def _each_once(named: Iterable[ClaimUse]) -> Usage:
    """A pod can name one claim several times."""
    return total({use.uid or use.name: use.charge for use in named}.values())


def resolve(request: GpuRequest, limits: Limits) -> Grant:
    """Never fails and never clamps what a pod states, so that a pod that Enforce would refuse is still counted."""
    containers = tuple(
        ContainerGrant(
            container,
            memory_mib=_amount(container.memory_mib, limits.default_memory_mib),
            threads=_amount(container.threads, limits.default_threads),
        )
        if container.shareable_gpus and not request.exclusive
        else ContainerGrant(container, memory_mib=0, threads=0)
        for container in request.containers
    )
    exclusive = request.exclusive and any(container.shareable_gpus for container in request.containers)
    charge = charge_of(containers, exclusive=exclusive)
    if request.claims and request.uses_gpus:
        charge = charge.largest(_ONE_POD).plus(total(use.charge for use in request.claims if use.kind == "own"))
    return Grant(containers, exclusive, charge, claims=request.claims, claim_caps=request.claim_caps)


def _amount(stated: Stated | None, default: int) -> int:
    return stated.amount if stated and stated.amount else min(default, MAX_CONTAINER_MIB)


def charge_of(containers: Sequence[ContainerGrant], *, exclusive: bool) -> Usage:
    if not containers:
        return NOTHING
    return total(effective_request(containers, exclusive=exclusive).values()).plus(_ONE_POD)


def effective_request(containers: Sequence[ContainerGrant], *, exclusive: bool) -> dict[str, Usage]:
    """Return what a pod needs of each GPU resource at its peak, as Kubernetes reckons it.

    That is the larger of all the containers that run together, and each init container with the sidecars that were
    started before it.
    """
    running: dict[str, Usage] = {}
    init_peak: dict[str, Usage] = {}
    for container in containers:
        for units in container.request.units:
            together = running.get(units.resource, NOTHING).plus(_cost(units, container, exclusive=exclusive))
            if container.request.role == "init":
                init_peak[units.resource] = init_peak.get(units.resource, NOTHING).largest(together)
            else:
                running[units.resource] = together
    for resource, peak in init_peak.items():
        running[resource] = running.get(resource, NOTHING).largest(peak)
    return running


def _cost(units: Units, container: ContainerGrant, *, exclusive: bool) -> Usage:
    """Return what one container is charged for its units of one resource."""
    if units.size_mib:
        one = Usage({GPUS: 1, MEMORY: units.size_mib})
    else:
        one = Usage({GPUS: 1, EXCLUSIVE_GPUS: int(exclusive), MEMORY: container.memory_mib, THREADS: container.threads})
    return one.times(units.number)
