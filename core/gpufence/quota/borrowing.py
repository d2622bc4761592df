"""Open loans, as the borrower's ledger counts them.

A loan is written to its lender's ledger. Meanwhile any replica may admit an ungated pod of the same user, by the
borrower's ledger alone. So that ledger has the last word: it accepts a loan that still fits perUser,
and only then is the pod released. A loan that it declines can never be released, so its lender may drop it.
"""

from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from dataclasses import replace

from gpufence.quota.consumer_index import ConsumerIndex
from gpufence.quota.consumers import Consumer
from gpufence.quota.headroom import InUse, excesses, headroom
from gpufence.quota.ledger import Batch, Ledger, Reservation
from gpufence.quota.policy import Project
from gpufence.quota.units import units_of
from gpufence.quota.usage import NOTHING, Usage


def with_open_loans(
    counted: Ledger,
    loans: Sequence[tuple[str, Reservation]],
    consumers: ConsumerIndex,
    project: Project,
    *,
    before: Ledger | None,
) -> Ledger:
    """A gated pod that has a loan has left its line, and counts against its user's limits and those on borrowing."""
    if not loans:
        return counted
    declined = before.declined.intersection(loan.uid for _, loan in loans) if before else frozenset()
    offers: dict[Consumer, tuple[str, Reservation]] = {}
    for lender, loan in loans:
        if loan.namespace in counted.namespaces and loan.uid not in declined and (pod := consumers.waiting_for(loan)):
            offers.setdefault(pod, (lender, loan))
    if project.user_quota:
        declined |= _beyond_their_users(offers, counted, project, accepted=before.borrowing if before else ())

    taken = {pod: offer for pod, offer in offers.items() if pod.uid not in declined}
    borrowed = dict(counted.borrowed)
    for pod, (lender, _) in taken.items():
        borrowed[lender] = borrowed.get(lender, NOTHING).plus(pod.shape.basis.charge(project))
    return replace(
        counted,
        users=_added(counted.users, taken, project),
        borrowed=borrowed,
        borrowing=frozenset(pod.uid for pod in taken),
        borrowing_pins={loan.uid: loan.pin for _, loan in taken.values() if loan.pin},
        declined=declined,
    )


def _beyond_their_users(
    pods: Collection[Consumer], counted: Ledger, project: Project, *, accepted: Container[str]
) -> set[str]:
    """Return the UIDs of those that perUser has no room for. A gang is accepted or declined whole."""
    batch, beyond = Batch(counted, project), set[str]()
    on_loan = _added({}, (pod for pod in pods if pod.uid in accepted), project)
    for unit in units_of(pod for pod in pods if pod.uid not in accepted):
        for user, asked in _added({}, unit.pods, project).items():
            rooms = headroom(project, user, InUse(user=batch.held_by(user).plus(on_loan.get(user, NOTHING))))
            if excesses((room for room in rooms if room.user), asked):
                beyond.update(pod.uid for pod in unit.pods)
                break
        else:
            on_loan = _added(on_loan, unit.pods, project)
    return beyond


def _added(by_user: Mapping[str, Usage], pods: Iterable[Consumer], project: Project) -> dict[str, Usage]:
    sums = dict(by_user)
    for pod in pods:
        sums[pod.shape.user] = sums.get(pod.shape.user, NOTHING).plus(pod.shape.basis.charge(project))
    return sums
