"""Counting a project afresh from the caches, for one term of the Lease."""

import time
from collections.abc import Container, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from gpufence.kube.clock import ServerClock
from gpufence.kube.lease import Election, Epoch
from gpufence.kube.work_queue import WorkQueue
from gpufence.quota.allotment import Member, preempt
from gpufence.quota.expiry import RESERVATION_SECONDS, Expiry
from gpufence.quota.ledger import Ledger, Reservation, Stamp
from gpufence.quota.pace import Pace
from gpufence.quota.preemption import Preemptions
from gpufence.quota.recount import BehindError, Neighbours, View, recount
from gpufence_webhook.cache.pods import PodCache
from gpufence_webhook.cache.policies import PolicyCache, StoredProject
from gpufence_webhook.ledger.refused_patches import RefusedPatches


class _Withdrawal(NamedTuple):
    """Acceptances of offers that a write takes back. It can land after its request has failed."""

    uids: frozenset[str]
    from_version: str
    lands_by: float


class Recounter:
    """The Lease holder's view of the pods. The accountant keeps it current, and the writer reads it."""

    def __init__(
        self, clock: ServerClock, policies: PolicyCache, pods: PodCache, election: Election, epoch: Epoch, pace: Pace
    ) -> None:
        self._clock = clock
        self._policies = policies
        self._pods = pods
        self._election = election
        self._epoch = epoch
        self._resettable: set[Stamp] | None = None
        self._being_written: dict[str, Ledger] = {}
        self._withdrawals: dict[str, _Withdrawal] = {}
        self.blocked: dict[str, str] = {}
        """By project: why its pods cannot get the room that preemption would give them."""
        self.refused = RefusedPatches()
        self.expiry = Expiry(pace)
        self.counted_at: dict[str, float] = {}
        """When each project was last counted."""
        self.seconds_to_count: dict[str, float] = {}
        """Of processor time, so that a busy node does not make a short line look long."""
        self.needs_relist = True
        self.relists: WorkQueue[None] = WorkQueue()
        """Gets its one key when a ledger turns out to know more than this view."""

    def note_relisted(self, stamps: set[Stamp]) -> None:
        """`stamps` must have been read before the list began."""
        self._resettable, self.needs_relist = stamps, False

    def forget(self, project: str) -> None:
        """It has been deleted."""
        for by_project in (self.counted_at, self.seconds_to_count, self._withdrawals):
            by_project.pop(project, None)
        self.refused.note_stored(project, None)

    def recount(self, stored: StoredProject) -> Ledger | None:
        """For a write, which must end with `note_written`. Return None when this replica is in no position to say."""
        name, began = stored.project.name, time.thread_time()
        if (view := self._view()) is None or (ledger := self._recount(stored, view)) is None:
            return None
        self._being_written[name] = ledger
        if stored.ledger and (uids := stored.ledger.borrowing - ledger.borrowing):
            lands_by = time.monotonic() + RESERVATION_SECONDS
            self._withdrawals[name] = _Withdrawal(uids | self._withdrawn(stored), _version_of(stored), lands_by)
        self.counted_at[name] = time.monotonic()
        self.seconds_to_count[name] = time.thread_time() - began
        return ledger

    def note_written(self, project: str) -> None:
        """Or that the write has failed."""
        self._being_written.pop(project, None)

    def may_rely_on(self, lender: str) -> bool:
        """Whether no other leader can let its loans lapse: not a successor, and not a last write of the one before."""
        stored = self._policies.projects.get(lender)
        is_inherited = stored and stored.ledger and self._is_of_another_term(stored.ledger)
        return not is_inherited and self._election.leads(self._epoch)

    def preemptions(self, stored: StoredProject, *, protected: Container[str]) -> Preemptions | None:
        if (view := self._view()) is None or (ledger := self._recount(stored, view)) is None:
            return None
        granted = {grant.uid for each in self._members() for grant in each.ledger.reservations}
        granted.update(grant.uid for grant in ledger.reservations)
        if ledger.line.pods and not (self.refused.stuck - granted).isdisjoint(loan.uid for loan in ledger.loans):
            # That loan is about to lapse, which may give all the room that is needed.
            return None
        granted -= self.refused.stuck
        moment = view.moment(self._policies.projects)
        return preempt(Member(stored.project, ledger), moment, protected=protected, granted=granted)

    def _view(self) -> View | None:
        if self._resettable is None or not self._election.leads(self._epoch):
            return None
        self._pods.follow_labels(self._policies.model_keys)
        return View(
            consumers=self._pods.consumers,
            stamp=Stamp(*self._epoch, self._pods.informer.version, self._pods.claims.version),
            resettable=self._resettable,
            expired=self.expiry.expired,
            missing=self.expiry.missing,
            settings=self._policies.settings,
            now=self._clock.now(),
        )

    def _recount(self, stored: StoredProject, view: View) -> Ledger | None:
        project, policies = stored.project, self._policies
        owned = policies.assignments.namespaces_of(project.name) - policies.namespaces_in_later_ledgers()
        others, neighbours = policies.ledgers(besides=project.name), self._neighbours_of(stored)
        self.refused.note_stored(project.name, stored.ledger)
        neighbours = neighbours._replace(lapsed=self.refused.lapsing_from(project.name))
        try:
            return recount(stored.ledger, view, project=project, owned=owned, others=others, neighbours=neighbours)
        except BehindError:
            self.needs_relist = True
            self.relists.add(None)
            return None

    def _neighbours_of(self, stored: StoredProject) -> Neighbours:
        project, waiting_in = stored.project, self._pods.consumers.preemptible.waiting_in
        if not waiting_in:
            return Neighbours(self._policies.projects)
        others = [each for each in self._members() if each.project.name != project.name]
        loans = [(lender.name, loan) for lender, ledger in others for loan in ledger.loans]
        loans += self._policies.orphaned_loans()
        borrowers = [
            each
            for each in others
            if project.pool
            and each.project.pool == project.pool
            and not waiting_in.keys().isdisjoint(each.ledger.namespaces)
            and each.ledger.namespaces == self._policies.assignments.namespaces_of(each.project.name)
        ]
        offered = frozenset(uid for each in others for uid in each.ledger.offered)
        return Neighbours(self._policies.projects, borrowers, loans, offered, frozenset(self._not_stored_yet()))

    def _members(self) -> Iterator[Member]:
        for name, stored in self._policies.projects.items():
            if stored.ledger is None:
                continue
            ledger = stored.ledger
            if (planned := self._being_written.get(name)) and planned is not ledger:
                # What must be counted is in either.
                ledger = replace(
                    ledger,
                    reservations=_merged(ledger.reservations, planned.reservations),
                    loans=_merged(ledger.loans, planned.loans),
                    offered=ledger.offered | planned.offered,
                )
            if ledger.borrowing:
                ledger = replace(ledger, borrowing=ledger.borrowing - self._withdrawn(stored))
            yield Member(stored.project, ledger)

    def _withdrawn(self, stored: StoredProject) -> frozenset[str]:
        """The acceptances in a stored ledger that no lender may rely on."""
        if stored.ledger and self._is_of_another_term(stored.ledger):
            # A write of the last leader's may still be on its way.
            return stored.ledger.borrowing
        last = self._withdrawals.get(stored.project.name)
        if last and last.from_version == _version_of(stored) and time.monotonic() < last.lands_by:
            return last.uids
        return frozenset()

    def _is_of_another_term(self, ledger: Ledger) -> bool:
        return (ledger.stamp.lease_uid, ledger.stamp.term) != tuple(self._epoch)

    def _not_stored_yet(self) -> Iterator[str]:
        """The UIDs of the grants and loans whose write may still fail."""
        for name, planned in self._being_written.items():
            stored = self._policies.projects.get(name)
            known = {each.uid for each in stored.ledger.all_reservations} if stored and stored.ledger else set()
            yield from (each.uid for each in planned.all_reservations if each.uid not in known)


def _version_of(stored: StoredProject) -> str:
    return str(stored.body["metadata"]["resourceVersion"])


def _merged(stored: Iterable[Reservation], planned: Iterable[Reservation]) -> tuple[Reservation, ...]:
    return tuple({each.uid: each for each in (*stored, *planned)}.values())
