"""How much more a user may have in a project.

Admission, the check on workloads, the commands and the pipelines' planner all ask this one function, so that they
cannot disagree about which limits there are or what counts against them.
"""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

from gpufence.quota.dimensions import Dimension
from gpufence.quota.policy import Project
from gpufence.quota.usage import NOTHING, Usage


class InUse(NamedTuple):
    """What already counts against one user's next pod."""

    project: Usage = NOTHING
    """Against the project's quota: live pods, reservations, and what is held for other users."""
    user: Usage = NOTHING
    """Against the user's own limits."""
    held: Usage = NOTHING
    """The part of `project` that is kept for other users, whose pods have ended."""
    reserved: Usage = NOTHING
    """The part of `project` that is kept for admitted pods that have not been seen yet."""
    reserved_by_user: Usage = NOTHING
    """The same of `user`."""
    lent: Usage = NOTHING
    """The part of `project` that other projects' pods hold."""
    promised: Usage = NOTHING
    """The part of `project` that new pods must leave to those that still wait, under Refuse."""


class Headroom(NamedTuple):
    """One limit, and how much of it is taken."""

    dimension: Dimension
    limit: int
    used: int
    user: str | None
    """Set if the limit is that user's own."""
    held: int
    reserved: int
    lent: int = 0
    promised: int = 0

    @property
    def free(self) -> int:
        return max(0, self.limit - self.used)


class Excess(NamedTuple):
    """An amount that does not fit under one limit."""

    room: Headroom
    asked: int


def headroom(project: Project, user: str | None, in_use: InUse) -> list[Headroom]:
    """Return each of the project's limits, and then each of the user's own."""
    parts = (in_use.held, in_use.reserved, in_use.lent, in_use.promised)
    rooms = [
        Headroom(each, limit, in_use.project[each], None, *(part[each] for part in parts))
        for each, limit in project.quota.items()
    ]
    if user:
        for each, limit in project.user_quota.items():
            rooms.append(Headroom(each, limit, in_use.user[each], user, 0, in_use.reserved_by_user[each]))
    return rooms


def excesses(rooms: Iterable[Headroom], asked: Usage, *, asked_of_user: Usage | None = None) -> list[Excess]:
    """Return what does not fit the user's own limits, or else what does not fit the project's.

    `asked_of_user` is for when the two are not charged the same.
    """
    found = []
    for room in rooms:
        amount = (asked_of_user if room.user and asked_of_user is not None else asked)[room.dimension]
        if amount > room.free:
            found.append(Excess(room, amount))
    return [excess for excess in found if excess.room.user] or found


def excesses_of_each(rooms: Sequence[Headroom], choices: Iterable[Usage]) -> list[Excess]:
    """For what may be charged in one of several ways. Return nothing if any of them fits."""
    found = [excesses(rooms, asked) for asked in choices]
    return list(dict.fromkeys(chain(*found))) if all(found) else []


def overdrawn(rooms: Iterable[Headroom]) -> list[str]:
    """Return the resources of which more is in use than the limit allows."""
    return [room.dimension.name for room in rooms if room.used > room.limit]
