"""The pods whose eviction has just been refused, and that preemption leaves out for a while."""

import math
import time

from cachetools import TLRUCache, TTLCache

FIRST_SECONDS = 10
# Once it has been refused for this long, a pod is tried only this often, so that a blocked lender costs few calls.
_LATER_SECONDS = 60


def protected_pods() -> TLRUCache[str, str]:
    """Why each pod's eviction was refused, by its UID."""
    refused_since: TTLCache[str, float] = TTLCache(math.inf, 2 * _LATER_SECONDS, timer=time.monotonic)

    def expires_at(uid: str, _why: str, now: float) -> float:
        since = refused_since[uid] = refused_since.get(uid, now)
        return now + (FIRST_SECONDS if now - since < _LATER_SECONDS else _LATER_SECONDS)

    return TLRUCache(math.inf, expires_at, timer=time.monotonic)
