"""The ledger as a value, and reserving from it.

A Batch must never show less in use than may come to run. It counts the sum, the holds and the reservations together,
and leaves out only what it can tell is the same pod, or the same quota, twice.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from gpufence.kube.objects import OBJECT_NAME
from gpufence.quota.headroom import Excess, InUse, excesses, headroom
from gpufence.quota.holds import Hold, held_by_user
from gpufence.quota.models import GpuModel
from gpufence.quota.policy import Project
from gpufence.quota.usage import NOTHING, Usage, total

CLAIM_PREFIX = "claim:"
"""Before the name of a reservation that is for a claim, and not a pod."""
_OBJECT_NAME = re.compile(f"({CLAIM_PREFIX})?{OBJECT_NAME.pattern}")
# Longer than any built-in controller backs off.
_WARY_SECONDS = 3600
_UID = re.compile(r"[-\w]{1,64}", re.ASCII)


class Stamp(NamedTuple):
    """Who counted the sum, and how much of the pods' history they had seen."""

    lease_uid: str
    term: int
    resource_version: int
    claims_version: int = 0
    """The same of the claims', which come by a watch of their own."""


class Reservation(NamedTuple):
    """Quota for a pod that the sum does not have yet: one on its way into etcd, or as a grant, one that is gated."""

    uid: str
    namespace: str
    name: str
    charge: Usage
    user: str = ""
    overlap: Usage = NOTHING
    """What the sum has of it already: a live pod of the same name, or a borrower's claims that others have joined."""
    overlap_user: str = ""
    pin: GpuModel | None = None
    """The model of a grant. It has its labels with it, so that it can be finished after any edit to the project."""

    @property
    def claim_name(self) -> str | None:
        return self.name.removeprefix(CLAIM_PREFIX) if self.name.startswith(CLAIM_PREFIX) else None

    def names_a_pod(self) -> bool:
        """Whether a pod or claim with this name and UID could exist. The name goes into the path that looks for it."""
        return all(
            isinstance(text, str) and pattern.fullmatch(text)
            for text, pattern in ((self.uid, _UID), (self.namespace, _OBJECT_NAME), (self.name, _OBJECT_NAME))
        )


class Provisional(NamedTuple):
    """A reservation for a gated pod on its way into etcd. It gives no right to run, so it can expire within seconds."""

    reservation: Reservation
    controller: str
    """The UID of the pod's controller, which would try again if the create failed. Empty if it has none."""


class LineSummary(NamedTuple):
    """What the accountant leaves of a line for the other replicas, and for the next leader."""

    pods: int = 0
    oldest: float = 0
    """When the longest-waiting pod was created."""
    first_since: tuple[tuple[str, float], ...] = ()
    """The UID of the first pod in each user's line, and since when it has been."""
    crowding: tuple[str, ...] = ()
    """The users to whom the line is full."""
    promised: Usage = NOTHING
    """Under Refuse, what the waiting pods ask for. New pods may not take it."""


NO_LINE = LineSummary()


@dataclass(frozen=True, kw_only=True)
class Ledger:
    """One project's sum, reservations and holds."""

    stamp: Stamp
    generation: int
    namespaces: frozenset[str]
    used: Usage
    uncapped_pods: int
    reservations: tuple[Reservation, ...]
    users: Mapping[str, Usage]
    """Each user's part of the sum. Empty in a project with neither perUser nor a line."""
    holds: tuple[Hold, ...]
    provisional: tuple[Provisional, ...] = ()
    admitted_on: Mapping[str, Usage] = field(default_factory=dict, compare=False)
    """By UID, the charges of the provisional reservations that this count has retired. This is not stored."""
    missing: frozenset[str] = frozenset()
    """The UIDs of the reservations whose pods have been looked for, and not found."""
    failed_at: float = 0
    """When a create last failed after it had been admitted."""
    line: LineSummary = NO_LINE
    lent: Usage = NOTHING
    """The sum over other projects' pods that run on this quota."""
    loans: tuple[Reservation, ...] = ()
    """Grants to other projects' pods, until they are seen released."""
    offered: frozenset[str] = frozenset()
    """The UIDs of those that their borrower has yet to accept. gpufence.quota.borrowing says why."""
    borrowed: Mapping[str, Usage] = field(default_factory=dict)
    """By lender. For the limits on borrowing only: the lenders' ledgers hold the quota."""
    borrowing: frozenset[str] = frozenset()
    """The UIDs of the project's gated pods whose loan it has accepted. They are part of `borrowed` and `users`."""
    borrowing_pins: Mapping[str, GpuModel] = field(default_factory=dict, compare=False)
    """Their models. This is not stored."""
    revocable: frozenset[str] = field(default=frozenset(), compare=False)
    """The UIDs of the grants and loans that may yet come to nothing. Nor is this."""

    @property
    def all_reservations(self) -> tuple[Reservation, ...]:
        return (*self.reservations, *self.loans, *(each.reservation for each in self.provisional))

    @property
    def granted(self) -> frozenset[str]:
        """The UIDs of the project's pods that have quota, whether or not their gate is gone yet."""
        return self.borrowing.union(each.uid for each in self.reservations)

    @property
    def pins(self) -> dict[str, GpuModel]:
        """The models of its open grants, by UID."""
        return {each.uid: each.pin for each in self.reservations if each.pin} | dict(self.borrowing_pins)

    @property
    def firm_loans(self) -> tuple[Reservation, ...]:
        return tuple(loan for loan in self.loans if loan.uid not in self.offered)

    @property
    def all_lent(self) -> Usage:
        return self.lent.plus(total(loan.charge for loan in self.loans))

    def has_failing_creates(self, *, now: float) -> bool:
        return bool(self.failed_at) and now - self.failed_at < _WARY_SECONDS

    def is_current(self, project: Project, *, namespaces: frozenset[str], lease_uid: str) -> bool:
        # Uninstalling deletes the Lease, so a sum from an earlier installation is never trusted. A new term of the
        # same Lease needs no recount first: every pod admitted meanwhile has a reservation.
        return (self.generation, self.namespaces, self.stamp.lease_uid) == (project.generation, namespaces, lease_uid)


class Batch:
    """Reservations added to one ledger, each judged with those before it."""

    def __init__(self, ledger: Ledger, project: Project, *, for_new_pods: bool = False) -> None:
        self._ledger = ledger
        self._project = project
        self._reservations = {reservation.uid: reservation for reservation in ledger.reservations}
        self._counted: dict[tuple[str, ...], Usage] = {}
        self._users = dict(ledger.users)
        self._held = held_by_user(ledger.holds)
        self._lent = ledger.all_lent
        self._promised = ledger.line.promised if for_new_pods else NOTHING
        self.total = ledger.used.plus(self._lent).plus(self._promised).plus(total(self._held.values()))
        self._reserved_total = NOTHING
        self.reserved: list[tuple[Reservation, Usage]] = []
        """Each reservation that takes any quota, and how much."""
        for reservation in ledger.reservations:
            # One for a namespace that has left stays only until the new project has copied it.
            if reservation.namespace in ledger.namespaces:
                self._count(reservation)

    def __len__(self) -> int:
        return len(self._reservations)

    def held_by(self, user: str) -> Usage:
        return self._users.get(user, NOTHING)

    def in_use(self, user: str) -> InUse:
        # What is held for a user is free to that user.
        own_holds, own = self._held.get(user, NOTHING), self._users.get(user, NOTHING)
        return InUse(
            project=self.total.beyond(own_holds),
            user=own,
            held=total(self._held.values()).beyond(own_holds),
            reserved=self._reserved_total,
            lent=self._lent,
            promised=self._promised,
            reserved_by_user=own.beyond(self._ledger.users.get(user, NOTHING)),
        )

    def excess(self, reservation: Reservation) -> list[Excess]:
        for_project, for_user = self._uncounted(reservation)
        rooms = headroom(self._project, reservation.user, self.in_use(reservation.user))
        return excesses(rooms, for_project, asked_of_user=for_user)

    def add(self, reservation: Reservation) -> None:
        self._reservations.setdefault(reservation.uid, reservation)
        self._count(reservation)

    def result(self) -> Ledger:
        if len(self) == len(self._ledger.reservations):
            return self._ledger
        return replace(self._ledger, reservations=tuple(self._reservations.values()))

    def _uncounted(self, reservation: Reservation) -> tuple[Usage, Usage]:
        """Return what it would add to the project, and to its user. Pods of one name cannot both exist."""
        _, namespace, name, charge, user, overlap, overlap_user, _ = reservation
        for_project = self._counted.get((namespace, name), NOTHING).largest(overlap)
        for_user = self._counted.get((namespace, name, user), NOTHING).largest(
            overlap if overlap_user == user else NOTHING
        )
        return charge.beyond(for_project), charge.beyond(for_user)

    def _count(self, reservation: Reservation) -> None:
        _, namespace, name, charge, user, *_ = reservation
        for_project, for_user = self._uncounted(reservation)
        if for_project != NOTHING:
            self.reserved.append((reservation, for_project))
            self._reserved_total = self._reserved_total.plus(for_project)
        held = self._held.get(user, NOTHING)
        self.total = self.total.plus(for_project.beyond(held))
        self._held[user] = held.beyond(for_project)
        self._users[user] = self._users.get(user, NOTHING).plus(for_user)
        for key in ((namespace, name), (namespace, name, user)):
            self._counted[key] = self._counted.get(key, NOTHING).largest(charge)


def in_use(ledger: Ledger | None, project: Project | None, user: str | None) -> InUse:
    return Batch(ledger, project, for_new_pods=True).in_use(user or "") if ledger and project else InUse()
