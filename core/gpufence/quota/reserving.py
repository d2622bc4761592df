"""Judging creates against a ledger, so that those which fail later cost others nothing.

A create can fail after we have admitted it, by a ResourceQuota or another webhook, and nobody tells us. Its reservation
must still last a minute, since its pod might yet be stored, and a Job that retries would keep the quota taken for good.

A gated pod needs no such care: if it is stored late, the gate holds it. So where creates may fail, pods are gated
under Refuse too, and get a provisional reservation, which only keeps refusals exact. Whatever is admitted here, no
ungated pod goes past the reservations that may come to run.
"""

from collections.abc import Iterable
from dataclasses import replace
from enum import Flag, auto
from typing import NamedTuple

from gpufence.quota.headroom import Excess
from gpufence.quota.ledger import Batch, Ledger, Provisional, Reservation
from gpufence.quota.policy import Project
from gpufence.quota.usage import Usage

RELEASE_WAIT_SECONDS = 0.25
"""How long a refusal waits for quota to be freed, while the API server is quick."""
MAX_RELEASE_WAIT_SECONDS = 2
PATIENCE_SECONDS = 5
"""How long it waits if only reservations are in its way. By then their pods have been seen, or found missing."""
# Keeps the object far below etcd's limit, however many creates fail after validation.
MAX_RESERVATIONS = 2000


class Create(NamedTuple):
    """One pod that validation wants quota for."""

    reservation: Reservation
    gated: bool = False
    controller: str = ""
    dry_run: bool = False
    audit: bool = False
    other_charges: tuple[Usage, ...] = ()
    """Of a gated pod, on the other models that it may get."""


class _Kinds(Flag):
    """Of reservations."""

    EXPECTED = auto()
    MISSING = auto()
    PROVISIONAL = auto()


def _lasting_for(create: Create) -> _Kinds:
    # The gate would keep it from the room of a missing pod, should that turn up after all.
    return _Kinds(0) if create.gated else _Kinds.MISSING


class Reserver:
    """The creates of one write, each judged with those before it."""

    def __init__(self, ledger: Ledger, project: Project) -> None:
        self._ledger = ledger
        self._project = project
        self._firm = {each.uid: each for each in ledger.reservations}
        self._provisional = {each.reservation.uid: each for each in ledger.provisional}
        self._batches: dict[_Kinds, Batch] = {}

    @property
    def provisional_uids(self) -> frozenset[str]:
        return frozenset(self._provisional)

    def judge(
        self, create: Create, *, waited: float, release_wait: float, first_blocked_by: frozenset[str]
    ) -> list[Excess] | None:
        """Return what does not fit, which is nothing for a pod that is admitted. None if it is too early to say.

        `first_blocked_by` has the provisional reservations that there were when it first had to wait.
        """
        charges = (create.reservation.charge, *create.other_charges)
        choices = [create._replace(reservation=create.reservation._replace(charge=charge)) for charge in charges]
        if create.other_charges:
            everything = self._batch(_lasting_for(create) | _Kinds.EXPECTED | _Kinds.PROVISIONAL)
            choices.sort(key=lambda choice: bool(everything.excess(choice.reservation)))
        excesses: list[Excess] | None = []
        for choice in choices:
            found = self._judge(choice, waited, release_wait, first_blocked_by)
            if found == [] or create.audit:
                return found
            excesses = None if found is None or excesses is None else list(dict.fromkeys(excesses + found))
        return excesses

    def _judge(
        self, create: Create, waited: float, release_wait: float, first_blocked_by: frozenset[str]
    ) -> list[Excess] | None:
        reservation, lasting = create.reservation, _lasting_for(create)
        found = self._batch(lasting | _Kinds.EXPECTED | _Kinds.PROVISIONAL).excess(reservation)
        if found and not create.audit:
            if waited < release_wait:
                return None
            if self._batch(lasting).excess(reservation):
                return found
            if waited < PATIENCE_SECONDS:
                return None
            if self._batch(lasting | _Kinds.EXPECTED).excess(reservation):
                return found
            # If these are still there, no accountant is at work.
            if not first_blocked_by.isdisjoint(self._provisional) or self._excess_past_retries(create, lasting):
                return None
            found = []
        if create.dry_run:
            return found
        if len(self._firm) + len(self._provisional) >= MAX_RESERVATIONS:
            return None
        self._add(create)
        return found

    def result(self) -> Ledger:
        ledger = self._ledger
        if (len(self._firm), len(self._provisional)) == (len(ledger.reservations), len(ledger.provisional)):
            return ledger
        return replace(ledger, reservations=tuple(self._firm.values()), provisional=tuple(self._provisional.values()))

    def _add(self, create: Create) -> None:
        reservation, kind = create.reservation, _Kinds.PROVISIONAL if create.gated else _Kinds.EXPECTED
        if create.gated:
            self._provisional.setdefault(reservation.uid, Provisional(reservation, create.controller))
        else:
            self._firm.setdefault(reservation.uid, reservation)
        for kinds, batch in self._batches.items():
            if kind in kinds:
                batch.add(reservation)

    def _excess_past_retries(self, create: Create, lasting: _Kinds) -> list[Excess]:
        """One failing create has followed another for all this time, so other controllers' creates no longer count.
        Should one of them be stored after all, it waits behind its gate."""
        kept = [each for each in self._provisional.values() if each.controller in ("", create.controller)]
        return self._new_batch(lasting | _Kinds.EXPECTED, kept).excess(create.reservation)

    def _batch(self, kinds: _Kinds) -> Batch:
        if kinds not in self._batches:
            provisional = self._provisional.values() if _Kinds.PROVISIONAL in kinds else ()
            self._batches[kinds] = self._new_batch(kinds, provisional)
        return self._batches[kinds]

    def _new_batch(self, kinds: _Kinds, provisional: Iterable[Provisional]) -> Batch:
        ledger = self._ledger
        counted = [
            each
            for each in self._firm.values()
            if (_Kinds.MISSING if each.uid in ledger.missing else _Kinds.EXPECTED) in kinds
        ]
        counted += (each.reservation for each in provisional)
        return Batch(replace(ledger, reservations=tuple(counted)), self._project, for_new_pods=True)
