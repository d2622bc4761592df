"""From a node's evidence to what is said and done about a pod. Pure."""

from dataclasses import dataclass
from typing import NamedTuple

from gpufence.admission.decision import Context
from gpufence.kube.objects import Pod, containers_of
from gpufence.kube.pods import PodReference, has_ended
from gpufence.quantities import format_duration, format_mib
from gpufence.text import quoted
from gpufence_webhook.cache.evidence import Evidence

FRESH_SECONDS = 120


class BoundPod(NamedTuple):
    """What the watchdog needs to know of a pod on a node."""

    reference: PodReference
    containers: frozenset[str]
    has_controller: bool


class Violation(NamedTuple):
    """A finding about one container that its project's policy cares about.

    Its fields identify it, so that it is reported once, and again if a report becomes a threat of eviction.
    """

    pod: BoundPod
    container: str
    kind: str
    project: str
    evicts: bool


@dataclass(kw_only=True)
class Case:
    """A violation whose Event has been posted."""

    warned_at: float
    retry_at: float = 0

    def is_ripe(self, *, heard_at: float, now: float, grace_seconds: float) -> bool:
        """True only on fresh evidence that arrived after the grace period. All times are monotonic."""
        return heard_at >= self.warned_at + grace_seconds and now - heard_at <= FRESH_SECONDS and now >= self.retry_at


def bound_pod(pod: Pod) -> BoundPod | None:
    """None for one that is ending anyway."""
    metadata = pod["metadata"]
    if "deletionTimestamp" in metadata or has_ended(pod):
        return None
    containers = [*(each for _, _, each in containers_of(pod)), *pod["spec"].get("ephemeralContainers", ())]
    # A static pod names its Node as its controller, and would only come back in the same place.
    controlled = any(each.get("controller") and each["kind"] != "Node" for each in metadata.get("ownerReferences", ()))
    names = frozenset(each["name"] for each in containers)
    return BoundPod(PodReference(metadata["namespace"], metadata["name"], metadata["uid"]), names, controlled)


def violation_for(evidence: Evidence, pod: BoundPod, context: Context) -> Violation | None:
    if pod.reference.namespace in context.settings.exempt or evidence.container not in pod.containers:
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
        "NotEnforced": f"has limits, but an MPS daemon or hard limit that should hold it on {gpu} does not.",
        "Idle": f"has held {gpu} without activity for {format_duration(evidence.idle_seconds)}.",
        "GpuGone": f"was given {gpu}, which is lost or no longer exists.",
    }
    return f"Container {quoted(evidence.container)} {what[evidence.kind]}"
