"""Onboarding a mixed cluster: a manifest that worked keeps working, or is told why not."""

import json

import pytest

from devtools.local.nodes import SimulatedNode, gpu
from devtools.local.rest import path_of
from devtools.waiting import wait_for
from gpufence.api import names
from tests.builders import MEMORY, QUOTA, container, variables, workload
from tests.fleets import EXCLUSIVE, node_of, schedule, start_fleet
from tests.lines import events_of
from tests.teams import bind, in_parallel

FLEET = {
    "mps": {"gpus": [gpu()], "sharing": "mps", "replicas": 4, "labels": {"pool": "shared"}},
    "h100": {"gpus": [gpu() for _ in range(8)], "labels": {"pool": "whole"}},
    "l4": {"gpus": [gpu("24Gi") for _ in range(2)], "labels": {"pool": "small"}},
}
LIMITED = {"quota": {"gpus": 8, "exclusiveGpus": 2, "memory": "64Gi"}, "perContainer": {"memory": "16Gi"}}
NONE_WHOLE = LIMITED | {"quota": {"gpus": 8, "memory": "64Gi"}}
UNSHARED = {"nodeSelector": {"nvidia.com/gpu.sharing-strategy": "none"}}
POOL = {"nodeSelector": {"pool": "whole"}}


@pytest.fixture(scope="module", autouse=True)
def fleet(installation):
    return start_fleet(installation, FLEET)


@pytest.fixture
def new_team(new_team):
    teams = []
    yield lambda **spec: teams.append(new_team(**spec)) or teams[-1]
    for team in teams:
        for kind in ("deployments", "replicasets"):
            team.rest.delete(f"/apis/apps/v1/namespaces/{team.namespace}/{kind}")
        wait_for(lambda team=team: team.delete_pods() or not team.pods())


def running(team):
    return wait_for(lambda: [pod for pod in team.pods() if pod["status"]["phase"] == "Running"], seconds=20)


def doctor(cluster):
    checks = json.loads(cluster.admin.gpufence("doctor", "-o", "json").stdout)["checks"]
    return {each["check"]: " ".join(each["details"]) for each in checks}


def checked_by_all(cluster, team, body):
    """What `check` prints for an admin, which must be the same for someone who has only `edit`."""
    bind(team.rest, "alice", "edit", team.namespace)
    users = (cluster.admin, cluster.kubeconfig("alice"))
    admin, alice = (user.gpufence("check", "-f", "-", stdin=json.dumps(body)).stdout for user in users)
    assert admin == alice
    return admin


@pytest.mark.parametrize("where", [UNSHARED, POOL])
def test_a_plain_pod_on_unshared_nodes_survives_the_switch_to_enforce(cluster, new_team, rest, where):
    team = new_team(**LIMITED, mode="Audit")
    body = workload("Deployment", team.pod(**where))
    assert "whole GPU" in str(rest.create(body).warnings)
    (first,) = running(team)
    team.wait_for_use(gpus=1, exclusiveGpus=1, memory="0", seconds=10)
    assert "charge per pod: gpus 1, exclusiveGpus 1" in checked_by_all(cluster, team, body)

    team.edit(mode="Enforce")
    team.wait_until_counted()
    rest.delete(path_of({"apiVersion": "v1", "kind": "Pod"} | first)).checked()
    wait_for(lambda: first["metadata"]["uid"] not in str(team.pods()))
    (second,) = running(team)
    assert (variables(second), second["spec"]["nodeName"] != "mps") == ({QUOTA: "8"}, True)
    team.wait_for_use(gpus=1, exclusiveGpus=1, memory="0")


def test_a_refusal_for_lack_of_whole_gpus_is_foretold_by_audit_check_and_doctor(cluster, new_team, rest):
    team, reason = new_team(**NONE_WHOLE, mode="Audit"), "allows no whole GPUs"
    response = team.create(name="plain", **POOL)
    assert [each for each in response.warnings if "Enforce would refuse" in each and reason in each]
    running(team)
    assert reason in checked_by_all(cluster, team, team.pod(**POOL))
    assert f"{team.namespace}/plain: " in doctor(cluster)["What Enforce would refuse among running pods"]
    team.edit(mode="Enforce")
    team.wait_until_counted()
    for body in (team.pod(**POOL), workload("Job", team.pod(**POOL))):
        refused = rest.create(body)
        assert (refused.status, reason in refused.message, "only unshared nodes" in refused.message) == (
            403,
            True,
            True,
        )


def test_a_pod_that_enforce_would_strand_is_foretold_and_then_flagged(cluster, new_team):
    team, reason = new_team(**LIMITED, mode="Audit"), "its nodeSelector allows only unshared nodes"
    assert reason in str(team.create(name="stated", memory="4Gi", **POOL).warnings)
    running(team)
    assert reason in checked_by_all(cluster, team, team.pod(memory="4Gi", **POOL))
    assert f"{team.namespace}/stated: " in doctor(cluster)["What Enforce would leave without a node"]

    team.edit(mode="Enforce")
    team.wait_until_counted()
    assert node_of(team.rest, team.create(name="stranded", memory="4Gi", **POOL).checked()) is None
    team.create(name="merely-waiting", memory="1Gi", schedulingGates=[{"name": "example.com/later"}]).checked()
    pending = doctor(cluster)["Pending pods that no node can take"]
    assert (f"{team.namespace}/stranded: " in pending, reason in pending, "waiting" in pending) == (True, True, False)
    for user in (cluster.admin, cluster.kubeconfig("alice")):
        listed = json.loads(user.gpufence("pods", "-n", team.namespace, "-o", "json").stdout)["pods"]
        assert [each["name"] for each in listed if reason in (each["noNode"] or "")] == ["stranded"]
    assert "NoNode" in cluster.admin.gpufence("pods", "-n", team.namespace).stdout


def test_doctor_foretells_a_user_who_is_over_their_own_limit(cluster, new_team):
    team = new_team(mode="Audit", perUser={"gpus": 1})
    for _ in range(2):
        team.create().checked()
    team.wait_for_use(gpus=2)
    assert f'user "admin" in project {team.name}' in doctor(cluster)["What Enforce would refuse among running pods"]


def test_a_default_that_fits_no_share_and_a_taint_on_the_shared_nodes_give_whole_gpus_too(new_team, fleet, rest):
    large = new_team(**LIMITED | {"perContainer": {"memory": "40Gi"}})
    assert schedule(large)[0] in ("h100", "l4")
    team = new_team(**LIMITED)
    rest.patch(fleet["mps"].path, {"spec": {"taints": [{"key": "theirs", "effect": "NoSchedule"}]}}).checked()
    try:
        wait_for(lambda: MEMORY not in variables(team.create(dry_run=True).checked()), seconds=10)
        assert schedule(team)[0] in ("h100", "l4")
        assert schedule(team, tolerations=[{"key": "theirs", "operator": "Exists"}])[0] == "mps"
    finally:
        rest.patch(fleet["mps"].path, {"spec": {"taints": None}}).checked()
        wait_for(lambda: MEMORY in variables(team.create(dry_run=True).checked()))


@pytest.mark.parametrize(
    ("fields", "spec"),
    [
        (POOL, {}),
        ({"nodeName": "h100"}, {}),
        ({"nodeName": "h100", "memory": "4Gi"}, {}),
        (POOL | {"memory": "4Gi"}, {"cappedPodsRunOn": "Any"}),
    ],
)
def test_whole_gpus_held_never_exceed_exclusive_gpus(new_team, fields, spec):
    team = new_team(quota={"gpus": 8, "exclusiveGpus": 1}, **spec)
    assert sorted(in_parallel(lambda _: team.create(**fields).status, range(4))) == [201, 403, 403, 403]
    assert [pod["spec"]["nodeName"] for pod in running(team)] == ["h100"]
    team.wait_for_use(gpus=1, exclusiveGpus=1)


def test_plain_pods_that_a_shared_node_can_take_wait_for_it_rather_than_exceed_exclusive_gpus(new_team, rest):
    team = new_team(quota={"gpus": 8, "exclusiveGpus": 1})
    nodes = [node_of(rest, team.create().checked()) for _ in range(6)]
    assert nodes == ["mps"] * 4 + [None] * 2
    declined = team.create(nodeName="h100", annotations={names.EXCLUSIVE_ANNOTATION: "false"})
    assert (declined.status, "hands out whole GPUs" in declined.message) == (403, True)


def test_doctor_foretells_the_refusal_of_a_pod_that_names_its_own_node(cluster, new_team):
    team = new_team(mode="Audit", **NONE_WHOLE)
    team.create(name="pinned", nodeName="h100").checked()
    team.create(name="scheduled").checked()
    wait_for(lambda: len(running(team)) == 2)
    refused = doctor(cluster)["What Enforce would refuse among running pods"]
    assert (f"{team.namespace}/pinned" in refused, f"{team.namespace}/scheduled" in refused) == (True, False)


def test_a_pod_that_selects_a_mislabelled_node_runs_there_as_a_share(fleet, new_team, rest):
    label = {"metadata": {"labels": {names.NVIDIA_SHARING_LABEL: "none"}}}
    team, selector = new_team(**LIMITED), UNSHARED["nodeSelector"] | {"pool": "shared"}
    rest.patch(fleet["mps"].path, label).checked()
    try:
        wait_for(lambda: MEMORY in variables(team.create(nodeSelector=selector, dry_run=True).checked()), seconds=10)
        assert schedule(team, nodeSelector=selector) == ("mps", None)
    finally:
        rest.patch(fleet["mps"].path, {"metadata": {"labels": {names.NVIDIA_SHARING_LABEL: "mps"}}}).checked()


def test_without_a_limit_a_plain_pod_goes_anywhere_and_a_whole_gpu_is_shown_as_one(new_team):
    team = new_team()
    assert names.EXCLUSIVE_ANNOTATION not in team.create(**POOL).checked()["metadata"]["annotations"]
    team.wait_for_use(gpus=1, exclusiveGpus=1, seconds=10)


def test_exclusive_with_memory_is_a_whole_gpu_of_at_least_that_size(new_team):
    team = new_team(**LIMITED)
    small = {"nodeSelector": {"pool": "small"}}
    assert schedule(team, memory="24Gi", **EXCLUSIVE, **small) == ("l4", None)
    node, warning = schedule(team, memory="60Gi", **EXCLUSIVE, **small)
    assert (node, "the largest GPU" in warning, "is 24Gi" in warning) == (None, True, True)
    response = team.create(memory="60Gi", **EXCLUSIVE)
    assert (node_of(team.rest, response.checked()), response.warnings) == ("h100", [])
    assert variables(response.body) == {QUOTA: "8"}
    team.wait_for_use(gpus=1, exclusiveGpus=1, memory="0")


@pytest.mark.parametrize(
    ("name", "node", "fields"),
    [
        ("new-shared", {"sharing": "mps", "replicas": 4}, {"nodeSelector": {"new": "shared"}}),
        ("new-whole", {"labels": {"new": "whole"}}, {"nodeSelector": UNSHARED["nodeSelector"] | {"new": "whole"}}),
    ],
)
def test_a_pod_for_a_pool_that_has_no_node_yet_runs_when_one_comes(installation, new_team, name, node, fields):
    team = new_team(**LIMITED)
    stored = team.create(container(), **fields).checked()
    assert node_of(team.rest, stored) is None
    # An autoscaler's template for the new node has none of our labels.
    (term,) = stored["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"][
        "nodeSelectorTerms"
    ]
    assert {each["operator"] for each in term["matchExpressions"]} == {"NotIn"}
    added = SimulatedNode(installation=installation, name=name, gpus=[gpu()], **node | {"labels": {}})
    added.register()
    added.start_agent().wait_until_ready()
    team.rest.patch(added.path, {"metadata": {"labels": {"new": name.removeprefix("new-")}}}).checked()
    assert [pod["spec"]["nodeName"] for pod in running(team)] == [name]


def node_that_comes_later(installation, name):
    """As the kubelet does it: the Node first, and its GPUs once the device plugin has started. No agent has yet."""
    rest, node = installation.cluster.rest, SimulatedNode(installation=installation, name=name, gpus=[gpu(), gpu()])
    node.labels = {"pool": name}
    node.register(offers_gpus=False)
    installation.account("agent", node=name)
    node.offer_gpus()
    assert rest.get(node.path)["status"]["allocatable"]["nvidia.com/gpu"] == "2"
    return node


def test_a_new_node_gives_no_whole_gpu_before_its_agent_has_labelled_it(installation, new_team, rest):
    team = new_team(quota={"gpus": 8, "exclusiveGpus": 1})
    node_that_comes_later(installation, "early")
    assert [node_of(rest, team.create(nodeSelector={"pool": "early"}).checked()) for _ in range(2)] == [None, None]


def test_workloads_for_an_unshared_pool_at_zero_run_when_its_node_comes(installation, new_team, rest):
    team, where = new_team(**LIMITED), {"nodeSelector": {"pool": "from-zero"}}
    rest.create(workload("Deployment", team.pod(**where), name="serve")).checked()
    rest.create(workload("Job", team.pod(**where), name="train")).checked()
    rest.create(workload("Job", team.pod(**where), name="once", backoffLimit=0)).checked()
    team.create(name="bare", **where).checked()
    team.wait_for_use(gpus=4)
    node_that_comes_later(installation, "from-zero").start_agent().wait_until_ready()

    team.wait_for_use(exclusiveGpus=2)
    wait_for(lambda: sorted(pod["metadata"]["name"][:5] for pod in running(team)) == ["serve", "train"])
    # Nothing would bring these two back, so they are told instead.
    wait_for(lambda: len(events_of(team, "GPUNoNode")) == 4)
    told = [
        each["involvedObject"]["name"][:4]
        for each in events_of(team, "GPUNoNode")
        if "Create it again" in each["message"]
    ]
    assert sorted(told) == ["bare", "once"]
    assert len(team.live_pods()) == 4
