"""Posting an Event, once."""

import hashlib

from gpufence.kube.client import Api
from gpufence.kube.conditions import timestamp
from gpufence.kube.errors import ApiError
from gpufence.kube.objects import Json
from gpufence.kube.pods import PodReference


async def post_event(
    api: Api, pod: PodReference, *, reason: str, message: str, identity: str, kind: str = "Warning"
) -> None:
    """The Event's name follows from the pod and `identity`, so the API server refuses a repeat, from any replica."""
    digest = hashlib.sha256(f"{pod.uid}/{identity}".encode()).hexdigest()
    about = {"apiVersion": "v1", "kind": "Pod", **pod._asdict()}
    await create_event(api, about, name=f"gpufence.{digest[:32]}", reason=reason, message=message, kind=kind)


async def create_event(api: Api, about: Json, *, name: str, reason: str, message: str, kind: str) -> bool:
    """False if there is one of that name already."""
    now = timestamp()
    event = {
        "metadata": {"name": name},
        "involvedObject": about,
        "type": kind,
        "reason": reason,
        "message": message,
        "source": {"component": "gpufence"},
        "count": 1,
        "firstTimestamp": now,
        "lastTimestamp": now,
    }
    try:
        await api.request("POST", f"/api/v1/namespaces/{about['namespace']}/events", event)
    except ApiError as error:
        if error.status != 409:
            raise
        return False
    return True
