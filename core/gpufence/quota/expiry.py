"""Giving up on reservations whose pods were never stored."""

from collections.abc import Iterable, Mapping

from gpufence.quota.ledger import Ledger, Reservation
from gpufence.quota.pace import Pace

# The API server gives up on a create after 34 s, but a stalled etcd may still store the pod later.
RESERVATION_SECONDS = 60
READS_APART_SECONDS = 3
# Nearly every pod that is stored at all has been by then, unless the API server is struggling.
FIRST_LOOK_SECONDS = 2
_LATEST_FIRST_LOOK_SECONDS = 34
_SLOW_POD_SECONDS = 0.5


class Expiry:
    """Ages are on this process's own clock, from when it first saw each reservation."""

    def __init__(self, pace: Pace) -> None:
        self._pace = pace
        self._slow: dict[str, str] = {}
        """The namespace of each reservation that has been open for a while, by its UID."""
        self._slow_pod_at: dict[str, float] = {}
        """By namespace: when a pod last turned up that had been slow to. More may be queued behind it."""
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
        self._note_slow_pods(by_uid, now=now)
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
        if not self.awaits_first_look(reservation):
            return False
        age = now - self._first_seen[reservation.uid]
        if reservation.namespace in self._slow_pod_at:
            return age >= _LATEST_FIRST_LOOK_SECONDS
        return age >= self._pace.stretched(FIRST_LOOK_SECONDS, at_most=_LATEST_FIRST_LOOK_SECONDS, now=now)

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

    def _note_slow_pods(self, still_open: Mapping[str, Reservation], *, now: float) -> None:
        for uid, namespace in self._slow.items():
            if uid not in still_open and uid not in self.missing:
                self._slow_pod_at[namespace] = now
        self._slow_pod_at = {name: at for name, at in self._slow_pod_at.items() if now - at < FIRST_LOOK_SECONDS}
        self._slow = {
            uid: each.namespace for uid, each in still_open.items() if now - self._first_seen[uid] >= _SLOW_POD_SECONDS
        }
