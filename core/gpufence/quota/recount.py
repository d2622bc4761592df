"""The accountant's step, as a pure function: (ledger, view of the pods) -> ledger.

A view may be old: its watch may lag, or its process may have been frozen and deposed. A sum from such a view would
lack pods whose reservations a newer view has retired, and their quota would be given out twice. So every ledger is
stamped, and a view that is not at least as new as the stamp may not write.
"""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from gpufence.quota.allotment import Member, Moment, allot
from gpufence.quota.borrowing import with_open_loans
from gpufence.quota.consumer_index import ConsumerIndex
from gpufence.quota.holds import Hold, updated_holds
from gpufence.quota.ledger import NO_LINE, Ledger, Provisional, Reservation, Stamp
from gpufence.quota.policy import Project
from gpufence.quota.usage import NOTHING
from gpufence.settings import Settings


class Neighbours(NamedTuple):
    """What loans need to know of the other projects. Their grants include those that are still being written."""

    names: Container[str] = ()
    """Of all the projects that exist."""
    borrowers: Sequence[Member] = ()
    """The others in the pool that have preemptible pods waiting."""
    loans: Sequence[tuple[str, Reservation]] = ()
    """Their open loans, each with its lender."""
    offered: frozenset[str] = frozenset()
    """The UIDs of those that are not firm yet."""
    being_written: frozenset[str] = frozenset()
    """The UIDs of the loans, and of the borrowers' own grants, that are not stored yet."""
    lapsed: frozenset[str] = frozenset()
    """The UIDs of the project's own loans that will release nobody, and are to be dropped."""


NO_NEIGHBOURS = Neighbours()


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
    missing: Container[str]
    settings: Settings

    def moment(self, projects: Container[str]) -> Moment:
        return Moment(self.consumers, self.settings, projects, self.now)

    def is_behind(self, ledger: Ledger) -> bool:
        theirs, ours = ledger.stamp, self.stamp
        in_our_past = (
            theirs.lease_uid == ours.lease_uid
            and theirs.term <= ours.term
            and theirs.resource_version <= ours.resource_version
            and theirs.claims_version <= ours.claims_version
        )
        return not in_our_past and theirs not in self.resettable


def recount(
    ledger: Ledger | None,
    view: View,
    *,
    project: Project,
    owned: frozenset[str],
    others: Iterable[Ledger],
    neighbours: Neighbours = NO_NEIGHBOURS,
) -> Ledger:
    """Returns the same object if only the stamp would change. `others` includes recently deleted projects."""
    counted = _count(ledger, view, project, owned, others, neighbours)
    loans = [*neighbours.loans, *((project.name, loan) for loan in counted.loans)]
    borrowers = (
        Member(each, _count(theirs, view, each, theirs.namespaces, (), neighbours._replace(loans=loans)))
        for each, theirs in neighbours.borrowers
    )
    # The borrowers still count these, so that this write does not make them again.
    if neighbours.lapsed:
        counted = replace(counted, loans=tuple(loan for loan in counted.loans if loan.uid not in neighbours.lapsed))
    counted = allot(Member(project, counted), borrowers, view.moment(neighbours.names))
    if ledger and _may_keep_its_stamp(ledger, view, project) and ledger == replace(counted, stamp=ledger.stamp):
        return ledger
    return counted


def _may_keep_its_stamp(ledger: Ledger, view: View, project: Project) -> bool:
    # A loan depends on two ledgers. Writing each of a pool's in a new term keeps a deposed leader from adding one,
    # or from letting one lapse.
    may_lend = bool(project.pool or ledger.loans)
    return ledger.stamp.lease_uid == view.stamp.lease_uid and (ledger.stamp.term == view.stamp.term or not may_lend)


def _count(
    ledger: Ledger | None,
    view: View,
    project: Project,
    owned: frozenset[str],
    others: Iterable[Ledger],
    neighbours: Neighbours,
) -> Ledger:
    """Return the ledger with new sums, and without what they now account for."""
    if ledger is not None and view.is_behind(ledger):
        raise BehindError
    consumers = view.consumers
    reservations = {reservation.uid: reservation for reservation in ledger.reservations} if ledger else {}
    if gained := owned - (ledger.namespaces if ledger else frozenset()):
        still_held, inherited = _take_over(gained, view, others)
        owned -= still_held
        reservations |= {reservation.uid: reservation for reservation in inherited}
    holds: tuple[Hold, ...] = ()
    if ledger and project.spec.hold_after_stop:
        changes = consumers.changes(owned, project, after=ledger.stamp.resource_version)
        holds = updated_holds(ledger.holds, changes, ended_after=view.now - project.spec.hold_after_stop)
    # A project that is made again takes up the loans of the one before.
    loans = ledger.loans if ledger else [loan for lender, loan in neighbours.loans if lender == project.name]
    if ledger and ledger.offered:
        # Offers that have been accepted are firm from now on. The others are made again, if they still should be.
        dropped = ledger.offered.difference(*(theirs.borrowing for _, theirs in neighbours.borrowers))
        loans = [loan for loan in loans if loan.uid not in dropped]

    tally = consumers.tally(owned, project, lenders=neighbours.names)
    has_line = not consumers.waiting.namespaces.isdisjoint(owned)
    counted = Ledger(
        stamp=view.stamp,
        generation=project.generation,
        namespaces=owned,
        used=tally.used,
        uncapped_pods=tally.uncapped_pods,
        users=tally.users if project.user_quota or has_line else {},
        holds=holds,
        reservations=tuple(
            consumers.with_namesake(reservation, project)
            for reservation in reservations.values()
            if (not consumers.has_seen(reservation) or consumers.borrowing_for(reservation))
            and reservation.uid not in view.expired
        ),
        line=ledger.line if ledger and has_line else NO_LINE,
        lent=tally.lent,
        loans=tuple(loan for loan in loans if not consumers.has_seen(loan) and loan.uid not in view.expired),
        borrowed=tally.borrowed,
        revocable=neighbours.offered | neighbours.being_written,
    )
    if ledger is not None:
        counted = _with_creates_in_doubt(counted, ledger, view, project)
    new_offers = neighbours.offered - ledger.borrowing if ledger else neighbours.offered
    return with_open_loans(counted, neighbours.loans, consumers, project, new_offers=new_offers)


def _with_creates_in_doubt(counted: Ledger, before: Ledger, view: View, project: Project) -> Ledger:
    """Carry over the provisional reservations, and note the creates that seem to have failed."""
    consumers = view.consumers
    unseen = [
        Provisional(consumers.with_namesake(reservation, project), controller)
        for reservation, controller in before.provisional
        if not consumers.has_seen(reservation) and not consumers.waiting_for(reservation)
    ]
    provisional = tuple(each for each in unseen if each.reservation.uid not in view.missing)
    missing = [
        each
        for each in counted.reservations
        if (each.uid in view.missing or each.uid in before.missing) and not consumers.waiting_for(each)
    ]
    failed_at = before.failed_at if before.has_failing_creates(now=view.now) else 0
    # A pod that is applied again fails too, but takes no quota from anyone.
    if any(each.uid not in before.missing and each.charge.beyond(each.overlap) != NOTHING for each in missing):
        failed_at = view.now
    if failed_at and len(provisional) < len(unseen):
        failed_at = view.now
    return replace(
        counted,
        provisional=provisional,
        admitted_on={each.uid: each.charge for each, _ in before.provisional if consumers.waiting_for(each)},
        missing=frozenset(each.uid for each in missing),
        failed_at=failed_at,
    )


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
