"""Giving up on reservations whose pods were never stored."""

from collections.abc import Iterable

from gpufence.quota.ledger import Ledger, Reservation

# The API server gives up on a create after 34 s, but a stalled etcd may still store the pod later.
RESERVATION_SECONDS = 60
READS_APART_SECONDS = 3
# Nearly every pod that is stored at all has been by then.
FIRST_LOOK_SECONDS = 2


class Expiry:
    """Ages are on this process's own clock, from when it first saw each reservation."""

    def __init__(self) -> None:
        self._first_seen: dict[str, float] = {}
        self._absent_at: dict[str, float] = {}
        self._looked_for: set[str] = set()
        self.missing: set[str] = set()
        """Not found at the first look. That ends a provisional reservation."""
        self.expired: set[str] = set()

    def overdue(self, reservations: Iterable[Reservation], *, now: float) -> list[Reservation]:
        """Given every open reservation, those whose pods should be looked for now."""
        by_uid = {reservation.uid: reservation for reservation in reservations}
        self._first_seen = {uid: self._first_seen.get(uid, now) for uid in by_uid}
        self._absent_at = {uid: at for uid, at in self._absent_at.items() if uid in by_uid}
        for uids in (self._looked_for, self.missing, self.expired):
            uids.intersection_update(by_uid)
        return [
            by_uid[uid]
            for uid, first_seen in self._first_seen.items()
            if now - first_seen >= RESERVATION_SECONDS and uid not in self.expired
        ]

    def needs_first_look(self, reservation: Reservation, *, now: float) -> bool:
        """For one that `overdue` has been given."""
        return self.awaits_first_look(reservation) and now - self._first_seen[reservation.uid] >= FIRST_LOOK_SECONDS

    def awaits_first_look(self, reservation: Reservation) -> bool:
        return reservation.uid not in self._looked_for

    def note_first_look(self, reservation: Reservation, *, is_absent: bool) -> None:
        self._looked_for.add(reservation.uid)
        if is_absent:
            self.missing.add(reservation.uid)

    def has_news_for(self, ledger: Ledger) -> bool:
        uids = {each.uid for each in ledger.all_reservations}
        return not uids.isdisjoint(self.expired) or not (uids - ledger.missing).isdisjoint(self.missing)

    def note_absent(self, reservation: Reservation, *, now: float) -> None:
        if now - self._absent_at.setdefault(reservation.uid, now) >= READS_APART_SECONDS:
            self.expired.add(reservation.uid)
