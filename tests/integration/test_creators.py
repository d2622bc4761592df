"""Who answers for a workload after an edit or a restore."""

import pytest

from devtools.local.rest import path_of
from devtools.waiting import wait_for
from gpufence.api import names
from tests.builders import container, workload
from tests.colleagues import CREATOR, EDITS, RESTORER, bind_accounts, containers, creator, members, one_of_alices, users
from tests.teams import bind

VALUES = {"trustedCreators": [RESTORER]}


@pytest.fixture(scope="module")
def team(new_team):
    return new_team(quota={"gpus": 1000})


@pytest.fixture(scope="module")
def accounts(team, rest):
    return bind_accounts(team, rest)


@pytest.mark.parametrize(("who", "kind", "change", "answers"), EDITS)
def test_whoever_raises_its_use_or_changes_what_it_runs_answers_for_it(team, accounts, who, kind, change, answers):
    path = one_of_alices(team, accounts, kind)
    accounts[who].patch(path, {"spec": change}).checked()
    assert creator(team.rest, path) == answers


def test_a_workload_that_is_too_large_to_review_gets_no_way_around_its_record(team, accounts):
    # Escaped, it is over the limit. The API server then drops it.
    padding = {"status": {"conditions": [{"type": "Padding", "message": "<" * 1_500_000}]}}
    body = workload("Deployment", team.pod(), replicas=0)
    assert accounts["bob"].create(body | padding).status == 403
    path = path_of(accounts["bob"].create(body).checked())
    assert accounts["bob"].patch(path, padding | {"metadata": {"annotations": {CREATOR: None}}}).status == 403
    assert creator(team.rest, path) == "bob"


def test_nor_does_one_that_is_too_costly_for_the_api_server_to_match(team, accounts):
    """The API server skips a webhook that fails open if its condition runs over CEL's budget."""
    limits = {f"{'.'.join(['a' * 57] * 4)}/{'b' * 57}{n:05}": "0" for n in range(3200)}
    padded = team.pod(container("padding", gpus=None, resources={"limits": limits}), container())
    response = accounts["bob"].create(workload("ReplicaSet", padded, replicas=0))
    assert (response.ok, "cost limit" in response.message) == (False, True)


def test_a_trusted_deployer_that_names_a_user_takes_its_workload_back(team, accounts):
    body = workload("Deployment", team.pod(), annotations={names.USER_ANNOTATION: "carol"}, replicas=0)
    path = path_of(accounts["restorer"].create(body).checked())
    for who, image, answers in (("bob", "hotfix", "bob"), ("restorer", "release", "restorer")):
        accounts[who].patch(path, {"spec": containers(image=image)}).checked()
        assert creator(team.rest, path) == answers


def test_kubernetes_is_not_left_to_roll_a_gpu_deployment_back_in_nobodys_name(team, accounts):
    rollback = {"metadata": {"annotations": {"deprecated.deployment.rollback.to": "1"}}}
    assert (
        "kubectl rollout undo" in accounts["bob"].patch(one_of_alices(team, accounts, "Deployment"), rollback).message
    )
    on_cpus = accounts["alice"].create(workload("Deployment", team.pod(container(gpus=None)), replicas=0)).checked()
    accounts["bob"].patch(path_of(on_cpus), rollback).checked()


def test_a_queue_that_starts_a_job_changes_nobody(team, accounts):
    start = {"spec": {"suspend": False, "template": {"spec": {"nodeSelector": {"flavor": "a"}}}}}
    for who, answers in (("autoscaler", "alice"), ("bob", "bob")):
        path = path_of(accounts["alice"].create(workload("Job", team.pod(), suspend=True)).checked())
        accounts[who].patch(path, start).checked()
        assert creator(team.rest, path) == answers


def test_only_its_user_or_the_platform_changes_the_image_of_a_gpu_pod(team, accounts):
    hers, on_cpus = (path_of(accounts["alice"].create(team.pod(container(gpus=n))).checked()) for n in (1, None))

    def set_image(who, path):
        change = {"spec": {"containers": [{"name": "main", "image": who}]}}
        return accounts[who].request("PATCH", path, change, kind="strategic-merge-patch+json")

    for who in ("bob", "local"):
        assert "counts as someone else's" in set_image(who, hers).message
    for who, path in (("bob", on_cpus), ("alice", hers), ("autoscaler", hers), ("restorer", hers)):
        set_image(who, path).checked()
    accounts["bob"].patch(hers, {"metadata": {"labels": {"a": "b"}}}).checked()


def test_a_restore_by_a_trusted_account_keeps_each_creator(new_team, rest):
    team, alice, bob = members(new_team, perUser={"gpus": 1})
    for person in (alice, bob):
        person.create(workload("Deployment", team.pod())).checked()
    wait_for(lambda: users(team) == ["alice", "bob"])
    folder = f"/apis/apps/v1/namespaces/{team.namespace}"
    backup = [
        {"apiVersion": "apps/v1", "kind": kind, "spec": each["spec"]}
        | {"metadata": {key: each["metadata"].get(key) for key in ("name", "namespace", "labels", "annotations")}}
        for kind in ("ReplicaSet", "Deployment")
        for each in rest.items(f"{folder}/{kind.lower()}s")
    ]
    rest.delete(f"{folder}/deployments").checked()
    wait_for(lambda: not team.pods() and not rest.items(f"{folder}/replicasets"))

    untrusted = bob.create(
        next(each for each in backup if each["metadata"]["annotations"][CREATOR] == "alice"), dry_run=True
    )
    assert untrusted.checked()["metadata"]["annotations"][CREATOR] == "bob"
    assert "trustedCreators" in str(untrusted.warnings)
    restorer = bind(rest, RESTORER, "edit", team.namespace)
    for body in backup:
        restorer.create(body).checked()
    wait_for(lambda: users(team) == ["alice", "bob"], seconds=20)
    assert sorted(creator(rest, path_of(body)) for body in backup) == ["alice", "alice", "bob", "bob"]
    assert alice.create(team.pod()).status == 403


def test_the_webhook_may_change_nothing_of_a_workload_but_its_records(team, accounts, installation):
    path = path_of(accounts["alice"].create(workload("Deployment", team.pod(), replicas=0)).checked())
    own = installation.account("webhook").rest
    for change in (
        {"spec": {"replicas": 1}},
        {"metadata": {"annotations": {"other": "x"}}},
        {"metadata": {"labels": {"a": "b"}}},
    ):
        assert "only the annotation" in own.patch(path, change).message
    elsewhere = workload("Deployment", team.pod(container(gpus=None), namespace="kube-system"), replicas=0)
    team.rest.create(elsewhere).checked()
    assert "only the annotation" in own.patch(path_of(elsewhere), {"spec": containers(image="mine")}).message
