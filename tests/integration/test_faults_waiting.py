"""The line under crashes, freezes, moves and races, and its ways out."""

import json
import signal
from functools import partial

import pytest

from devtools.local.nodes import SimulatedNode, gpu
from devtools.local.rest import path_of
from devtools.waiting import wait_for
from gpufence.api import names
from tests.ledgers import read_ledger
from tests.lines import ENDS, gang, leader_of, names_of, never_over, path_to, released, wait_for_line, wait_for_released
from tests.reviews import CONFIGURATIONS
from tests.teams import bind, in_parallel

REPLICAS = 2
VALUES = {"maxWaitingPods": 300}


@pytest.fixture(scope="module")
def new_team(installation, new_team):
    SimulatedNode(installation=installation, name="node", gpus=[gpu()], sharing="mps", replicas=400).register()
    return partial(new_team, whenFull="Wait")


def drain(team, rest, until=0):
    """Ends whatever has been released, until only that many pods are left."""

    def is_drained():
        for pod in released(team):
            rest.request("DELETE", path_to(pod), {"gracePeriodSeconds": 0})
        return len(team.pods()) <= until

    wait_for(is_drained, "the line to drain", seconds=90)


def test_kill_9_holds_and_racing_node_names_overshoot_no_limit_and_leave_nobody_stuck(installation, new_team, rest):
    team = new_team(quota={"gpus": 6}, perUser={"gpus": 4}, holdAfterStop="1s")
    users = [bind(rest, name, "edit", team.namespace) for name in ("alice", "bob")]
    assert set(in_parallel(lambda n: users[n % 2].create(team.pod(**ENDS)).status, range(60))) == {201}

    def race(number):
        if number:
            return [users[number % 2].create(team.pod(nodeName="node")).status for _ in range(8)]
        return drain(team, rest, until=30) or []

    with never_over(team, 6, per_user=4):
        assert 403 in {status for statuses in in_parallel(race, range(3)) for status in statuses}
        for pod in released(team):
            rest.delete(path_to(pod))
        leader_of(installation).restart()
        drain(team, rest)
    # A pod that was released and deleted between two leaders is never seen, and its reservation takes over a minute.
    wait_for(lambda: not read_ledger(team)["reservations"], seconds=120)


@pytest.mark.long
def test_a_leader_that_is_frozen_in_mid_gang_is_finished_by_the_next_and_does_no_harm(installation, new_team, rest):
    team, leader = new_team(quota={"gpus": 150}), leader_of(installation)
    holder = team.create(**ENDS).checked()
    wait_for_released(team, 1)
    for name in ("first", "second"):
        in_parallel(lambda _, name=name: team.create(**gang(150, name)).checked(), range(150), workers=8)
    wait_for_line(team, 300)
    with never_over(team, 150):
        rest.request("DELETE", path_of(holder), {"gracePeriodSeconds": 0}).checked()
        wait_for(lambda: team.status()["waitingPods"] == 150, pause=0.001)
        leader.process.send(signal.SIGSTOP)
        try:
            assert len(released(team)) < 150
            pods = wait_for_released(team, 150, seconds=60)
        finally:
            leader.process.send(signal.SIGCONT)
        wait_for(lambda: sum(each.metric("gpufence_accountant") for each in installation.webhooks) == 1)
        assert names_of(released(team)) == names_of(pods)
        assert {pod["metadata"]["annotations"][names.GANG_ANNOTATION] for pod in pods} == {"first"}
    rest.request("DELETE", f"/api/v1/namespaces/{team.namespace}/pods", {"gracePeriodSeconds": 0}).checked()


def test_a_moved_namespace_takes_its_line_along(new_team, rest):
    old, new = new_team(quota={"gpus": 2}), new_team(quota={"gpus": 3})
    for _ in range(12):
        old.create().checked()
    wait_for_line(old, 10)
    with never_over(old, 3):
        old.edit(namespaces=[])
        wait_for_line(old, 0)
        new.edit(namespaces=old.namespaces)
        wait_for_line(new, 9)
        drain(old, rest)


def test_a_pod_beyond_the_lines_length_is_refused_but_not_a_newcomers(new_team, rest):
    team = new_team(quota={"gpus": 1})
    in_parallel(lambda _: team.create().checked(), range(301), workers=8)
    wait_for(lambda: "the line of project" in team.create(dry_run=True).message)
    assert "exceeded quota" in team.create().message
    assert bind(rest, "bob", "edit", team.namespace).create(team.pod()).ok
    team.delete_pods()


def test_available_and_check_tell_an_admin_when_their_answer_is_not_being_enforced(
    cluster, installation, new_team, rest
):
    team = new_team(quota={"gpus": 1})

    def warned():
        where, manifest = ("-n", team.namespace), json.dumps(team.pod())
        done = (
            cluster.admin.gpufence("available", *where),
            cluster.admin.gpufence("check", "-f-", *where, stdin=manifest),
        )
        assert [each.returncode for each in done] == [0, 0]
        return ["switched off" in each.stderr for each in done]

    assert warned() == [False, False]
    for webhook in installation.webhooks:
        webhook.process.kill()
    assert warned() == [True, True]
    for path in CONFIGURATIONS.values():
        rest.delete(path).checked()
    wait_for(lambda: team.create(dry_run=True).ok)
    assert warned() == [True, True]
    installation.start_webhooks(REPLICAS)


def test_the_emergency_switch_releases_everyone_with_or_without_a_webhook(cluster, installation, new_team, rest):
    def switch_off():
        for path in CONFIGURATIONS.values():
            rest.delete(path).checked()

    def fill(team):
        for _ in range(4):
            team.create().checked()
        wait_for_line(team, 3)
        # A pod leaves the line a moment before it loses its gate.
        wait_for_released(team, 1)
        return team

    team = fill(new_team(quota={"gpus": 1}))
    refused = cluster.admin.gpufence("release")
    assert (refused.returncode, "admission is on" in refused.stderr, len(released(team))) == (1, True, 1)
    switch_off()
    wait_for_released(team, 4)

    installation.start_webhooks(1)
    team = fill(new_team(quota={"gpus": 1}))
    installation.webhooks[0].process.kill()
    switch_off()
    assert cluster.admin.gpufence("release").stdout == "Released 3 pods.\n"
    assert len(released(team)) == 4
