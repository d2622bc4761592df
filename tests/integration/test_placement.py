"""The real scheduler, on a mixed fleet of simulated GPUs."""

import pytest

from devtools.local.nodes import SimulatedNode, gpu
from devtools.local.rest import path_of
from devtools.waiting import wait_for
from gpufence import names
from gpufence.admission.placement import REQUIRED
from gpufence.kube.conditions import find_condition
from tests.builders import container, workload
from tests.teams import in_parallel

MIG = "nvidia.com/mig-1g.10gb"
EXCLUSIVE = {"annotations": {names.EXCLUSIVE_ANNOTATION: "true"}}
FLEET = {
    "mps-small": {"gpus": [gpu()], "sharing": "mps", "replicas": 10},
    "mps-large": {"gpus": [gpu(), gpu()], "sharing": "mps", "replicas": 2},
    "sliced": {"gpus": [gpu("48Gi")], "sharing": "time-slicing", "replicas": 8},
    "whole": {"gpus": [gpu(), gpu()]},
    "mig": {"gpus": [gpu(migDevices=[{"profile": "1g.10gb", "memory": "10Gi"}])]},
    "failed": {"gpus": [gpu(), gpu(lost=True)], "sharing": "mps", "replicas": 2},
    "unlabelled": {"gpus": [gpu(), gpu()]},
}


@pytest.fixture(scope="module", autouse=True)
def fleet(installation):
    nodes = [SimulatedNode(installation=installation, name=name, **fields) for name, fields in FLEET.items()]
    for node in nodes:
        node.register()
    for agent in [node.start_agent() for node in nodes if node.name != "unlabelled"]:
        agent.wait_until_ready()
        agent.process.kill()


@pytest.fixture(scope="module")
def teams(new_team):
    return {run_on: new_team(quota={"gpus": 100}, cappedPodsRunOn=run_on) for run_on in ("Shared", "MPS", "Any")}


def schedule(team, *containers, **fields):
    """The node that the scheduler chose, or None, and the webhook's warning."""
    response = team.create(*containers, **fields)
    path = path_of(response.checked())
    pod = wait_for(lambda: find_condition(found := team.rest.get(path), "PodScheduled") and found)
    team.rest.delete(f"{path}?gracePeriodSeconds=0")
    wait_for(lambda: not team.rest.request("GET", path).ok)
    return pod["spec"].get("nodeName"), next((each for each in response.warnings if "no known node" in each), None)


def eligible(team, *containers, **fields):
    outcomes = in_parallel(
        lambda name: schedule(team, *containers, nodeSelector={"kubernetes.io/hostname": name}, **fields), FLEET
    )
    assert all((node is None) == (warning is not None) for node, warning in outcomes), "warned exactly when unplaced"
    return {node for node, _ in outcomes if node}


@pytest.mark.parametrize(
    ("run_on", "fields", "nodes"),
    [
        ("Shared", {}, "mps-small mps-large sliced whole unlabelled"),
        ("Shared", EXCLUSIVE, "whole unlabelled"),
        ("Shared", {"memory": "8Gi"}, "mps-small mps-large sliced unlabelled"),
        ("Shared", {"memory": "8193Mi"}, "mps-large sliced unlabelled"),
        ("Shared", {"memory": "45Gi"}, "sliced unlabelled"),
        ("Shared", {"threads": 10}, "mps-small mps-large sliced unlabelled"),
        ("MPS", {"memory": "16Gi"}, "mps-large"),
        ("Any", {"memory": "45Gi"}, "sliced whole unlabelled"),
    ],
)
def test_each_kind_of_pod_lands_only_where_it_should(teams, run_on, fields, nodes):
    assert eligible(teams[run_on], **fields) == set(nodes.split())


def test_a_mig_pod_lands_on_its_profile(teams):
    assert eligible(teams["MPS"], container(resource=MIG)) == {"mig"}


def test_a_capped_pod_prefers_mps(teams):
    assert {schedule(teams["Shared"], memory="2Gi")[0] for _ in range(10)} <= {"mps-small", "mps-large"}


def test_the_users_own_terms_still_hold(teams):
    terms = [
        {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": ["mps-small", "sliced"]}]},
        {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["unlabelled"]}]},
        {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["failed"]}]},
        {},
    ]
    affinity = {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}}
    assert eligible(teams["Shared"], memory="16Gi", affinity=affinity) == {"sliced", "unlabelled"}


def test_a_pod_with_a_node_name_gets_no_affinity(teams):
    assert "affinity" not in teams["Shared"].create(memory="2Gi", nodeName="whole", dry_run=True).checked()["spec"]


@pytest.mark.parametrize(
    ("containers", "fields", "words"),
    [
        ([], {"memory": "41Gi"}, "the largest share is 40Gi. Ask for that or less"),
        ([container(gpus=11)], {}, "no node has more than 10"),
        ([container(resource="nvidia.com/mig-3g.40gb")], {}, f"Ask for one of nvidia.com/gpu, {MIG}"),
        ([container(gpus=3)], {}, "it is exclusive, and every node shares"),
        ([], {"memory": "1Gi", "nodeSelector": {"kubernetes.io/hostname": "whole"}}, "no node runs MPS"),
        ([], {"nodeSelector": {"kubernetes.io/hostname": "failed"}}, "has a failed GPU"),
        ([], {"nodeSelector": {"pool": "none"}}, "matches its nodeSelector"),
    ],
)
def test_a_pod_with_nowhere_to_go_is_warned_with_the_reason_and_the_fix(teams, rest, containers, fields, words):
    node, warning = schedule(teams["MPS"], *containers, **fields)
    assert (node, words in warning) == (None, True), warning
    assert warning in rest.create(workload("Job", teams["MPS"].pod(*containers, **fields)), dry_run=True).warnings
