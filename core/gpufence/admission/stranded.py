"""Stored pods and the nodes: which Pending ones no node can take, and how a running one would be created again."""

from gpufence.admission.decision import Context, decide
from gpufence.admission.fleet import KnownNode, Reach
from gpufence.admission.node_advice import why_nowhere
from gpufence.admission.placement import units_of
from gpufence.admission.replicas import pods_at_once
from gpufence.admission.workloads import template_of
from gpufence.api import names
from gpufence.kube.objects import Json, Pod, PodSpec
from gpufence.kube.selectors import selects, tolerates
from gpufence.requests.grants import Grant

_OUTDATED = "it was placed for nodes, or under a policy, that have changed since. Create it again."


def waits_for_a_node(pod: Pod) -> bool:
    return not pod["spec"].get("nodeName") and "deletionTimestamp" not in pod["metadata"]


def as_created_again(pod: Pod) -> Pod:
    """Without the node that the scheduler gave it. A nodeName of its author's own has a field manager."""
    if any(
        "f:nodeName" in each.get("fieldsV1", {}).get("f:spec", {}) for each in pod["metadata"].get("managedFields", ())
    ):
        return pod
    spec = pod["spec"].copy()
    spec.pop("nodeName", None)
    return {**pod, "spec": spec}


def why_no_node(pod: Pod, context: Context, *, reach: Reach | None, nodes: list[KnownNode] | None) -> str | None:
    """For a pod that waits for a node. With `nodes`, it is held to the affinity that it really has."""
    grant = decide(pod, context._replace(reach_of=lambda _: reach)).grant
    if context.project is None or not grant.containers:
        return None
    if any(can_take(node, pod["spec"], grant) for node in nodes or ()):
        return None
    why = why_nowhere(pod, grant, context.project, reach)
    return why or (_OUTDATED if nodes is not None else None)


def can_take(node: KnownNode, constraints: PodSpec, grant: Grant) -> bool:
    """However much room it had."""
    has_units = all(node.units.get(name, 0) >= count for name, count in units_of(grant).items())
    # A node that awaits its agent may turn out to be of any kind.
    labels = {
        key: value for key, value in node.labels.items() if not (node.awaits_its_agent and key == names.SHARING_LABEL)
    }
    return has_units and selects(constraints, node.name, labels) and tolerates(constraints, node.taints)


def is_worth_replacing(workload: Json, context: Context) -> bool:
    """Whether the next pod of a workload would be given whole GPUs, and losing a Pending one does it no harm."""
    if workload["kind"] == "Job":
        # A deleted pod counts as a failed one, and each of the Job's pods may be in the same plight.
        spec, failed = workload["spec"], workload.get("status", {}).get("failed", 0)
        has_own_rules = "podFailurePolicy" in spec or "backoffLimitPerIndex" in spec
        if has_own_rules or failed + pods_at_once(workload) > spec["backoffLimit"]:
            return False
    grant, verdict = decide(template_of(workload), context)
    return grant.why_whole is not None and not verdict.refusals
