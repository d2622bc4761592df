"""Which pods are live: all until they are Succeeded, Failed, gone, or stuck Terminating."""

from datetime import datetime
from typing import NamedTuple

from gpufence.kube.objects import Pod

LIVE_PODS = {"fieldSelector": "status.phase!=Succeeded,status.phase!=Failed"}
# A kubelet kills a pod when its grace period ends, and needs a moment to report that.
_KUBELET_SECONDS = 30


class PodReference(NamedTuple):
    """One pod, and no later one of the same name."""

    namespace: str
    name: str
    uid: str

    @property
    def path(self) -> str:
        return f"/api/v1/namespaces/{self.namespace}/pods/{self.name}"


def has_ended(pod: Pod) -> bool:
    return (pod.get("status") or {}).get("phase") in ("Succeeded", "Failed")


def grace_end_of(pod: Pod) -> float | None:
    """When a deleted pod's grace period ends, in seconds since the epoch."""
    deadline = pod["metadata"].get("deletionTimestamp")
    # The API server rounds it down to a second.
    return datetime.fromisoformat(deadline).timestamp() + 1 if deadline else None


def stuck_at(grace_end: float, *, node_ready: bool) -> float:
    """Return when a deleted pod has outstayed its grace period. No kubelet may ever say that it has ended."""
    return grace_end + _KUBELET_SECONDS if node_ready else grace_end


def is_stuck(grace_end: float | None, *, node_ready: bool, now: float) -> bool:
    return grace_end is not None and now >= stuck_at(grace_end, node_ready=node_ready)
