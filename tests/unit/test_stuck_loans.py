"""A borrower's pod that gpufence may not change, or may not evict, on virtual time."""

import asyncio

import pytest

from gpufence.api import names
from gpufence.kube.conditions import find_condition
from gpufence.kube.errors import ApiError
from gpufence.quota.codec import decode_ledger
from gpufence.quota.dimensions import GPUS
from gpufence.quota.policy import Project
from gpufence.quota.reserved import reserved_in
from tests.pools import PREEMPTIBLE, member
from tests.virtual import Cluster

PATCH = "PATCH", "/api/v1/namespaces/home/pods/loan"
PAIR = {names.GANG_ANNOTATION: "g", names.GANG_SIZE_ANNOTATION: "2"}


class Pool(Cluster):
    """The borrower's own quota is full."""

    def __init__(self, clock, gpus=2):
        super().__init__(clock)
        self.add_project("home", ["home"], **member(1))
        self.add_project("lender", ["lender"], **member(gpus))
        self.leader = self.start_replica()
        self.api = self.leader.api
        self.add_waiting_pod("own", namespace="home")
        clock.advance(2)

    def borrow(self, name="loan", gpus=2):
        self.add_waiting_pod(name, namespace="home", gpus=gpus, annotations=PREEMPTIBLE)
        self.clock.advance(2)

    def borrow_as_a_gang(self, *members):
        for name in members:
            self.add_waiting_pod(name, namespace="home", annotations=PREEMPTIBLE | PAIR)
        self.clock.advance(2)

    def is_evicted(self):
        return "deletionTimestamp" in self.store.find("pods", "loan", "home")["metadata"]


@pytest.fixture
def pool(clock):
    yield Pool(clock)
    assert not clock.bugs


def is_blocked(cluster, project):
    return bool(find_condition(cluster.store.find("gpuprojects", project), "PreemptionBlocked"))


def evicted(cluster):
    return sorted(
        pod["metadata"]["name"] for pod in cluster.store.all("pods") if "deletionTimestamp" in pod["metadata"]
    )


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


@pytest.mark.parametrize("moves_home", [False, True])
@pytest.mark.parametrize(("needed", "victims"), [(1, ["loan"]), (2, ["loan", "older"])])
def test_a_borrower_that_takes_no_mark_is_evicted_all_the_same(clock, pool, moves_home, needed, victims):
    pool.borrow("older", gpus=1)
    pool.borrow(gpus=1)
    pool.api.failing[PATCH] = 403
    if moves_home:
        pool.store.delete("pods", "own", "home")
        # For its first minute, the lender counts on the move.
        clock.advance(80)
        assert [grant.name for grant in pool.ledger("home").reservations] == ["loan"]
    pool.add_waiting_pod("lenders", namespace="lender", gpus=needed)
    clock.advance(100)
    assert (evicted(pool), is_blocked(pool, "lender")) == (victims, False)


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


def at_the_first_eviction(pool, *, gpus=1, before=lambda name: None, after=lambda: None):
    """Returns once the lender's pod has brought it about. A dry run does not count."""
    request, seen = pool.api.request, []

    async def watched(method, path, *more, **options):
        if seen or not path.endswith("/eviction") or options.get("params"):
            return await request(method, path, *more, **options)
        seen.append(path)
        before(path.split("/")[-2])
        answer = await request(method, path, *more, **options)
        after()
        return answer

    pool.api.request = watched
    pool.add_waiting_pod("lenders", namespace="lender", gpus=gpus)
    pool.clock.seconds_until(lambda: seen)


@pytest.mark.parametrize("unmarked", ["first", "loan"])
@pytest.mark.parametrize("crash", [False, True], ids=["one leader", "a failover"])
def test_a_gang_is_evicted_whole_though_one_member_takes_no_mark(clock, pool, unmarked, crash):
    pool.borrow_as_a_gang("first", "loan")
    pool.api.failing["PATCH", f"/api/v1/namespaces/home/pods/{unmarked}"] = 403
    at_the_first_eviction(pool, after=pool.leader.crash if crash else lambda: None)
    pool.start_replica()
    clock.advance(60)
    assert evicted(pool) == ["first", "loan"]


@pytest.mark.parametrize("crash", [False, True], ids=["one leader", "a failover"])
@pytest.mark.parametrize("status", [403, 500])
def test_a_gang_that_is_spared_stays_whole_though_its_marks_cannot_be_removed(clock, pool, status, crash):
    def a_budget_comes(name):
        pool.store.protected.add(name)
        pool.api.failing |= dict.fromkeys([PATCH, ("PATCH", "/api/v1/namespaces/home/pods/first")], status)

    pool.borrow_as_a_gang("first", "loan")
    at_the_first_eviction(pool, before=a_budget_comes)
    if crash:
        pool.leader.stop()
        pool.start_replica()
    clock.advance(100)
    assert (evicted(pool), is_blocked(pool, "lender")) == ([], True)


def test_a_mark_that_could_not_be_removed_at_once_evicts_nobody_after_a_later_failover(clock, pool):
    def a_budget_comes(name):
        pool.store.protected.add(name)
        pool.api.failing[PATCH] = 500

    pool.borrow()
    at_the_first_eviction(pool, before=a_budget_comes)
    clock.advance(3)
    pool.store.delete("pods", "lenders", "lender")
    pool.api.failing.clear()
    pool.store.protected.clear()
    clock.advance(60)
    pool.leader.stop()
    pool.start_replica()
    clock.advance(60)
    assert evicted(pool) == []


@pytest.mark.parametrize("members", [["first", "loan"], ["first", "loan", "third"]], ids=["its size", "more"])
def test_a_gang_that_has_lost_a_member_is_not_spared_though_it_looks_whole(clock, members):
    def a_budget_covers_the_rest(name):
        pool.store.protected |= set(members) - {name}
        pool.api.lag("pods")

    pool = Pool(clock, gpus=len(members))
    pool.borrow_as_a_gang(*members)
    at_the_first_eviction(pool, before=a_budget_covers_the_rest)
    clock.advance(2)
    pool.api.lag()
    clock.advance(30)
    pool.store.protected.clear()
    clock.advance(100)
    assert evicted(pool) == members


def test_a_whole_gang_is_spared_though_another_victim_has_gone(clock):
    pool = Pool(clock, gpus=3)
    pool.borrow_as_a_gang("first", "second")
    pool.borrow(gpus=1)
    at_the_first_eviction(pool, gpus=3, before=lambda _: pool.store.protected.update(["first", "second"]))
    clock.advance(60)
    pool.store.delete("pods", "lenders", "lender")
    pool.store.protected.discard("first")
    clock.advance(200)
    assert evicted(pool) == ["loan"]


@pytest.mark.parametrize("gang", [False, True], ids=["single pods", "a gang"])
def test_after_a_refused_eviction_every_victim_that_is_still_whole_is_spared(clock, gang):
    pool = Pool(clock, gpus=3)
    if gang:
        pool.borrow_as_a_gang("first", "second")
    else:
        for name in ("first", "second"):
            pool.borrow(name, gpus=1)
    pool.borrow(gpus=1)
    # The youngest goes first, and then a budget covers the next.
    at_the_first_eviction(pool, gpus=3, before=lambda _: pool.store.protected.add("second"))
    clock.advance(200)
    assert evicted(pool) == ["loan"]


def test_so_it_is_after_a_refusal_in_a_gang_that_has_lost_a_member(clock):
    pool = Pool(clock, gpus=3)
    pool.borrow(gpus=1)
    pool.borrow_as_a_gang("first", "second")
    at_the_first_eviction(pool, gpus=3, before=lambda name: pool.store.protected.update({"first", "second"} - {name}))
    clock.advance(200)
    assert evicted(pool) in (["first"], ["second"])
    pool.store.protected.clear()
    clock.advance(100)
    assert evicted(pool) == ["first", "loan", "second"]


def test_the_room_of_a_member_whose_eviction_was_refused_counts_once_its_owner_deletes_it(clock):
    pool = Pool(clock, gpus=3)
    pool.borrow(gpus=1)
    pool.borrow_as_a_gang("first", "second")
    at_the_first_eviction(pool, gpus=3, before=lambda _: pool.store.protected.add("first"))
    clock.advance(20)
    survivor, deleted = (pool.store.find("pods", name, "home") for name in ("first", "second"))
    ending = {key: value for key, value in deleted["metadata"].items() if key.startswith("deletion")}
    pool.store.save("pods", survivor | {"metadata": survivor["metadata"] | ending})
    clock.advance(15)
    assert evicted(pool) == ["first", "loan", "second"]


def test_a_mark_that_can_never_be_removed_costs_a_call_a_minute(clock, pool):
    def a_budget_comes(name):
        pool.store.protected.add(name)
        pool.api.failing[PATCH] = 403

    pool.borrow()
    at_the_first_eviction(pool, before=a_budget_comes)
    pool.store.delete("pods", "lenders", "lender")
    clock.advance(120)
    pool.api.calls.clear()
    clock.advance(600)
    assert 0 < pool.api.calls.count(PATCH) <= 10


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


def test_the_room_of_a_victim_that_takes_no_mark_goes_to_no_hold(clock):
    cluster = Cluster(clock)
    cluster.add_project("home", ["home"], **member(1), holdAfterStop="1h")
    leader = cluster.start_replica()
    cluster.add_waiting_pod("loan", namespace="home", annotations=PREEMPTIBLE)
    clock.advance(2)
    victim = cluster.store.find("pods", "loan", "home")
    cluster.store.save("pods", victim | {"spec": victim["spec"] | {"nodeName": "node"}})
    leader.api.failing[PATCH] = 422
    cluster.add_waiting_pod("urgent", namespace="home", user="bob", priority=9)
    clock.seconds_until(lambda: evicted(cluster) == ["loan"])
    cluster.store.delete("pods", "loan", "home")
    assert clock.seconds_until(lambda: "urgent" in cluster.released()) < 1


@pytest.mark.parametrize(("when_full", "is_recalled"), [("Refuse", True), ("OfALaterRelease", False)])
def test_a_choice_that_this_release_does_not_know_recalls_no_loan(clock, pool, when_full, is_recalled):
    pool.borrow()
    pool.edit_project("lender", whenFull=when_full)
    clock.advance(30)
    assert pool.is_evicted() == is_recalled


def test_a_preemption_that_stays_blocked_makes_few_calls_and_goes_on_once_it_can(clock):
    pool = Pool(clock, gpus=20)
    for number in range(20):
        pool.borrow(f"loan-{number}" if number else "loan", gpus=1)
    pool.store.protected.update(pod["metadata"]["name"] for pod in pool.store.all("pods"))
    for number in range(50):
        pool.add_waiting_pod(namespace="lender", user=f"user-{number}")
    clock.advance(120)
    pool.api.calls.clear()
    clock.advance(600)
    calls = [path for _, path in pool.api.calls if "/leases/" not in path]
    # For each protected pod, one look a minute: at the budgets, and by a dry run.
    assert len(calls) <= 20 * 2 * 10
    pool.store.protected.clear()
    assert clock.seconds_until(pool.is_evicted, step=1) <= 70
