"""The order of a line: gang replacements, then priority, then the user with the smallest share, then age."""

import heapq
from collections.abc import Callable, Iterable, Iterator

from gpufence.quota.lanes import Lane

_Rank = tuple[bool, int, tuple[float, str]]


Heap = list[tuple[_Rank, int, Lane]]


def _rank(lane: Lane) -> _Rank:
    """Within one user's line."""
    return not lane.replaces, -lane.priority, lane.age


def heaps_by_user(lanes: Iterable[Lane]) -> dict[str, Heap]:
    heaps: dict[str, Heap] = {}
    for number, lane in enumerate(lanes):
        heaps.setdefault(lane.user, []).append((_rank(lane), number, lane))
    for heap in heaps.values():
        heapq.heapify(heap)
    return heaps


def first_in(heap: Heap) -> Lane | None:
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


def by_rank(lanes: Iterable[Lane], share_of: Callable[[str], float]) -> Iterator[Lane]:
    """Yield the lane whose head is next. It comes again only if the caller has served it."""

    def entry(user: str) -> tuple[bool, int, float, tuple[float, str], str]:
        is_ordinary, priority, age = heaps[user][0][0]
        return is_ordinary, priority, share_of(user), age, user

    heaps = heaps_by_user(lanes)
    users = sorted(map(entry, heaps))
    while users:
        heap = heaps[user := heapq.heappop(users)[-1]]
        lane = heap[0][2]
        served = lane.served
        yield lane
        if lane.served == served:
            heapq.heappop(heap)
        if first_in(heap):
            heapq.heappush(users, entry(user))
