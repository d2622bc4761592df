"""The accountant's index of the consumers.

It counts the admitted ones by namespace and shape, so that a project's sum never walks its pods. It also remembers for
a while those that have gone, because a pod can come and go before the accountant hears of its reservation.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Container, Iterable
from functools import partial
from typing import NamedTuple

from gpufence.quota.claim_index import Claim, ClaimIndex
from gpufence.quota.consumers import Consumer, Shape
from gpufence.quota.holds import Change
from gpufence.quota.ledger import Reservation
from gpufence.quota.models import ModelFinder, allowed_by
from gpufence.quota.policy import Project
from gpufence.quota.preemptible_index import PreemptibleIndex, is_borrowed
from gpufence.quota.usage import NOTHING, Usage
from gpufence.quota.waiting_index import WaitingIndex

_TOMBSTONE_SECONDS = 120


class Tally(NamedTuple):
    """The sums over the admitted consumers of some namespaces."""

    used: Usage
    uncapped_pods: int
    users: dict[str, Usage]
    endless: Usage
    lent: Usage
    borrowed: dict[str, Usage]
    """By lender. It is part of `users`, and not of `used`."""


class _Event(NamedTuple):
    version: int
    at: float
    shape: Shape
    ended: bool


class ConsumerIndex:
    """All the consumers that the accountant has seen."""

    def __init__(self, find_models: ModelFinder = allowed_by) -> None:
        self.find_models = find_models
        self._consumers: dict[tuple[str, str], Consumer] = {}
        self._charged: defaultdict[str, Counter[Shape]] = defaultdict(Counter)
        self._gone_at: dict[str, float] = {}
        self._events: defaultdict[str, list[_Event]] = defaultdict(list)
        self.waiting = WaitingIndex()
        self.claims = ClaimIndex()
        self.preemptible = PreemptibleIndex()

    def get(self, namespace: str, name: str) -> Consumer | None:
        return self._consumers.get((namespace, name))

    def observe(self, old: Consumer | None, new: Consumer | None, *, now: float, version: int = 0) -> None:
        """Without a version, as in a first list, it is counted but its beginning or end is no news."""
        if version:
            self._note_events(old, new, now=now, version=version)
        self.waiting.observe(old, new)
        self.claims.observe_pod(old, new)
        self.preemptible.observe(old, new)
        if old is not None:
            del self._consumers[old.namespace, old.name]
            if old.is_charged:
                self._uncount(old)
            if new is None or new.uid != old.uid:
                self._gone_at[old.uid] = now
        if new is not None:
            self._consumers[new.namespace, new.name] = new
            if new.is_charged:
                self._charged[new.namespace][new.shape] += 1

    def observe_claim(self, old: Claim | None, new: Claim | None, *, now: float) -> None:
        self.claims.observe(old, new)
        if old is not None and (new is None or new.uid != old.uid):
            self._gone_at[old.uid] = now

    def forget_old(self, *, now: float) -> None:
        self._gone_at = {uid: at for uid, at in self._gone_at.items() if now - at < _TOMBSTONE_SECONDS}
        self.waiting.forget_old(now=now)
        for events in self._events.values():
            events[:] = (event for event in events if now - event.at < _TOMBSTONE_SECONDS)

    def waiting_for(self, reservation: Reservation) -> Consumer | None:
        """Return a reservation's pod, if our gate holds it."""
        consumer = self._consumers.get((reservation.namespace, reservation.name))
        return consumer if consumer and consumer.uid == reservation.uid and consumer.is_waiting else None

    def borrowing_for(self, reservation: Reservation) -> Consumer | None:
        """Return a reservation's pod, if it runs on a loan."""
        consumer = self._consumers.get((reservation.namespace, reservation.name))
        is_borrowing = consumer and consumer.uid == reservation.uid and consumer.is_charged and consumer.shape.lender
        return consumer if is_borrowing else None

    def changes(self, namespaces: Iterable[str], project: Project, *, after: int) -> list[Change]:
        """Return the beginnings and ends since a resourceVersion, in order."""
        events = [event for name in namespaces for event in self._events.get(name, ()) if event.version > after]
        events.sort(key=lambda event: (event.version, not event.ended))
        return [
            Change(event.shape.user, event.shape.basis.charge(project), event.at if event.ended else None)
            for event in events
        ]

    def has_seen(self, reservation: Reservation) -> bool:
        """Whether the sum now accounts for a reservation's pod, by counting it or by knowing that it has ended."""
        if claim := self._claim_named_by(reservation):
            return (
                self.claims.stays_charged(claim) if claim.uid == reservation.uid else reservation.uid in self._gone_at
            )
        consumer = self._consumers.get((reservation.namespace, reservation.name))
        if consumer is not None and consumer.uid == reservation.uid:
            return not consumer.is_waiting
        return reservation.uid in self._gone_at

    def with_namesake(self, reservation: Reservation, project: Project) -> Reservation:
        """Note in a reservation what the sum already has under its name."""
        claim = self._claim_named_by(reservation)
        if claim and claim.is_charged and not claim.pod_uid and not self.claims.is_stranded(claim):
            return reservation._replace(overlap=claim.charge, overlap_user=claim.user)
        consumer = self._consumers.get((reservation.namespace, reservation.name))
        if borrower := self.borrowing_for(reservation):
            return reservation._replace(overlap=self.claims.joined_claims_of(borrower), overlap_user="")
        if consumer is None or not consumer.is_charged or consumer.shape.lender:
            return reservation._replace(overlap=NOTHING, overlap_user="")
        return reservation._replace(overlap=consumer.shape.basis.charge(project), overlap_user=consumer.shape.user)

    def tally(self, namespaces: Collection[str], project: Project, *, lenders: Container[str] = ()) -> Tally:
        """`lenders` are the projects that exist. A pod whose lender does not is charged to its own project."""
        is_loan = partial(is_borrowed, home=project.name, lenders=lenders)
        borrowed: dict[str, Usage] = {}
        used, uncapped, users, endless = NOTHING, 0, dict[str, Usage](), NOTHING
        for namespace in namespaces:
            for charge, user in self.claims.charged_in(namespace, is_loan).values():
                used, users[user] = used.plus(charge), users.get(user, NOTHING).plus(charge)
            for shape, count in self._charged.get(namespace, {}).items():
                charge = shape.basis.charge(project).times(count)
                if is_loan(shape):
                    borrowed[shape.lender] = borrowed.get(shape.lender, NOTHING).plus(charge)
                else:
                    used = used.plus(charge)
                users[shape.user] = users.get(shape.user, NOTHING).plus(charge)
                if shape.is_endless and not shape.lender:
                    endless = endless.plus(charge)
                if shape.basis.is_uncapped(project):
                    uncapped += count
        lent = NOTHING
        for (namespace, shape), count in self.preemptible.lent_by(project.name).items():
            if namespace not in namespaces:
                lent = lent.plus(shape.basis.charge(project).times(count))
                uncapped += count if shape.basis.is_uncapped(project) else 0
        return Tally(used, uncapped, users, endless, lent, borrowed)

    def _claim_named_by(self, reservation: Reservation) -> Claim | None:
        return self.claims.get(reservation.namespace, name) if (name := reservation.claim_name) else None

    def _note_events(self, old: Consumer | None, new: Consumer | None, *, now: float, version: int) -> None:
        successor = new if old and new and old.uid == new.uid else None
        if old and old.is_charged:
            if successor and successor.is_charged:
                return
            # One that never got a node has run nothing, so its end leaves no hold.
            if (successor or old).node:
                self._note_end(old, now=now, version=version)
        if new and new.is_charged and not new.shape.lender:
            self._events[new.namespace].append(_Event(version, now, new.shape, ended=False))

    def _note_end(self, pod: Consumer, *, now: float, version: int) -> None:
        # A loan has held none of its project's quota, and a preempted pod's is for the pod that waits.
        if not pod.shape.lender and pod.preempted_at is None:
            self._events[pod.namespace].append(_Event(version, now, pod.shape, ended=True))
            self.waiting.note_ended(pod, now=now)

    def _uncount(self, consumer: Consumer) -> None:
        shapes = self._charged[consumer.namespace]
        shapes[consumer.shape] -= 1
        if not shapes[consumer.shape]:
            del shapes[consumer.shape]
        if not shapes:
            del self._charged[consumer.namespace]
