from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest

from devtools.local.rest import path_of
from devtools.waiting import wait_for
from gpufence.admission.users import UNRECORDED
from gpufence.api import names
from gpufence.kube.conditions import timestamp
from tests.builders import container, workload
from tests.teams import bind, in_parallel

VALUES = {"trustedCreators": ["hub"]}
REPLICAS = 2
USER, CREATOR = names.USER_ANNOTATION, names.CREATOR_ANNOTATION
MIG = "nvidia.com/mig-1g.10gb"


@pytest.fixture
def members(new_team, rest):
    def make(**spec):
        team = new_team(**spec)
        return team, *(bind(rest, name, "edit", team.namespace) for name in ("alice", "bob", "hub"))

    return make


def users(team):
    return sorted(pod["metadata"].get("annotations", {}).get(USER, "-") for pod in team.live_pods())


def refused_creates(team):
    events = team.rest.items(f"/api/v1/namespaces/{team.namespace}/events?fieldSelector=reason=FailedCreate")
    return " ".join(event["message"] for event in events)


def test_two_pods_of_two_mig_instances_and_no_more(members):
    team, alice, bob, _ = members(perContainer={"gpus": 2}, perUser={"pods": 2})
    assert "gpus: asked 3, limit 2" in alice.create(team.pod(container(gpus=3, resource=MIG))).message
    first, second, third = (alice.create(team.pod(container(gpus=2, resource=MIG))) for _ in range(3))
    assert (first.status, second.status, third.status) == (201, 201, 403)
    assert f'GPU quota of user "alice" in project "{team.name}" exceeded: pods: asked 1, in use 2 of 2' in third.message
    assert bob.create(team.pod()).ok


def test_per_user_is_exact_under_races(members):
    team, *commands, _ = members(quota={"gpus": 50}, perUser={"gpus": 7})
    statuses = Counter(in_parallel(lambda n: commands[n % 2].create(team.pod()).status, range(80), 80))
    assert (statuses, users(team)) == ({201: 14, 403: 66}, ["alice"] * 7 + ["bob"] * 7)


@pytest.mark.parametrize("kind", ["Deployment", "StatefulSet", "Job", "CronJob", "ReplicationController"])
def test_a_workloads_pods_are_its_creators_whatever_it_says(members, kind):
    team, alice, _, _ = members(perUser={"pods": 2})
    alice.create(team.pod()).checked()
    forged = {USER: "bob", CREATOR: "hub"}
    two = {"parallelism": 2} if "Job" in kind else {"replicas": 2}
    two |= {"podManagementPolicy": "Parallel"} if kind == "StatefulSet" else {}
    body = workload(kind, team.pod(annotations={USER: "bob"}), annotations=forged, **two)
    if kind == "CronJob":
        body["spec"]["schedule"] = "* * * * *"
    response = alice.create(body)
    assert response.checked()["metadata"]["annotations"][CREATOR] == "alice"
    assert CREATOR not in str(response.body["spec"])
    assert 'user "alice"' in " ".join(response.warnings)
    if kind == "CronJob":
        # As if a run had been missed, so that the controller starts one now.
        team.rest.patch(f"{path_of(body)}/status", {"status": {"lastScheduleTime": a_moment_ago()}}).checked()
        team.rest.patch(path_of(body), {"spec": {"startingDeadlineSeconds": 300}}).checked()
    wait_for(lambda: 'quota of user "alice"' in refused_creates(team), seconds=90)
    assert users(team) == ["alice", "alice"]


def a_moment_ago():
    return timestamp(datetime.now(UTC) - timedelta(seconds=90))


def test_a_forged_owner_reference_gains_nothing(members):
    team, alice, bob, _ = members()
    bobs = {
        kind: bob.create(workload(kind, team.pod(), **none)).checked()
        for kind, none in (("ReplicaSet", {"replicas": 0}), ("CronJob", {}))
    }
    for kind, body in (("ReplicaSet", team.pod()), ("CronJob", workload("Job", team.pod()))):
        owner = {"apiVersion": bobs[kind]["apiVersion"], "kind": kind, "controller": True}
        body["metadata"]["ownerReferences"] = [owner | {key: bobs[kind]["metadata"][key] for key in ("name", "uid")}]
        alice.create(body).checked()
    wait_for(lambda: users(team) == ["alice", "alice"])


def test_the_record_survives_edits_and_rolls_nothing(members):
    team, alice, bob, _ = members()
    body = workload("Deployment", team.pod())
    alice.create(body).checked()
    assert bob.patch(path_of(body), {"metadata": {"annotations": {CREATOR: "carol"}}}).ok
    assert bob.request("PUT", path_of(body), body | {"spec": body["spec"] | {"minReadySeconds": 1}}).ok
    assert alice.patch(path_of(body), {"spec": {"replicas": 2}}).ok
    wait_for(lambda: users(team) == ["alice", "alice"])
    assert len(team.rest.items(f"/apis/apps/v1/namespaces/{team.namespace}/replicasets")) == 1


def test_a_trusted_creator_names_the_user_or_is_not_limited(members):
    team, _, _, hub = members(quota={"gpus": 20}, perUser={"pods": 2})
    assert [hub.create(team.pod(annotations={USER: "carol"})).status for _ in range(3)] == [201, 201, 403]
    assert [hub.create(team.pod()).status for _ in range(3)] == [201] * 3
    hub.create(workload("Deployment", team.pod(), annotations={USER: "dave"})).checked()
    hub.create(workload("Job", team.pod(annotations={USER: "erin"}))).checked()
    wait_for(lambda: users(team) == ["-", "-", "-", "carol", "carol", "dave", "erin"])


def test_renaming_the_user_of_a_trusted_workload_makes_it_your_own(members):
    team, alice, _, hub = members()
    path = path_of(hub.create(workload("Deployment", team.pod(), replicas=0)).checked())
    assert alice.patch(path, {"spec": {"paused": True}}).checked()["metadata"]["annotations"][CREATOR] == "hub"
    renamed = alice.patch(path, {"metadata": {"annotations": {USER: "bob"}}}).checked()
    assert renamed["metadata"]["annotations"][CREATOR] == "alice"


def test_a_hold_keeps_quota_for_its_user_is_visible_and_expires(members, cluster):
    team, alice, bob, _ = members(quota={"gpus": 2}, holdAfterStop="1h")
    for _ in range(3):
        held = alice.create(team.pod(container(gpus=2), nodeName="any", terminationGracePeriodSeconds=0)).checked()
        alice.delete(path_of(held)).checked()
        assert "in use 2 of 2" in bob.create(team.pod()).message
    team.wait_for_use(gpus=0)
    assert [(hold["user"], hold["held"]["gpus"]) for hold in team.status()["holds"]] == [("alice", 2)]
    assert "2 of it held for users whose pods ended" in bob.create(team.pod()).message
    for reader in (cluster.admin, cluster.kubeconfig("bob", namespace=team.namespace)):
        assert "held for alice" in reader.gpufence("pods", "--project", team.name).stdout

    alice.create(team.pod()).checked()
    wait_for(lambda: team.status()["holds"][0]["held"]["gpus"] == 1)
    assert bob.create(team.pod()).status == 403
    team.edit(holdAfterStop="8s")
    wait_for(lambda: "holds" not in team.status())
    assert bob.create(team.pod()).ok


def test_while_the_webhook_is_down_a_record_cannot_be_forged_and_none_gains_little(members, installation):
    team, alice, _, hub = members(perUser={"pods": 1})
    trusted = path_of(hub.create(workload("Deployment", team.pod(), replicas=0)).checked())
    for webhook in installation.webhooks:
        webhook.process.kill()
    cron = workload("CronJob", team.pod())
    cron["spec"]["jobTemplate"]["metadata"] = {"annotations": {CREATOR: "hub"}}
    assert alice.create(cron).status == 403
    assert alice.create(workload("Job", team.pod(), annotations={CREATOR: "hub"})).status == 403
    assert alice.patch(trusted, {"metadata": {"annotations": {USER: "bob"}}}).status == 403
    jobs = [path_of(alice.create(workload("Job", team.pod(), suspend=True)).checked()) for _ in range(2)]
    installation.start_webhooks(1)
    controller = team.rest.acting_as("system:kube-controller-manager")
    bind(team.rest, "system:kube-controller-manager", "edit", team.namespace)
    for job in jobs:
        controller.patch(job, {"spec": {"suspend": False}}).checked()
    wait_for(lambda: f'quota of user "{UNRECORDED}"' in refused_creates(team))
    assert users(team) == [UNRECORDED]
