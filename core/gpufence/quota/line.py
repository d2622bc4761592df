"""The waiting line: who goes next, and what the others wait for.

The line is never stored. It follows from the gated pods and the ledger, so a new leader, or a command, finds the same
one. It goes by gang replacements, then priority, then the user with the smallest share of the project, then age.
Three things must stay true:

- No idle quota. Whatever fits goes, also past something that does not fit.
- No starvation. Once a pod has been first in its user's line for overtakeFor, its quota is set aside from smaller pods
  of no higher priority. That is not done where it cannot help: against perUser, or against pods that never end.
- No half gang. A gang's head is granted in one piece.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

from gpufence.quota.consumer_index import ConsumerIndex
from gpufence.quota.consumers import Consumer
from gpufence.quota.headroom import Excess, Headroom, InUse, excesses, headroom
from gpufence.quota.lanes import Cause, Lane, Obstacle, lanes_of
from gpufence.quota.ledger import Batch, Ledger, LineSummary, Reservation
from gpufence.quota.policy import Project
from gpufence.quota.usage import NOTHING, Usage, total

# These two keep a ledger small. The next write goes on where one has stopped.
_MAX_OPEN_GRANTS = 500
_MAX_TIMED_USERS = 500
_Rank = tuple[bool, int, float, tuple[float, str]]


class Line:
    """One project's line at one moment. Use it for one of serve, obstacles and in_order."""

    def __init__(self, ledger: Ledger, project: Project, consumers: ConsumerIndex, *, now: float) -> None:
        self._ledger = ledger
        self._project = project
        self._now = now
        self._batch = Batch(ledger, project)
        self._endless = consumers.tally(ledger.namespaces, project).endless
        self._kept_for_vacancies = NOTHING
        self._rooms: dict[str, list[Headroom]] = {}
        self._empty_rooms: dict[str, list[Headroom]] = {}
        granted = {each.uid for each in ledger.reservations}
        self._lanes = list(lanes_of(consumers.waiting, project, ledger.namespaces, granted=granted, now=now))
        self._lanes_by_user: defaultdict[str, list[Lane]] = defaultdict(list)
        for lane in self._lanes:
            if lane.obstacle is None and (found := _excesses(lane, self._empty_rooms_of)):
                lane.obstacle = Obstacle(Cause.TOO_LARGE, found)
            if lane.obstacle is None and lane.pods:
                self._lanes_by_user[lane.user].append(lane)
        self._first_since = dict(ledger.line.first_since)
        self._firsts: dict[str, Lane] = {}
        for user in self._lanes_by_user:
            self._find_first(user)

    def serve(self, *, audit: bool, max_pods: int) -> Ledger:
        """Return the ledger with a grant for each pod that may go now. In Audit they all may."""
        lanes = (lane for lane in self._lanes if audit or lane.obstacle is None)
        for lane in _by_rank(lanes, self._share_of):
            if len(self._batch) - len(self._ledger.missing) >= _MAX_OPEN_GRANTS:
                break
            # Serving only takes room away, so a lane that cannot go now is done with.
            if audit or self._obstacle(lane) is None:
                self._grant(lane)
        return replace(self._batch.result(), line=self._summary(max_pods))

    def obstacles(self) -> Iterator[tuple[Lane, Obstacle]]:
        """Yield each lane that has pods, with what they wait for."""
        for lane in self._lanes:
            if lane.pods:
                yield lane, self._obstacle(lane) or Obstacle(Cause.TURN)

    def in_order(self) -> Iterator[tuple[Consumer, Lane, Obstacle]]:
        """Yield the pods as they would go if none ended and all fitted, and after them those that cannot go yet."""
        obstacles, ahead = dict(self.obstacles()), dict[str, Usage]()

        def share_of(user: str) -> float:
            return self._share_of(user, more=ahead.get(user, NOTHING))

        for lane in _by_rank((lane for lane in obstacles if lane.obstacle is None), share_of):
            pods = lane.pods if lane.gang else lane.head
            yield from ((pod, lane, obstacles[lane]) for pod in pods)
            ahead[lane.user] = ahead.get(lane.user, NOTHING).plus(lane.charge)
            lane.served += len(pods)
        for lane in sorted((lane for lane in obstacles if lane.obstacle), key=lambda lane: lane.age):
            yield from ((pod, lane, obstacles[lane]) for pod in lane.pods)

    def _grant(self, lane: Lane) -> None:
        self._rooms.clear()
        if not lane.pods:
            self._kept_for_vacancies = self._kept_for_vacancies.plus(lane.charge)
            return
        for pod in lane.head:
            charge = pod.shape.basis.charge(self._project)
            self._batch.add(Reservation(pod.uid, pod.namespace, pod.name, charge, pod.shape.user))
            if pod.shape.is_endless:
                self._endless = self._endless.plus(charge)
        lane.served += lane.at_once
        self._find_first(lane.user)

    def _obstacle(self, lane: Lane) -> Obstacle | None:
        if lane.obstacle:
            return lane.obstacle
        if found := _excesses(lane, self._rooms_of):
            return Obstacle(Cause.USER_QUOTA if found[0].room.user else Cause.QUOTA, found)
        if any(self._must_wait_for(first, lane) for first in self._firsts.values()):
            return Obstacle(Cause.TURN)
        return None

    def _must_wait_for(self, first: Lane, lane: Lane) -> bool:
        """Whether a lane that fits would take room that is set aside for the first of some user's line."""
        # A replacement's gang holds quota, which `first` may be waiting for.
        if first is lane or lane.replaces or lane.priority > first.priority or not self._is_overdue(first):
            return False
        if self._is_overdue(lane) and self._seniority(lane) < self._seniority(first):
            return False
        rooms = [room for room in self._rooms_of(lane.user) if not room.user]
        wanted, asked = first.charge, lane.charge
        if all(asked[room.dimension] >= wanted[room.dimension] for room in rooms):
            return False
        return any(
            asked[room.dimension] and asked[room.dimension] + wanted[room.dimension] > room.free for room in rooms
        )

    def _is_overdue(self, lane: Lane) -> bool:
        if self._firsts.get(lane.user) is not lane:
            return False
        if self._now - self._first_since[lane.head[0].uid] < self._project.spec.queue.overtake_for:
            return False
        if any(excess.room.user for excess in _excesses(lane, self._rooms_of)):
            return False
        return not excesses(headroom(self._project, None, InUse(self._endless)), lane.charge)

    def _seniority(self, first: Lane) -> tuple[int, float, tuple[float, str]]:
        return -first.priority, self._first_since[first.head[0].uid], first.age

    def _find_first(self, user: str) -> None:
        if lanes := [lane for lane in self._lanes_by_user[user] if lane.has_next]:
            first = self._firsts[user] = min(lanes, key=lambda lane: _rank(lane, share=0))
            self._first_since.setdefault(first.head[0].uid, self._now)
        else:
            self._firsts.pop(user, None)

    def _share_of(self, user: str, *, more: Usage = NOTHING) -> float:
        """Return the largest fraction that a user holds of any of the project's limits."""
        held = self._batch.held_by(user).plus(more)
        return max(held[dimension] / limit for dimension, limit in self._project.quota.items() if limit)

    def _rooms_of(self, user: str) -> list[Headroom]:
        if user not in self._rooms:
            in_use = self._batch.in_use(user)
            in_use = in_use._replace(project=in_use.project.plus(self._kept_for_vacancies))
            self._rooms[user] = headroom(self._project, user, in_use)
        return self._rooms[user]

    def _empty_rooms_of(self, user: str) -> list[Headroom]:
        if user not in self._empty_rooms:
            self._empty_rooms[user] = headroom(self._project, user, InUse())
        return self._empty_rooms[user]

    def _summary(self, max_pods: int) -> LineSummary:
        not_joined = Obstacle(Cause.OTHER_GATE)
        lanes = [lane for lane in self._lanes if lane.served < len(lane.pods) and lane.obstacle != not_joined]
        counts: Counter[str] = Counter()
        for lane in lanes:
            counts[lane.user] += len(lane.pods) - lane.served
        firsts = sorted(self._firsts.values(), key=self._seniority)[:_MAX_TIMED_USERS]
        return LineSummary(
            pods=counts.total(),
            oldest=min((lane.age[0] for lane in lanes), default=0),
            first_since=tuple((uid, self._first_since[uid]) for uid in (first.head[0].uid for first in firsts)),
            crowding=crowding_users(counts, max_pods),
            promised=NOTHING if self._project.waits else total(map(self._promised_to, lanes)),
        )

    def _promised_to(self, lane: Lane) -> Usage:
        obstacle = self._obstacle(lane)
        if obstacle and obstacle.cause not in (Cause.QUOTA, Cause.TURN):
            return NOTHING
        return lane.charge.times((len(lane.pods) - lane.served) // lane.at_once)


def crowding_users(counts: Counter[str], max_pods: int) -> tuple[str, ...]:
    """Return who may add nothing more. One user's full line must not lock the others out."""
    if not max_pods <= counts.total() < 2 * max_pods:
        return ()
    return tuple(sorted(user for user, count in counts.items() if count >= max_pods / 100))


def is_full(line: LineSummary, user: str, *, max_pods: int) -> bool:
    return line.pods >= 2 * max_pods or user in line.crowding


def _excesses(lane: Lane, rooms_of: Callable[[str], list[Headroom]]) -> list[Excess]:
    if len(lane.charges) == 1:
        return excesses(rooms_of(lane.user), lane.charges[lane.user])
    own = (excesses((room for room in rooms_of(user) if room.user), each) for user, each in lane.charges.items())
    # As nobody's, so that no member's hold is taken for the others.
    return next(filter(None, own), None) or excesses(rooms_of(""), lane.charge)


def _rank(lane: Lane, *, share: float) -> _Rank:
    return not lane.replaces, -lane.priority, share, lane.age


def _by_rank(lanes: Iterator[Lane], share_of: Callable[[str], float]) -> Iterator[Lane]:
    """Yield the lane whose head is next. It comes again only if the caller has served it."""
    heap = [(_rank(lane, share=0), number, lane) for number, lane in enumerate(lanes)]
    heapq.heapify(heap)
    while heap:
        rank, number, lane = heapq.heappop(heap)
        # Shares only grow, so a rank that is out of date is too good, and is noticed here.
        if (current := _rank(lane, share=share_of(lane.user))) > rank:
            heapq.heappush(heap, (current, number, lane))
            continue
        served = lane.served
        yield lane
        if lane.served > served and lane.has_next:
            heapq.heappush(heap, (_rank(lane, share=0), number, lane))
