"""Where a gang stands, from its members alone."""

from collections.abc import Collection, Container
from typing import NamedTuple

from gpufence.quota.consumers import Consumer, Gang

FINDING = "GangNotStarted"


class Muster(NamedTuple):
    """A gang's members, sorted by what they count for."""

    gang: Gang
    """With the largest size that any of those below states."""
    running: list[Consumer]
    """They have quota, and are not on their way out."""
    succeeded: int
    waiting: list[Consumer]

    @property
    def lacking(self) -> int:
        """How many more must be released together."""
        return max(0, self.gang.size - len(self.running) - self.succeeded)

    @property
    def has_started(self) -> bool:
        """Whether some run that were released as a gang of this very size."""
        return any(
            pod.membership and pod.membership.gang == self.gang and (pod.is_waiting or pod.released_at)
            for pod in self.running
        )

    def start_deadline(self, timeout_seconds: int) -> float | None:
        """Return when it is late, if it has been released and too few of its members have a node."""
        unscheduled = [pod for pod in self.running if not pod.node]
        if not timeout_seconds or len(self.running) - len(unscheduled) + self.succeeded >= self.gang.size:
            return None
        released = (pod.released_at for pod in unscheduled)
        return min((at + timeout_seconds for at in released if at), default=None)


def muster(members: Collection[Consumer], *, granted: Container[str] = ()) -> Muster:
    """`granted` has the UIDs of the pods that are still gated, but have been given quota."""
    gangs, running, succeeded, waiting = [], [], 0, []
    for pod in members:
        if pod.membership is None:
            continue
        if pod.membership.has_succeeded:
            succeeded += 1
        elif pod.is_waiting and pod.uid not in granted:
            waiting.append(pod)
        elif pod.is_waiting or (pod.is_charged and not pod.is_leaving):
            running.append(pod)
        else:
            continue
        gangs.append(pod.membership.gang)
    return Muster(max(gangs, default=Gang("", 0)), running, succeeded, waiting)
