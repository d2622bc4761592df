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
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice

from gpufence.quota.consumer_index import ConsumerIndex
from gpufence.quota.consumers import Consumer
from gpufence.quota.headroom import Excess, Headroom, InUse, excesses, headroom
from gpufence.quota.lanes import Cause, Lane, LaneSorter, Obstacle
from gpufence.quota.ledger import Batch, Ledger, LineSummary, Reservation
from gpufence.quota.policy import Project
from gpufence.quota.usage import NOTHING, Usage, total

# These two keep a ledger small. The next write goes on where one has stopped.
_MAX_OPEN_GRANTS = 500
_MAX_CLOCKS = 500
_MAX_SET_ASIDE = 8
# A pod keeps its clock while a more urgent one of its user's is first.
_CLOCKS_PER_USER = 3
_Rank = tuple[bool, int, tuple[float, str]]
_Heap = list[tuple[_Rank, int, Lane]]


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
        self._lanes = list(LaneSorter(consumers, project, granted=granted).lanes(ledger.namespaces, now=now))
        for lane in self._lanes:
            if lane.obstacle is None and (found := _excesses(lane, self._empty_rooms_of)):
                lane.obstacle = Obstacle(Cause.TOO_LARGE, found)
        eligible, since = (
            [lane for lane in self._lanes if lane.obstacle is None and lane.pods],
            dict(ledger.line.first_since),
        )
        self._user_lines = _heaps_by_user(eligible)
        self._clocks: defaultdict[str, dict[Lane, float]] = defaultdict(dict)
        """By user: the lanes whose head has been first in that user's line, and since when."""
        for lane in eligible:
            if lane.pods[0].uid in since:
                self._clocks[lane.user][lane] = since[lane.pods[0].uid]
        self._overdue: dict[Lane, tuple[int, float, tuple[float, str]]] = {}
        """Those whose clock has run out, each with its seniority."""
        self._senior: list[Lane] | None = None
        for user in self._user_lines:
            self._update_clocks(user)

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
            # With all its shared claims: whatever pays for one now may end before this pod is counted.
            reserved = charge.plus(total(claim.charge for claim in pod.shape.shared_claims))
            self._batch.add(Reservation(pod.uid, pod.namespace, pod.name, reserved, pod.shape.user))
            if pod.shape.is_endless:
                self._endless = self._endless.plus(charge)
        lane.served += lane.at_once
        self._clocks[lane.user].pop(lane, None)
        self._overdue.pop(lane, None)
        self._update_clocks(lane.user)

    def _obstacle(self, lane: Lane) -> Obstacle | None:
        if lane.obstacle:
            return lane.obstacle
        if found := _excesses(lane, self._rooms_of):
            return Obstacle(Cause.USER_QUOTA if found[0].room.user else Cause.QUOTA, found)
        if any(self._must_wait_for(first, lane) for first in self._most_senior()):
            return Obstacle(Cause.TURN)
        return None

    def _must_wait_for(self, first: Lane, lane: Lane) -> bool:
        """Whether a lane that fits would take room that is set aside for an overdue one."""
        # A replacement's gang holds quota, which `first` may be waiting for.
        if first is lane or lane.replaces or lane.priority > first.priority:
            return False
        if lane in self._overdue and self._overdue[lane] < self._overdue[first]:
            return False
        rooms = [room for room in self._rooms_of(lane.user) if not room.user]
        wanted, asked = first.charge, lane.charge
        if all(asked[room.dimension] >= wanted[room.dimension] for room in rooms):
            return False
        return any(
            asked[room.dimension] and asked[room.dimension] + wanted[room.dimension] > room.free for room in rooms
        )

    def _most_senior(self) -> list[Lane]:
        """Return the overdue lanes that quota is set aside for. The others' turn comes when these have gone."""
        if self._senior is None:
            beside_endless = headroom(self._project, None, InUse(self._endless))
            in_order = sorted(self._overdue, key=self._overdue.__getitem__)
            can_be_helped = (lane for lane in in_order if not excesses(beside_endless, lane.charge))
            self._senior = list(islice(can_be_helped, _MAX_SET_ASIDE))
        return self._senior

    def _update_clocks(self, user: str) -> None:
        clocks = self._clocks[user]
        if (first := _first_in(self._user_lines.get(user, []))) and len(clocks) < _CLOCKS_PER_USER:
            clocks.setdefault(first, self._now)
        for lane, since in clocks.items():
            self._overdue.pop(lane, None)
            has_waited = self._now - since >= self._project.spec.queue.overtake_for
            if has_waited and not any(excess.room.user for excess in _excesses(lane, self._rooms_of)):
                self._overdue[lane] = -lane.priority, since, lane.age
        self._senior = None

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
        clocks = ((since, lane.head[0].uid) for each in self._clocks.values() for lane, since in each.items())
        return LineSummary(
            pods=counts.total(),
            oldest=min((lane.age[0] for lane in lanes), default=0),
            first_since=tuple((uid, since) for since, uid in heapq.nsmallest(_MAX_CLOCKS, clocks)),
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
    if lane.by_user is None:
        return excesses(rooms_of(lane.user), lane.charge)
    own = (excesses((room for room in rooms_of(user) if room.user), each) for user, each in lane.by_user.items())
    # As nobody's, so that no member's hold is taken for the others.
    return next(filter(None, own), None) or excesses(rooms_of(""), lane.charge)


def _rank(lane: Lane) -> _Rank:
    """Within one user's line."""
    return not lane.replaces, -lane.priority, lane.age


def _heaps_by_user(lanes: Iterable[Lane]) -> dict[str, _Heap]:
    heaps: dict[str, _Heap] = {}
    for number, lane in enumerate(lanes):
        heaps.setdefault(lane.user, []).append((_rank(lane), number, lane))
    for heap in heaps.values():
        heapq.heapify(heap)
    return heaps


def _first_in(heap: _Heap) -> Lane | None:
    """Serving a lane only makes its head younger, so an entry that is out of date comes up in time to be mended."""
    while heap:
        rank, number, lane = heap[0]
        if lane.served and not lane.has_next:
            heapq.heappop(heap)
        elif lane.served and (current := _rank(lane)) != rank:
            heapq.heapreplace(heap, (current, number, lane))
        else:
            return lane
    return None


def _by_rank(lanes: Iterable[Lane], share_of: Callable[[str], float]) -> Iterator[Lane]:
    """Yield the lane whose head is next. It comes again only if the caller has served it."""

    def entry(user: str) -> tuple[bool, int, float, tuple[float, str], str]:
        is_ordinary, priority, age = heaps[user][0][0]
        return is_ordinary, priority, share_of(user), age, user

    heaps = _heaps_by_user(lanes)
    users = sorted(map(entry, heaps))
    while users:
        heap = heaps[user := heapq.heappop(users)[-1]]
        lane = heap[0][2]
        served = lane.served
        yield lane
        if lane.served == served:
            heapq.heappop(heap)
        if _first_in(heap):
            heapq.heappush(users, entry(user))
