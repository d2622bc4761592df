"""A claim that was made for a pod on a loan, and that another pod has joined. It is one device, and counts once."""

import pytest

from devtools.pool import Pool
from gpufence.quota.claim_index import Claim
from gpufence.quota.consumer_index import ConsumerIndex
from gpufence.quota.consumers import SharedClaim
from gpufence.quota.dimensions import GPUS
from gpufence.quota.ledger import Reservation
from gpufence.quota.usage import NOTHING
from tests.builders import usage
from tests.pools import member


def add(pool, name, gpus, **shape):
    pool.add(name, "home", gpus)
    pool.put(name, pool.pods[name]._replace(shape=pool.pods[name].shape._replace(**shape)))
    pool.serve()


def with_joiner(*, borrowed, behind_it=None):
    """The joiner waits for the only GPU at home, which "own" has. It wants one of the borrower's GPUs."""
    pool = Pool({"lender": member(2), "home": member(1)})
    add(pool, "own", 1)
    add(pool, "borrower", borrowed, is_preemptible=True, owns_claims=True)
    add(pool, "joiner", 0, shared_claims=(SharedClaim("claim", usage(gpus=1), "borrower"),))
    assert (pool.pods["borrower"].shape.lender, pool.pods["joiner"].is_waiting) == ("lender", True)
    if behind_it:
        add(pool, behind_it, 1)
    pool.put("own", None)
    assert pool.serve() == ["joiner"]
    return pool


def test_the_borrower_moves_home_on_the_quota_that_the_joiner_has_taken():
    pool = with_joiner(borrowed=1)
    assert pool.pods["borrower"].shape.lender == ""
    assert (pool.ledgers["home"].used[GPUS], pool.ledgers["lender"].lent[GPUS]) == (1, 0)


def test_it_stays_on_its_loan_while_the_rest_of_it_does_not_fit_and_counts_once_if_the_lender_goes():
    pool = with_joiner(borrowed=2)
    assert pool.pods["borrower"].shape.lender == "lender"
    pool.delete_project("lender")
    pool.serve()
    assert pool.ledgers["home"].used[GPUS] == 2


def test_its_grant_takes_the_whole_charge_if_the_joiner_ends_before_the_move():
    pool, index = with_joiner(borrowed=2), ConsumerIndex()
    for pod in pool.pods.values():
        index.observe(None, pod, now=0)
    home, grant = pool.projects["home"], Reservation("borrower", "home", "borrower", usage(gpus=2))
    assert index.with_namesake(grant, home).overlap == usage(gpus=1)
    # A new pod of its name would get claims of its own.
    assert index.with_namesake(grant._replace(uid="another"), home).overlap == NOTHING
    index.observe(pool.pods["joiner"], None, now=0)
    assert index.with_namesake(grant, home).overlap == NOTHING


def test_it_does_not_move_home_ahead_of_a_pod_that_waits_there():
    pool = with_joiner(borrowed=1, behind_it="next")
    pool.put("joiner", None)
    assert (pool.serve(), pool.pods["borrower"].shape.lender) == (["next"], "lender")


def test_a_pod_is_not_evicted_for_a_claim_that_another_pod_would_keep():
    pool = with_joiner(borrowed=1)
    pool.add("urgent", "home", priority=9)
    pool.serve()
    pool.now += 5
    assert not pool.preempt("home").wanted
    pool.put("joiner", None)
    pool.serve()
    assert [victim.pods[0].name for each in pool.preempt("home").wanted for victim in each.victims] == ["borrower"]


def test_but_its_lender_gets_all_of_its_loan_back():
    pool = with_joiner(borrowed=2)
    pool.add("lenders", "lender", 2)
    pool.serve()
    pool.now += 5
    assert pool.preempt("lender").wanted


@pytest.mark.parametrize("has_joined", [False, True], ids=["by the pod's record", "by the claim too"])
def test_nobody_is_evicted_for_room_that_a_claim_gives_back_with_all_its_pods(has_joined):
    pool = Pool({"home": member(2)})
    add(pool, "owner", 1, owns_claims=True)
    add(pool, "joiner", 0, shared_claims=(SharedClaim("claim", usage(gpus=1), "owner"),))
    add(pool, "bystander", 1, is_preemptible=True)
    if has_joined:
        pool.put_claim(
            Claim("claim", "home", "claim", usage(gpus=1), "", "owner", True, frozenset({"owner", "joiner"}))
        )
    for name in ("owner", "joiner"):
        pool.put(name, pool.pods[name]._replace(grace_end=pool.now + 30))
    pool.add("urgent", "home", priority=9)
    pool.serve()
    pool.now += 5
    assert not pool.preempt("home").wanted
