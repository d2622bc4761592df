"""Who answers for the pods that a scale-up adds."""

import time

import pytest

from devtools.local.rest import path_of
from devtools.waiting import wait_for
from gpufence.admission.scale_ups import ScaleUp, key_of
from gpufence.api import names
from tests.builders import container, workload
from tests.colleagues import (
    AUTOSCALER,
    CREATOR,
    MINE,
    ONLY_BOBS,
    RESTORER,
    SCALABLE,
    bind_accounts,
    containers,
    creator,
    has_settled,
    members,
    one_of_alices,
    replace_pods,
    scale,
    scale_in_vain,
    users,
)
from tests.other_webhooks import refusing
from tests.rights import without_right
from tests.teams import bind

VALUES = {"trustedCreators": [RESTORER]}


@pytest.fixture(scope="module")
def team(new_team):
    return new_team(quota={"gpus": 1000})


@pytest.fixture(scope="module")
def accounts(team, rest):
    return bind_accounts(team, rest)


@pytest.mark.parametrize("kind", SCALABLE)
def test_the_scale_subresource_counts_like_an_edit(team, accounts, kind):
    path = path_of(accounts["alice"].create(workload(kind, team.pod(), replicas=2)).checked())
    for who, replicas, query, answers in (
        ("bob", 1, "", "alice"),
        ("bob", 5, "?dryRun=All", "alice"),
        ("autoscaler", 2, "", "alice"),
        ("bob", 3, "", "bob"),
    ):
        accounts[who].patch(f"{path}/scale{query}", {"spec": {"replicas": replicas}}).checked()
        wait_for(lambda: names.SCALE_UP_ANNOTATION not in team.rest.get(path)["metadata"]["annotations"])
        assert creator(team.rest, path) == answers
    assert team.rest.get(path)["spec"]["replicas"] == 3


@pytest.mark.parametrize("kind", SCALABLE)
def test_a_scale_that_another_webhook_refuses_takes_nothing_over(new_team, rest, kind):
    team, alice, bob = members(new_team)
    in_parallel = {"podManagementPolicy": "Parallel"} if kind == "StatefulSet" else {}
    path = path_of(alice.create(workload(kind, team.pod(), replicas=1, **in_parallel)).checked())
    wait_for(lambda: users(team))
    group = "" if kind == "ReplicationController" else "apps"
    with refusing(rest, team.namespace, "UPDATE", f"{kind.lower()}s/scale", group, matchConditions=ONLY_BOBS):
        wait_for(lambda: not bob.patch(f"{path}/scale?dryRun=All", {"spec": {"replicas": 3}}).ok)
        assert "refuses.example.com" in scale(bob, path, 3).message
    replace_pods(team)
    assert (wait_for(lambda: users(team)), creator(rest, path)) == (["alice"], "alice")

    # Nor when the workload gets that size after all, by someone else's hand.
    scale(bind(rest, AUTOSCALER, "edit", team.namespace), path, 3).checked()
    wait_for(lambda: len(users(team)) == 3)
    assert (users(team), creator(rest, path)) == (["alice"] * 3, "alice")


def test_the_record_of_a_scale_that_never_came_is_removed_when_a_pod_meets_it(new_team, installation):
    team, alice, _ = members(new_team)
    stored = alice.create(workload("ReplicaSet", team.pod(), replicas=1)).checked()
    wait_for(lambda: users(team))
    a_minute_ago = int(1000 * (time.time() - 60))
    left = ScaleUp(3, a_minute_ago, stored["metadata"]["uid"], {key_of(stored): 1}, "bob")
    record = {"metadata": {"annotations": {names.SCALE_UP_ANNOTATION: left.text}}}
    installation.account("webhook").rest.patch(path_of(stored), record).checked()
    replace_pods(team)
    wait_for(lambda: team.rest.get(path_of(stored))["metadata"]["annotations"] == {CREATOR: "alice"})
    assert wait_for(lambda: users(team)) == ["alice"]


def test_an_owners_scale_needs_no_record_and_so_may_name_a_version(new_team):
    team, alice, _ = members(new_team, quota={"gpus": 20})
    path = path_of(alice.create(workload("Deployment", team.pod(), replicas=1)).checked())
    for change in ({}, MINE):
        wait_for(lambda: has_settled(team, path))
        alice.patch(path, {"spec": change}).checked()
        wait_for(lambda: has_settled(team, path))
        before = team.rest.get(path)

        def scale_by_version(before=before):
            current = alice.get(f"{path}/scale") | {"spec": {"replicas": before["spec"]["replicas"] + 1}}
            return alice.request("PUT", f"{path}/scale", current).ok

        # Its status may still change. A record would be a generation of its own.
        wait_for(scale_by_version)
        assert team.rest.get(path)["metadata"]["generation"] == before["metadata"]["generation"] + 1


def test_the_real_autoscaler_gets_past_a_failed_scale_and_changes_nobody(new_team):
    team, alice, bob = members(new_team)
    path = path_of(alice.create(workload("Deployment", team.pod(), name="hers", replicas=1)).checked())
    wait_for(lambda: has_settled(team, path))
    target = {"apiVersion": "apps/v1", "kind": "Deployment", "name": "hers"}
    autoscaler = {"metadata": {"name": "hers"}, "spec": {"scaleTargetRef": target, "minReplicas": 3, "maxReplicas": 3}}
    scale_in_vain(bob, path, 3)
    alice.request(
        "POST", f"/apis/autoscaling/v2/namespaces/{team.namespace}/horizontalpodautoscalers", autoscaler
    ).checked()
    # It acts every 15 s.
    wait_for(lambda: len(users(team)) == 3, seconds=60)
    assert (users(team), creator(team.rest, path)) == (["alice"] * 3, "alice")


@pytest.mark.parametrize("kind", ["Deployment", "StatefulSet"])
def test_no_character_in_an_annotation_or_a_name_gets_in_the_way(team, accounts, rest, kind):
    body = workload(kind, team.pod(), replicas=0, annotations={"note": "Alice <a@example.com> & ü"})
    path = path_of(accounts["alice"].create(body).checked())
    for replicas, name in enumerate(("R&D <carol>", "bob"), start=1):
        scale(bind(rest, name, "edit", team.namespace), path, replicas).checked()
        wait_for(lambda name=name: creator(rest, path) == name)


def test_a_scale_whose_record_cannot_be_written_is_refused(team, accounts):
    body = workload("Deployment", team.pod(), replicas=0)
    path = path_of(accounts["alice"].create(body).checked())
    wait_for(lambda: len(team.rest.get(path)["metadata"]["annotations"]) == 2)
    # No room is left for a longer name.
    taken = sum(len(key + value) for key, value in team.rest.get(path)["metadata"]["annotations"].items())
    accounts["local"].patch(path, {"metadata": {"annotations": {"a": "x" * (256 * 2**10 - taken - 1)}}}).checked()
    response = accounts["local"].patch(f"{path}/scale", {"spec": {"replicas": 1}})
    assert (response.status, "cannot record that" in response.message) == (403, True)
    team.rest.delete(path).checked()


def test_so_is_one_whose_workload_cannot_be_read(team, accounts, installation):
    path = one_of_alices(team, accounts, "Deployment")
    with without_right(installation, "deployments", ("GET", path)):
        assert (scale(accounts["bob"], path, 3).status, scale(accounts["alice"], path, 3).status) == (403, 200)


def test_a_deadline_that_its_user_has_shortened_gets_no_scale_past_its_record(team, accounts):
    for milliseconds in (5, 20, 80, 320):
        path = one_of_alices(team, accounts, "Deployment")
        accounts["bob"].patch(f"{path}/scale?timeout={milliseconds}ms", {"spec": {"replicas": 3}})
        wait_for(lambda path=path: (team.rest.get(path)["spec"]["replicas"], creator(team.rest, path)) != (3, "alice"))


def test_a_scale_that_conflicts_takes_no_workload_over(team, accounts):
    path = one_of_alices(team, accounts, "Deployment")
    stale = accounts["bob"].get(f"{path}/scale") | {"spec": {"replicas": 3}}
    stale["metadata"]["resourceVersion"] = "1"
    assert (accounts["bob"].request("PUT", f"{path}/scale", stale).status, creator(team.rest, path)) == (409, "alice")


def test_a_workload_that_has_lost_its_gpus_can_be_scaled_by_a_colleague(team, accounts):
    path = one_of_alices(team, accounts, "Deployment")
    accounts["alice"].patch(path, {"spec": containers(gpus=None)}).checked()
    assert scale(accounts["bob"], path, 3).ok


def test_scaling_a_workload_without_gpus_records_nothing(team, accounts):
    path = path_of(accounts["alice"].create(workload("Deployment", team.pod(container(gpus=None)))).checked())
    accounts["bob"].patch(f"{path}/scale", {"spec": {"replicas": 2}}).checked()
    assert creator(team.rest, path) == "-"


def test_someone_at_their_limit_gains_nothing_from_a_colleagues_deployment(new_team, cluster):
    team, alice, bob = members(new_team, perUser={"gpus": 2})
    for _ in range(2):
        bob.create(team.pod()).checked()
    alice.create(workload("Deployment", team.pod(), name="hers")).checked()
    wait_for(lambda: users(team) == ["alice", "bob", "bob"])
    done = cluster.kubeconfig("bob", namespace=team.namespace).kubectl("scale", "deployment/hers", "--replicas=2")
    assert done.returncode == 0, done.stderr
    events = f"/api/v1/namespaces/{team.namespace}/events?fieldSelector=reason=FailedCreate"
    wait_for(lambda: 'quota of user "bob"' in " ".join(each["message"] for each in team.rest.items(events)), seconds=15)
    assert users(team) == ["alice", "bob", "bob"]
