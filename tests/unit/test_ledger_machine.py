"""The pure ledger against a model of etcd, with failed creates, lagging views, moves and deposed accountants."""

import itertools
from dataclasses import replace

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from gpufence.api.names import USER_ANNOTATION
from gpufence.quota import recount as recounting
from gpufence.quota.codec import decode_ledger, encode_ledger
from gpufence.quota.consumer_index import ConsumerIndex
from gpufence.quota.consumers import State
from gpufence.quota.dimensions import GPUS
from gpufence.quota.ledger import Batch, Reservation, Stamp
from gpufence.quota.policy import Project
from gpufence.quota.recount import BehindError, View, recount
from gpufence.requests.consumers import pod_consumer
from tests.builders import SETTINGS, container, pod, project

QUOTA, PER_USER = 4, 3
PROJECTS = {
    name: Project.from_object(project(name, quota={"gpus": QUOTA}, perUser={"gpus": PER_USER})) for name in "ab"
}
ANY = st.integers(0, 5)


def pick(items, number):
    items = list(items)
    return items[number % len(items)]


class Accountant:
    """Sees the pods as they were some events ago."""

    def __init__(self, world, term):
        self.term, self.owner, self.expired = term, world.owner, set()
        self.relist(world)

    def relist(self, world):
        self.resettable = {ledger.stamp for ledger in world.ledgers.values()}
        self.consumers, self.mark = ConsumerIndex(), len(world.events)
        for record in world.pods.values():
            self.consumers.observe(None, record, now=0)

    def follow(self, world, steps):
        for old, new in world.events[self.mark :][:steps]:
            self.consumers.observe(old, new, now=0)
            self.mark += 1

    def write(self, world, name):
        stamp = Stamp("lease", self.term, self.mark)
        counted = recount(
            world.ledgers.get(name),
            View(
                consumers=self.consumers,
                stamp=stamp,
                resettable=self.resettable,
                expired=self.expired,
                missing=(),
                settings=SETTINGS,
                now=0,
            ),
            project=PROJECTS[name],
            owned=frozenset({"shared"} if name == self.owner else ()),
            others=[ledger for other, ledger in world.ledgers.items() if other != name],
        )
        world.ledgers[name] = decode_ledger(encode_ledger(counted))


class World(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.pods, self.events, self.in_flight, self.ledgers = {}, [], [], {}
        self.owner, self.uids = "a", itertools.count()
        self.accountants = [Accountant(self, 1), Accountant(self, 2)]
        self.settle()

    def settle(self):
        for name in "abab":
            self.accountants[-1].write(self, name)

    def change(self, old, new):
        self.events.append((old, new))
        if new is None:
            del self.pods[old.name]
        else:
            self.pods[new.name] = new

    @rule(name=st.sampled_from("pqr"), gpus=st.integers(1, 2), user=st.sampled_from("uv"), stored_at_once=st.booleans())
    def admit(self, name, gpus, user, stored_at_once):
        body = pod(container(gpus=gpus), name=name, namespace="shared", annotations={USER_ANNOTATION: user})
        body["metadata"]["uid"] = str(next(self.uids))
        record = pod_consumer(body, SETTINGS)
        reservation = Reservation(record.uid, "shared", name, record.shape.basis.stated, user)
        for owner, ledger in self.ledgers.items():
            batch = Batch(ledger, PROJECTS[owner])
            if "shared" in ledger.namespaces and not batch.excess(reservation):
                batch.add(reservation)
                self.ledgers[owner] = batch.result()
                self.in_flight.append(record)
                if stored_at_once:
                    self.finish_create(len(self.in_flight) - 1, fails=False)
                return

    @precondition(lambda self: self.in_flight)
    @rule(which=ANY, fails=st.booleans())
    def finish_create(self, which, fails):
        record = self.in_flight.pop(which % len(self.in_flight))
        if not fails and record.name not in self.pods:
            self.change(None, record)

    @precondition(lambda self: self.pods)
    @rule(which=ANY, deleted=st.booleans())
    def end(self, which, deleted):
        record = pick(self.pods.values(), which)
        self.change(record, None if deleted else record._replace(state=State.ENDED))

    @rule(who=st.integers(0, 1), steps=st.sampled_from([0, 1, 100]), names=st.sampled_from(["a", "b", "ab", "ba"]))
    def account(self, who, steps, names):
        accountant = pick(self.accountants, who)
        accountant.follow(self, steps)
        try:
            for name in names:
                accountant.write(self, name)
        except BehindError:
            # A deposed one learns from the Lease that it may not relist.
            if accountant is self.accountants[-1]:
                accountant.relist(self)

    @rule()
    def take_over(self):
        self.accountants = [self.accountants[-1], Accountant(self, self.accountants[-1].term + 1)]

    @rule()
    def move_namespace(self):
        self.owner = self.accountants[-1].owner = "b" if self.owner == "a" else "a"

    @rule()
    def expire(self):
        real = {record.uid for record in (*self.pods.values(), *self.in_flight)}
        reserved = {each.uid for ledger in self.ledgers.values() for each in ledger.reservations}
        self.accountants[-1].expired |= reserved - real

    def gpus_by_name(self, records):
        gpus = {}
        for record in records:
            if record.is_charged:
                gpus[record.name] = max(gpus.get(record.name, 0), record.shape.basis.stated[GPUS])
        return sum(gpus.values())

    @invariant()
    def no_ledger_counts_less_than_may_come_to_run(self):
        possible = self.gpus_by_name([*self.pods.values(), *self.in_flight])
        assert possible <= QUOTA
        for user in "uv":
            own = [record for record in (*self.pods.values(), *self.in_flight) if record.shape.user == user]
            assert self.gpus_by_name(own) <= PER_USER
        holders = [name for name, ledger in self.ledgers.items() if "shared" in ledger.namespaces]
        assert len(holders) <= 1
        for name in holders:
            assert Batch(self.ledgers[name], PROJECTS[name]).total[GPUS] >= possible

    def teardown(self):
        """Once all is quiet, the ledger is exact."""
        self.in_flight.clear()
        self.expire()
        self.accountants[-1].relist(self)
        self.settle()
        ledger = self.ledgers[self.owner]
        assert (ledger.used[GPUS], ledger.reservations) == (self.gpus_by_name(self.pods.values()), ())


def explore(examples):
    limits = settings(
        max_examples=examples, stateful_step_count=40, phases=[Phase.generate], report_multiple_bugs=False
    )
    run_state_machine_as_test(World, settings=limits)


def test_the_ledger_never_undercounts_and_ends_exact():
    explore(300)


def retire_by_name(consumers, reservation):
    return (reservation.namespace, reservation.name) in consumers._consumers


@pytest.mark.parametrize(
    ("owner", "name", "without_the_rule"),
    [
        (Batch, "result", lambda batch: batch._ledger),
        (ConsumerIndex, "has_seen", lambda consumers, reservation: False),
        (View, "is_behind", lambda view, ledger: False),
        (recounting, "_take_over", lambda gained, view, others: (set(), [])),
        (ConsumerIndex, "has_seen", retire_by_name),
    ],
    ids=["1 reserve", "2 retire", "3 mark", "5 hand over", "7 never by name"],
)
def test_the_machine_notices_a_missing_rule(monkeypatch, owner, name, without_the_rule):
    monkeypatch.setattr(owner, name, without_the_rule)
    with pytest.raises(AssertionError):
        explore(1000)


def test_a_ledger_is_current_only_for_its_generation_namespaces_and_lease():
    ledger, namespaces = World().ledgers["a"], frozenset({"shared"})
    assert ledger.is_current(PROJECTS["a"], namespaces=namespaces, lease_uid="lease")
    assert not ledger.is_current(replace(PROJECTS["a"], generation=2), namespaces=namespaces, lease_uid="lease")
    assert not ledger.is_current(PROJECTS["a"], namespaces=namespaces | {"more"}, lease_uid="lease")
    assert not ledger.is_current(PROJECTS["a"], namespaces=namespaces, lease_uid="reinstalled")
