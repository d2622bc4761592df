"""The pods that have a grant or a loan, and that the API server does not let us release or move home.

A lender waits for such a pod, and must not do so for ever. So preemption stops counting on it, and its loan may lapse.
"""

import time

from gpufence.quota.ledger import Ledger

_STUCK_SECONDS = 60


class RefusedPatches:
    """By UID. The releaser writes this, and the recounter reads it."""

    def __init__(self) -> None:
        self._since: dict[str, float] = {}
        self.stuck: set[str] = set()
        """Every patch has been refused for a minute, so none is still on its way."""
        self._lapsing: dict[str, str] = {}
        """The lender of each pod whose release has been given up, until the loan is seen gone."""

    def note_refusal(self, uid: str) -> None:
        if time.monotonic() - self._since.setdefault(uid, time.monotonic()) >= _STUCK_SECONDS:
            self.stuck.add(uid)

    def forget(self, uid: str) -> None:
        self._since.pop(uid, None)
        self.stuck.discard(uid)

    def let_lapse(self, uid: str, *, lender: str) -> None:
        self.forget(uid)
        self._lapsing[uid] = lender

    def is_lapsing(self, uid: str) -> bool:
        return uid in self._lapsing

    def lapsing_from(self, lender: str) -> frozenset[str]:
        return frozenset(uid for uid, name in self._lapsing.items() if name == lender)

    def note_stored(self, lender: str, ledger: Ledger | None) -> None:
        """Once a loan has left the stored ledger, its pod may get a new one."""
        for uid in self.lapsing_from(lender).difference(loan.uid for loan in (ledger.loans if ledger else ())):
            del self._lapsing[uid]
