"""Open loans, as the borrower's ledger counts them.

A loan is written to its lender's ledger. Meanwhile any replica may admit an ungated pod of the same user, by the
borrower's ledger alone. So where the borrower has perUser, a loan takes three writes:

1. The lender stores it as an offer, which holds the quota but releases nobody.
2. The borrower accepts it, if it still fits its user. From then on it counts against that user.
3. The lender makes it firm. An offer that has not been accepted is dropped, or made afresh, at its next count.

Making firm and dropping are writes to the same ledger, so no loan that may be released is ever taken back.
"""

from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import replace

from gpufence.quota.consumer_index import ConsumerIndex
from gpufence.quota.consumers import Consumer
from gpufence.quota.gangs import muster
from gpufence.quota.headroom import InUse, excesses, headroom
from gpufence.quota.ledger import Batch, Ledger, Reservation
from gpufence.quota.policy import Project
from gpufence.quota.units import Unit, units_of
from gpufence.quota.usage import NOTHING, Usage


def with_open_loans(
    counted: Ledger,
    loans: Iterable[tuple[str, Reservation]],
    consumers: ConsumerIndex,
    project: Project,
    *,
    new_offers: Container[str],
) -> Ledger:
    """A gated pod that has a loan has left its line, and counts against its user's limits and those on borrowing.

    `new_offers` has the UIDs of the loans that are neither firm nor accepted yet.
    """
    found: dict[Consumer, tuple[str, Reservation]] = {}
    for lender, loan in loans:
        if loan.namespace in counted.namespaces and (pod := consumers.waiting_for(loan)):
            found.setdefault(pod, (lender, loan))
    if not found:
        return counted
    taken = {pod: loan for pod, loan in found.items() if pod.uid not in new_offers}
    counted = replace(counted, users=_added(counted.users, taken, project))
    if offered := [pod for pod in found if pod not in taken]:
        accepted = _within_per_user(_of_whole_gangs(offered, found, counted, consumers), counted, project)
        counted = replace(counted, users=_added(counted.users, accepted, project))
        taken |= {pod: found[pod] for pod in accepted}
    borrowed = dict(counted.borrowed)
    for pod, (lender, _) in taken.items():
        borrowed[lender] = borrowed.get(lender, NOTHING).plus(pod.shape.basis.charge(project))
    return replace(
        counted,
        borrowed=borrowed,
        borrowing=frozenset(pod.uid for pod in taken),
        borrowing_pins={loan.uid: loan.pin for _, loan in taken.values() if loan.pin},
    )


def _of_whole_gangs(
    offered: Iterable[Consumer], on_loan: Iterable[Consumer], counted: Ledger, consumers: ConsumerIndex
) -> Iterator[Unit]:
    """Leave out a gang that has lost a member since the offer was made."""
    granted = counted.granted.union(pod.uid for pod in on_loan)
    for unit in units_of(offered):
        if unit.gang is None or not muster(consumers.waiting.members_of(*unit.gang), granted=granted).lacking:
            yield unit


def _within_per_user(units: Iterable[Unit], counted: Ledger, project: Project) -> list[Consumer]:
    """Return those that their users have room for, each beside those before it. A gang is taken whole or not at all."""
    batch, accepted, on_loan = Batch(counted, project), list[Consumer](), dict[str, Usage]()

    def fits(user: str, asked: Usage) -> bool:
        rooms = headroom(project, user, InUse(user=batch.held_by(user).plus(on_loan.get(user, NOTHING))))
        return not excesses((room for room in rooms if room.user), asked)

    for unit in units:
        if all(fits(user, asked) for user, asked in _added({}, unit.pods, project).items()):
            accepted += unit.pods
            on_loan = _added(on_loan, unit.pods, project)
    return accepted


def _added(by_user: Mapping[str, Usage], pods: Iterable[Consumer], project: Project) -> dict[str, Usage]:
    sums = dict(by_user)
    for pod in pods:
        sums[pod.shape.user] = sums.get(pod.shape.user, NOTHING).plus(pod.shape.basis.charge(project))
    return sums
