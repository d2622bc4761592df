"""A loan is written to its lender's ledger, while other writes, pods and failures come in between."""

import asyncio

import pytest

from gpufence.api import names
from gpufence.kube.errors import ApiError
from gpufence.quota.dimensions import GPUS
from tests.pools import PREEMPTIBLE, member
from tests.virtual import Cluster, virtual_time

GANG = PREEMPTIBLE | {names.GANG_ANNOTATION: "g", names.GANG_SIZE_ANNOTATION: "2"}
# The lender is counted a tenth of a second after the borrower, and each request takes a millisecond or two.
DELAYS = [0, 0.05, *(0.098 + step / 1000 for step in range(14)), 0.15, 0.2, 0.3]


class Race(Cluster):
    """Alice may hold 2 GPUs. Her project has one free, so a pod of 2 must borrow, and a nodeName pod of 1 need not."""

    def __init__(self, clock):
        super().__init__(clock)
        self.add_project("home", ["home"], **member(2), perUser={"gpus": 2})
        self.add_project("lender", ["lender"], **member(2))
        self.add_project("other", [], quota={"gpus": 1}, whenFull="Wait", perUser={"gpus": 1})
        self.leader, self.follower = self.start_replica(), self.start_replica()
        self.add_waiting_pod("bobs", namespace="home", user="bob")
        clock.advance(5)
        self._held, self._request = {}, self.leader.api.request
        self.leader.api.request = self._request_unless_held

    async def _request_unless_held(self, method, path, *more, **options):
        if method == "PUT" and (held := self._held.get(path.split("/")[-2])):
            await held.wait()
        return await self._request(method, path, *more, **options)

    def hold_writes(self, project):
        """The leader's, until the event is set."""
        self._held[project] = asyncio.Event()
        return self._held[project]

    def borrow(self, *, as_a_gang=False):
        for name, gpus in (("g0", 1), ("g1", 1)) if as_a_gang else (("loan", 2),):
            self.add_waiting_pod(name, namespace="home", gpus=gpus, annotations=GANG if as_a_gang else PREEMPTIBLE)

    def create_with_node_name(self, replica):
        direct = self.new_pod("direct", namespace="home", nodeName="node")
        if not self.clock.finish(replica.reserve(direct)):
            self.store.save("pods", direct)

    def overtake_a_loan(self):
        """The nodeName pod comes between the lender's write and the borrower's. Returns the hold on the latter."""
        self.borrow()
        self.clock.advance(0.05)
        held = self.hold_writes("home")
        self.clock.seconds_until(lambda: self.ledger("lender").loans, step=0.001)
        self.create_with_node_name(self.follower)
        assert "direct" in self.released()
        return held

    def accept_an_offer_that_is_not_stored(self):
        """Returns the hold on the lender's write."""
        held = self.hold_writes("lender")
        self.borrow()
        self.clock.advance(0.3)
        # Its news has the borrower count the offer.
        self.add_waiting_pod("carols", namespace="home", gpus=2, user="carol")
        self.clock.advance(0.2)
        assert self.ledger("home").borrowing
        return held

    def move_the_namespace(self):
        self.edit_project("home", namespaces=[])
        self.edit_project("other", namespaces=["home"])

    def on_the_lenders_quota(self):
        return self.ledger("lender").used[GPUS] + self.ledger("lender").all_lent[GPUS]


@pytest.fixture
def race(clock):
    yield Race(clock)
    assert not clock.bugs


@pytest.mark.parametrize("as_a_gang", [False, True], ids=["a pod", "a gang"])
@pytest.mark.parametrize("replica", ["leader", "follower"])
def test_a_user_gets_the_loan_or_the_ungated_pod_and_never_both(replica, as_a_gang):
    outcomes = set()
    for delay in DELAYS:
        with virtual_time() as clock:
            race = Race(clock)
            race.borrow(as_a_gang=as_a_gang)
            clock.advance(delay)
            race.create_with_node_name(getattr(race, replica))
            clock.advance(5)
            outcomes.add(tuple(race.released()))
            assert (race.ledger("lender").loans, clock.bugs) == ((), [])
    assert outcomes == {("bobs", "direct"), ("bobs", "g0", "g1") if as_a_gang else ("bobs", "loan")}


@pytest.mark.parametrize(
    "meanwhile",
    [
        lambda race: None,
        lambda race: race.edit_project("lender", **member(2, pool="")),
        lambda race: race.edit_project("home", **member(2, pool="")),
        lambda race: race.move_the_namespace(),
        lambda race: race.edit_project("home", namespaces=[]),
        lambda race: race.store.delete("gpuprojects", "home"),
    ],
    ids=["nothing", "the lender leaves", "the borrower leaves", "a move", "no project", "a deletion"],
)
@pytest.mark.parametrize("crash", [False, True], ids=["one leader", "a failover"])
def test_a_loan_that_came_too_late_goes_back_to_its_lender(clock, race, meanwhile, crash):
    held = race.overtake_a_loan()
    race.add_waiting_pod("own", namespace="lender", gpus=2)
    held.set()
    clock.advance(0.005)
    if crash:
        race.leader.crash()
    meanwhile(race)
    clock.advance(60)
    assert ("own" in race.released(), race.on_the_lenders_quota()) == (True, 2)


def test_a_pod_whose_loan_came_too_late_borrows_once_its_user_has_room(clock, race):
    race.overtake_a_loan().set()
    clock.advance(0.004)
    race.store.delete("pods", "direct", "home")
    clock.advance(5)
    assert (race.released(), race.ledger("lender").lent[GPUS]) == (["bobs", "loan"], 2)


def test_a_loan_that_is_being_released_stands_when_its_namespace_moves(clock, race):
    race.leader.api.patches_go_through.clear()
    race.borrow()
    clock.advance(1)
    race.add_waiting_pod("own", namespace="lender", gpus=2)
    clock.advance(0.2)
    race.leader.api.lag("pods")
    race.leader.api.patches_go_through.set()
    clock.advance(0.1)
    race.move_the_namespace()
    clock.advance(1)
    race.leader.api.lag()
    clock.advance(60)
    assert ("loan" in race.released(), race.on_the_lenders_quota()) == (True, 2)


def test_a_gang_that_is_half_released_is_finished_when_its_namespace_moves(clock, race):
    race.leader.api.failing["PATCH", "/api/v1/namespaces/home/pods/g1"] = 500
    race.borrow(as_a_gang=True)
    clock.advance(1)
    race.move_the_namespace()
    clock.advance(1)
    race.leader.api.failing.clear()
    clock.advance(60)
    assert race.released() == ["bobs", "g0", "g1"]


def test_an_acceptance_that_is_being_withdrawn_releases_nobody(clock, race):
    lenders_write = race.accept_an_offer_that_is_not_stored()
    withdrawal = race.hold_writes("home")
    race.leader.api.failing["PUT", f"{names.PROJECTS_PATH}/lender/status"] = 500
    lenders_write.set()
    clock.advance(1.5)
    race.leader.api.failing.clear()
    clock.advance(1.2)
    next_write = race.hold_writes("home")
    withdrawal.set()
    clock.advance(0.01)
    race.create_with_node_name(race.follower)
    next_write.set()
    clock.advance(20)
    assert race.released() == ["bobs", "direct"]


def test_an_acceptance_is_not_relied_on_while_its_withdrawal_may_yet_land(clock, race):
    lenders_write = race.accept_an_offer_that_is_not_stored()
    late, request = [], race.leader.api.request

    async def time_out_once(method, path, *more, **options):
        if method == "PUT" and path.endswith("home/status") and not late:
            late.append((method, path, *more))
            raise ApiError(504, "timeout")
        return await request(method, path, *more, **options)

    race.leader.api.request = time_out_once
    race.leader.api.failing["PUT", f"{names.PROJECTS_PATH}/lender/status"] = 500
    race.leader.api.patches_go_through.clear()
    lenders_write.set()
    clock.seconds_until(lambda: late, step=0.001)
    race.leader.api.failing.clear()
    clock.advance(10)
    clock.finish(race.follower.api.request(*late[0]))
    next_write = race.hold_writes("home")
    clock.advance(0.02)
    race.create_with_node_name(race.follower)
    next_write.set()
    race.leader.api.patches_go_through.set()
    clock.advance(20)
    assert race.released() == ["bobs", "direct"]


@pytest.mark.parametrize("made_again", [False, True])
@pytest.mark.parametrize("as_a_gang", [False, True], ids=["a pod", "a gang"])
def test_a_firm_loan_outlasts_its_lender(clock, race, as_a_gang, made_again):
    last = "g1" if as_a_gang else "loan"
    race.leader.api.failing["PATCH", f"/api/v1/namespaces/home/pods/{last}"] = 500
    race.borrow(as_a_gang=as_a_gang)
    clock.advance(1)
    race.add_waiting_pod("second", namespace="home")
    race.store.delete("gpuprojects", "lender")
    clock.advance(2)
    race.leader.api.failing.clear()
    clock.advance(30)
    if made_again:
        race.add_project("lender", ["lender"], **member(2))
    clock.advance(150)
    assert race.released() == (["bobs", "g0", "g1"] if as_a_gang else ["bobs", "loan"])


def test_the_offer_for_a_gang_that_has_lost_a_member_is_not_accepted(clock, race):
    held = race.hold_writes("lender")
    race.borrow(as_a_gang=True)
    clock.advance(0.15)
    race.store.delete("pods", "g1", "home")
    clock.advance(0.2)
    held.set()
    clock.advance(60)
    assert (race.released(), race.on_the_lenders_quota()) == (["bobs"], 0)


def add_a_gang_with_an_extra_member(race):
    """Two must go together, on a loan. The third would fit the project's own free GPU."""
    for name in ("g0", "g1", "g2"):
        race.add_waiting_pod(name, namespace="home", annotations=GANG)
    race.clock.advance(0.05)


def test_a_gangs_extra_member_does_not_go_on_the_strength_of_an_offer(clock, race):
    race.edit_project("home", perUser={"gpus": 4})
    clock.advance(2)
    add_a_gang_with_an_extra_member(race)
    acceptance = race.hold_writes("home")
    clock.seconds_until(lambda: race.ledger("lender").loans, step=0.001)
    clock.advance(0.005)
    race.add_waiting_pod("own", namespace="lender", gpus=2, user="bob")
    clock.advance(0.15)
    acceptance.set()
    clock.advance(60)
    assert race.released() == ["bobs", "own"]


def test_nor_of_a_loan_whose_write_fails(clock, race):
    race.edit_project("home", perUser={})
    clock.advance(2)
    loan = race.hold_writes("lender")
    add_a_gang_with_an_extra_member(race)
    clock.advance(0.2)
    # Its news has the borrower count, while the loan is being written.
    race.add_waiting_pod("carols", namespace="home", gpus=2, user="carol")
    clock.advance(0.2)
    race.edit_project("lender", holdAfterStop="1s")
    race.add_waiting_pod("own", namespace="lender", gpus=2, user="bob")
    loan.set()
    clock.advance(60)
    assert race.released() == ["bobs", "own"]


def test_it_goes_once_the_loan_is_firm(clock, race):
    race.edit_project("home", perUser={"gpus": 4})
    add_a_gang_with_an_extra_member(race)
    clock.advance(5)
    assert race.released() == ["bobs", "g0", "g1", "g2"]


@pytest.mark.parametrize("unwritable", ["lender", "second"])
def test_a_lender_that_cannot_be_written_does_not_keep_another_from_lending(clock, race, unwritable):
    race.add_project("second", ["second"], **member(2))
    clock.advance(5)
    race.leader.api.failing["PUT", f"{names.PROJECTS_PATH}/{unwritable}/status"] = 500
    race.borrow()
    clock.advance(10)
    assert race.released() == ["bobs", "loan"]
