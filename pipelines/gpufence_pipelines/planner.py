"""What to stop and start so that some services run. Pure."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from gpufence.quantities import format_mib
from gpufence.quota.usage import NOTHING, Quota, Usage
from gpufence_pipelines.errors import InsufficientVRAM


class Footprint(NamedTuple):
    memory_mib: int = 0
    """Of the budget."""
    charge: Usage = NOTHING
    """To the project."""

    def largest(self, other: "Footprint") -> "Footprint":
        return Footprint(max(self.memory_mib, other.memory_mib), self.charge.largest(other.charge))


class Candidate(NamedTuple):
    name: str
    priority: int
    started: Footprint
    """With all its replicas."""
    present: Footprint = Footprint()
    running: bool = False
    """Scaled to all its replicas."""
    draining: bool = False
    """Scaled to zero, with pods still to go."""
    held: bool = False
    unmet: Usage = NOTHING
    """The part of its present charge that no pod holds yet, because the quota refuses them."""
    frees_quota: bool = True
    """False where the project would keep its quota for another user."""


class Room(NamedTuple):
    budget_mib: int
    quota: Quota = Quota()
    used_by_others: Usage = NOTHING
    """In the project, outside this pipeline."""


class Plan(NamedTuple):
    stop: tuple[str, ...]
    start: tuple[str, ...]


def plan(services: Sequence[Candidate], wanted: Collection[str], room: Room, *, force: bool = False) -> Plan:
    """
    1. Stop services until the wanted ones fit: those already going first, held ones last, and else lowest priority
       first. A held one only if forced, and never for services that all have a lower priority.
    2. Take back each stop that later ones made needless, most valued first.
    """
    starting = [each for each in services if each.name in wanted and not each.running]
    rank = max((each.priority for each in starting or services if each.name in wanted), default=0)
    others = [each for each in services if each.name not in wanted and each.present != Footprint()]
    stoppable = [each for each in others if each.draining or not each.held or (force and each.priority <= rank)]
    stoppable.sort(key=lambda each: (not each.draining, each.held, each.priority, each.name))

    stop: list[Candidate] = []
    while shortfall := _shortfall(services, wanted, room, stop):
        if len(stop) == len(stoppable):
            blocking = [each.name for each in others if each not in stoppable or not each.frees_quota]
            in_the_way = f" In use: {', '.join(blocking)}." if blocking else ""
            raise InsufficientVRAM(
                f"{', '.join(sorted(wanted))} cannot fit: {shortfall}.{in_the_way}", blocking=blocking
            )
        stop.append(stoppable[len(stop)])
    for each in reversed(stop.copy()):
        if not _shortfall(services, wanted, room, [other for other in stop if other != each]):
            stop.remove(each)
    # One that is still on its way out must be gone before it comes back.
    stop += [each for each in starting if each.draining]
    starting.sort(key=lambda each: -each.priority)
    return Plan(tuple(each.name for each in stop), tuple(each.name for each in starting))


def _shortfall(services: Sequence[Candidate], wanted: Collection[str], room: Room, stop: Iterable[Candidate]) -> str:
    """Empty if the wanted services fit once those are stopped."""
    stopped = {each.name for each in stop}
    memory_mib, used, asked = 0, room.used_by_others, NOTHING
    for each in services:
        if each.name in wanted:
            present = Footprint() if each.draining else each.present
            memory_mib += each.started.largest(present).memory_mib
            charged = present.charge.beyond(each.unmet)
            used, asked = used.plus(charged), asked.plus(each.started.charge.beyond(charged))
        elif each.name not in stopped:
            memory_mib, used = memory_mib + each.present.memory_mib, used.plus(each.present.charge)
        elif not each.frees_quota:
            used = used.plus(each.present.charge)
    if memory_mib > room.budget_mib:
        return f"that takes {format_mib(memory_mib)} of a budget of {format_mib(room.budget_mib)}"
    excesses = room.quota.excess(asked=asked, used=used)
    return f"the project's quota is too small ({'; '.join(map(str, excesses))})" if excesses else ""
