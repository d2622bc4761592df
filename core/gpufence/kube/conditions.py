"""Status conditions and timestamps, as Kubernetes writes them."""

from collections.abc import Iterable
from datetime import UTC, datetime

from gpufence.kube.objects import Body, Json


def timestamp(moment: datetime | None = None) -> str:
    return (moment or datetime.now(UTC)).astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def lease_timestamp(moment: datetime | None = None) -> str:
    """A Lease takes only microseconds."""
    return (moment or datetime.now(UTC)).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def find_condition(body: Body, kind: str) -> Json:
    """Empty if there is none."""
    conditions: Iterable[Json] = (body.get("status") or {}).get("conditions") or ()
    return next((condition for condition in conditions if condition.get("type") == kind), {})


def condition(body: Body, kind: str, *, status: str, reason: str, message: str) -> Json:
    """The next value of one of an object's conditions. Its transition time moves only with its status."""
    previous = find_condition(body, kind)
    since = previous.get("lastTransitionTime") if previous.get("status") == status else None
    return {
        "type": kind,
        "status": status,
        "reason": reason,
        "message": message,
        "lastTransitionTime": since or timestamp(),
    }


def is_ready(body: Body) -> bool:
    return find_condition(body, "Ready").get("status") == "True"
