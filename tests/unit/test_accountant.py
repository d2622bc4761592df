"""The real accountant and ledger writer, on virtual time."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime

import pytest

from gpufence.api import names
from gpufence.kube.conditions import timestamp
from gpufence.quota.dimensions import EXCLUSIVE_GPUS, GPUS
from gpufence.quota.reserving import RELEASE_WAIT_SECONDS
from tests.claims import claim, using, whole
from tests.virtual import Cluster

WRITE = ("PUT", f"{names.PROJECTS_PATH}/vision/status")


@pytest.fixture
def cluster(clock):
    cluster = Cluster(clock)
    cluster.add_project(quota={"gpus": 2})
    yield cluster
    assert not clock.bugs


@pytest.fixture
def leader(cluster):
    return cluster.start_replica()


def run_pod(cluster, process, **fields):
    body = cluster.new_pod(**fields)
    assert cluster.clock.finish(process.reserve(body)) == []
    stored = cluster.store.save("pods", body)
    cluster.clock.seconds_until(lambda: not cluster.ledger().reservations)
    return stored


def test_a_burst_over_two_replicas_is_admitted_exactly_and_in_few_writes(clock, cluster, leader):
    cluster.edit_project("vision", quota={"gpus": 50})
    processes = [leader, cluster.start_replica()]
    answers = [clock.start(processes[n % 2].reserve(cluster.new_pod())) for n in range(200)]
    clock.finish(asyncio.wait(answers))
    assert sum(not each.result() for each in answers) == len(cluster.ledger().reservations) == 50
    assert sum(each.api.calls.count(WRITE) for each in processes) < 10


def test_a_refusal_waits_for_a_release_and_a_release_is_written_at_once(clock, cluster, leader):
    follower = cluster.start_replica()
    run_pod(cluster, follower, name="big", gpus=2)
    refused = clock.start(follower.reserve(cluster.new_pod()))
    assert clock.seconds_until(refused.done) == pytest.approx(RELEASE_WAIT_SECONDS, abs=0.02)
    assert refused.result()

    waiting = clock.start(follower.reserve(cluster.new_pod()))
    clock.advance(0.2)
    cluster.store.delete("pods", "big", "dev")
    assert clock.seconds_until(waiting.done, step=0.001) < 0.01
    assert waiting.result() == []


def test_while_the_api_server_is_slow_a_refusal_waits_longer_for_a_release(clock, cluster, leader):
    follower = cluster.start_replica()
    follower.api.latency_seconds = leader.api.latency_seconds = 0.05
    run_pod(cluster, follower, name="big", gpus=2)
    leader.api.lag("pods")
    cluster.store.delete("pods", "big", "dev")
    replacement = clock.start(follower.reserve(cluster.new_pod()))
    clock.advance(0.5)
    leader.api.lag()
    assert clock.finish(replacement) == []


def test_a_release_that_loses_a_race_is_written_again_at_once(clock, cluster, leader):
    run_pod(cluster, leader, name="big", gpus=2)
    leader.api.lag("gpuprojects")
    cluster.store.save("gpuprojects", cluster.store.find("gpuprojects", "vision"))
    cluster.store.delete("pods", "big", "dev")
    assert clock.seconds_until(lambda: not cluster.ledger().used[GPUS], step=0.001) < 0.02


def test_under_steady_admission_the_accountant_adds_no_writes_of_its_own(clock, cluster, leader):
    cluster.edit_project("vision", quota={"gpus": 100})
    clock.advance(1)
    leader.api.calls.clear()
    for _ in range(100):
        clock.finish(leader.reserve(body := cluster.new_pod()))
        cluster.store.save("pods", body)
        clock.advance(0.02)
    assert leader.api.calls.count(WRITE) == 100
    assert clock.seconds_until(lambda: cluster.ledger().used[GPUS] == 100) < 0.2


def test_at_rest_only_the_lease_is_touched(clock, cluster, leader):
    run_pod(cluster, leader)
    clock.advance(10)
    leader.api.calls.clear()
    clock.advance(3600)
    assert {path.rpartition("/")[2] for _, path in leader.api.calls} == {"gpufence-accountant"}


@pytest.mark.parametrize("status", [400, 403, 500])
def test_a_reservation_that_cannot_be_looked_up_lets_the_others_expire(clock, cluster, leader, status):
    cluster.edit_project("vision", quota={"gpus": 3})
    clock.advance(1)
    leader.api.failing["GET", "/api/v1/namespaces/dev/pods/odd"] = status
    for name in ("before", "odd", "after"):
        assert clock.finish(leader.reserve(cluster.new_pod(name))) == []
    clock.advance(70)
    assert [each.name for each in cluster.ledger().reservations] == ["odd"]
    leader.api.failing.clear()
    assert clock.seconds_until(lambda: not cluster.ledger().reservations, step=0.5) < 10


def test_a_reservation_expires_after_a_minute_unless_its_pod_exists_unseen(clock, cluster, leader):
    leader.api.lag("pods")
    never, unseen = cluster.new_pod("never"), cluster.new_pod("unseen")
    for body in (never, unseen):
        clock.finish(leader.reserve(body))
    cluster.store.save("pods", unseen)
    assert 63 <= clock.seconds_until(lambda: len(cluster.ledger().reservations) == 1, step=0.5) <= 70
    clock.advance(600)
    assert [each.name for each in cluster.ledger().reservations] == ["unseen"]


@pytest.mark.parametrize("status", [500, 404])
def test_a_release_that_cannot_be_written_is_retried_and_holds_up_no_other_project(clock, cluster, leader, status):
    cluster.add_project("speech", ["speech"])
    run_pod(cluster, leader, name="train")
    leader.api.failing[WRITE] = status
    cluster.store.delete("pods", "train", "dev")
    cluster.store.save("pods", cluster.new_pod(namespace="speech"))
    clock.advance(60)
    assert (cluster.ledger().used[GPUS], cluster.ledger("speech").used[GPUS]) == (1, 1)
    leader.api.failing.clear()
    assert clock.seconds_until(lambda: not cluster.ledger().used[GPUS]) <= 1.1


def test_admission_goes_on_without_an_accountant_and_the_next_one_catches_up(clock, cluster, leader):
    follower = cluster.start_replica()
    run_pod(cluster, leader, name="first")
    leader.crash()
    second = cluster.new_pod()
    assert clock.finish(follower.reserve(second)) == []
    cluster.store.save("pods", second)
    cluster.store.delete("pods", "first", "dev")
    assert clock.seconds_until(lambda: not cluster.ledger().reservations) < 15
    assert (follower.leads, cluster.ledger().used[GPUS]) == (True, 1)


def test_a_namespace_that_moves_takes_its_reservations_along(clock, cluster, leader):
    clock.finish(leader.reserve(cluster.new_pod("in-flight")))
    cluster.add_project("other", ["dev"])
    cluster.edit_project("vision", namespaces=[])
    assert clock.seconds_until(lambda: cluster.ledger("other") and cluster.ledger("other").namespaces) < 0.05
    assert [each.name for each in cluster.ledger("other").reservations] == ["in-flight"]


def add_node(cluster, *, ready, sharing):
    old = cluster.store.find("nodes", "a") or {"metadata": {"name": "a"}}
    old["metadata"]["labels"] = {names.SHARING_LABEL: sharing}
    status = {"allocatable": {"nvidia.com/gpu": "4"}, "conditions": [{"type": "Ready", "status": str(ready)}]}
    cluster.store.save("nodes", old | {"status": status})


@pytest.mark.parametrize(("ready", "seconds"), [(False, 100), (True, 130)])
def test_a_pod_that_is_stuck_terminating_is_released_with_no_news_of_it(clock, cluster, leader, ready, seconds):
    add_node(cluster, ready=ready, sharing="mps")
    body = run_pod(cluster, leader, nodeName="a")
    body["metadata"]["deletionTimestamp"] = timestamp(datetime.fromtimestamp(leader.api.clock.now() + 100, UTC))
    cluster.store.save("pods", body)
    assert clock.seconds_until(lambda: not cluster.ledger().used[GPUS], step=0.5) == pytest.approx(seconds, abs=2)


def test_a_charge_follows_its_node(clock, cluster, leader):
    add_node(cluster, ready=True, sharing="mps")
    run_pod(cluster, leader, nodeName="a")
    assert cluster.ledger().used[EXCLUSIVE_GPUS] == 0
    add_node(cluster, ready=True, sharing="none")
    assert clock.seconds_until(lambda: cluster.ledger().used[EXCLUSIVE_GPUS] == 1) < 0.2


def test_a_hold_runs_out_by_itself(clock, cluster, leader):
    cluster.edit_project("vision", holdAfterStop="10m")
    clock.advance(1)
    run_pod(cluster, leader, name="train", nodeName="a")
    cluster.store.delete("pods", "train", "dev")
    clock.seconds_until(lambda: cluster.ledger().holds)
    assert 599 <= clock.seconds_until(lambda: not cluster.ledger().holds, at_most=700, step=1) <= 604


def test_what_a_live_read_shows_of_a_node_is_never_taken_for_fresh_evidence(clock, cluster, leader):
    def publish(inventory):
        node = cluster.store.find("nodes", "a")
        node["metadata"] |= {
            "labels": {names.HEALTH_LABEL: "healthy"},
            "annotations": {names.INVENTORY_ANNOTATION: inventory},
        }
        cluster.store.save("nodes", node)
        clock.advance(5)

    add_node(cluster, ready=True, sharing="mps")
    publish("heard")
    leader.api.lag("nodes")
    publish("unheard, and then silence")
    clock.advance(320)
    assert not leader.replica.nodes.is_fresh(leader.replica.nodes.states["a"])


def fail_creates(cluster, process, *, job):
    """Admitted, and never stored."""

    async def retry():
        while True:
            with suppress(TimeoutError):
                await process.reserve(cluster.new_pod(gpus=2, schedulingGates=[{"name": names.QUOTA_GATE}]), job)
            await asyncio.sleep(0.1)

    return cluster.clock.start(retry())


@pytest.mark.parametrize("jobs", [1, 20])
@pytest.mark.parametrize("gates", [[], [{"name": names.QUOTA_GATE}]])
def test_gated_creates_that_keep_failing_cost_a_teammate_no_refusal(clock, cluster, leader, jobs, gates):
    processes = [leader, cluster.start_replica()]
    for number in range(jobs):
        fail_creates(cluster, processes[number % 2], job=f"job-{number}")
    for number in range(20):
        clock.advance(0.7)
        body = cluster.new_pod("teammate", gpus=2, schedulingGates=gates)
        assert clock.finish(processes[number % 2].reserve(body)) == []
        cluster.store.save("pods", body)
        assert clock.seconds_until(lambda: cluster.released() == ["teammate"]) < 0.2
        cluster.store.delete("pods", "teammate", "dev")
    assert not cluster.ledger().failed_at


@pytest.mark.parametrize(("latency", "first_after", "then_every"), [(0.001, 0.1, 0.1), (0.2, 3, 0.01)])
def test_gated_pods_that_are_slow_to_be_stored_keep_their_reservations(
    clock, cluster, leader, latency, first_after, then_every
):
    cluster.edit_project("vision", quota={"gpus": 50})
    clock.advance(1)
    leader.api.latency_seconds, admitted = latency, []

    async def create():
        with suppress(TimeoutError):
            if not await leader.reserve(body := cluster.new_pod(schedulingGates=[{"name": names.QUOTA_GATE}])):
                admitted.append(body)
                await asyncio.sleep(first_after + then_every * len(admitted))
                cluster.store.save("pods", body)

    clock.finish(asyncio.wait([clock.start(create()) for _ in range(200)]))
    assert len(admitted) == 50


def test_a_failed_create_is_noticed_in_seconds_and_then_only_delays_gated_pods(clock, cluster, leader):
    clock.finish(leader.reserve(cluster.new_pod(gpus=2)))
    assert clock.finish(leader.reserve(cluster.new_pod()))
    assert cluster.ledger().has_failing_creates(now=leader.api.clock.now())

    admitted = []
    for name in "abc":
        body = cluster.new_pod(name, schedulingGates=[{"name": names.QUOTA_GATE}])
        if not clock.finish(leader.reserve(body)):
            admitted.append(cluster.store.save("pods", body)["metadata"]["name"])
    assert admitted == ["a", "b"]
    assert 55 < clock.seconds_until(lambda: cluster.released() == admitted, step=0.5) < 70
    clock.advance(3600)
    assert not cluster.ledger().has_failing_creates(now=leader.api.clock.now())


def test_without_an_accountant_gated_creates_are_not_admitted_beyond_the_quota(clock, cluster, leader):
    follower = cluster.start_replica()
    leader.crash()
    gated = {"schedulingGates": [{"name": names.QUOTA_GATE}]}
    answers = [clock.start(follower.reserve(cluster.new_pod(**gated))) for _ in range(3)]
    clock.finish(asyncio.wait(answers))
    assert [each.exception() and type(each.exception()) for each in answers] == [None, None, TimeoutError]


def test_a_line_at_rest_touches_only_the_lease(clock, cluster, leader):
    cluster.edit_project("vision", whenFull="Wait")
    for _ in range(50):
        cluster.add_waiting_pod()
    clock.advance(20)
    assert (len(cluster.released()), len(cluster.store.all("events"))) == (2, 48)
    leader.api.calls.clear()
    clock.advance(3600)
    assert {path.rpartition("/")[2] for _, path in leader.api.calls} == {"gpufence-accountant"}


@pytest.mark.parametrize(("joins_after", "released"), [(40, 2), (60, 5)])
def test_a_namespace_between_two_projects_keeps_its_line_for_a_while(clock, cluster, leader, joins_after, released):
    cluster.edit_project("vision", whenFull="Wait")
    for _ in range(5):
        cluster.add_waiting_pod()
    clock.advance(1)
    cluster.edit_project("vision", namespaces=[])
    clock.advance(joins_after)
    cluster.add_project("other", whenFull="Wait", quota={"gpus": 2})
    clock.advance(60)
    assert len(cluster.released()) == released


@pytest.mark.parametrize("status", [409, 422, 403])
def test_a_release_that_is_refused_is_told_to_its_pod_and_tried_again(clock, cluster, leader, status):
    cluster.edit_project("vision", whenFull="Wait")
    leader.api.failing["PATCH", "/api/v1/namespaces/dev/pods/fluid"] = status
    cluster.add_waiting_pod("fluid")
    clock.advance(60)
    assert [each["reason"] for each in cluster.store.all("events")] == ["GPUNotReleased"]
    leader.api.failing.clear()
    assert clock.seconds_until(cluster.released) <= 10


def test_a_stranded_claim_is_not_charged_again_between_its_pods_removal_and_its_own(clock, cluster, leader):
    source = claim(whole(), metadata={"labels": {names.METERING_LABEL: "in-use"}})
    stuck = cluster.new_pod("stuck", nodeName="gone", **using(source))
    stuck["metadata"]["deletionTimestamp"] = "2020-01-01T00:00:00Z"
    cluster.store.save("pods", stuck)
    status = {"allocation": {"devices": {}}, "reservedFor": [{"uid": stuck["metadata"]["uid"]}]}
    stored = cluster.store.save("resourceclaims", source | {"status": status})
    clock.advance(1)
    cluster.store.delete("pods", "stuck", "dev")
    clock.advance(1)
    assert cluster.ledger().used[GPUS] == 0
    cluster.store.save("resourceclaims", stored | {"status": status | {"reservedFor": [{"uid": "another"}]}})
    clock.advance(1)
    assert cluster.ledger().used[GPUS] == 1
