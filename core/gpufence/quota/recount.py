"""The accountant's step, as a pure function: (ledger, view of the pods) -> ledger.

A view may be old: its watch may lag, or its process may have been frozen and deposed. A sum from such a view would
lack pods whose reservations a newer view has retired, and their quota would be given out twice. So every ledger is
stamped, and a view that is not at least as new as the stamp may not write.
"""

from collections.abc import Container, Iterable
from dataclasses import dataclass, replace

from gpufence.quota.consumers import ConsumerIndex
from gpufence.quota.holds import Hold, updated_holds
from gpufence.quota.ledger import Ledger, Reservation, Stamp
from gpufence.quota.policy import Project


class BehindError(Exception):
    """The ledger knows more than this view does. Only a relist helps."""


@dataclass(frozen=True, kw_only=True)
class View:
    """What an accountant knows at one moment."""

    consumers: ConsumerIndex
    stamp: Stamp
    resettable: Container[Stamp]
    """Stamps that were read before the last list of pods began, so that no real history can be ahead of it."""
    expired: Container[str]
    now: float

    def is_behind(self, ledger: Ledger) -> bool:
        theirs, ours = ledger.stamp, self.stamp
        in_our_past = (
            theirs.lease_uid == ours.lease_uid
            and theirs.term <= ours.term
            and theirs.resource_version <= ours.resource_version
        )
        return not in_our_past and theirs not in self.resettable


def recount(
    ledger: Ledger | None,
    view: View,
    *,
    project: Project,
    owned: frozenset[str],
    others: Iterable[Ledger],
) -> Ledger:
    """Returns the same object if only the stamp would change. `others` includes recently deleted projects."""
    if ledger is not None and view.is_behind(ledger):
        raise BehindError
    reservations = {reservation.uid: reservation for reservation in ledger.reservations} if ledger else {}
    if gained := owned - (ledger.namespaces if ledger else frozenset()):
        still_held, inherited = _take_over(gained, view, others)
        owned -= still_held
        reservations |= {reservation.uid: reservation for reservation in inherited}

    holds: tuple[Hold, ...] = ()
    if ledger and project.spec.hold_after_stop:
        changes = view.consumers.changes(owned, project, after=ledger.stamp.resource_version)
        holds = updated_holds(ledger.holds, changes, ended_after=view.now - project.spec.hold_after_stop)

    tally = view.consumers.tally(owned, project)
    counted = Ledger(
        stamp=view.stamp,
        generation=project.generation,
        namespaces=owned,
        used=tally.used,
        uncapped_pods=tally.uncapped_pods,
        users=tally.users if project.user_quota else {},
        holds=holds,
        reservations=tuple(
            view.consumers.with_namesake(reservation, project)
            for reservation in reservations.values()
            if not view.consumers.has_seen(reservation) and reservation.uid not in view.expired
        ),
    )
    if ledger and ledger.stamp.lease_uid == view.stamp.lease_uid and ledger == replace(counted, stamp=ledger.stamp):
        return ledger
    return counted


def _take_over(gained: frozenset[str], view: View, others: Iterable[Ledger]) -> tuple[set[str], list[Reservation]]:
    """A namespace changes hands only after its old ledger has let go: from then on nothing more is reserved there."""
    still_held: set[str] = set()
    reservations: list[Reservation] = []
    for other in others:
        if view.is_behind(other):
            raise BehindError
        still_held |= gained & other.namespaces
        reservations.extend(reservation for reservation in other.reservations if reservation.namespace in gained)
    return still_held, [reservation for reservation in reservations if reservation.namespace not in still_held]
