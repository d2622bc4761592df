"""Stored pods and the nodes: which Pending ones no node can take, and how a running one would be created again."""

from gpufence.admission.decision import Context, decide
from gpufence.admission.fleet import KnownNode, Reach
from gpufence.admission.node_advice import why_nowhere
from gpufence.admission.placement import units_of
from gpufence.kube.objects import Pod
from gpufence.kube.selectors import selects, tolerates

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
    units = units_of(grant)
    for node in nodes or ():
        has_units = all(node.units.get(name, 0) >= count for name, count in units.items())
        if has_units and selects(pod["spec"], node.name, node.labels) and tolerates(pod["spec"], node.taints):
            return None
    why = why_nowhere(pod, grant, context.project, reach)
    return why or (_OUTDATED if nodes is not None else None)
