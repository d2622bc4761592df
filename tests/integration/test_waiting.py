"""The line, with the real scheduler and controllers."""

import json
from functools import partial

import pytest

from devtools.local.nodes import SimulatedNode, gpu
from devtools.local.rest import path_of
from devtools.waiting import wait_for
from gpufence.api import names
from gpufence.kube.conditions import find_condition
from tests.builders import container, workload
from tests.lines import (
    ENDS,
    events_of,
    finish,
    gang,
    is_gated,
    message_of,
    names_of,
    never_over,
    path_to,
    released,
    wait_for_line,
    wait_for_released,
)
from tests.teams import bind

REPLICAS = 2
KUEUE = {"schedulingGates": [{"name": "kueue.x-k8s.io/admission"}]}


@pytest.fixture(scope="module")
def new_team(installation, new_team):
    SimulatedNode(installation=installation, name="node", gpus=[gpu()], sharing="mps", replicas=400).register()
    return partial(new_team, whenFull="Wait")


def test_sixty_bare_pods_are_all_created_and_run_in_their_order(new_team, rest):
    team = new_team(quota={"gpus": 8})
    with never_over(team, 8):
        assert [team.create(name=f"p{99 - n}", **ENDS).status for n in range(60)] == [201] * 60
        wait_for_line(team, 52)
        assert team.status()["used"]["gpus"] <= 8
        for first in range(0, 60, 8):
            expected = sorted(f"p{99 - n}" for n in range(first, min(first + 8, 60)))
            finish(rest, *wait_for(lambda e=expected: names_of(pods := released(team)) == e and pods))
    wait_for_line(team, 0)
    team.wait_for_use(gpus=0)


@pytest.mark.parametrize(
    ("kind", "count"), [("Job", "parallelism"), ("Deployment", "replicas"), ("StatefulSet", "replicas")]
)
def test_a_workloads_pods_exist_and_take_freed_quota_without_their_controller(new_team, rest, kind, count):
    team = new_team(quota={"gpus": 1})
    holder = team.create().checked()
    assert "Some will wait" in str(rest.create(workload(kind, team.pod(), **{count: 2})).warnings)
    wait_for(lambda: team.status()["waitingPods"])
    waiting = {pod["metadata"]["uid"] for pod in team.pods() if pod["metadata"]["uid"] != holder["metadata"]["uid"]}
    rest.delete(path_of(holder)).checked()
    wait_for(lambda: [pod for pod in team.pods() if pod["metadata"]["uid"] in waiting and pod["spec"].get("nodeName")])
    assert events_of(team, "FailedCreate") == []


def test_two_gangs_never_hold_half_each(new_team, rest):
    team = new_team(quota={"gpus": 6})
    holder = team.create(container(gpus=3), memory="1Gi").checked()
    for name in ("one", "two"):
        rest.create(workload("Job", team.pod(**gang(4)), name=name, parallelism=4, completions=4)).checked()
    wait_for_line(team, 8)
    assert names_of(released(team)) == names_of([holder])
    rest.delete(path_of(holder)).checked()
    for waiting in (4, 0):
        pods = wait_for_released(team, 4)
        wait_for_line(team, waiting)
        assert (len(released(team)), len({pod["metadata"]["labels"]["app"] for pod in pods})) == (4, 1)
        finish(rest, *pods)


@pytest.mark.parametrize("kind", ["Deployment", "StatefulSet"])
def test_after_a_drain_production_gets_its_quota_back_before_a_sweep(new_team, rest, kind):
    team = new_team(quota={"gpus": 2})
    alice, bob = (bind(rest, name, "edit", team.namespace) for name in ("alice", "bob"))
    alice.create(workload(kind, team.pod(), name="serve")).checked()
    (serving,) = wait_for(lambda: [pod for pod in team.pods() if pod["status"]["phase"] == "Running"])
    bob.create(workload("Job", team.pod(), name="sweep", parallelism=5)).checked()
    wait_for_line(team, 4)
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": serving["metadata"]["name"]}}
    rest.request("POST", f"{path_to(serving)}/eviction", eviction).checked()
    wait_for(lambda: serving["metadata"]["uid"] not in str(team.pods()))
    assert sorted(pod["metadata"]["labels"]["app"] for pod in wait_for_released(team, 2)) == ["serve", "sweep"]


def test_priority_comes_from_the_pods_class(new_team, rest):
    team = new_team(quota={"gpus": 1})
    urgent = {"metadata": {"name": "urgent"}, "value": 10}
    rest.request("POST", "/apis/scheduling.k8s.io/v1/priorityclasses", urgent).checked()
    holder = team.create(**ENDS).checked()
    wait_for_released(team, 1)
    team.create(name="older").checked()
    team.create(name="urgent", priorityClassName="urgent").checked()
    wait_for_line(team, 2)
    finish(rest, holder)
    assert names_of(wait_for_released(team, 1)) == ["urgent"]


def test_what_could_never_fit_is_refused_and_a_node_name_is_treated_as_before(new_team):
    team = new_team(quota={"gpus": 1})
    assert "the whole quota is 1" in team.create(container(gpus=2)).message
    assert not is_gated(team.create(nodeName="node").checked())
    assert "exceeded quota for now" in team.create(nodeName="node").message
    assert "one name" in team.create(**gang(2)).message
    assert "whole number" in team.create(**gang("2.5", "g")).message


def test_a_waiting_pod_says_why_and_stays_known_to_autoscalers_as_gated(new_team, rest):
    team = new_team(quota={"gpus": 2}, perUser={"gpus": 1})
    team.create().checked()
    own, alone = team.create().checked(), team.create(**gang(2, "pair")).checked()
    assert "than perUser leaves" in message_of(rest, own)
    assert 'not all 2 members of "pair"' in message_of(rest, alone)
    assert find_condition(rest.get(path_of(own)), "PodScheduled")["reason"] == "SchedulingGated"
    wait_for(lambda: len(events_of(team, "GPUQueued")) == 2)
    team.create(**gang(2, "pair")).checked()
    wait_for(lambda: "its gang of 2 needs more than one user may have" in message_of(rest, alone))


def test_a_pod_behind_another_gate_is_neither_charged_nor_released_until_that_is_gone(new_team, rest):
    team = new_team(quota={"gpus": 2})
    theirs = team.create(name="theirs", **KUEUE).checked()
    team.create(name="later").checked()
    team.wait_for_use(gpus=1)
    assert (names_of(released(team)), team.status()["waitingPods"]) == (["later"], 0)
    bind(rest, "kueue", "edit", team.namespace).patch(
        path_of(theirs), {"spec": {"schedulingGates": [{"name": names.QUOTA_GATE}]}}
    ).checked()
    team.wait_for_use(gpus=2)


def test_nobody_else_can_remove_the_gate_or_change_how_a_pod_waits(new_team, rest):
    team = new_team(quota={"gpus": 2})
    pod = team.create(**gang(2, "pair")).checked()
    keys = (*names.LINE_ANNOTATIONS, names.QUEUED_AT_ANNOTATION, names.RELEASED_AT_ANNOTATION)
    patches = [{"spec": {"schedulingGates": None}}, *({"metadata": {"annotations": {key: "1"}}} for key in keys)]
    for caller in (bind(rest, "alice", "admin", team.namespace), rest):
        assert [caller.patch(path_of(pod), patch).status for patch in patches] == [403] * len(patches)
        assert caller.patch(path_of(pod), {"metadata": {"labels": {"mine": "1"}}}).ok


def test_the_webhook_may_do_nothing_to_a_pod_but_release_it_and_say_why_it_waits(installation, new_team, rest):
    team, webhook = new_team(), installation.account("webhook").rest
    pod = path_of(team.create(**KUEUE).checked())

    def message(text, **more):
        patch = {"status": {"conditions": [{"type": "PodScheduled", "message": text, **more}]}}
        return webhook.request("PATCH", f"{pod}/status", patch, kind="strategic-merge-patch+json").status

    forbidden = [
        {"spec": {"schedulingGates": None}},
        {"spec": {"activeDeadlineSeconds": 5}},
        {"metadata": {"labels": {"a": "b"}}},
        {"metadata": {"annotations": {names.USER_ANNOTATION: "bob"}}},
        {"metadata": {"finalizers": ["example.com/mine"]}},
    ]
    assert [webhook.patch(pod, patch).status for patch in forbidden] == [403] * len(forbidden)
    assert webhook.patch(f"{pod}/status", {"status": {"phase": "Failed"}}).status == 403
    assert (message("why", reason="Other"), message("why")) == (403, 200)
    assert webhook.patch(pod, {"spec": KUEUE}).ok
    assert message("too late") == 403


def test_a_copy_of_a_waiting_pod_has_the_gate_only_where_it_belongs(new_team):
    copied = {"schedulingGates": [{"name": names.QUOTA_GATE}], "dry_run": True}
    assert new_team().create(**copied).checked()["spec"]["schedulingGates"] == copied["schedulingGates"]
    for team, fields in (
        (new_team(mode="Audit"), {}),
        (new_team(whenFull="Refuse"), {}),
        (new_team(), {"nodeName": "node"}),
    ):
        assert not is_gated(team.create(**copied, **fields).checked())


def test_a_gang_that_does_not_all_find_a_node_is_reported_and_if_preemptible_evicted(cluster, installation, new_team):
    team = new_team(queue={"gangStartTimeout": "2s"})
    for name, more in (("stays", {}), ("goes", {names.PREEMPTIBLE_ANNOTATION: "true"}), ("starts", {})):
        team.create(name=f"{name}-0", **gang(2, name, **more)).checked()
        nowhere = {} if name == "starts" else {"nodeSelector": {"pool": "none"}}
        team.create(name=f"{name}-1", **gang(2, name, **more), **nowhere).checked()
    wait_for(lambda: names_of(team.pods()) == ["starts-0", "starts-1", "stays-0", "stays-1"])
    wait_for(lambda: len(events_of(team, "GPUGangNotStarted")) == 4)
    labels = {"project": team.name, "finding": "GangNotStarted"}
    wait_for(lambda: sum(each.metric("gpufence_findings", **labels) for each in installation.webhooks) == 2)
    listed = json.loads(cluster.admin.gpufence("pods", "-n", team.namespace, "-o", "json").stdout)["pods"]
    assert [each["name"] for each in listed if each["findings"] == ["GangNotStarted"]] == ["stays-0", "stays-1"]
    assert f'{team.namespace}: gang "stays"' in cluster.admin.gpufence("doctor").stdout


def test_after_a_switch_to_refuse_the_line_drains_within_the_quota(new_team, rest):
    team = new_team(quota={"gpus": 1})
    with never_over(team, 1):
        pods = [
            team.create(**ENDS).checked(),
            team.create(**ENDS).checked(),
            team.create(**ENDS, **gang(2, "g")).checked(),
        ]
        team.edit(whenFull="Refuse")
        team.wait_until_counted()
        assert "in use 3 of 1 (2 of it kept for pods that wait)" in team.create().message
        finish(rest, *pods)


@pytest.mark.parametrize("change", ["Audit", "delete"])
def test_audit_and_deleting_the_project_release_everyone(new_team, rest, change):
    team = new_team(quota={"gpus": 1})
    for fields in ({}, {}, KUEUE, gang(2, "half")):
        team.create(**fields).checked()
    wait_for_line(team, 2)
    team.edit(mode="Audit") if change == "Audit" else rest.delete(team.path).checked()
    wait_for_released(team, 4)
