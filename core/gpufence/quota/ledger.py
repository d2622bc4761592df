"""The ledger as a value, and reserving from it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import orjson
from pydantic import BaseModel, ConfigDict, ValidationError

from gpufence.admission.decision import Context
from gpufence.quota.holds import Hold, held_by_user
from gpufence.quota.policy import Project
from gpufence.quota.usage import NOTHING, Excess, Reserved, Usage, total

_FORMAT = 1
_OBJECT_NAME = re.compile(r"[a-z0-9][-.a-z0-9]{0,252}")
_UID = re.compile(r"[-\w]{1,64}", re.ASCII)


class Stamp(NamedTuple):
    """Who counted the sum, and how much of the pods' history they had seen."""

    lease_uid: str
    term: int
    resource_version: int


class Reservation(NamedTuple):
    uid: str
    namespace: str
    name: str
    charge: Usage
    user: str = ""
    overlap: Usage = NOTHING
    """The charge of a live pod of the same name, which is in the sum already."""
    overlap_user: str = ""

    def names_a_pod(self) -> bool:
        """Whether a pod with this name and UID could exist. The name goes into the path that looks for it."""
        return all(
            isinstance(text, str) and pattern.fullmatch(text)
            for text, pattern in ((self.uid, _UID), (self.namespace, _OBJECT_NAME), (self.name, _OBJECT_NAME))
        )


class _Document(BaseModel):
    """A ledger as it is stored."""

    model_config = ConfigDict(strict=True)

    format: Literal[1]
    stamp: Stamp
    generation: int
    namespaces: frozenset[str]
    used: Usage
    uncapped: int
    reservations: tuple[Reservation, ...]
    users: dict[str, Usage]
    holds: tuple[Hold, ...]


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
        """None for anything unreadable. Unless it is of a later format, the accountant then counts afresh."""
        try:
            document = _Document.model_validate_json(text)
        except ValidationError:
            return None
        return cls(
            stamp=document.stamp,
            generation=document.generation,
            namespaces=document.namespaces,
            used=document.used,
            uncapped_pods=document.uncapped,
            reservations=tuple(filter(Reservation.names_a_pod, document.reservations)),
            users=document.users,
            holds=document.holds,
        )


def is_of_later_format(text: str) -> bool:
    """Such a ledger holds reservations that we cannot see, so writing over it could overshoot the quota."""
    try:
        document = orjson.loads(text)
    except orjson.JSONDecodeError:
        return False
    return isinstance(document, dict) and document.get("format", _FORMAT) != _FORMAT


class Batch:
    """Reservations added to one ledger, each judged with those before it."""

    def __init__(self, ledger: Ledger, project: Project) -> None:
        self._ledger = ledger
        self._project = project
        self._reservations = {reservation.uid: reservation for reservation in ledger.reservations}
        self._counted: dict[tuple[str, ...], Usage] = {}
        self._users = dict(ledger.users)
        self._held = held_by_user(ledger.holds)
        self.total = ledger.used.plus(total(self._held.values()))
        self.reserved: list[tuple[Reservation, Usage]] = []
        """Each reservation that takes any quota, and how much."""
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
        if own := self._project.user_excess(user, asked=for_user, used=self.used_by(user)):
            reserved = self.used_by(user).beyond(self._ledger.users.get(user, NOTHING))
            return [each._replace(reserved=reserved.amount_of(each.field)) for each in own]
        if not (excesses := self._project.quota.excess(asked=for_project, used=self.used_as_seen_by(user))):
            return []
        held = total(amounts for name, amounts in self._held.items() if name != user)
        reserved = total(amounts for _, amounts in self.reserved)
        return [
            each._replace(held=held.amount_of(each.field), reserved=reserved.amount_of(each.field)) for each in excesses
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
        if for_project != NOTHING:
            self.reserved.append((reservation, for_project))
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


def reserved_in(ledger: Ledger | None, project: Project) -> list[Reserved]:
    """The quota that is taken by pods which no list of pods shows yet."""
    groups: dict[tuple[str, str], Reserved] = {}
    for reservation, amounts in Batch(ledger, project).reserved if ledger else ():
        key = reservation.namespace, reservation.user
        group = groups.get(key, Reserved(NOTHING, *key, oldest_pod=reservation.name))
        groups[key] = group._replace(amounts=group.amounts.plus(amounts))
    return list(groups.values())
