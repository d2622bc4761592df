"""A borrower's pod that gpufence may not change, or may not evict, on virtual time."""

import pytest

from gpufence.quota.dimensions import GPUS
from gpufence.quota.policy import Project
from gpufence.quota.reserved import reserved_in
from tests.pools import PREEMPTIBLE, member
from tests.virtual import Cluster

PATCH = "PATCH", "/api/v1/namespaces/home/pods/loan"


class Pool(Cluster):
    """The borrower's own quota is full."""

    def __init__(self, clock, gpus=2):
        super().__init__(clock)
        self.add_project("home", ["home"], **member(1))
        self.add_project("lender", ["lender"], **member(gpus))
        self.api = self.start_replica().api
        self.add_waiting_pod("own", namespace="home")
        clock.advance(2)

    def borrow(self, name="loan", gpus=2):
        self.add_waiting_pod(name, namespace="home", gpus=gpus, annotations=PREEMPTIBLE)
        self.clock.advance(2)

    def is_evicted(self):
        return "deletionTimestamp" in self.store.find("pods", "loan", "home")["metadata"]


@pytest.fixture
def pool(clock):
    yield Pool(clock)
    assert not clock.bugs


@pytest.mark.parametrize("status", [403, 422, 500])
def test_a_loan_that_cannot_be_released_shows_and_ends_when_its_lender_needs_the_quota(clock, pool, status):
    pool.api.failing[PATCH] = status
    pool.borrow()
    clock.advance(600)
    (shown,) = reserved_in(pool.ledger("lender"), Project.from_object(pool.store.find("gpuprojects", "lender")))
    assert (shown.amounts[GPUS], shown.oldest_pod, pool.is_evicted()) == (2, "loan", False)
    pool.add_waiting_pod("lenders", namespace="lender")
    assert clock.seconds_until(lambda: "lenders" in pool.released(), step=0.5) < 15
    assert pool.is_evicted()


def test_so_does_a_loan_that_cannot_be_moved_home_after_its_min_runtime(clock, pool):
    pool.borrow(gpus=1)
    pool.edit_project("lender", **member(2, minRuntime="999999h"))
    pool.api.failing[PATCH] = 403
    pool.store.delete("pods", "own", "home")
    clock.advance(2)
    pool.add_waiting_pod("lenders", namespace="lender", gpus=2)
    clock.advance(120)
    assert not pool.is_evicted()
    pool.edit_project("lender", **member(2))
    assert clock.seconds_until(pool.is_evicted, step=0.5) < 15


def test_a_release_that_fails_for_a_moment_costs_nobody_their_pod(clock, pool):
    pool.api.failing[PATCH] = 500
    pool.borrow()
    pool.add_waiting_pod("lenders", namespace="lender")
    clock.advance(30)
    assert not pool.is_evicted()


@pytest.mark.parametrize("status", [403, 422])
def test_a_borrower_that_cannot_be_marked_is_evicted_all_the_same(clock, pool, status):
    pool.borrow()
    pool.api.failing[PATCH] = status
    pool.add_waiting_pod("lenders", namespace="lender")
    clock.advance(2)
    assert pool.is_evicted()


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
