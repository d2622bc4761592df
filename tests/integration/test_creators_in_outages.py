"""The policies that keep a workload's creator true while the webhook is down."""

from contextlib import contextmanager
from itertools import product

import pytest

from devtools.local.rest import path_of
from devtools.waiting import wait_for
from gpufence.admission.scale_ups import ScaleUp, key_of
from gpufence.api import names
from tests.builders import container, workload
from tests.colleagues import (
    CREATOR,
    EDITS,
    MINE,
    OTHER_WORK,
    RESTART,
    RESTORER,
    SCALABLE,
    bind_accounts,
    creator,
    has_settled,
    in_a_rollout,
    kubernetes_behind,
    members,
    one_of_alices,
    replica_sets,
    scale,
    scale_in_vain,
    users,
)

VALUES = {"trustedCreators": [RESTORER]}


@pytest.fixture(scope="module")
def team(new_team):
    return new_team(quota={"gpus": 1000})


@pytest.fixture(scope="module")
def accounts(team, rest):
    return bind_accounts(team, rest)


@contextmanager
def outage(installation):
    installation.webhooks[0].process.kill()
    try:
        yield
    finally:
        installation.webhooks[0].restart()


def test_while_the_webhook_is_down_only_scaling_up_a_colleagues_gpu_workload_is_refused(team, accounts, installation):
    hers = [path_of(accounts["alice"].create(workload(kind, team.pod(), replicas=0)).checked()) for kind in SCALABLE]
    on_cpus = path_of(accounts["alice"].create(workload("Deployment", team.pod(container(gpus=None)))).checked())
    with outage(installation):
        scale(accounts["bob"], on_cpus, 2).checked()
        for path in hers:
            for who in ("bob", "local"):
                assert f"set the annotation {CREATOR} to " in scale(accounts[who], path, 1).message
            for who, replicas in (("alice", 1), ("autoscaler", 2), ("restorer", 3), ("bob", 1)):
                scale(accounts[who], path, replicas).checked()
            accounts["bob"].patch(path, {"metadata": {"annotations": {CREATOR: "bob"}}}).checked()
            wait_for(lambda path=path: scale(accounts["bob"], path, 2).ok)


def test_that_still_holds_after_the_chart_is_installed_again(team, accounts, installation, rest):
    """An API server does not start its cache of a policy's parameters a second time."""
    policies = [each for each in installation.objects if each["kind"].startswith("ValidatingAdmissionPolicy")]
    removed = [each for each in policies if "helm.sh/resource-policy" not in each["metadata"].get("annotations", {})]
    before = one_of_alices(team, accounts, "Deployment")

    def is_refused(path):
        scale(rest, path, 0).checked()
        return scale(accounts["bob"], path, 1).status == 403

    with outage(installation):
        wait_for(lambda: is_refused(before))
        for body in removed:
            rest.delete(path_of(body)).checked()
        wait_for(lambda: not is_refused(before))
        installation.apply_chart(VALUES)
        after = accounts["alice"].create(workload("Deployment", team.pod(), annotations={CREATOR: "alice"})).checked()
        wait_for(lambda: is_refused(path_of(after)), seconds=20)
        wait_for(lambda: accounts["bob"].patch(f"{path_of(after)}?dryRun=All", {"spec": MINE}).status == 403)


def test_while_the_webhook_is_down_other_work_needs_its_editors_name(team, accounts, installation):
    path = path_of(accounts["alice"].create(workload("Deployment", team.pod(), replicas=2)).checked())
    with outage(installation):
        for change in (*OTHER_WORK, {"replicas": 3}):
            assert f"set the annotation {CREATOR} to bob" in accounts["bob"].patch(path, {"spec": change}).message
        erased = {"metadata": {"annotations": {CREATOR: None}}, "spec": OTHER_WORK[0]}
        assert f"set the annotation {CREATOR} to bob" in accounts["bob"].patch(path, erased).message
        for who, change in (("bob", RESTART), ("bob", {"replicas": 1}), ("autoscaler", {"replicas": 2})):
            accounts[who].patch(path, {"spec": change}).checked()
        accounts["alice"].patch(path, {"spec": OTHER_WORK[0]}).checked()
        accounts["bob"].patch(path, {"metadata": {"annotations": {CREATOR: "bob"}}, "spec": OTHER_WORK[1]}).checked()


def test_while_the_webhook_is_down_a_colleagues_record_cannot_be_dropped(team, accounts, installation):
    path, dropped = one_of_alices(team, accounts, "Deployment"), {"metadata": {"annotations": {CREATOR: None}}}
    with outage(installation):
        assert f"keep the annotation {CREATOR}" in accounts["bob"].patch(path, dropped).message
        # The webhook is not called for a workload without GPUs, so it would not put that record back either.
        on_cpus = workload("Deployment", team.pod(container(gpus=None)), annotations={CREATOR: "alice"})
        accounts["bob"].patch(path_of(accounts["alice"].create(on_cpus).checked()), dropped).checked()
        accounts["alice"].patch(path, dropped).checked()


def test_while_the_webhook_is_down_exactly_the_edits_that_would_change_the_creator_are_refused(
    team, accounts, installation
):
    edits = [
        *EDITS,
        ("bob", "suspended", {"suspend": False}, "bob"),
        ("autoscaler", "suspended", {"suspend": False}, "alice"),
    ]
    paths = {kind: one_of_alices(team, accounts, kind) for kind in ("Deployment", "Job", "CronJob", "DaemonSet")}
    paths["suspended"] = one_of_alices(team, accounts, "Job", suspend=True)
    with outage(installation):
        wrong = []
        for who, kind, change, answers in edits:
            response = accounts[who].patch(f"{paths[kind]}?dryRun=All", {"spec": change})
            if (response.status, f"set the annotation {CREATOR}" in str(response.body)) != (
                (200, False) if answers == "alice" else (403, True)
            ):
                wrong.append((who, kind, change, response.status))
        assert wrong == []


def test_while_the_webhook_is_down_no_scale_up_adds_pods_to_a_colleagues_old_replica_set(new_team, installation):
    _, by_bob, _, bob = in_a_rollout(new_team, "bob")
    _, by_alice, alice, _ = in_a_rollout(new_team, "alice")
    team, *_ = members(new_team)
    at_rest = one_of_alices(team, {"alice": alice}, "Deployment")
    his_name, more = {"metadata": {"annotations": {CREATOR: "bob"}}}, {"replicas": 8}
    with outage(installation):
        for path, change in (
            (f"{by_bob}/scale", {"spec": more}),
            (by_bob, {"spec": more}),
            (by_bob, {"spec": {"strategy": {"rollingUpdate": {"maxSurge": "500%"}}}}),
            (by_alice, his_name | {"spec": more}),
            (at_rest, his_name | {"spec": MINE | more}),
        ):
            assert "old ReplicaSets" in bob.patch(path, change).message

        # Her own rollout, his scale-down, and a Deployment that has no old ReplicaSet.
        scale(alice, by_alice, 2).checked()
        alice.patch(by_alice, {"spec": {"replicas": 3}}).checked()
        scale(bob, by_bob, 0).checked()
        bob.patch(at_rest, his_name | {"spec": more}).checked()

        bob.patch(by_alice, his_name).checked()
        wait_for(lambda: "old ReplicaSets" in scale(bob, by_alice, 8).message)
        bob.patch(by_alice, {"metadata": {"annotations": {names.SOLE_CREATOR_ANNOTATION: "bob"}}}).checked()
        wait_for(lambda: scale(bob, by_alice, 8).ok)


def test_a_scale_up_keeps_its_record_if_the_webhook_ends_before_kubernetes_acts_on_it(new_team, installation, rest):
    team, path, _, bob = in_a_rollout(new_team, "alice")
    with kubernetes_behind(team):
        scale(bob, path, 8).checked()
        installation.webhooks[0].process.kill()
    with outage(installation):
        wait_for(lambda: sum(each["spec"]["replicas"] for each in replica_sets(team)) >= 8, seconds=30)
    wait_for(lambda: has_settled(team, path), seconds=60)
    assert users(team).count("alice") == 2
    wait_for(lambda: names.SCALE_UP_ANNOTATION not in rest.get(path)["metadata"]["annotations"])
    assert {creator(rest, path), *(each["metadata"]["annotations"][CREATOR] for each in replica_sets(team))} == {"bob"}


def test_nobody_can_record_a_scale_up_in_a_colleagues_name(team, accounts, installation):
    stored = accounts["bob"].create(workload("StatefulSet", team.pod(), replicas=0)).checked()
    forged = {"metadata": {"annotations": {names.SCALE_UP_ANNOTATION: f"1 0 {stored['metadata']['uid']} - alice"}}}
    assert (
        names.SCALE_UP_ANNOTATION
        not in accounts["bob"].patch(path_of(stored), forged).checked()["metadata"]["annotations"]
    )
    with outage(installation):
        assert "gpufence's to write" in accounts["bob"].patch(path_of(stored), forged).message
        # Nor in their own, on a workload that stays a colleague's.
        assert "gpufence's to write" in accounts["alice"].patch(path_of(stored), forged).message


def test_while_the_webhook_is_down_nobody_else_carries_out_a_scale_that_has_failed(team, accounts, installation):
    path = path_of(accounts["alice"].create(workload("StatefulSet", team.pod(), replicas=1)).checked())
    scale_in_vain(accounts["bob"], path, 2)
    with outage(installation):
        for size in (1, 3):
            scale(accounts["autoscaler"], path, size).checked()
            for who, subresource in product(("alice", "autoscaler"), ("", "/scale")):
                assert "has failed" in accounts[who].patch(path + subresource, {"spec": {"replicas": 2}}).message
        accounts["alice"].patch(path, {"metadata": {"annotations": {names.SCALE_UP_ANNOTATION: None}}}).checked()
        scale(accounts["alice"], path, 1).checked()
        wait_for(lambda: scale(accounts["alice"], path, 2).ok)


def test_while_the_webhook_is_down_no_other_work_goes_under_a_colleagues_scale_up(team, accounts, installation):
    stored = accounts["bob"].create(workload("StatefulSet", team.pod(), replicas=1)).checked()
    path, hers = path_of(stored), ScaleUp(1, 0, stored["metadata"]["uid"], {key_of(stored): 0}, "alice")
    with outage(installation):
        # As if the webhook had ended just after her scale.
        record = {"metadata": {"annotations": {names.SCALE_UP_ANNOTATION: hers.text}}}
        installation.account("webhook").rest.patch(path, record).checked()
        assert "someone else's scale" in accounts["bob"].patch(path, {"spec": MINE}).message
        its_name = {"metadata": {"annotations": {CREATOR: f"system:serviceaccount:{team.namespace}:default"}}}
        assert "someone else's scale" in accounts["local"].patch(path, its_name).message
        accounts["bob"].patch(
            path, {"metadata": {"annotations": {names.SCALE_UP_ANNOTATION: None}}, "spec": MINE}
        ).checked()


def test_no_rollback_brings_a_sole_creator_back_while_a_colleagues_replica_set_is_in_use(
    new_team, installation, cluster
):
    team, alice, bob = members(new_team, quota={"gpus": 20})
    path = path_of(alice.create(workload("Deployment", team.pod(), name="hers", replicas=2)).checked())
    for who, change in ((alice, {"replicas": 1}), (bob, MINE)):
        wait_for(lambda: has_settled(team, path))
        who.patch(path, {"spec": change}).checked()
    wait_for(lambda: has_settled(team, path))
    kubectl = cluster.kubeconfig("alice", namespace=team.namespace).kubectl
    with outage(installation):
        assert names.SOLE_CREATOR_ANNOTATION in kubectl("rollout", "undo", "deployment/hers").stderr
        for annotation in (CREATOR, names.SOLE_CREATOR_ANNOTATION):
            alice.patch(path, {"metadata": {"annotations": {annotation: "alice"}}}).checked()
        wait_for(lambda: {each["metadata"]["annotations"][CREATOR] for each in replica_sets(team)} == {"alice"})
        assert kubectl("rollout", "undo", "deployment/hers").returncode == 0


def test_an_old_scale_up_does_not_come_back_with_a_rollback(new_team, installation, cluster):
    team, alice, bob = members(new_team, quota={"gpus": 20})
    path = path_of(alice.create(workload("Deployment", team.pod(), name="hers", replicas=1)).checked())
    scale(bob, path, 2).checked()
    wait_for(lambda: creator(team.rest, path) == "bob" and has_settled(team, path))
    for change in ({"metadata": {"annotations": {CREATOR: "alice"}}}, {"spec": MINE}):
        alice.patch(path, change).checked()
        wait_for(lambda: has_settled(team, path))
    with outage(installation):
        done = cluster.kubeconfig("alice", namespace=team.namespace).kubectl("rollout", "undo", "deployment/hers")
    assert done.returncode == 0, done.stderr
