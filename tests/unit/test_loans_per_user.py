"""A loan is written to its lender's ledger, while any replica admits the same user's ungated pods from their own."""

import pytest

from gpufence.api import names
from gpufence.quota.dimensions import GPUS
from tests.pools import PREEMPTIBLE, member
from tests.virtual import Cluster, virtual_time

GANG = PREEMPTIBLE | {names.GANG_ANNOTATION: "g", names.GANG_SIZE_ANNOTATION: "2"}
# The lender is counted a tenth of a second after the borrower, and each request takes a millisecond or two.
DELAYS = [0, 0.05, *(0.098 + step / 1000 for step in range(14)), 0.15, 0.2, 0.3]


def race(clock, *, delay, replica, as_a_gang=False):
    """Alice may hold 2 GPUs. She borrows 2, and after `delay` creates a nodeName pod, for which there is room."""
    cluster = Cluster(clock)
    cluster.add_project("home", ["home"], **member(2), perUser={"gpus": 2})
    cluster.add_project("lender", ["lender"], **member(2))
    processes = {"leader": cluster.start_replica(), "follower": cluster.start_replica()}
    cluster.add_waiting_pod("bobs", namespace="home", user="bob")
    clock.advance(5)
    for name in ("g0", "g1") if as_a_gang else ("loan",):
        cluster.add_waiting_pod(
            name, namespace="home", gpus=1 if as_a_gang else 2, annotations=GANG if as_a_gang else PREEMPTIBLE
        )
    clock.advance(delay)
    direct = cluster.new_pod("direct", namespace="home", nodeName="node")
    if not clock.finish(processes[replica].reserve(direct)):
        cluster.store.save("pods", direct)
    return cluster


@pytest.mark.parametrize("as_a_gang", [False, True], ids=["a pod", "a gang"])
@pytest.mark.parametrize("replica", ["leader", "follower"])
def test_a_user_gets_the_loan_or_the_ungated_pod_and_never_both(replica, as_a_gang):
    outcomes = set()
    for delay in DELAYS:
        with virtual_time() as clock:
            cluster = race(clock, delay=delay, replica=replica, as_a_gang=as_a_gang)
            clock.advance(5)
            outcomes.add(tuple(cluster.released()))
            assert (cluster.ledger("lender").loans, clock.bugs) == ((), [])
    assert outcomes == {("bobs", "direct"), ("bobs", "g0", "g1") if as_a_gang else ("bobs", "loan")}


def delay_that_has_the_loan_declined():
    for delay in DELAYS:
        with virtual_time() as clock:
            cluster, declined = race(clock, delay=delay, replica="follower"), []
            for _ in range(100):
                declined += cluster.ledger("home").declined
                clock.advance(0.001)
            if declined:
                return delay
    pytest.fail("no loan was declined")


@pytest.mark.parametrize("leaves_the_pool", [False, True])
def test_a_declined_loan_goes_back_to_its_lender(leaves_the_pool):
    delay = delay_that_has_the_loan_declined()
    with virtual_time() as clock:
        cluster = race(clock, delay=delay, replica="follower")
        if leaves_the_pool:
            cluster.edit_project("lender", **member(2, pool=""))
        cluster.add_waiting_pod("own", namespace="lender", gpus=2)
        clock.advance(5)
        assert cluster.released() == ["bobs", "direct", "own"]
        assert not cluster.ledger("home").declined


def test_a_pod_whose_loan_was_declined_borrows_once_its_user_has_room():
    delay = delay_that_has_the_loan_declined()
    with virtual_time() as clock:
        cluster = race(clock, delay=delay, replica="follower")
        clock.seconds_until(lambda: cluster.ledger("home").declined, step=0.001)
        cluster.store.delete("pods", "direct", "home")
        clock.advance(5)
        assert (cluster.released(), cluster.ledger("lender").lent[GPUS]) == (["bobs", "loan"], 2)
