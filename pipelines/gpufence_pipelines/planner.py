"""What to stop and start so that some services run. Pure."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from gpufence.admission.sentences import describe_excesses
from gpufence.quantities import format_mib
from gpufence.quota.headroom import InUse, excesses, headroom
from gpufence.quota.policy import Project
from gpufence.quota.usage import NOTHING, Usage
from gpufence.text import quoted
from gpufence_pipelines.errors import InsufficientVRAM


class Footprint(NamedTuple):
    """What a service's pods take."""

    memory_mib: int = 0
    """Of the budget."""
    charge: Usage = NOTHING
    """To the project."""

    def largest(self, other: "Footprint") -> "Footprint":
        return Footprint(max(self.memory_mib, other.memory_mib), self.charge.largest(other.charge))


class Candidate(NamedTuple):
    """A service, as the planner sees it."""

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
    user: str = ""
    """Whose its pods are. Empty where perUser does not apply."""


class Room(NamedTuple):
    """The limits that a plan must keep to."""

    budget_mib: int
    project: Project | None = None
    """None where no quota is enforced."""
    used_by_others: Usage = NOTHING
    """In the project, outside this pipeline."""
    used_by_users: Mapping[str, Usage] = {}
    """Each user's part of that."""


class Plan(NamedTuple):
    """The services to stop, and then those to start, in order."""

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
    memory_mib = 0
    for each in services:
        if each.name in wanted:
            memory_mib += each.started.largest(Footprint() if each.draining else each.present).memory_mib
        elif each.name not in stopped:
            memory_mib += each.present.memory_mib
    if memory_mib > room.budget_mib:
        return f"that takes {format_mib(memory_mib)} of a budget of {format_mib(room.budget_mib)}"
    if room.project is None:
        return ""

    # A stopped service's quota may be held for its user, but a hold does not count against that user.
    staying = [each for each in services if each.name in wanted or each.name not in stopped or not each.frees_quota]
    used, asked = _demand(staying, wanted)
    for user in sorted({each.user for each in services if each.name in wanted}):
        own = [each for each in services if each.user == user and (each.name in wanted or each.name not in stopped)]
        own_used, own_asked = _demand(own, wanted)
        in_use = InUse(room.used_by_others.plus(used), room.used_by_users.get(user, NOTHING).plus(own_used))
        if found := excesses(headroom(room.project, user, in_use), asked, asked_of_user=own_asked):
            whose = f"the limit of user {quoted(user)}" if found[0].room.user else "the project's quota"
            return f"{whose} is too small ({describe_excesses(found)})"
    return ""


def _demand(services: Iterable[Candidate], wanted: Collection[str]) -> tuple[Usage, Usage]:
    """Return what these services are charged now, and what starting the wanted ones would add."""
    used = asked = NOTHING
    for each in services:
        if each.name in wanted:
            charged = NOTHING if each.draining else each.present.charge.beyond(each.unmet)
            used, asked = used.plus(charged), asked.plus(each.started.charge.beyond(charged))
        else:
            used = used.plus(each.present.charge)
    return used, asked
