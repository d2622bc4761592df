"""The ledger under races and edits."""

import threading
from collections import Counter
from dataclasses import replace

import pytest

from devtools.local.rest import path_of
from devtools.waiting import wait_for
from gpufence.kube.conditions import find_condition
from gpufence.quota.codec import decode_ledger, encode_ledger
from tests.builders import container, pod
from tests.teams import in_parallel, new_namespace

REPLICAS = 2


def burst(team, count, namespace=None):
    spaces = [namespace] if namespace else team.namespaces
    return Counter(in_parallel(lambda n: team.create(namespace=spaces[n % len(spaces)]).status, range(count), count))


def test_one_quota_fills_across_namespaces_refuses_and_frees(new_team, rest):
    team = new_team(namespaces=2, quota={"gpus": 8, "memory": "64Gi"})
    held = [team.create(namespace=name, memory="28Gi").checked() for name in team.namespaces]
    team.wait_for_use(memory="56Gi")
    refused = team.create(memory="16Gi")
    assert refused.status == 403
    assert (
        f'GPU quota of project "{team.name}" exceeded: memory: asked 16Gi, in use 56Gi of 64Gi.\n'
        f"Ask for 8Gi or less (annotation gpufence.dev/memory), "
        f"or see who holds it: gpufence pods --project {team.name}"
    ) in refused.message
    rest.delete(path_of(held[1]))
    assert team.create(memory="16Gi").ok
    team.wait_for_use(gpus=2, exclusiveGpus=0, memory="44Gi", threadPercentage=0, pods=2)


def test_a_gated_pod_is_charged_and_an_ended_one_is_not(new_team, rest):
    team = new_team(quota={"gpus": 1})
    gated = team.create(schedulingGates=[{"name": "example.com/queue"}]).checked()
    assert team.create().status == 403
    rest.patch(f"{path_of(gated)}/status", {"status": {"phase": "Succeeded"}}).checked()
    assert team.create().ok


def test_dry_runs_reserve_nothing(new_team):
    team = new_team(quota={"gpus": 1})
    assert [team.create(dry_run=True).status for _ in range(3)] == [201] * 3
    assert team.create().ok
    assert team.create(dry_run=True).status == 403


def test_short_lived_pods_leak_nothing(new_team, rest):
    team = new_team(quota={"gpus": 4})

    def come_and_go(_):
        response = team.create()
        return response.ok and rest.delete(path_of(response.body)).ok

    assert all(in_parallel(come_and_go, range(100), workers=2))
    team.assert_exact(seconds=10)


def test_an_immediate_replacement_is_admitted(new_team, rest):
    team = new_team(quota={"gpus": 1})
    for _ in range(30):
        rest.delete(path_of(team.create().checked())).checked()


def test_creating_existing_pods_again_does_not_fill_the_quota(new_team):
    team = new_team(quota={"gpus": 3})
    team.create(name="same").checked()
    assert [team.create(name="same").status for _ in range(10)] == [409] * 10
    assert burst(team, 4) == {201: 2, 403: 2}


def test_a_project_lowered_below_its_use_stops_nothing_and_admits_nothing(new_team, rest):
    team = new_team(quota={"gpus": 5})
    assert burst(team, 5) == {201: 5}
    team.edit(quota={"gpus": 2})
    assert burst(team, 5) == {403: 5}
    wait_for(lambda: find_condition(rest.get(team.path), "OverQuota"))
    assert len(team.live_pods()) == 5
    team.delete_pods()
    team.assert_exact(seconds=10)


def test_a_project_made_again_counts_its_pods_before_admitting(new_team, rest):
    team = new_team(quota={"gpus": 5})
    assert burst(team, 3) == {201: 3}
    rest.delete(team.path).checked()
    rest.create(team.body).checked()
    assert burst(team, 10) == {201: 2, 403: 8}
    team.assert_exact(seconds=10)


@pytest.mark.parametrize("by", ["list", "label"])
def test_a_moved_namespace_brings_its_pods_along(new_team, rest, by):
    moved = new_namespace(rest, {by: "old"})
    old, new = (new_team(quota={"gpus": 5}, namespaceSelector={"matchLabels": {by: side}}) for side in ("old", "new"))
    assert burst(old, 3, moved) == {201: 3}
    if by == "list":
        new.edit(namespaces=[new.namespace, moved])
    else:
        rest.patch(f"/api/v1/namespaces/{moved}", {"metadata": {"labels": {by: "new"}}}).checked()
    wait_for(
        lambda: (
            rest.create(pod(namespace=moved), dry_run=True).checked()["metadata"]["labels"].get("gpufence.dev/project")
            == new.name
        )
    )
    new.namespaces.append(moved)
    assert burst(new, 10) == {201: 2, 403: 8}
    old.wait_for_use(gpus=0)
    new.assert_exact(seconds=10)
    old.assert_exact(seconds=10)


def test_a_namespace_that_keeps_moving_under_load_never_gets_more_than_one_quota(new_team, rest):
    moved = new_namespace(rest, {"side": "a"})
    teams = [new_team(namespaces=[], quota={"gpus": 5}, namespaceSelector={"matchLabels": {"side": s}}) for s in "ab"]
    done = threading.Event()

    def work(number):
        if number:
            return [rest.create(pod(namespace=moved)).status for _ in iter(done.is_set, True)]
        try:
            for turn in range(1, 9):
                rest.patch(f"/api/v1/namespaces/{moved}", {"metadata": {"labels": {"side": "ab"[turn % 2]}}}).checked()
                rest.delete(f"/api/v1/namespaces/{moved}/pods").checked()
                teams[turn % 2].wait_for_use(gpus=5)
                assert len(rest.items(f"/api/v1/namespaces/{moved}/pods")) <= 5
        finally:
            done.set()
        return []

    assert {status for statuses in in_parallel(work, range(7)) for status in statuses} == {201, 403}
    teams[0].namespace, teams[0].namespaces = moved, [moved]
    teams[0].assert_exact(seconds=10)


def test_a_ledger_restored_from_elsewhere_is_counted_afresh(new_team, rest):
    team = new_team(quota={"gpus": 3})
    team.create().checked()
    team.wait_for_use(gpus=1)
    ledger = decode_ledger(team.status()["ledger"])
    ahead = replace(ledger, stamp=ledger.stamp._replace(resource_version=10**12, term=999), used=ledger.used.times(3))
    rest.patch(f"{team.path}/status", {"status": {"ledger": encode_ledger(ahead)}}).checked()
    team.assert_exact(seconds=10)


def test_a_damaged_ledger_is_counted_afresh(new_team, rest):
    team = new_team(quota={"gpus": 3})
    team.create(container(gpus=2)).checked()
    team.wait_for_use(gpus=2)
    rest.patch(f"{team.path}/status", {"status": {"ledger": "{"}}).checked()
    assert burst(team, 4) == {201: 1, 403: 3}


@pytest.mark.alone
@pytest.mark.parametrize("replicas", [2, 1, 3])
def test_200_creates_at_once_against_a_quota_of_50(installation, new_team, replicas):
    installation.start_webhooks(replicas)
    team = new_team(namespaces=2, quota={"gpus": 50})
    assert burst(team, 200) == {201: 50, 403: 150}
    assert all(
        each.metric("gpufence_admission_decisions_total", project=team.name, kind="Pod")
        for each in installation.webhooks
    )
    team.assert_exact(seconds=10)
