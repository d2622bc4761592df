"""The accountant's view of the GPU pods: a small record each, tallied so that a sum never walks the pods."""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from gpufence.admission.fleet import KnownNode
from gpufence.admission.users import bounded_name
from gpufence.api import names
from gpufence.api.names import Json
from gpufence.kube.pods import grace_end_of, has_ended, is_stuck
from gpufence.quota.holdings import Holding, holding_of
from gpufence.quota.holds import Change
from gpufence.quota.ledger import Reservation
from gpufence.quota.policy import Project
from gpufence.quota.usage import NOTHING, Usage
from gpufence.requests.pods import annotations_of, read_request
from gpufence.settings import Settings

_TOMBSTONE_SECONDS = 120


class Shape(NamedTuple):
    """What a pod is charged, and to whom. Most pods share theirs with many others."""

    holding: Holding
    user: str


class PodRecord(NamedTuple):
    uid: str
    namespace: str
    name: str
    shape: Shape
    ended: bool
    node: str
    grace_end: float | None

    def as_of(self, now: float, *, node: KnownNode | None, node_ready: bool) -> "PodRecord":
        """The record as it is counted, given the time and the pod's node."""
        shape = _shared(self.shape._replace(holding=self.shape.holding.on_node(node)))
        ended = self.ended or is_stuck(self.grace_end, node_ready=node_ready, now=now)
        return self if (shape, ended) == (self.shape, self.ended) else self._replace(shape=shape, ended=ended)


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
    if metadata["namespace"] in settings.exempt or not (request := read_request(pod, settings)).containers:
        return None
    user = bounded_name(annotations_of(pod).get(names.USER_ANNOTATION, ""))
    return PodRecord(
        uid=metadata["uid"],
        namespace=sys.intern(metadata["namespace"]),
        name=metadata["name"],
        shape=_shared(Shape(holding_of(pod, request), user)),
        ended=has_ended(pod),
        node=sys.intern(pod["spec"].get("nodeName", "")),
        grace_end=grace_end_of(pod),
    )


class ConsumerIndex:
    def __init__(self) -> None:
        self._pods: dict[tuple[str, str], PodRecord] = {}
        self._live: defaultdict[str, Counter[Shape]] = defaultdict(Counter)
        self._gone_at: dict[str, float] = {}
        self._events: defaultdict[str, list[_Event]] = defaultdict(list)

    def pod(self, namespace: str, name: str) -> PodRecord | None:
        return self._pods.get((namespace, name))

    def observe(self, old: PodRecord | None, new: PodRecord | None, *, now: float, version: int = 0) -> None:
        """Without a version, as in a first list, the pod is counted but its beginning or end is no news."""
        live = [pod for pod in (old, new) if pod and not pod.ended]
        if version and not (len(live) == 2 and live[0].uid == live[1].uid):
            for pod in live:
                latest = new if new and new.uid == pod.uid else pod
                # One that never got a node has run nothing, so its end leaves no hold.
                if pod is new or latest.node:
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

    def changes(self, namespaces: Iterable[str], project: Project, *, after: int) -> list[Change]:
        """The beginnings and ends since a resourceVersion, in order."""
        events = [event for name in namespaces for event in self._events.get(name, ()) if event.version > after]
        events.sort(key=lambda event: (event.version, not event.ended))
        return [
            Change(event.shape.user, event.shape.holding.charge(project), event.at if event.ended else None)
            for event in events
        ]

    def has_seen(self, reservation: Reservation) -> bool:
        pod = self._pods.get((reservation.namespace, reservation.name))
        return (pod is not None and pod.uid == reservation.uid) or reservation.uid in self._gone_at

    def with_namesake(self, reservation: Reservation, project: Project) -> Reservation:
        pod = self._pods.get((reservation.namespace, reservation.name))
        if pod is None or pod.ended:
            return reservation._replace(overlap=NOTHING, overlap_user="")
        return reservation._replace(overlap=pod.shape.holding.charge(project), overlap_user=pod.shape.user)

    def tally(self, namespaces: Iterable[str], project: Project) -> Tally:
        used, uncapped, users = NOTHING, 0, dict[str, Usage]()
        for namespace in filter(self._live.__contains__, namespaces):
            for shape, pods in self._live[namespace].items():
                charge = shape.holding.charge(project).times(pods)
                used = used.plus(charge)
                users[shape.user] = users.get(shape.user, NOTHING).plus(charge)
                uncapped += pods if shape.holding.is_uncapped(project) else 0
        return Tally(used, uncapped, users)

    def _uncount(self, pod: PodRecord) -> None:
        shapes = self._live[pod.namespace]
        shapes[pod.shape] -= 1
        if not shapes[pod.shape]:
            del shapes[pod.shape]
        if not shapes:
            del self._live[pod.namespace]
