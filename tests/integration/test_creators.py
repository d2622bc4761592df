"""Who answers for a workload after an edit, a scale or a restore."""

import pytest

from devtools.local.rest import path_of
from devtools.waiting import wait_for
from gpufence.api import names
from tests.builders import container, workload
from tests.colleagues import CREATOR, EDITS, RESTORER, SCALABLE, bind_accounts, containers, one_of_alices, scale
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


@pytest.fixture
def members(new_team, rest):
    def make(**spec):
        team = new_team(**spec)
        return team, *(bind(rest, name, "edit", team.namespace) for name in ("alice", "bob"))

    return make


def creator(rest, path):
    return rest.get(path)["metadata"].get("annotations", {}).get(CREATOR, "-").rpartition(":")[2]


def users(team):
    return sorted(pod["metadata"].get("annotations", {}).get(names.USER_ANNOTATION, "-") for pod in team.live_pods())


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


def test_a_queue_that_starts_a_job_changes_nobody(team, accounts):
    start = {"spec": {"suspend": False, "template": {"spec": {"nodeSelector": {"flavor": "a"}}}}}
    for who, answers in (("autoscaler", "alice"), ("bob", "bob")):
        path = path_of(accounts["alice"].create(workload("Job", team.pod(), suspend=True)).checked())
        accounts[who].patch(path, start).checked()
        assert creator(team.rest, path) == answers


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
        assert creator(team.rest, path) == answers
    assert team.rest.get(path)["spec"]["replicas"] == 3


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
        stored = team.rest.get(path)
        assert (stored["spec"]["replicas"], stored["metadata"]["annotations"][CREATOR]) != (3, "alice")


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


def test_someone_at_their_limit_gains_nothing_from_a_colleagues_deployment(members, cluster):
    team, alice, bob = members(perUser={"gpus": 2})
    for _ in range(2):
        bob.create(team.pod()).checked()
    alice.create(workload("Deployment", team.pod(), name="hers")).checked()
    wait_for(lambda: users(team) == ["alice", "bob", "bob"])
    done = cluster.kubeconfig("bob", namespace=team.namespace).kubectl("scale", "deployment/hers", "--replicas=2")
    assert done.returncode == 0, done.stderr
    events = f"/api/v1/namespaces/{team.namespace}/events?fieldSelector=reason=FailedCreate"
    wait_for(lambda: 'quota of user "bob"' in " ".join(each["message"] for each in team.rest.items(events)), seconds=15)
    assert users(team) == ["alice", "bob", "bob"]


MINE = containers(image="mine")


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
def test_whoever_scales_a_deployment_in_a_rollout_answers_for_its_old_replica_sets_too(members, rest, start, steps):
    """Kubernetes spreads the new pods over all of them. No pod gets ready here, so the rollout stays stuck."""
    team, *people = members(quota={"gpus": 20})
    accounts = dict(zip(("alice", "bob"), people, strict=True))
    path = path_of(accounts["alice"].create(workload("Deployment", team.pod(), replicas=start)).checked())

    def has_settled():
        deployment, sets = rest.get(path), rest.items(f"/apis/apps/v1/namespaces/{team.namespace}/replicasets")
        is_seen = deployment["status"].get("observedGeneration") == deployment["metadata"]["generation"]
        return is_seen and sets and len(users(team)) == sum(each["spec"]["replicas"] for each in sets)

    for who, subresource, change in steps:
        wait_for(has_settled)
        hers = users(team).count("alice")
        accounts[who].patch(path + subresource, {"spec": change}).checked()
    wait_for(lambda: len(users(team)) >= 8 and has_settled())
    assert users(team).count("alice") <= hers


def test_an_edit_with_more_replicas_needs_no_second_try_and_takes_nothing_over_if_it_fails(team, accounts, rest):
    path = one_of_alices(team, accounts, "Deployment")
    sets = f"/apis/apps/v1/namespaces/{team.namespace}/replicasets?labelSelector=app={path.rpartition('/')[2]}"
    wait_for(
        lambda: rest.get(path)["status"].get("unavailableReplicas") == rest.get(path)["status"].get("replicas") == 2
    )
    change = {"spec": MINE | {"replicas": 3}}
    only_bobs = [{"name": "bob", "expression": "request.userInfo.username == 'bob'"}]
    with refusing(rest, team.namespace, "UPDATE", "deployments", "apps", matchConditions=only_bobs):
        wait_for(lambda: not accounts["bob"].patch(f"{path}?dryRun=All", change).ok)
        assert not accounts["bob"].patch(path, change).ok
    assert {each["metadata"]["annotations"][CREATOR] for each in (rest.get(path), *rest.items(sets))} == {"alice"}

    wait_for(lambda: accounts["bob"].patch(f"{path}?dryRun=All", change).ok)
    replacement = rest.get(path)
    replacement["spec"]["replicas"], replacement["spec"]["template"]["spec"]["containers"][0]["image"] = 3, "mine"
    accounts["bob"].request("PUT", path, replacement).checked()


def test_a_replica_set_that_a_colleagues_deployment_adopts_stays_its_creators_though_she_has_just_scaled(members):
    team, alice, bob = members()
    path = path_of(alice.create(workload("Deployment", team.pod(), name="hers", paused=True, replicas=1)).checked())
    scale(alice, path, 3).checked()
    his = workload("ReplicaSet", team.pod(container(image="mine")), name="hers")
    his["metadata"]["labels"] = {"app": "hers"}
    bob.create(his).checked()
    wait_for(lambda: len(users(team)) == 3)
    assert users(team) == ["bob"] * 3


@pytest.mark.parametrize("subresource", ["", "/scale"])
def test_a_scale_up_whose_event_cannot_be_written_says_so_and_keeps_its_warnings(members, installation, subresource):
    team, alice, bob = members()
    path = path_of(alice.create(workload("Deployment", team.pod(), replicas=1)).checked())
    wait_for(lambda: users(team))
    alice.patch(path, {"spec": MINE}).checked()
    wait_for(lambda: len(users(team)) == 2)
    with without_right(installation, "events", ("POST", f"/api/v1/namespaces/{names.DEFAULT_NAMESPACE}/events", {})):
        warnings = str(bob.patch(path + subresource, {"spec": {"replicas": 50}}).warnings)
    assert ("count as yours" in warnings, "old ReplicaSets" in warnings, "not checked" in warnings) == (
        True,
        True,
        False,
    )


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


def test_a_restore_by_a_trusted_account_keeps_each_creator(members, rest):
    team, alice, bob = members(perUser={"gpus": 1})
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


def test_the_webhook_may_change_nothing_of_a_workload_but_its_creator(team, accounts, installation):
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
