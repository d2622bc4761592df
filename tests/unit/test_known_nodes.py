"""Decisions that depend on which nodes exist."""

import pytest

from gpufence.admission.decision import decide
from gpufence.admission.fleet import Fleet, known_node
from gpufence.admission.placement import candidates
from gpufence.admission.sentences import describe
from gpufence.api import names
from tests.builders import GPU, MEMORY, SETTINGS, container, context, mutated, pod

LIMITED = {"quota": {"gpus": 8, "exclusiveGpus": 2, "memory": "128Gi"}, "perContainer": {"memory": "64Gi"}}
NONE_WHOLE = LIMITED | {"quota": {"gpus": 8, "memory": "128Gi"}}
EXCLUSIVE = {names.EXCLUSIVE_ANNOTATION: "true"}


def node(name, sharing, gib=80, *, labels=None, taint=None):
    own = {names.SHARING_LABEL: sharing, names.SHARE_MEMORY_LABEL: str(gib * 1024), names.SHARE_GIB_LABEL: str(gib)}
    body = {
        "metadata": {"name": name, "labels": own | (labels or {})},
        "spec": {"taints": [{"key": taint, "effect": "NoSchedule"}] if taint else []},
        "status": {"allocatable": {GPU: "4"}},
    }
    return known_node(body, SETTINGS)


def among(*nodes, **spec):
    return context(**LIMITED | spec)._replace(reach_of=Fleet(nodes).reach_of)


def refusal_of(body, known):
    (refusal,) = decide(body, known).verdict.refusals
    return refusal.reason, describe(refusal)


@pytest.mark.parametrize("annotations", [{}, EXCLUSIVE])
def test_several_gpus_pinned_to_an_mps_node_are_refused_also_as_whole_ones(annotations):
    known = among(node("mps", "mps"), node("whole", "none"))
    reason, message = refusal_of(pod(container(gpus=2), nodeName="mps", annotations=annotations), known)
    assert (reason, "nodeName" in message) == ("SeveralUnits", True)
    assert not decide(pod(container(gpus=2), nodeName="whole", annotations=annotations), known).verdict.refusals


@pytest.mark.parametrize("taint", ["karpenter.sh/disrupted", "ToBeDeletedByClusterAutoscaler"])
def test_a_shared_node_that_an_autoscaler_is_replacing_still_counts(taint):
    assert not decide(pod(), among(node("mps", "mps", taint=taint), node("whole", "none"))).grant.exclusive


@pytest.mark.parametrize("sharing", ["mig", "mps"])
def test_a_selector_for_unshared_nodes_follows_what_those_nodes_really_do(sharing):
    selector = {names.NVIDIA_SHARING_LABEL: "none"}
    body, known = pod(nodeSelector=selector), among(node("a", sharing, labels=selector))
    assert candidates(body, decide(body, known).grant, known.reach_of(body))


def test_a_pod_that_is_made_whole_keeps_the_size_that_its_variable_stated():
    known = among(node("small", "none", 24), node("large", "none"), cappedPodsRunOn="Any")
    stored = mutated(pod(container(env={MEMORY: "0=60G"})), known)
    grant = decide(stored, known).grant
    assert grant.exclusive and mutated(stored, known) == stored
    assert [each.share_mib for each in candidates(stored, grant, known.reach_of(stored))] == [80 * 1024]


def test_a_pod_that_is_pinned_to_too_small_a_gpu_is_told():
    body = pod(memory="60Gi", annotations=EXCLUSIVE, nodeName="small")
    assert "its node's GPUs have only 24Gi" in str(decide(body, among(node("small", "none", 24))).verdict.warnings)


def test_no_size_of_constraints_hides_that_a_pinned_pod_takes_a_whole_gpu():
    tolerations = [{"key": f"example.com/taint-{n}", "operator": "Exists"} for n in range(600)]
    assert decide(pod(nodeName="whole", tolerations=tolerations), among(node("whole", "none"))).grant.exclusive


def test_a_pinned_pod_is_not_told_to_wait_for_another_node():
    _, message = refusal_of(pod(memory="4Gi", nodeName="whole"), among(node("whole", "none"), **NONE_WHOLE))
    assert "state its size" not in message


def test_a_node_must_have_units_for_an_init_container_and_the_sidecar_before_it():
    first = [container("sidecar", restartPolicy="Always"), container("setup", gpus=4)]
    body = pod(container(gpus=None), initContainers=first, annotations=EXCLUSIVE)
    known = among(node("whole", "none"), quota={"gpus": 8, "exclusiveGpus": 8})
    assert "no unshared node has 5 GPUs" in str(decide(body, known).verdict.warnings)
