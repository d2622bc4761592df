"""How slow the API server has been lately. Two short waits assume that it is quick, and must stretch when it is not."""

import math

_MEMORY_SECONDS = 5
# A pod, or the news of its end, is a few requests away, and each may be slower than any that we have seen.
_REQUESTS_AWAY = 10


class Pace:
    """The slowest of a replica's recent requests. All times are monotonic."""

    def __init__(self) -> None:
        self._slowest = 0.0
        self._seen_at = -math.inf

    def note_request(self, *, began: float, now: float) -> None:
        if now - began >= self._slowest_as_of(now):
            self._slowest, self._seen_at = now - began, now

    def stretched(self, seconds: float, *, at_most: float, now: float) -> float:
        return min(max(seconds, _REQUESTS_AWAY * self._slowest_as_of(now)), at_most)

    def _slowest_as_of(self, now: float) -> float:
        return self._slowest if now - self._seen_at < _MEMORY_SECONDS else 0
