"""Giving up on reservations whose pods were never stored."""

from collections.abc import Iterable

from gpufence.quota.ledger import Reservation

# The API server gives up on a create after 34 s, but a stalled etcd may still store the pod later.
RESERVATION_SECONDS = 60
READS_APART_SECONDS = 3


class Expiry:
    """Ages are on this process's own clock, from when it first saw each reservation."""

    def __init__(self) -> None:
        self._first_seen: dict[str, float] = {}
        self._absent_at: dict[str, float] = {}
        self.expired: set[str] = set()

    def overdue(self, reservations: Iterable[Reservation], *, now: float) -> list[Reservation]:
        """Given every open reservation, those whose pods should be looked for now."""
        by_uid = {reservation.uid: reservation for reservation in reservations}
        self._first_seen = {uid: self._first_seen.get(uid, now) for uid in by_uid}
        self._absent_at = {uid: at for uid, at in self._absent_at.items() if uid in by_uid}
        self.expired.intersection_update(by_uid)
        return [
            by_uid[uid]
            for uid, first_seen in self._first_seen.items()
            if now - first_seen >= RESERVATION_SECONDS and uid not in self.expired
        ]

    def note_absent(self, reservation: Reservation, *, now: float) -> None:
        if now - self._absent_at.setdefault(reservation.uid, now) >= READS_APART_SECONDS:
            self.expired.add(reservation.uid)
