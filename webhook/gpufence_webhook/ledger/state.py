"""The ledger as a value, and reserving from it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import orjson

from gpufence.admission.decision import Context
from gpufence.policy import Project
from gpufence.usage import FIELDS, NOTHING, Excess, Usage
from gpufence_webhook.ledger.holds import Hold, held_by_user

_FORMAT = 1


class Stamp(NamedTuple):
    """Who counted the sum, and how much of the pods' history they had seen."""

    lease_uid: str
    term: int
    mark: int


class Reservation(NamedTuple):
    uid: str
    namespace: str
    name: str
    charge: Usage
    user: str = ""
    overlap: Usage = NOTHING
    """The charge of a live pod of the same name, which is in the sum already."""
    overlap_user: str = ""


@dataclass(frozen=True, kw_only=True)
class Ledger:
    stamp: Stamp
    generation: int
    namespaces: frozenset[str]
    used: Usage
    uncapped_pods: int
    reservations: tuple[Reservation, ...]
    users: Mapping[str, Usage]
    """Each user's part of the sum. Empty in a project without perUser."""
    holds: tuple[Hold, ...]

    def is_current(self, project: Project, *, namespaces: frozenset[str], lease_uid: str) -> bool:
        # Uninstalling deletes the Lease, so a sum from an earlier installation is never trusted. A new term of the
        # same Lease needs no recount first: every pod admitted meanwhile has a reservation.
        return (self.generation, self.namespaces, self.stamp.lease_uid) == (project.generation, namespaces, lease_uid)

    def encode(self) -> str:
        """One string, which costs the API server far less to validate and track than a structure does."""
        document = {
            "format": _FORMAT,
            "stamp": self.stamp,
            "generation": self.generation,
            "namespaces": sorted(self.namespaces),
            "used": self.used,
            "uncapped": self.uncapped_pods,
            "reservations": self.reservations,
            "users": self.users,
            "holds": self.holds,
        }
        return orjson.dumps(document, default=tuple).decode()

    @classmethod
    def decode(cls, text: str) -> "Ledger | None":
        """None for anything unreadable: the accountant then counts afresh."""
        try:
            document = orjson.loads(text)
            if document["format"] != _FORMAT:
                return None
            return cls(
                stamp=Stamp(*document["stamp"]),
                generation=document["generation"],
                namespaces=frozenset(document["namespaces"]),
                used=Usage(*document["used"]),
                uncapped_pods=document["uncapped"],
                reservations=tuple(
                    Reservation(uid, namespace, name, Usage(*charge), user, Usage(*overlap), overlap_user)
                    for uid, namespace, name, charge, user, overlap, overlap_user in document["reservations"]
                ),
                users={user: Usage(*used) for user, used in document["users"].items()},
                holds=tuple(Hold(user, Usage(*charge), since) for user, charge, since in document["holds"]),
            )
        except (ValueError, KeyError, TypeError, AttributeError):
            return None


class Batch:
    """Reservations added to one ledger, each judged with those before it."""

    def __init__(self, ledger: Ledger, project: Project) -> None:
        self._ledger = ledger
        self._project = project
        self._reservations = {reservation.uid: reservation for reservation in ledger.reservations}
        self._counted: dict[tuple[str, ...], Usage] = {}
        self._users = dict(ledger.users)
        self._held = held_by_user(ledger.holds)
        self.total = ledger.used
        for held in self._held.values():
            self.total = self.total.plus(held)
        for reservation in ledger.reservations:
            # One for a namespace that has left stays only until the new project has copied it.
            if reservation.namespace in ledger.namespaces:
                self._count(reservation)

    def __len__(self) -> int:
        return len(self._reservations)

    def used_as_seen_by(self, user: str) -> Usage:
        """What is held for a user is free to that user."""
        return self.total.beyond(self._held.get(user, NOTHING))

    def used_by(self, user: str) -> Usage:
        return self._users.get(user, NOTHING)

    def excess(self, reservation: Reservation) -> list[Excess]:
        user, (for_project, for_user) = reservation.user, self._uncounted(reservation)
        own = self._project.user_excess(user, asked=for_user, used=self.used_by(user))
        return own or [
            excess._replace(
                held=sum(held[FIELDS.index(excess.field)] for name, held in self._held.items() if name != user)
            )
            for excess in self._project.quota.excess(asked=for_project, used=self.used_as_seen_by(user))
        ]

    def add(self, reservation: Reservation) -> None:
        self._reservations.setdefault(reservation.uid, reservation)
        self._count(reservation)

    def result(self) -> Ledger:
        if len(self) == len(self._ledger.reservations):
            return self._ledger
        return replace(self._ledger, reservations=tuple(self._reservations.values()))

    def _uncounted(self, reservation: Reservation) -> tuple[Usage, Usage]:
        """For the project, and for the user. One name counts once, at its largest."""
        _, namespace, name, charge, user, overlap, overlap_user = reservation
        for_project = self._counted.get((namespace, name), NOTHING).largest(overlap)
        for_user = self._counted.get((namespace, name, user), NOTHING).largest(
            overlap if overlap_user == user else NOTHING
        )
        return charge.beyond(for_project), charge.beyond(for_user)

    def _count(self, reservation: Reservation) -> None:
        _, namespace, name, charge, user, *_ = reservation
        for_project, for_user = self._uncounted(reservation)
        held = self._held.get(user, NOTHING)
        self.total = self.total.plus(for_project.beyond(held))
        self._held[user] = held.beyond(for_project)
        self._users[user] = self.used_by(user).plus(for_user)
        for key in ((namespace, name), (namespace, name, user)):
            self._counted[key] = self._counted.get(key, NOTHING).largest(charge)


def use_in(context: Context, ledger: Ledger | None) -> tuple[Usage, Usage]:
    """What stands in the way of a context's user: in the project, and of the user's own."""
    if ledger is None or context.policy is None:
        return NOTHING, NOTHING
    batch, user = Batch(ledger, context.policy.project), context.user or ""
    return batch.used_as_seen_by(user), batch.used_by(user)
