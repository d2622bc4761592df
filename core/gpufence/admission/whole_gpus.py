"""Pods that would hold whole GPUs without saying so.

A cap or a limit on whole GPUs keeps a pod off the nodes that do not share theirs. Where only such nodes can take it,
that would leave it Pending for good. So it is made exclusive instead: it runs as it always has, and is charged for it.
"""

from gpufence.admission.affinity import own_node_affinity
from gpufence.admission.fleet import Reach
from gpufence.admission.placement import candidates, exclusive_placement
from gpufence.admission.sentences import describe_why_whole
from gpufence.api import names
from gpufence.kube.objects import Pod, annotations_of
from gpufence.kube.selectors import REQUIRED
from gpufence.quantities import format_mib
from gpufence.quota.dimensions import EXCLUSIVE_GPUS
from gpufence.quota.policy import Project
from gpufence.refusals import WhyWhole
from gpufence.requests.grants import Grant
from gpufence.text import counted

_SHARING_LABELS = (names.NVIDIA_SHARING_LABEL, names.SHARING_LABEL)


def why_whole(pod: Pod, grant: Grant, project: Project, reach: Reach | None) -> WhyWhole | None:
    """Why a placed pod that is not exclusive can get nothing but whole GPUs, if that is so."""
    if grant.exclusive or grant.placement is None or grant.placement.allows("none"):
        return None
    if any(names.is_always_shared(units.resource) for each in grant.containers for units in each.request.units):
        return None
    if node_name := pod["spec"].get("nodeName"):
        is_unshared = any(node.sharing == "none" for node in (reach.selected if reach else ()))
        return WhyWhole(node=node_name) if is_unshared and project.limits_whole_gpus else None
    # Someone who states an amount wants a share, unless the project lets shares run anywhere.
    states_amounts = any(each.request.memory_mib or each.request.threads for each in grant.containers)
    if states_amounts and project.spec.capped_pods_run_on != "Any":
        return None
    suitable = candidates(pod, grant, reach)
    # Feature discovery also says "none" of MIG nodes, and of shared ones whose device plugin has another config.
    if _selects_only_unshared_nodes(pod) and not any(node.sharing for node in suitable):
        return WhyWhole(selector=selector_name(pod))
    whole = candidates(pod, grant._replace(placement=exclusive_placement(also_mig=True)), reach)
    if suitable or not any(node.sharing == "none" for node in whole):
        return None
    return WhyWhole()


def may_be_made_whole(pod: Pod) -> bool:
    return names.EXCLUSIVE_ANNOTATION not in annotations_of(pod)


def annotations_of_whole(grant: Grant) -> dict[str, str]:
    """What makes a pod exclusive. A size that it stated in a variable is kept, since the variable will go."""
    annotations = {names.EXCLUSIVE_ANNOTATION: "true"}
    for container in grant.containers:
        stated = container.request.memory_mib
        if stated and stated.amount and not stated.is_annotation:
            annotations[names.CONTAINER_MEMORY_PREFIX + container.request.name] = format_mib(stated.amount)
    return annotations


def selector_name(pod: Pod) -> str:
    return "nodeSelector" if pod["spec"].get("nodeSelector") else "affinity"


def made_whole_warning(grant: Grant, why: WhyWhole) -> str:
    return (
        f"{describe_why_whole(why)}, so it gets {counted(grant.charge[EXCLUSIVE_GPUS], 'whole GPU')}, without limits, "
        f'and counts against exclusiveGpus. To say so yourself: {names.EXCLUSIVE_ANNOTATION}: "true".'
    )


def _selects_only_unshared_nodes(pod: Pod) -> bool:
    """By the pod alone, so that it holds before an autoscaler has added any such node."""
    selector = pod["spec"].get("nodeSelector") or {}
    if any(selector.get(label) == "none" for label in _SHARING_LABELS):
        return True
    wanted = [{"key": label, "operator": "In", "values": ["none"]} for label in _SHARING_LABELS]
    terms = (own_node_affinity(pod).get(REQUIRED) or {}).get("nodeSelectorTerms") or ()
    return bool(terms) and all(any(each in wanted for each in term.get("matchExpressions") or ()) for term in terms)
