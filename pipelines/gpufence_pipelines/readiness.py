"""How long pods have been ready, on the API server's clock."""

from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

from gpufence.kube.conditions import find_condition, is_ready
from gpufence.kube.objects import Pod


class _Seen(NamedTuple):
    ready_stamp: str | None
    at: float
    """When the pod became ready. Without a stamp, when it was last seen not to be."""


class Readiness:
    """A pod's own record lets a warm-up outlast a restart of the controller. But the node's clock wrote it, so it is
    read once, and held between what is certain: the pod's creation or our last look, and now."""

    def __init__(self) -> None:
        self._seen: dict[str, dict[str, _Seen]] = {}

    def seconds_ready(self, workload: str, pods: Iterable[Pod], *, now: float) -> list[float]:
        """For each of a workload's ready pods, the longest first."""
        before = self._seen.pop(workload, {})
        staying = (pod for pod in pods if "deletionTimestamp" not in pod["metadata"])
        seen = {pod["metadata"]["uid"]: _look(pod, before.get(pod["metadata"]["uid"]), now) for pod in staying}
        if seen:
            self._seen[workload] = seen
        return sorted((now - each.at for each in seen.values() if each.ready_stamp), reverse=True)


def _look(pod: Pod, before: _Seen | None, now: float) -> _Seen:
    if not is_ready(pod):
        return _Seen(None, now)
    stamp = find_condition(pod, "Ready")["lastTransitionTime"]
    if before and before.ready_stamp == stamp:
        return before
    earliest = before.at if before else datetime.fromisoformat(pod["metadata"]["creationTimestamp"]).timestamp()
    # The stamp is rounded down to a second.
    return _Seen(stamp, min(now, max(earliest, datetime.fromisoformat(stamp).timestamp() + 1)))
