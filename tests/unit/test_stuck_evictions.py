"""Victims that gpufence may not mark, or may not evict, on virtual time."""

import pytest

from tests.pools import PREEMPTIBLE, member
from tests.virtual import Cluster
from tests.virtual_pool import PATCH, Pool, evicted, is_blocked


@pytest.fixture
def pool(clock):
    yield Pool(clock)
    assert not clock.bugs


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
