"""A project is charged what it holds, and can see why."""

import itertools
import json
from collections import Counter

import pytest

from devtools.local.rest import path_of
from devtools.waiting import wait_for
from gpufence.api import names
from gpufence.quota import dimensions
from tests.builders import container, workload
from tests.ledgers import edit_ledger, read_ledger, reservation
from tests.teams import bind, in_parallel

REPLICAS = 2
_numbers = itertools.count(100_000)


@pytest.fixture
def new_node(rest):
    """One without any kubelet, so that nothing completes a pod's deletion."""

    def make(*, share_mib=None):
        labels = {names.SHARE_MEMORY_LABEL: str(share_mib)} if share_mib else {}
        metadata = {"name": f"node-{next(_numbers)}", "labels": labels}
        status = {"allocatable": {"nvidia.com/gpu": "0"}, "conditions": [{"type": "Ready", "status": "True"}]}
        rest.create({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": status}).checked()
        return metadata["name"]

    return make


def lose(rest, node):
    conditions = [{"type": "Ready", "status": "Unknown"}]
    rest.patch(f"/api/v1/nodes/{node}/status", {"status": {"conditions": conditions}}).checked()


def doctor(cluster):
    checks = json.loads(cluster.admin.gpufence("doctor", "-o", "json").stdout)["checks"]
    return {each["check"]: " ".join(each["details"]) for each in checks if each["status"] != "ok"}


@pytest.mark.parametrize("fate", ["not ready", "gone", "not ready later"])
def test_a_pod_stuck_terminating_on_a_dead_node_frees_its_quota_after_its_grace(cluster, new_team, new_node, fate):
    team, node = new_team(quota={"gpus": 3}), new_node()
    rest = team.rest
    stuck, patient = (team.create(nodeName=node, terminationGracePeriodSeconds=s).checked() for s in (1, 3600))
    on_a_live_node = team.create(nodeName=new_node(), terminationGracePeriodSeconds=1).checked()
    team.wait_for_use(gpus=3)
    if fate == "not ready":
        lose(rest, node)
    for each in (stuck, patient, on_a_live_node):
        rest.delete(path_of(each)).checked()
    if fate == "gone":
        rest.delete(f"/api/v1/nodes/{node}").checked()
    elif fate == "not ready later":
        assert [team.create(dry_run=True).status for _ in range(10)] == [403] * 10
        lose(rest, node)
    team.wait_for_use(gpus=2, seconds=15)
    assert [team.create().status for _ in range(2)] == [201, 403]
    assert len(team.pods()) == 4
    listed = json.loads(cluster.admin.gpufence("pods", "-n", team.namespace, "-o", "json").stdout)["pods"]
    assert [each["charge"]["gpus"] for each in listed if each["name"] == stuck["metadata"]["name"]] == [0]
    assert team.name not in doctor(cluster).get("Ledgers against a recount", "")


def test_the_replacement_of_a_pod_on_a_dead_node_gets_its_users_hold(installation, new_team, new_node, rest):
    team, node = new_team(quota={"gpus": 1}, holdAfterStop="1h"), new_node()
    alice = bind(rest, "alice", "edit", team.namespace)
    stuck = alice.create(team.pod(nodeName=node, terminationGracePeriodSeconds=1)).checked()
    team.wait_for_use(gpus=1)
    lose(rest, node)
    rest.delete(path_of(stuck)).checked()
    team.wait_for_use(gpus=0, seconds=15)
    assert [team.create().status for _ in range(3)] == [403] * 3
    assert [hold["held"]["gpus"] for hold in team.status()["holds"]] == [1]
    installation.start_webhooks(REPLICAS)
    assert alice.create(team.pod()).ok
    team.wait_for_use(gpus=1)
    assert "holds" not in team.status()


def test_a_pod_that_never_got_a_node_leaves_no_hold(new_team, rest):
    team = new_team(quota={"gpus": 1}, holdAfterStop="1h")
    pending = bind(rest, "alice", "edit", team.namespace).create(team.pod()).checked()
    team.wait_for_use(gpus=1)
    rest.delete(path_of(pending)).checked()
    assert team.create().ok


def test_pods_from_before_a_limit_are_charged_for_it_and_count_as_uncapped(cluster, new_team, new_node, rest):
    team, node = new_team(), new_node(share_mib=20480)
    team.create(name="bound", nodeName=node).checked()
    team.create(name="pending").checked()
    team.create(name="capped", memory="1Gi", threads=10).checked()
    team.wait_for_use(pods=3, memory="1Gi")
    assert team.status()["uncappedPods"] == 0

    # The node's share, and for the pod without a node, an even part of the quota.
    team.edit(quota={"memory": "32Gi", "threadPercentage": 400})
    team.wait_for_use(memory="25Gi", threadPercentage=210, seconds=10)
    assert team.status()["uncappedPods"] == 2
    assert "in use 25Gi of 32Gi" in team.create(memory="8Gi", threads=1).message
    listed = json.loads(cluster.admin.gpufence("pods", "-n", team.namespace, "-o", "json").stdout)["pods"]
    assert [(each["charge"]["memory"], each["uncapped"], each["grantedBytes"]) for each in listed] == [
        ("20Gi", True, None),
        ("1Gi", False, 2**30),
        ("4Gi", True, None),
    ]
    assert team.name not in doctor(cluster).get("Ledgers against a recount", "")

    rest.patch(f"/api/v1/nodes/{node}", {"metadata": {"labels": {names.SHARE_MEMORY_LABEL: "10240"}}}).checked()
    team.wait_for_use(memory="15Gi")
    team.edit(perContainer={"memory": "6Gi", "threadPercentage": 50})
    team.wait_for_use(memory="13Gi", threadPercentage=110)


@pytest.mark.parametrize("ceiling", [{"memory": "16Gi"}, {}])
def test_no_config_edit_or_forged_variable_discounts_a_pod_without_a_cap(new_team, ceiling):
    team = new_team(mode="Audit", quota={"gpus": 4, "memory": "64Gi"}, perContainer=ceiling)
    team.configure(defaults={"memory": "16Gi"})
    team.create().checked()
    team.create(container(env={names.QUOTA_VARIABLE: "4"})).checked()
    team.edit(mode="Enforce")
    team.configure(defaults={"memory": "1Gi"}, max={"memory": "1Gi"})
    team.create().checked()
    team.wait_for_use(pods=3)
    assert (team.status()["used"]["memory"], team.status()["uncappedPods"]) == ("33Gi", 2)


def test_a_refusal_says_exceeded_quota_only_if_waiting_can_help(new_team, rest):
    team = new_team(quota={"gpus": 2, "memory": "8Gi"}, perUser={"gpus": 1}, perContainer={"memory": "10Gi"})
    alice, bob = (bind(rest, name, "edit", team.namespace) for name in ("alice", "bob"))
    alice.create(team.pod(memory="6Gi")).checked()
    for full in (alice.create(team.pod(memory="1Gi")), bob.create(team.pod(memory="4Gi"))):
        assert (full.status, full.body["reason"], "exceeded quota" in full.message) == (403, "Forbidden", True)
    for never in (
        team.pod(memory="9Gi"),
        team.pod(memory="11Gi"),
        team.pod(container(gpus=2), memory="1Gi"),
        team.pod(container(gpus=2)),
        workload("Job", team.pod(memory="9Gi")),
    ):
        response = alice.create(never)
        assert (response.status, "exceeded quota" in response.message) == (403, False)


@pytest.mark.alone
def test_reservations_show_in_refusals_and_in_every_view(cluster, new_team, rest):
    team = new_team(namespaces=2, quota={"gpus": 8})
    bind(rest, "alice", "edit", team.namespace)
    bind(rest, "bob", "edit", team.namespaces[1])
    edit_ledger(team, reservations=[reservation(team, "never-stored", gpus=8)])
    assert "in use 8 of 8 (8 of it reserved for pods that do not exist yet)" in team.create().message

    projects = json.loads(cluster.admin.gpufence("projects", "-n", team.namespace, "-o", "json").stdout)["projects"]
    assert [(each["used"]["gpus"], each["reserved"]["gpus"]) for each in projects] == [(0, 8)]
    assert "8 reserved" in cluster.admin.gpufence("projects", "-n", team.namespace).stdout
    line = f"reserved for alice's {team.namespace}/never-stored: gpus 8"
    for reader, command in itertools.product((cluster.admin, cluster.kubeconfig("alice")), ("pods", "available")):
        assert line in reader.gpufence(command, "-n", team.namespace).stdout
    elsewhere = cluster.kubeconfig("bob").gpufence("pods", "-n", team.namespaces[1]).stdout
    assert ("reserved in other namespaces: gpus 8" in elsewhere, "never-stored" in elsewhere) == (True, False)
    assert line in doctor(cluster)["Reservations without a pod"]
    assert len(read_ledger(team)["reservations"]) == 1


@pytest.mark.alone
def test_memory_is_exact_under_races(new_team):
    team = new_team(namespaces=2, quota={"gpus": 1000, "memory": "100Gi"})

    def create(number):
        return team.create(namespace=team.namespaces[number % 2], memory=f"{(1, 3, 7)[number % 3]}Gi").status

    assert set(in_parallel(create, range(120), 120)) == {201, 403}
    # Until not even the smallest fits.
    wait_for(lambda: create(0) == 403)
    assert team.recount()[dimensions.MEMORY] == 100 * 1024
    team.wait_for_use(memory="100Gi")


def test_a_hold_goes_to_its_user_and_only_once_under_races(new_team, new_node, rest):
    team, node = new_team(quota={"gpus": 20}, holdAfterStop="1h"), new_node()
    commands = [bind(rest, name, "edit", team.namespace) for name in ("alice", "bob")]
    for _ in range(15):
        commands[0].create(team.pod(nodeName=node)).checked()
    team.wait_for_use(gpus=15)

    def race(number):
        if not number:
            return rest.request("DELETE", f"/api/v1/namespaces/{team.namespace}/pods", {"gracePeriodSeconds": 0})
        return commands[1].create(team.pod())

    in_parallel(race, range(30), 30)
    team.wait_for_use(gpus=5)
    in_parallel(lambda n: commands[n % 2].create(team.pod()), range(80), 80)
    assert Counter(pod["metadata"]["annotations"][names.USER_ANNOTATION] for pod in team.pods()) == {
        "alice": 15,
        "bob": 5,
    }
    wait_for(lambda: "holds" not in team.status())
