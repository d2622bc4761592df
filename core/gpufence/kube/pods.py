"""Which pods are live: all until they are Succeeded, Failed or gone."""

from gpufence.names import Json

LIVE_PODS = {"fieldSelector": "status.phase!=Succeeded,status.phase!=Failed"}


def has_ended(pod: Json) -> bool:
    return (pod.get("status") or {}).get("phase") in ("Succeeded", "Failed")
