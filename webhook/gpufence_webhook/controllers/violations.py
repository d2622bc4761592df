"""From a node's evidence to what is said and done about a pod. Pure."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gpufence.admission.decision import Context
from gpufence.inventory import Inventory
from gpufence.kube.objects import Json, containers_of
from gpufence.kube.pods import has_ended
from gpufence.quantities import MIB, format_duration, format_mib
from gpufence.text import quoted

FRESH_SECONDS = 120


class Evidence(NamedTuple):
    kind: str
    pod_uid: str
    container: str
    gpu_uuid: str
    used_mib: int = 0
    granted_mib: int = 0
    idle_seconds: float = 0


class BoundPod(NamedTuple):
    uid: str
    namespace: str
    name: str
    containers: frozenset[str]
    has_controller: bool


class Violation(NamedTuple):
    """Its fields identify it, so that it is reported once, and again if a report becomes a threat of eviction."""

    pod: BoundPod
    container: str
    kind: str
    project: str
    evicts: bool


@dataclass(kw_only=True)
class Case:
    """A charge whose Event has been posted."""

    warned_at: float
    retry_at: float = 0

    def is_ripe(self, *, heard_at: float, now: float, grace_seconds: float) -> bool:
        """True only on fresh evidence that arrived after the grace period. All times are monotonic."""
        return heard_at >= self.warned_at + grace_seconds and now - heard_at <= FRESH_SECONDS and now >= self.retry_at


def evidence_in(inventory: Inventory) -> Iterator[Evidence]:
    for each in inventory.findings or ():
        used, granted = (-(-(amount or 0) // MIB) for amount in (each.used_bytes, each.granted_bytes))
        yield Evidence(each.kind, each.pod_uid, each.container, each.gpu_uuid, used, granted)
    for gpu in inventory.gpus:
        for container in gpu.containers:
            if container.idle_since is not None:
                seconds = (inventory.observed_at - container.idle_since).total_seconds()
                yield Evidence("Idle", container.pod_uid, container.name, gpu.uuid, idle_seconds=seconds)


def bound_pod(pod: Json) -> BoundPod | None:
    """None for one that is ending anyway."""
    metadata = pod["metadata"]
    if "deletionTimestamp" in metadata or has_ended(pod):
        return None
    containers = [*(each for _, _, each in containers_of(pod)), *pod["spec"].get("ephemeralContainers", ())]
    # A static pod names its Node as its controller, and would only come back in the same place.
    controlled = any(each.get("controller") and each["kind"] != "Node" for each in metadata.get("ownerReferences", ()))
    names = frozenset(each["name"] for each in containers)
    return BoundPod(metadata["uid"], metadata["namespace"], metadata["name"], names, controlled)


def violation_for(evidence: Evidence, pod: BoundPod, context: Context) -> Violation | None:
    if pod.namespace in context.settings.exempt or evidence.container not in pod.containers:
        return None
    spec = context.policy.project.spec if context.policy else None
    match evidence.kind:
        case "Overuse" | "UngrantedUse":
            evicts = spec is not None and spec.on_overuse == "Evict"
        case "Idle" if spec is not None and 0 < spec.idle.after <= evidence.idle_seconds:
            evicts = spec.idle.action == "Evict"
        case "GpuGone":
            evicts = context.settings.recovery and pod.has_controller
        case "NotEnforced":
            evicts = False
        case _:
            return None
    return Violation(pod, evidence.container, evidence.kind, context.project_name, evicts and not context.audit)


def describe(evidence: Evidence) -> str:
    gpu = quoted(evidence.gpu_uuid)
    what = {
        "Overuse": f"uses {format_mib(evidence.used_mib)} on {gpu}, above its grant of "
        f"{format_mib(evidence.granted_mib)}. MPS limits each process, and this is their sum.",
        "UngrantedUse": f"runs a process on {gpu}, which it was not given.",
        "NotEnforced": f"has limits, but no MPS daemon holds it to them on {gpu}.",
        "Idle": f"has held {gpu} without activity for {format_duration(evidence.idle_seconds)}.",
        "GpuGone": f"was given {gpu}, which is lost or no longer exists.",
    }
    return f"Container {quoted(evidence.container)} {what[evidence.kind]}"
