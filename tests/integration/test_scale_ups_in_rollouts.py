"""Who answers for the pods that a scale-up adds to a Deployment's ReplicaSets."""

import pytest

from devtools.local.rest import path_of
from devtools.waiting import wait_for
from gpufence.admission.scale_ups import ScaleUp, revision_of
from gpufence.api import names
from tests.builders import container, workload
from tests.colleagues import (
    AUTOSCALER,
    CREATOR,
    MINE,
    ONLY_BOBS,
    RESTART,
    RESTORER,
    bind_accounts,
    creator,
    has_settled,
    in_a_rollout,
    kubernetes_behind,
    members,
    one_of_alices,
    replace_pods,
    replica_sets,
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


@pytest.mark.parametrize(
    ("start", "steps"),
    [
        (1, [("bob", "", MINE), ("bob", "/scale", {"replicas": 8})]),
        (1, [("bob", "", MINE), ("bob", "", {"replicas": 8})]),
        (1, [("bob", "", MINE | {"replicas": 8})]),
        (1, [("alice", "", MINE), ("bob", "/scale", {"replicas": 8})]),
        (0, [("bob", "", MINE | {"paused": True}), ("bob", "/scale", {"replicas": 8})]),
    ],
    ids=["edit, then scale", "two edits", "one edit", "her own rollout", "paused"],
)
def test_whoever_scales_a_deployment_in_a_rollout_answers_for_its_old_replica_sets_too(new_team, start, steps):
    """Kubernetes spreads the new pods over all of them. No pod gets ready here, so the rollout stays stuck."""
    team, *people = members(new_team, quota={"gpus": 20})
    accounts = dict(zip(("alice", "bob"), people, strict=True))
    path = path_of(accounts["alice"].create(workload("Deployment", team.pod(), replicas=start)).checked())

    for who, subresource, change in steps:
        wait_for(lambda: has_settled(team, path))
        hers = users(team).count("alice")
        accounts[who].patch(path + subresource, {"spec": change}).checked()
    wait_for(lambda: len(users(team)) >= 8 and has_settled(team, path))
    assert users(team).count("alice") <= hers

    # It lasts, for the pods that take their place.
    wait_for(lambda: names.SCALE_UP_ANNOTATION not in team.rest.get(path)["metadata"]["annotations"])
    replace_pods(team)
    wait_for(lambda: has_settled(team, path))
    assert set(users(team)) == {"bob"}


def test_an_edit_with_more_replicas_needs_no_second_try_and_takes_nothing_over_if_it_fails(team, accounts, rest):
    path = one_of_alices(team, accounts, "Deployment")
    sets = f"/apis/apps/v1/namespaces/{team.namespace}/replicasets?labelSelector=app={path.rpartition('/')[2]}"
    wait_for(
        lambda: rest.get(path)["status"].get("unavailableReplicas") == rest.get(path)["status"].get("replicas") == 2
    )
    change = {"spec": MINE | {"replicas": 3}}
    with refusing(rest, team.namespace, "UPDATE", "deployments", "apps", matchConditions=ONLY_BOBS):
        wait_for(lambda: not accounts["bob"].patch(f"{path}?dryRun=All", change).ok)
        assert not accounts["bob"].patch(path, change).ok
    assert {each["metadata"]["annotations"][CREATOR] for each in (rest.get(path), *rest.items(sets))} == {"alice"}

    wait_for(lambda: accounts["bob"].patch(f"{path}?dryRun=All", change).ok)
    replacement = rest.get(path)
    replacement["spec"]["replicas"], replacement["spec"]["template"]["spec"]["containers"][0]["image"] = 3, "mine"
    accounts["bob"].request("PUT", path, replacement).checked()


def test_a_scale_that_fails_in_a_rollout_takes_no_replica_set_over(new_team, rest):
    team, path, _, bob = in_a_rollout(new_team, "bob")
    scale_in_vain(bob, path, 3)
    scale(bind(rest, AUTOSCALER, "edit", team.namespace), path, 9).checked()
    wait_for(lambda: has_settled(team, path))
    assert users(team).count("alice") == min(replica_sets(team), key=revision_of)["spec"]["replicas"] > 1


def test_nor_does_it_undo_the_one_before_it(new_team):
    team, path, _, bob = in_a_rollout(new_team, "bob")
    with kubernetes_behind(team):
        scale(bob, path, 8).checked()
        assert not bob.request("PUT", f"{path}/scale", bob.get(f"{path}/scale") | {"spec": {"replicas": 9}}).ok
    wait_for(lambda: has_settled(team, path), seconds=30)
    assert users(team).count("alice") == 1


@pytest.mark.parametrize("who", ["bob", "autoscaler"])
@pytest.mark.parametrize(
    ("subresource", "change"), [("", RESTART), ("", {"replicas": 7}), ("/scale", {"replicas": 7})], ids=str
)
def test_what_follows_a_scale_at_once_does_not_undo_its_record(new_team, rest, who, subresource, change):
    team, path, *_ = in_a_rollout(new_team, "alice")
    accounts = bind_accounts(team, rest)
    scale(accounts["bob"], path, 8).checked()
    accounts[who].patch(path + subresource, {"spec": change}).checked()
    assert creator(team.rest, path) == "bob"
    wait_for(lambda: has_settled(team, path))
    assert users(team).count("alice") <= 2


@pytest.mark.parametrize("subresource", ["", "/scale"])
def test_what_an_autoscaler_adds_right_after_a_persons_edit_is_not_theirs(new_team, rest, subresource):
    team, path, _, bob = in_a_rollout(new_team, "bob")
    autoscaler = bind(rest, AUTOSCALER, "edit", team.namespace)
    bob.patch(path, {"spec": {"strategy": {"rollingUpdate": {"maxSurge": "50%"}}}}).checked()
    autoscaler.patch(path + subresource, {"spec": {"replicas": 8}}).checked()
    wait_for(lambda: has_settled(team, path))
    assert users(team).count("alice") == min(replica_sets(team), key=revision_of)["spec"]["replicas"] > 1


def test_the_record_of_an_edit_goes_though_no_pod_follows(team, accounts):
    path = path_of(accounts["alice"].create(workload("Deployment", team.pod(), replicas=0)).checked())
    edited = accounts["bob"].patch(path, {"spec": {"strategy": {"rollingUpdate": {"maxSurge": "50%"}}}}).checked()
    assert ScaleUp.on(edited)
    wait_for(lambda: not ScaleUp.on(team.rest.get(path)))


def test_a_deployment_does_not_carry_out_a_failed_scale_of_its_replica_set(new_team, rest):
    team, alice, bob = members(new_team)
    path = path_of(alice.create(workload("Deployment", team.pod(), replicas=1)).checked())
    wait_for(lambda: has_settled(team, path))
    scale_in_vain(bob, path_of({"apiVersion": "apps/v1", "kind": "ReplicaSet"} | replica_sets(team)[0]), 3)
    scale(bind(rest, AUTOSCALER, "edit", team.namespace), path, 3).checked()
    wait_for(lambda: has_settled(team, path))
    assert users(team) == ["alice"] * 3


def test_a_replica_set_that_a_colleagues_deployment_adopts_stays_its_creators_though_she_has_just_scaled(new_team):
    team, alice, bob = members(new_team)
    path = path_of(alice.create(workload("Deployment", team.pod(), name="hers", paused=True, replicas=1)).checked())
    scale(alice, path, 3).checked()
    his = workload("ReplicaSet", team.pod(container(image="mine")), name="hers")
    his["metadata"]["labels"] = {"app": "hers"}
    bob.create(his).checked()
    wait_for(lambda: len(users(team)) == 3)
    assert users(team) == ["bob"] * 3


def test_it_stays_so_when_she_scales_afterwards(new_team):
    team, alice, bob = members(new_team)
    path = path_of(alice.create(workload("Deployment", team.pod(), name="hers", replicas=0)).checked())
    alice.patch(path, {"spec": {"paused": True, "replicas": 1}}).checked()
    wait_for(lambda: has_settled(team, path))
    his = workload("ReplicaSet", team.pod(container(image="mine")), name="hers")
    his["metadata"] |= {"name": "his", "labels": {"app": "hers"}}
    adopted = path_of(bob.create(his).checked())
    wait_for(lambda: team.rest.get(adopted)["metadata"].get("ownerReferences") and has_settled(team, path))
    scale(alice, path, 4).checked()
    wait_for(lambda: team.rest.get(adopted)["spec"]["replicas"] > 1 and has_settled(team, path))
    assert users(team).count("bob") == team.rest.get(adopted)["spec"]["replicas"]


@pytest.mark.parametrize("subresource", ["", "/scale"])
def test_a_scale_up_in_a_rollout_is_refused_if_its_replica_sets_cannot_be_listed(new_team, installation, subresource):
    team, alice, bob = members(new_team)
    path = path_of(alice.create(workload("Deployment", team.pod(), replicas=1)).checked())
    wait_for(lambda: users(team))
    bob.patch(path, {"spec": MINE}).checked()
    wait_for(lambda: len(users(team)) == 2)
    with without_right(installation, "replicasets", ("GET", f"/apis/apps/v1/namespaces/{team.namespace}/replicasets")):
        assert "old ReplicaSets" in bob.patch(path + subresource, {"spec": {"replicas": 4}}).message


def test_in_an_audit_project_it_goes_through(new_team, installation):
    team, alice, bob = members(new_team, mode="Audit")
    path = path_of(alice.create(workload("Deployment", team.pod(), replicas=1)).checked())
    with without_right(installation, "replicasets", ("GET", f"/apis/apps/v1/namespaces/{team.namespace}/replicasets")):
        scale(bob, path, 2).checked()
        bob.patch(path, {"spec": MINE | {"replicas": 3}}).checked()
    assert creator(team.rest, path) == "bob"


def test_a_new_deployment_cannot_grow_a_replica_set_that_a_colleague_has_left(new_team):
    team, alice, bob = members(new_team, quota={"gpus": 20})
    hers = workload("Deployment", team.pod(), name="hers", replicas=1)
    path = path_of(alice.create(hers).checked())
    wait_for(lambda: has_settled(team, path))
    alice.request("DELETE", path, {"propagationPolicy": "Orphan"}).checked()
    wait_for(lambda: alice.request("GET", path).status == 404)

    def other_work(replicas):
        return workload("Deployment", team.pod(container(image="mine")), name="hers", replicas=replicas)

    assert replica_sets(team)[0]["metadata"]["name"] in bob.create(other_work(8)).message
    alice.create(other_work(8), dry_run=True).checked()
    bob.create(other_work(1), dry_run=True).checked()
    # With the same template, it becomes the newest ReplicaSet, and so his.
    hers["spec"]["replicas"] = 8
    bob.create(hers).checked()
    wait_for(lambda: has_settled(team, path))
    assert users(team) == ["alice"] + ["bob"] * 7
