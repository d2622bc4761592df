"""How many pods a built-in workload has at a time: at rest, and during a rollout."""

import math
import re
from collections.abc import Callable

from gpufence.kube.objects import Json


def pods_at_once(workload: Json) -> int:
    spec = workload.get("spec") or {}
    match workload["kind"]:
        case "DaemonSet":
            return int((workload.get("status") or {}).get("desiredNumberScheduled") or 1)
        case "Job" | "CronJob":
            # A suspended Job is waiting for a queue, such as Kueue, to find it room.
            if spec.get("suspend"):
                return 0
            job = (spec.get("jobTemplate") or {}).get("spec") or spec
            parallelism = _or_one(job.get("parallelism"))
            return min(parallelism, int(job.get("completions") or parallelism))
        case _:
            return _or_one(spec.get("replicas"))


def _or_one(count: int | None) -> int:
    return 1 if count is None else int(count)


def pods_once_resumed(workload: Json) -> int:
    return pods_at_once({**workload, "spec": {**workload["spec"], "suspend": False}})


def _is_rolling(workload: Json) -> bool:
    return bool(_strategy_of(workload).get("type", "RollingUpdate") == "RollingUpdate")


def surge_of(workload: Json, replicas: int) -> int:
    default = "25%" if workload["kind"] == "Deployment" else "0"
    return _rollout_count(workload, "maxSurge", default, replicas, math.ceil)


def unavailable_of(workload: Json, replicas: int) -> int:
    """Return how many pods a rollout may end before their successors are ready."""
    if workload["kind"] == "Deployment":
        return _rollout_count(workload, "maxUnavailable", "25%", replicas, math.floor)
    return _rollout_count(workload, "maxUnavailable", "1", replicas, math.ceil)


def _strategy_of(workload: Json) -> Json:
    spec = workload.get("spec") or {}
    return spec.get("strategy") or spec.get("updateStrategy") or {}


def _rollout_count(workload: Json, field: str, default: str, replicas: int, round_off: Callable[[float], int]) -> int:
    if not replicas or not _is_rolling(workload):
        return 0
    value = (_strategy_of(workload).get("rollingUpdate") or {}).get(field)
    # A mutating webhook sees values that validation goes on to refuse.
    if not (match := re.fullmatch("([0-9]{1,10})(%?)", default if value is None else str(value))):
        return 0
    return round_off(replicas * int(match[1]) / 100) if match[2] else int(match[1])
