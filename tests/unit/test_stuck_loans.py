"""Loans whose release is refused, or whose lender cannot be read, on virtual time."""

import asyncio

import pytest

from gpufence.api import names
from gpufence.kube.errors import ApiError
from gpufence.quota.codec import decode_ledger
from gpufence.quota.dimensions import GPUS
from gpufence.quota.policy import Project
from gpufence.quota.reserved import reserved_in
from tests.pools import PREEMPTIBLE, member
from tests.virtual import Cluster
from tests.virtual_pool import PAIR, PATCH, Pool, evicted


@pytest.fixture
def pool(clock):
    yield Pool(clock)
    assert not clock.bugs


@pytest.mark.parametrize("per_user", [{}, {"gpus": 9}])
@pytest.mark.parametrize("status", [403, 422])
def test_a_loan_whose_release_is_refused_shows_and_lapses_when_its_lender_needs_the_quota(
    clock, pool, status, per_user
):
    pool.edit_project("home", perUser=per_user)
    pool.api.failing[PATCH] = status
    pool.borrow()
    clock.advance(600)
    (shown,) = reserved_in(pool.ledger("lender"), Project.from_object(pool.store.find("gpuprojects", "lender")))
    assert (shown.amounts[GPUS], shown.oldest_pod) == (2, "loan")
    pool.add_waiting_pod("lenders", namespace="lender")
    assert clock.seconds_until(lambda: "lenders" in pool.released(), step=0.5) < 15
    pool.api.failing.clear()
    clock.advance(60)
    assert (pool.released(), evicted(pool)) == (["lenders", "own"], [])
    pool.store.delete("pods", "lenders", "lender")
    assert clock.seconds_until(lambda: "loan" in pool.released()) < 1


def test_a_loan_that_is_lapsing_releases_nobody(clock, pool):
    pool.api.failing[PATCH] = 403
    pool.borrow()
    clock.advance(120)
    pool.add_waiting_pod("lenders", namespace="lender")
    clock.advance(0.5)
    pool.api.failing["PUT", f"{names.PROJECTS_PATH}/lender/status"] = 500
    clock.advance(30)
    del pool.api.failing[PATCH]
    clock.advance(30)
    pool.api.failing.clear()
    clock.advance(60)
    assert pool.released() == ["lenders", "own"]


def test_one_that_lapses_for_a_pod_which_cannot_use_the_room_is_made_again(clock, pool):
    pool.api.failing[PATCH] = 403
    pool.borrow()
    pool.add_waiting_pod("lenders", namespace="lender", annotations=PAIR)
    clock.advance(200)
    pool.api.failing.clear()
    assert clock.seconds_until(lambda: "loan" in pool.released(), step=0.5) < 15


@pytest.mark.parametrize(("status", "seconds"), [(403, 30), (504, 600)], ids=["briefly", "it may yet land"])
def test_a_loan_stands_while_its_release_may_still_happen(clock, pool, status, seconds):
    pool.api.failing[PATCH] = status
    pool.borrow()
    pool.add_waiting_pod("lenders", namespace="lender")
    clock.advance(seconds)
    assert pool.released() == ["own"]


def test_no_running_loan_is_evicted_for_room_that_a_lapse_is_about_to_give(clock, pool):
    pool.borrow("running", gpus=1)
    pool.api.failing[PATCH] = 403
    pool.borrow(gpus=1)
    clock.advance(603)
    pool.add_waiting_pod("lenders", namespace="lender")
    clock.advance(15)
    assert (pool.released(), evicted(pool)) == (["lenders", "own", "running"], [])


def test_a_new_leader_releases_no_loan_whose_lapse_may_yet_land(clock, pool):
    successor, late = pool.start_replica().api, []
    pool.api.failing[PATCH] = 403
    pool.borrow()
    clock.advance(100)
    old_request, new_request = pool.api.request, successor.request

    async def held_up(method, path, body=None, *more, **options):
        if method == "PUT" and path.endswith("lender/status") and not decode_ledger(body["status"]["ledger"]).loans:
            late.append((method, path, body))
            await asyncio.Event().wait()
        return await old_request(method, path, body, *more, **options)

    async def overtaken(method, path, *more, **options):
        if method == "PUT" and path.endswith("lender/status") and late:
            await asyncio.sleep(1)
            await new_request(*late.pop())
        return await new_request(method, path, *more, **options)

    pool.api.request, successor.request = held_up, overtaken
    pool.add_waiting_pod("lenders", namespace="lender", gpus=2)
    clock.seconds_until(lambda: late)
    pool.leader.stop()
    clock.advance(30)
    assert (late, pool.released()) == ([], ["lenders", "own"])


def test_a_pod_whose_loan_has_just_lapsed_is_released_on_another_lenders(clock, pool):
    pool.api.failing[PATCH] = 403
    pool.borrow()
    pool.add_project("other", ["other"], **member(2))
    clock.advance(120)
    lapse, request = [], pool.api.request

    async def answers_the_lapse_late(method, path, body=None, *more, **options):
        is_lenders = method == "PUT" and path.endswith("lender/status")
        answer = await request(method, path, body, *more, **options)
        if is_lenders and not lapse and not decode_ledger(body["status"]["ledger"]).loans:
            lapse.append(path)
            pool.api.failing.clear()
            await asyncio.sleep(3)
        return answer

    pool.api.request = answers_the_lapse_late
    pool.add_waiting_pod("lenders", namespace="lender", gpus=2)
    assert clock.seconds_until(lambda: "loan" in pool.released(), step=1) < 60


def test_a_gang_without_room_for_its_release_time_still_has_a_start_timeout(clock):
    cluster = Cluster(clock)
    cluster.add_project("home", ["home"], **member(2), queue={"gangStartTimeout": "1m"})
    api = cluster.start_replica().api
    request = api.request

    async def annotations_are_full(method, path, body=None, *more, **options):
        if method == "PATCH" and body.get("metadata", {}).get("annotations"):
            raise ApiError(422, "metadata.annotations: Too long")
        return await request(method, path, body, *more, **options)

    api.request = annotations_are_full
    for name in ("first", "second"):
        cluster.add_waiting_pod(name, namespace="home", annotations=PREEMPTIBLE | PAIR)
    assert 59 < clock.seconds_until(lambda: "GPUGangNotStarted" in str(cluster.store.all("events")), step=1) < 70


def test_a_gang_is_taken_back_though_the_release_of_its_replacement_is_refused(clock, pool):
    pool.borrow_as_a_gang("first", "second")
    pool.api.failing[PATCH] = 403
    for name in ("second", "own"):
        pool.store.delete("pods", name, "home")
    pool.add_waiting_pod("loan", namespace="home", annotations=PREEMPTIBLE | PAIR)
    clock.advance(2)
    assert [grant.name for grant in pool.ledger("home").reservations] == ["loan"]
    pool.add_waiting_pod("lenders", namespace="lender", gpus=2)
    assert clock.seconds_until(lambda: evicted(pool) == ["first"], step=1) < 100


@pytest.mark.parametrize(("when_full", "is_recalled"), [("Refuse", True), ("OfALaterRelease", False)])
def test_a_choice_that_this_release_does_not_know_recalls_no_loan(clock, pool, when_full, is_recalled):
    pool.borrow()
    pool.edit_project("lender", whenFull=when_full)
    clock.advance(30)
    assert pool.is_evicted() == is_recalled
