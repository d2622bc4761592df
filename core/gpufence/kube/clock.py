"""The API server's time.

A deadline that the API server has set, or that passes from one replica to another, must not depend on two machines'
clocks agreeing, nor move when ours is stepped. So such times are all on this one clock.
"""

import time
from email.utils import parsedate_to_datetime
from functools import lru_cache

# A Date header has whole seconds, and takes a moment to arrive.
_TOLERANCE_SECONDS = 2


class ServerClock:
    """Our monotonic clock, set by the Date header of the API server's answers."""

    def __init__(self) -> None:
        self._offset = time.time() - time.monotonic()

    def now(self) -> float:
        """In seconds since the epoch."""
        return time.monotonic() + self._offset

    def observe(self, date_header: str) -> None:
        if abs(error := _seconds_of(date_header) + 0.5 - self.now()) > _TOLERANCE_SECONDS:
            self._offset += error


@lru_cache(maxsize=1)
def _seconds_of(date_header: str) -> float:
    return parsedate_to_datetime(date_header).timestamp()
