"""The ledger as a value, and reserving from it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import orjson

from gpufence.policy import Project
from gpufence.usage import NOTHING, Excess, Usage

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
    overlap: Usage = NOTHING
    """The charge of a live pod of the same name, which is in the sum already."""


@dataclass(frozen=True, kw_only=True)
class Ledger:
    stamp: Stamp
    generation: int
    namespaces: frozenset[str]
    used: Usage
    uncapped_pods: int
    reservations: tuple[Reservation, ...]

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
                    Reservation(uid, namespace, name, Usage(*charge), Usage(*overlap))
                    for uid, namespace, name, charge, overlap in document["reservations"]
                ),
            )
        except (ValueError, KeyError, TypeError):
            return None


class Batch:
    """Reservations added to one ledger, each judged with those before it."""

    def __init__(self, ledger: Ledger, project: Project) -> None:
        self._ledger = ledger
        self._quota = project.quota
        self._reservations = {reservation.uid: reservation for reservation in ledger.reservations}
        self._counted: dict[tuple[str, str], Usage] = {}
        self.total = ledger.used
        for reservation in ledger.reservations:
            # One for a namespace that has left stays only until the new project has copied it.
            if reservation.namespace in ledger.namespaces:
                self._count(reservation)

    def __len__(self) -> int:
        return len(self._reservations)

    def excess(self, reservation: Reservation) -> list[Excess]:
        return self._quota.excess(asked=reservation.charge.beyond(self._counted_for(reservation)), used=self.total)

    def add(self, reservation: Reservation) -> None:
        self._reservations.setdefault(reservation.uid, reservation)
        self._count(reservation)

    def result(self) -> Ledger:
        if len(self) == len(self._ledger.reservations):
            return self._ledger
        return replace(self._ledger, reservations=tuple(self._reservations.values()))

    def _counted_for(self, reservation: Reservation) -> Usage:
        return self._counted.get((reservation.namespace, reservation.name), reservation.overlap)

    def _count(self, reservation: Reservation) -> None:
        counted = self._counted_for(reservation)
        extra = reservation.charge.beyond(counted)
        self.total = self.total.plus(extra)
        self._counted[reservation.namespace, reservation.name] = counted.plus(extra)
