"""Our affinity beside copies of a pod, autoscalers and Kueue."""

import copy

import pytest

from gpufence.api import names
from tests.builders import container, context, mutated, pod

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
PROJECT = context(quota={"gpus": 16, "exclusiveGpus": 4, "memory": "128Gi"}, perContainer={"memory": "16Gi"})


def expression(key, operator, *values):
    return {"key": key, "operator": operator} | ({"values": list(values)} if values else {})


def affinity(*terms, preferred=()):
    required = {REQUIRED: {"nodeSelectorTerms": [{"matchExpressions": list(term)} for term in terms]}}
    return {"nodeAffinity": required | ({PREFERRED: list(preferred)} if preferred else {})}


def node_affinity(body):
    return body["spec"].get("affinity", {}).get("nodeAffinity", {})


SPOT, ON_DEMAND = (expression("karpenter.sh/capacity-type", "In", kind) for kind in ("spot", "on-demand"))
OWN_PREFERENCE = {"weight": 2, "preference": {"matchExpressions": [expression("zone", "In", "a")]}}
OWN_SHARING = [expression(names.HEALTH_LABEL, "NotIn", "failed"), expression(names.SHARING_LABEL, "NotIn", "mig")]


def test_each_term_stays_one_and_nothing_of_ours_is_a_demand_on_a_new_node():
    ours = node_affinity(
        mutated(pod(memory="4Gi", affinity=affinity([SPOT], [ON_DEMAND], preferred=[OWN_PREFERENCE])), PROJECT)
    )
    terms = [term["matchExpressions"] for term in ours[REQUIRED]["nodeSelectorTerms"]]
    assert [term[0] for term in terms] == [SPOT, ON_DEMAND]
    # Karpenter takes the heaviest preference for a requirement, and NotIn holds for any label that a node lacks.
    assert max(ours[PREFERRED], key=lambda each: each["weight"]) == OWN_PREFERENCE
    added = [each for term in terms for each in term[1:]]
    added += [each for term in ours[PREFERRED][1:] for each in term["preference"]["matchExpressions"]]
    assert {each["operator"] for each in added} == {"NotIn"}


@pytest.mark.parametrize(
    "own", [None, affinity([SPOT], [ON_DEMAND], preferred=[OWN_PREFERENCE]), affinity(OWN_SHARING)]
)
@pytest.mark.parametrize(
    "annotations",
    [{names.EXCLUSIVE_ANNOTATION: "true"}, {names.MEMORY_ANNOTATION: "1Gi"}, {names.MEMORY_ANNOTATION: "16Gi"}],
)
def test_a_changed_copy_gets_the_affinity_that_a_new_pod_would(own, annotations):
    fields = {"affinity": own} if own else {}
    duplicate = mutated(pod(memory="8Gi", **copy.deepcopy(fields)), PROJECT)
    duplicate["metadata"]["annotations"] = dict(annotations)
    fresh = mutated(pod(annotations=annotations, **fields), PROJECT)
    assert node_affinity(mutated(duplicate, PROJECT)) == node_affinity(fresh)


@pytest.mark.parametrize(
    "change", [{"nodeName": "any"}, {"containers": [container(gpus=None, env={"GPU_QUOTA": "16"})]}]
)
def test_a_copy_that_needs_no_affinity_of_ours_keeps_only_its_own(change):
    for fields, expected in (({}, {}), ({"affinity": affinity([SPOT])}, affinity([SPOT])["nodeAffinity"])):
        duplicate = mutated(pod(memory="8Gi", **fields), PROJECT)
        duplicate["spec"] |= change
        assert node_affinity(mutated(duplicate, PROJECT)) == expected


def test_a_copy_of_a_pod_from_0_1_0_loses_that_releases_affinity():
    shared = [SPOT, OWN_SHARING[0], expression(names.SHARING_LABEL, "NotIn", "none")]
    sizes = (expression(names.SHARE_MEMORY_LABEL, "Gt", "8191"), expression(names.SHARE_MEMORY_LABEL, "DoesNotExist"))
    prefers_mps = {"weight": 100, "preference": {"matchExpressions": [expression(names.SHARING_LABEL, "In", "mps")]}}
    old = affinity(*([*shared, size] for size in sizes), preferred=[prefers_mps])
    duplicate = pod(container(env={"GPU_QUOTA": "16"}), memory="2Gi", affinity=old)
    fresh = pod(memory="2Gi", affinity=affinity([SPOT]))
    assert node_affinity(mutated(duplicate, PROJECT)) == node_affinity(mutated(fresh, PROJECT))


def test_what_kueue_hashes_of_a_group_does_not_follow_the_defaults():
    member = pod(labels={"kueue.x-k8s.io/pod-group-name": "group"})
    before, after = (context(config={"defaults": {"memory": memory}}) for memory in ("2Gi", "4Gi"))
    first_pass = mutated(member, after)
    assert node_affinity(mutated(member, before)) == node_affinity(first_pass)
    # Kueue's webhook comes after ours, and its change has ours called again.
    first_pass["metadata"]["annotations"]["kueue.x-k8s.io/role-hash"] = "1234"
    assert node_affinity(mutated(first_pass, after)) == node_affinity(mutated(pod(), after))
