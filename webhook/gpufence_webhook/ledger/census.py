"""The accountant's view of the GPU pods: a small record each, tallied so that a sum never walks the pods."""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import NamedTuple

from gpufence import names
from gpufence.admission.asks import PodAsk, annotations_of, read_ask
from gpufence.admission.grants import stored_charge, was_mutated
from gpufence.kube.pods import has_ended
from gpufence.names import Json
from gpufence.policy import Limits
from gpufence.settings import Settings
from gpufence.usage import NOTHING, Usage
from gpufence_webhook.ledger.holds import Change
from gpufence_webhook.ledger.state import Reservation

LimitsOf = Callable[[str], Limits]

_TOMBSTONE_SECONDS = 120


class Shape(NamedTuple):
    """All that a pod's charge depends on. Most pods share theirs with many others."""

    ask: PodAsk
    mutated: bool
    user: str

    def charge(self, limits: Limits) -> Usage:
        return stored_charge(self.ask, limits, mutated=self.mutated)


class PodRecord(NamedTuple):
    uid: str
    namespace: str
    name: str
    shape: Shape
    ended: bool


class Tally(NamedTuple):
    used: Usage
    uncapped_pods: int
    users: dict[str, Usage]


class _Event(NamedTuple):
    version: int
    at: float
    shape: Shape
    ended: bool


@lru_cache(maxsize=4096)
def _shared(shape: Shape) -> Shape:
    return shape


def pod_record(pod: Json, settings: Settings) -> PodRecord | None:
    metadata = pod["metadata"]
    if metadata["namespace"] in settings.exempt or not (ask := read_ask(pod, settings)).containers:
        return None
    user = annotations_of(pod).get(names.USER_ANNOTATION, "")
    return PodRecord(
        uid=metadata["uid"],
        namespace=sys.intern(metadata["namespace"]),
        name=metadata["name"],
        shape=_shared(Shape(ask._replace(problems=()), was_mutated(pod, ask), user)),
        ended=has_ended(pod),
    )


class Census:
    def __init__(self) -> None:
        self._pods: dict[tuple[str, str], PodRecord] = {}
        self._live: defaultdict[str, Counter[Shape]] = defaultdict(Counter)
        self._gone_at: dict[str, float] = {}
        self._events: defaultdict[str, list[_Event]] = defaultdict(list)

    def observe(self, old: PodRecord | None, new: PodRecord | None, *, now: float, version: int = 0) -> None:
        """Without a version, as in a first list, the pod is counted but its beginning or end is no news."""
        live = [pod for pod in (old, new) if pod and not pod.ended]
        if version and not (len(live) == 2 and live[0].uid == live[1].uid):
            for pod in live:
                self._events[pod.namespace].append(_Event(version, now, pod.shape, ended=pod is old))
        if old is not None:
            del self._pods[old.namespace, old.name]
            if not old.ended:
                self._uncount(old)
            # A pod can come and go before we hear of its reservation.
            if new is None or new.uid != old.uid:
                self._gone_at[old.uid] = now
        if new is not None:
            self._pods[new.namespace, new.name] = new
            if not new.ended:
                self._live[new.namespace][new.shape] += 1

    def forget_old(self, *, now: float) -> None:
        self._gone_at = {uid: at for uid, at in self._gone_at.items() if now - at < _TOMBSTONE_SECONDS}
        for events in self._events.values():
            events[:] = (event for event in events if now - event.at < _TOMBSTONE_SECONDS)

    def changes(self, namespaces: Iterable[str], limits_of: LimitsOf, *, after: int) -> list[Change]:
        """The beginnings and ends since a resourceVersion, in order."""
        events = [(event, name) for name in namespaces for event in self._events.get(name, ()) if event.version > after]
        events.sort(key=lambda pair: (pair[0].version, not pair[0].ended))
        return [
            Change(event.shape.user, event.shape.charge(limits_of(name)), event.at if event.ended else None)
            for event, name in events
        ]

    def has_seen(self, reservation: Reservation) -> bool:
        pod = self._pods.get((reservation.namespace, reservation.name))
        return (pod is not None and pod.uid == reservation.uid) or reservation.uid in self._gone_at

    def with_namesake(self, reservation: Reservation, limits_of: LimitsOf) -> Reservation:
        pod = self._pods.get((reservation.namespace, reservation.name))
        if pod is None or pod.ended:
            return reservation._replace(overlap=NOTHING, overlap_user="")
        return reservation._replace(overlap=pod.shape.charge(limits_of(pod.namespace)), overlap_user=pod.shape.user)

    def tally(self, namespaces: Iterable[str], limits_of: LimitsOf) -> Tally:
        used, uncapped, users = NOTHING, 0, dict[str, Usage]()
        for namespace in filter(self._live.__contains__, namespaces):
            limits = limits_of(namespace)
            for shape, pods in self._live[namespace].items():
                charge = shape.charge(limits).times(pods)
                used = used.plus(charge)
                users[shape.user] = users.get(shape.user, NOTHING).plus(charge)
                uncapped += 0 if shape.mutated else pods
        return Tally(used, uncapped, users)

    def _uncount(self, pod: PodRecord) -> None:
        shapes = self._live[pod.namespace]
        shapes[pod.shape] -= 1
        if not shapes[pod.shape]:
            del shapes[pod.shape]
        if not shapes:
            del self._live[pod.namespace]
