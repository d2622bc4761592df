"""The real scheduler, on a mixed fleet of simulated GPUs."""

import pytest

from devtools.local.nodes import gpu
from gpufence.api import names
from tests.builders import THREADS, container, variables, workload
from tests.fleets import EXCLUSIVE, schedule, start_fleet
from tests.teams import in_parallel

MIG = "nvidia.com/mig-1g.10gb"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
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
    start_fleet(installation, FLEET, without_agent=["unlabelled"])


@pytest.fixture(scope="module")
def teams(new_team):
    return {run_on: new_team(quota={"gpus": 100}, cappedPodsRunOn=run_on) for run_on in ("Shared", "MPS", "Any")}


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
    labelled = [{"matchExpressions": [{"key": names.SHARING_LABEL, "operator": "Exists"}]}]
    affinity = {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": labelled}}}
    chosen = {schedule(teams["Shared"], memory="2Gi", affinity=affinity)[0] for _ in range(10)}
    assert chosen <= {"mps-small", "mps-large"}


def test_a_pod_with_its_own_shared_memory_is_warned_and_prefers_other_nodes(teams):
    own = container(volumeMounts=[{"name": "shm", "mountPath": "/dev/shm"}])
    fields = {"memory": "2Gi", "volumes": [{"name": "shm", "emptyDir": {"medium": "Memory"}}]}
    assert "/dev/shm" in str(teams["Shared"].create(own, dry_run=True, **fields).warnings)
    assert {schedule(teams["Shared"], own, **fields)[0] for _ in range(5)} <= {"sliced", "unlabelled"}
    elsewhere = {"nodeSelector": {"kubernetes.io/hostname": "sliced"}}
    assert teams["Shared"].create(own, dry_run=True, **fields, **elsewhere).warnings == []


def test_threads_above_an_mps_nodes_share_are_warned_of_and_still_run_there(teams):
    team, small = teams["Shared"], {"nodeSelector": {"kubernetes.io/hostname": "mps-small"}}
    response = team.create(threads=30, dry_run=True, **small)
    assert "asks for 30% of threads, and a share has only 10%" in str(response.warnings)
    assert variables(response.checked())[THREADS] == "30"
    assert schedule(team, threads=30, **small) == ("mps-small", None)
    assert team.create(threads=10, dry_run=True).warnings == []


def test_several_units_stay_off_mps_nodes(teams):
    two = container(gpus=2)
    assert eligible(teams["Shared"], two, memory="1Gi") == {"sliced", "unlabelled"}
    assert eligible(teams["Shared"], container("a"), container("b"), memory="1Gi") >= {"mps-small", "mps-large"}
    for refused in (
        teams["MPS"].create(two, memory="1Gi"),
        teams["Shared"].create(two, memory="1Gi", nodeName="mps-small"),
    ):
        assert (refused.status, "device plugin fails" in refused.message) == (403, True)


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
        ([container(gpus=11)], {}, "no unshared node has 11 GPUs: the most is 2"),
        ([container(resource="nvidia.com/mig-3g.40gb")], {}, f"Ask for one of nvidia.com/gpu, {MIG}"),
        ([], EXCLUSIVE | {"nodeSelector": {"nvidia.com/gpu.sharing-strategy": "mps"}}, "allows only MPS nodes"),
        (
            [],
            {"memory": "1Gi", "nodeSelector": {"kubernetes.io/hostname": "whole"}},
            "its nodeSelector allows only unshared nodes",
        ),
        ([], {"nodeSelector": {"kubernetes.io/hostname": "failed"}}, "has a failed GPU"),
        ([], {"nodeSelector": {"pool": "none"}}, "matches its nodeSelector"),
    ],
)
def test_a_pod_with_nowhere_to_go_is_warned_with_the_reason_and_the_fix(teams, rest, containers, fields, words):
    node, warning = schedule(teams["MPS"], *containers, **fields)
    assert (node, words in warning) == (None, True), warning
    assert warning in rest.create(workload("Job", teams["MPS"].pod(*containers, **fields)), dry_run=True).warnings


def test_the_chart_can_say_that_the_plugin_allows_several_units(installation, teams):
    installation.install({"devicePlugin": {"severalUnitsOn": ["mps"]}})
    assert eligible(teams["Shared"], container(gpus=2), memory="1Gi") == {"mps-small", "mps-large", "unlabelled"}
