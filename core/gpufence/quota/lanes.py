"""A project's waiting pods, sorted into lanes. Only the head of a lane can be next, so a line never looks further."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from gpufence.quota.consumers import Consumer, Gang, Shape
from gpufence.quota.gangs import Muster, muster
from gpufence.quota.headroom import Excess
from gpufence.quota.policy import Project
from gpufence.quota.usage import NOTHING, Usage, total
from gpufence.quota.waiting_index import WaitingIndex, age_order


class Cause(Enum):
    """Why a pod waits."""

    QUOTA = "Quota"
    USER_QUOTA = "UserQuota"
    TURN = "Turn"
    """It fits, but the room is kept for another."""
    GANG = "Gang"
    """Not all of its gang exists."""
    TOO_LARGE = "TooLarge"
    """It would not fit if nothing else ran."""
    OTHER_GATE = "OtherGate"
    """It has not joined the line yet."""


class Obstacle(NamedTuple):
    """What a lane's head waits for."""

    cause: Cause
    excesses: Sequence[Excess] = ()
    members: int = 0
    """Of a gang that is not complete."""


@dataclass(kw_only=True, eq=False, slots=True)
class Lane:
    """Pods that differ only in age and go one by one, or a gang that goes at once. A vacancy has no pods."""

    pods: Sequence[Consumer]
    charges: dict[str, Usage]
    """Of its head, by user. Only a gang can have several."""
    priority: int
    gang: Gang | None = None
    at_once: int = 1
    """How many pods its head is. Those behind a gang's head are its members beyond its size."""
    replaces: bool = False
    """It completes a gang that is running."""
    obstacle: Obstacle | None = None
    """One that no free quota can remove."""
    served: int = 0

    @property
    def user(self) -> str:
        return next(iter(self.charges))

    @property
    def charge(self) -> Usage:
        return total(self.charges.values())

    @property
    def head(self) -> Sequence[Consumer]:
        return self.pods[self.served : self.served + self.at_once]

    @property
    def has_next(self) -> bool:
        # A gang's further members get a lane of their own at the next look.
        return self.served < len(self.pods) and not (self.gang and self.served)

    @property
    def age(self) -> tuple[float, str]:
        return age_order(self.pods[self.served]) if self.pods else (math.inf, "")


def lanes_of(
    index: WaitingIndex, project: Project, namespaces: Collection[str], *, granted: Set[str], now: float
) -> Iterator[Lane]:
    """`granted` has the UIDs of the pods that are still gated, but have left the line."""
    for namespace in sorted(index.namespaces.intersection(namespaces)):
        for alike in index.alike_in(namespace):
            if pods := [pod for pod in alike if pod.uid not in granted] if granted else alike:
                yield _one_by_one(pods, project)
        for members in index.gangs_waiting_in(namespace):
            yield from _gang_lanes(muster(members, granted=granted), project)
    for vacancy in index.vacancies_in(namespaces, now=now) if project.waits else ():
        yield _lane_of(vacancy.shape, (), project)


def _lane_of(shape: Shape, pods: Sequence[Consumer], project: Project) -> Lane:
    return Lane(pods=pods, charges={shape.user: shape.basis.charge(project)}, priority=shape.priority)


def _one_by_one(pods: Sequence[Consumer], project: Project) -> Lane:
    lane = _lane_of(pods[0].shape, pods, project)
    # Under Refuse, a pod is charged from its creation, whatever other gates it has.
    if pods[0].behind_other_gate and project.waits:
        lane.obstacle = Obstacle(Cause.OTHER_GATE)
    return lane


def _singly(pods: Iterable[Consumer], project: Project) -> Iterator[Lane]:
    kinds: defaultdict[tuple[Shape, bool], list[Consumer]] = defaultdict(list)
    for pod in pods:
        kinds[pod.shape, pod.behind_other_gate].append(pod)
    return (_one_by_one(alike, project) for alike in kinds.values())


def _gang_lanes(gang: Muster, project: Project) -> Iterator[Lane]:
    waiting = sorted(gang.waiting, key=age_order)
    joined = [pod for pod in waiting if not pod.behind_other_gate]
    is_complete = len(joined) >= gang.lacking
    # Under Refuse the missing members may be refused, so nobody waits for them.
    if not gang.lacking or not joined or not (is_complete or project.waits):
        yield from _singly(waiting, project)
        return
    yield from _singly((pod for pod in waiting if pod.behind_other_gate), project)
    head, charges = joined[: gang.lacking], dict[str, Usage]()
    for pod in head:
        charges[pod.shape.user] = charges.get(pod.shape.user, NOTHING).plus(pod.shape.basis.charge(project))
    yield Lane(
        pods=joined,
        charges=charges,
        priority=min(pod.shape.priority for pod in head),
        gang=gang.gang,
        at_once=len(head),
        replaces=bool(gang.running),
        obstacle=None if is_complete else Obstacle(Cause.GANG, members=gang.gang.size - gang.lacking + len(joined)),
    )
