"""Quota by GPU model, with the real API server and scheduler, on two replicas."""

import json
from collections import Counter

import pytest

from devtools.local.nodes import gpu
from devtools.waiting import wait_for
from gpufence.api import names
from gpufence.kube.selectors import REQUIRED
from gpufence.requests.preemption import lender_of
from tests.builders import container, project, workload
from tests.fleets import node_of, start_fleet
from tests.lines import ENDS, finish, gang, is_gated, message_of, path_to, released, wait_for_line, wait_for_released
from tests.models import PRODUCT, model, model_of, used_by_model, wants
from tests.pools import PREEMPTIBLE, member, wait_for_loans
from tests.teams import bind, in_parallel

REPLICAS = 2
MIG = "nvidia.com/mig-1g.10gb"


@pytest.fixture(scope="module", autouse=True)
def fleet(installation):
    sliced = {"sharing": "time-slicing", "replicas": 200}
    migs = [{"profile": "1g.10gb", "memory": "10Gi"} for _ in range(7)]
    return start_fleet(
        installation,
        {
            "l4": {"gpus": [gpu("24Gi", model="NVIDIA L4")], "labels": {PRODUCT: "L4"}, **sliced},
            "h100": {"gpus": [gpu()], "labels": {PRODUCT: "H100", "zone": "east"}, **sliced},
            "a100": {"gpus": [gpu(migDevices=migs)], "labels": {PRODUCT: "A100"}},
        },
    )


def affinity(*terms):
    listed = [{"matchExpressions": [{"key": key, "operator": op, "values": [value]}]} for key, op, value in terms]
    return {"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": listed}}}}


def models_of(pods):
    return Counter(map(model_of, pods))


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "l4"),
        (wants("h100"), "h100"),
        ({"memory": "40Gi"}, "h100"),
        ({"nodeSelector": {"zone": "east"}}, "h100"),
        (affinity((PRODUCT, "NotIn", "L4")), "h100"),
        ({"nodeName": "h100"}, "h100"),
        ({"containers": [container(resource=MIG)]}, "a100"),
    ],
)
@pytest.mark.parametrize("when_full", ["Refuse", "Wait"])
def test_a_pod_gets_the_first_model_that_its_own_words_and_size_allow(new_team, rest, fields, expected, when_full):
    team = new_team(models=[model("l4"), model("h100"), model("a100")], whenFull=when_full)
    team.create(**fields).checked()
    (pod,) = wait_for_released(team, 1)
    assert model_of(pod) == expected
    wait_for(lambda: rest.get(path_to(pod))["spec"].get("nodeName") == expected)
    wait_for(lambda: used_by_model(team) == {"l4": 0, "h100": 0, "a100": 0} | {expected: 1})


@pytest.fixture(scope="module")
def only_l4(new_team):
    return new_team(models=[model("l4")])


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (wants("h100"), 'has no model "h100"'),
        ({"nodeSelector": {PRODUCT: "H100"}}, "allows only other nodes"),
        (affinity((PRODUCT, "In", "H100")), "allows only other nodes"),
        ({"nodeName": "h100"}, 'node "h100" is not a GPU node of that kind'),
        ({"nodeName": "h100", "nodeSelector": {PRODUCT: "L4"}, "labels": {names.MODEL_LABEL: "l4"}}, 'node "h100"'),
    ],
)
def test_a_pod_that_insists_on_a_model_that_its_project_lacks_is_refused(only_l4, fields, words):
    response = only_l4.create(**fields)
    assert (response.status, words in response.message) == (403, True), response.message


def test_no_other_selector_gets_a_pod_there_and_its_model_cannot_be_changed(only_l4, rest):
    assert node_of(rest, only_l4.create(nodeSelector={"kubernetes.io/hostname": "h100"}).checked()) is None
    either = only_l4.create(**affinity((PRODUCT, "In", "H100"), (PRODUCT, "In", "L4"))).checked()
    assert node_of(rest, either) == "l4"
    alice = bind(rest, "alice", "admin", only_l4.namespace)
    assert alice.patch(path_to(either), {"metadata": {"labels": {names.MODEL_LABEL: "h100"}}}).status == 403


@pytest.mark.parametrize("when_full", ["Refuse", "Wait"])
def test_a_burst_fills_each_model_exactly(new_team, when_full):
    team = new_team(quota={"gpus": 50}, models=[model("l4", gpus=5), model("h100", gpus=7)], whenFull=when_full)
    asked = [{}, wants("l4"), {}, wants("h100")] * 10
    responses = in_parallel(lambda fields: team.create(**fields, **ENDS), asked)
    assert models_of(wait_for_released(team, 12)) == {"l4": 5, "h100": 7}
    wait_for(lambda: used_by_model(team) == {"l4": 5, "h100": 7})
    if when_full == "Refuse":
        assert Counter(each.status for each in responses) == {201: 12, 403: 28}
        assert "gpus of model l4: asked 1, in use 5 of 5" in team.create().message
    else:
        wait_for_line(team, 28)
        assert len(released(team)) == 12


def test_a_waiting_pod_gets_whichever_model_comes_free(new_team, rest):
    team = new_team(models=[model("l4", gpus=1), model("h100", gpus=1)], whenFull="Wait")
    for _ in range(2):
        team.create(**ENDS).checked()
    running = {model_of(pod): pod for pod in wait_for_released(team, 2)}
    choosy, easy = team.create(**wants("l4"), **ENDS).checked(), team.create(**ENDS).checked()
    assert "gpus of model l4" in message_of(rest, choosy)
    finish(rest, running["h100"])
    wait_for(lambda: not is_gated(rest.get(path_to(easy))))
    assert (model_of(rest.get(path_to(easy))), is_gated(rest.get(path_to(choosy)))) == ("h100", True)


def test_a_gang_and_its_replacement_get_one_model(new_team, rest):
    team = new_team(models=[model("l4", gpus=4), model("h100", gpus=4)], whenFull="Wait")
    first = team.create(container(gpus=2), memory="1Gi", **ENDS).checked()
    wait_for_released(team, 1)
    rest.create(workload("Job", team.pod(**gang(3)), parallelism=3, completions=3)).checked()
    assert models_of(wait_for_released(team, 4)) == {"l4": 1, "h100": 3}
    finish(rest, first)
    lost = wait_for_released(team, 3)[0]
    rest.delete(path_to(lost)).checked()
    wait_for(lambda: lost["metadata"]["name"] not in str(team.pods()))
    assert models_of(wait_for_released(team, 3)) == {"h100": 3}


def test_a_loan_runs_on_the_lenders_model_and_is_taken_back_for_it(new_team):
    lender = new_team(**member(4, "by-model"), models=[model("h100", gpus=2)])
    borrower = new_team(**member(1, "by-model"), models=[model("l4")])
    for _ in range(4):
        borrower.create(annotations=PREEMPTIBLE, **ENDS).checked()
    wait_for_loans(lender, 2)
    placed = Counter((lender_of(pod), model_of(pod)) for pod in wait_for_released(borrower, 3))
    assert placed == {("", "l4"): 1, (lender.name, "h100"): 2}
    lender.create(**ENDS).checked()
    assert models_of(wait_for_released(lender, 1)) == {"h100": 1}
    wait_for_loans(lender, 1)


def test_a_pod_that_was_already_running_counts_under_its_nodes_model(cluster, new_team, rest):
    team = new_team()
    assert node_of(rest, team.create(nodeSelector={"zone": "east"}).checked()) == "h100"
    team.edit(models=[model("l4"), model("h100", gpus=1)])
    wait_for(lambda: used_by_model(team) == {"l4": 0, "h100": 1})
    assert "gpus of model h100: asked 1, in use 1 of 1" in team.create(**wants("h100")).message
    assert team.name not in cluster.admin.gpufence("doctor").stdout


@pytest.mark.parametrize(
    ("models", "ok", "words"),
    [
        ([model("t4")], True, 'model "t4" matches no GPU node. The nodes have "A100", "H100", "L4"'),
        ([model("h100"), {"name": "east", "nodeSelector": {"zone": "east"}}], True, "match both"),
        ([model("l4", gpus=99)], True, "above the project's own"),
        ([model("l4"), model("l4")], False, "Duplicate"),
        ([{"name": "l4", "nodeSelector": {}}], False, "nodeSelector"),
        ([{"name": "l4", "nodeSelector": {"no spaces": "L4"}}], False, "must be a node label"),
    ],
)
def test_saving_a_project_says_what_is_wrong_with_its_models(rest, models, ok, words):
    response = rest.create(project("draft", ["default"], models=models), dry_run=True)
    assert (response.ok, words in (" ".join(response.warnings) if ok else response.message)) == (ok, True)


def test_the_commands_show_and_take_models(cluster, new_team, rest):
    team = new_team(models=[model("l4", gpus=1), model("h100", gpus=2)], whenFull="Wait")
    bind(rest, "alice", "edit", team.namespace)
    alice, run = cluster.kubeconfig("alice", namespace=team.namespace), ("run", "--image", "app", "--model")
    assert alice.gpufence(*run, "l4", "first").returncode == 0
    wait_for(lambda: used_by_model(team)["l4"])
    assert "gpus of model l4: asked 1" in alice.gpufence(*run, "l4", "second", "--dry-run").stdout
    assert "It waits for GPU quota" in alice.gpufence(*run, "l4", "second").stdout
    assert "It has the models l4, h100 (--model)" in alice.gpufence(*run, "t4", "third").stderr

    for user in (alice, cluster.admin):

        def shown(*words, user=user):
            return json.loads(user.gpufence(*words, "-n", team.namespace, "-o", "json").stdout)

        shares = {each["model"]: each for each in shown("available")["offers"] if each["kind"] == "share"}
        assert shares["l4"]["gpusLimitedBy"] == "the model's quota of gpus (1 of 1 in use)"
        assert (shares["l4"]["gpus"], shares["h100"]["gpus"], shares["h100"]["memory"]) == (0, 1, "80Gi")
        assert [each["models"] for each in shown("queue", "--model", "l4")["pods"]] == [["l4"]]
        assert shown("queue", "--model", "h100")["pods"] == []
        checked = user.gpufence("check", "-f", "-", stdin=json.dumps(team.pod(memory="1Gi")))
        assert "model: l4, or else h100" in checked.stdout
    assert alice.gpufence("available", "--model", "l4").returncode == 1
    (entry,) = json.loads(cluster.admin.gpufence("projects", "-n", team.namespace, "-o", "json").stdout)["projects"]
    assert [(each["used"]["gpus"], each["quota"]) for each in entry["models"]] == [(1, {"gpus": 1}), (0, {"gpus": 2})]
