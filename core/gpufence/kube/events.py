"""Posting an Event on a pod, once."""

import hashlib

from gpufence.kube.client import Api
from gpufence.kube.conditions import timestamp
from gpufence.kube.errors import ApiError
from gpufence.kube.pods import PodReference


async def post_event(
    api: Api, pod: PodReference, *, reason: str, message: str, identity: str, kind: str = "Warning"
) -> None:
    """The Event's name follows from the pod and `identity`, so the API server refuses a repeat, from any replica."""
    digest = hashlib.sha256(f"{pod.uid}/{identity}".encode()).hexdigest()
    now = timestamp()
    event = {
        "metadata": {"name": f"gpufence.{digest[:32]}"},
        "involvedObject": {"apiVersion": "v1", "kind": "Pod", **pod._asdict()},
        "type": kind,
        "reason": reason,
        "message": message,
        "source": {"component": "gpufence"},
        "count": 1,
        "firstTimestamp": now,
        "lastTimestamp": now,
    }
    try:
        await api.request("POST", f"/api/v1/namespaces/{pod.namespace}/events", event)
    except ApiError as error:
        if error.status != 409:
            raise
