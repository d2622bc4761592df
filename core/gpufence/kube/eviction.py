"""Evicting pods: only the pod that was meant, only while leading, and only so many a minute."""

import time
from collections import deque
from collections.abc import Callable

from gpufence.kube.client import Api
from gpufence.kube.pods import PodReference

_MINUTE = 60


class Evictor:
    """One for each term of the Lease, shared by all that ends running work, so that they have one limit."""

    def __init__(self, api: Api, *, per_minute: int, leads: Callable[[], bool]) -> None:
        self._api = api
        self._per_minute = per_minute
        self._leads = leads
        self._evicted_at: deque[float] = deque()

    def may_evict(self) -> bool:
        while self._evicted_at and time.monotonic() - self._evicted_at[0] > _MINUTE:
            self._evicted_at.popleft()
        return len(self._evicted_at) < self._per_minute and self._leads()

    async def evict(self, pod: PodReference) -> None:
        await evict(self._api, pod)
        self._evicted_at.append(time.monotonic())


async def evict(api: Api, pod: PodReference, *, resource_version: str | None = None, dry_run: bool = False) -> None:
    """Without the limit. Raises an ApiError, of status 429 if a disruption budget forbids it for now."""
    eviction = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": pod.name, "namespace": pod.namespace},
        # A later pod may have the same name.
        "deleteOptions": {"preconditions": {"uid": pod.uid, "resourceVersion": resource_version}},
    }
    await api.request("POST", f"{pod.path}/eviction", eviction, params={"dryRun": "All"} if dry_run else None)
