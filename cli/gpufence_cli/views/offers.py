"""The largest pod of each kind that a user could start, and which limit binds. Pure."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gpufence.admission.fleet import LARGEST_FREE_SHARE, KnownNode
from gpufence.admission.placement import capped_placement, exclusive_placement, suits
from gpufence.admission.quota_view import QuotaView
from gpufence.api import names
from gpufence.quantities import MIN_CONTAINER_MIB, format_mib
from gpufence.quota.dimensions import EXCLUSIVE_GPUS, GPUS, MEMORY, PODS, THREADS, Dimension, format_amount
from gpufence.quota.headroom import headroom
from gpufence.quota.models import GpuModel
from gpufence.quota.policy import Policy
from gpufence.quota.usage import NOTHING, Usage
from gpufence.requests.placement import Placement

NO_NODE = "no node has any"
_CEILING = "the ceiling per container"


class Bound(NamedTuple):
    """The most that can be had, and the limit that makes it so."""

    most: int
    why: str


class Offer(NamedTuple):
    """The largest pod of one kind that could be started."""

    kind: str
    """share, whole, or a MIG profile."""
    resource: str
    allowed: Bound
    """How many the limits allow."""
    now: Bound
    """How many could also start at once."""
    memory_mib: Bound | None = None
    threads: Bound | None = None
    model: str | None = None


def offers(view: QuotaView, policy: Policy) -> list[Offer]:
    return [offer for model in policy.project.models or (None,) for offer in _Offers(view, policy, model).all()]


def offers_worth_waiting_for(view: QuotaView, policy: Policy) -> list[Offer]:
    """Where pods wait, what is in use limits only what could start now."""
    if not view.context().waits:
        return offers(view, policy)
    empty = view.model_copy(update={"used": NOTHING, "used_by_user": NOTHING})
    return [later._replace(now=now.now) for later, now in zip(offers(empty, policy), offers(view, policy), strict=True)]


class _Offers:
    def __init__(self, view: QuotaView, policy: Policy, model: GpuModel | None) -> None:
        self._view = view
        self._model = model.name if model else ""
        self._known_nodes = [node for node in view.known_nodes if model is None or model.matches(node.labels)]
        self._project, self._limits = policy
        self._rooms = headroom(policy.project, view.user, view.in_use)

    def all(self) -> Iterator[Offer]:
        settings, nodes = self._view.settings, self._known_nodes
        if self._project.uses_dra:
            yield from self._claims(settings.shareable_resources[0])
            return
        offered = sorted({name for node in nodes for name, units in node.units.items() if units})
        shareable = [name for name in offered if name in settings.shareable_resources]
        for resource in shareable or settings.shareable_resources[:1]:
            yield self._share(resource)
            if not names.is_always_shared(resource):
                yield self._offer("whole", resource, Usage({GPUS: 1, EXCLUSIVE_GPUS: 1}), exclusive_placement())
        for resource in offered:
            if size := settings.unit_mib(resource):
                most = self._limits.max_memory_mib
                too_large = [Bound(0, f"{_CEILING}, {format_mib(most)}")] if 0 < most < size else []
                yield self._offer(
                    resource.rpartition("/")[2], resource, Usage({GPUS: 1, MEMORY: size}), Placement(), too_large
                )

    def _claims(self, resource: str) -> Iterator[Offer]:
        """Nodes count claimed GPUs under the driver's name, and pods still ask for `resource`."""
        limited = Placement(needs_hard_limits=self._project.spec.hard_memory_limit)
        free_mib = max(
            (node.free.get(LARGEST_FREE_SHARE, 0) for node in self._nodes(names.GPU_CLASS, limited)), default=0
        )
        on_nodes = [] if self._view.nodes is None else [Bound(free_mib, "the most that is unclaimed on one GPU")]
        memory = _least([*self._ceiling(self._limits.max_memory_mib), *self._room(MEMORY), *on_nodes])
        least = Usage({GPUS: 1, MEMORY: MIN_CONTAINER_MIB})
        share = self._offer("share", names.GPU_CLASS, least, limited, [Bound(1, "one share at a time")])
        now = share.allowed if not on_nodes or free_mib >= MIN_CONTAINER_MIB else Bound(0, "no GPU has any unclaimed")
        yield share._replace(resource=resource, now=now, memory_mib=memory)
        whole = self._offer("whole", names.GPU_CLASS, Usage({GPUS: 1, EXCLUSIVE_GPUS: 1}), Placement())
        yield whole._replace(resource=resource)

    def _share(self, resource: str) -> Offer:
        placement = capped_placement(self._project)
        nodes = [node for node in self._nodes(resource, placement) if node.free[resource]]
        sizes = [node.share_mib or 0 for node in nodes]
        largest = [Bound(max(sizes), "the largest free share")] if sizes and all(sizes) else []
        memory = _least([*self._ceiling(self._limits.max_memory_mib), *self._room(MEMORY), *largest])
        shares = [node.share_threads or 0 for node in nodes]
        widest = [Bound(max(shares), "the largest free share")] if shares and all(shares) else []
        threads = _least([*self._ceiling(self._limits.max_threads), *self._room(THREADS), *widest])
        least = Usage({GPUS: 1, MEMORY: MIN_CONTAINER_MIB, THREADS: 1})
        # NVIDIA's plugin fails a container that asks for more than one MPS share.
        offer = self._offer("share", resource, least, placement, [Bound(1, "one share per container")])
        return offer._replace(memory_mib=memory, threads=threads) if offer.allowed.most else offer

    def _offer(self, kind: str, resource: str, unit: Usage, placement: Placement, more: Iterable[Bound] = ()) -> Offer:
        bounds = [*more, *self._ceiling(self._limits.max_gpus)]
        for dimension in unit:
            bounds += [room._replace(most=room.most // unit[dimension]) for room in self._room(dimension)]
        bounds += [room for room in self._room(PODS) if not room.most]
        allowed = now = min(bounds, key=lambda bound: bound.most)
        if self._view.nodes is not None:
            nodes = self._nodes(resource, placement)
            free = Bound(
                max((node.free[resource] for node in nodes), default=0),
                "what is free on one node" if nodes else NO_NODE,
            )
            now = allowed if allowed.most <= free.most else free
        return Offer(kind, resource, allowed, now, model=self._model or None)

    def _nodes(self, resource: str, placement: Placement) -> list[KnownNode]:
        working = (node for node in self._known_nodes if not node.has_failed)
        return [node for node in working if node.units.get(resource) and suits(node, placement)]

    def _ceiling(self, most: int) -> list[Bound]:
        return [Bound(most, _CEILING)] if most else []

    def _room(self, dimension: Dimension) -> Iterator[Bound]:
        for room in self._rooms:
            if room.dimension in (dimension, dimension._replace(model=self._model)):
                whose = (
                    "the user's own limit"
                    if room.user
                    else f"the {'model' if room.dimension.model else 'project'}'s quota"
                )
                used, limit = (format_amount(dimension, each) for each in (room.used, room.limit))
                how_full = f"{used} of {limit} in use" if room.limit else "none allowed"
                if room.lent:
                    how_full += f", {format_amount(dimension, room.lent)} of it lent"
                if room.promised:
                    how_full += f", {format_amount(dimension, room.promised)} of it kept for pods that wait"
                yield Bound(room.free, f"{whose} of {dimension.resource} ({how_full})")


def _least(bounds: list[Bound]) -> Bound | None:
    return min(bounds, key=lambda bound: bound.most, default=None)
