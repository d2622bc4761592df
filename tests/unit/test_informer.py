"""The informer and the election, on virtual time."""

import asyncio

import pytest

from gpufence.kube.errors import ApiError
from gpufence.kube.informer import Informer
from gpufence.kube.lease import LEASE_SECONDS, Election
from tests.memory_api import Connection, Store


@pytest.fixture
def store(clock):
    return Store()


def save(store, name, size):
    return store.save("nodes", (store.find("nodes", name) or {"metadata": {"name": name}}) | {"size": size})


def start_informer(clock, store):
    api, changes = Connection(store), []
    informer = Informer(
        api, "/api/v1/nodes", convert=lambda node: 12 // node["size"], on_change=lambda *pair: changes.append(pair)
    )
    clock.start(informer.run())
    clock.finish(informer.synced.wait())
    return api, informer, changes


def test_what_was_deleted_during_a_gap_in_the_watch_is_reported_as_gone(clock, store):
    save(store, "a", 1)
    api, informer, changes = start_informer(clock, store)
    api.cut_off()
    clock.advance(30)
    store.delete("nodes", "a")
    save(store, "b", 2)
    store.compacted = len(store.events)
    api.cut_off(False)
    clock.advance(5)
    assert (informer.records, informer.version) == ({"b": 6}, len(store.events))
    assert set(changes) == {(None, 12), (12, None), (None, 6)}


def test_a_record_never_goes_back_when_the_watch_catches_up_with_an_offer(clock, store):
    save(store, "a", 1)
    api, informer, changes = start_informer(clock, store)
    api.lag("nodes")
    save(store, "a", 2)
    informer.offer(save(store, "a", 3))
    api.lag()
    clock.advance(1)
    assert changes == [(None, 12), (12, 4)]


def test_a_relist_shows_what_a_lagging_watch_does_not(clock, store):
    api, informer, _ = start_informer(clock, store)
    api.lag("nodes")
    save(store, "a", 1)
    clock.finish(informer.relist())
    assert informer.records == {"a": 12}


def test_a_bug_on_one_object_or_in_one_listener_stops_nothing_else(clock, store):
    _, informer, _ = start_informer(clock, store)
    heard = []
    with informer.subscription(lambda old, new: 1 / 0), informer.subscription(lambda old, new: heard.append(new)):
        save(store, "bad", 0)
        save(store, "good", 1)
        clock.advance(1)
    assert (informer.records, heard, len(clock.bugs)) == ({"good": 12}, [12], 2)


@pytest.mark.parametrize("status", [200, 410])
def test_a_watch_that_ends_at_once_backs_off(clock, store, status):
    api, watches = Connection(store), []

    async def watch(*_, **__):
        watches.append(await asyncio.sleep(0.01))
        if status == 410:
            raise ApiError(410, "too old")
        for event in ():
            yield event

    api.watch = watch
    clock.start(Informer(api, "/api/v1/nodes", convert=dict).run())
    clock.advance(60)
    assert 20 < len(watches) < 60


class Candidate:
    def __init__(self, clock, store, identity, *, fails=False):
        self.api, self.terms, self.working = Connection(store), [], False
        self.election = Election(self.api, namespace="ours", name="lease", identity=identity)

        async def lead(epoch):
            self.terms.append(epoch.term)
            self.working = True
            try:
                assert not fails
                await asyncio.Event().wait()
            finally:
                self.working = False

        self.task = clock.start(self.election.run(lead))
        clock.finish(self.election.settled.wait())


def test_a_leader_that_is_cut_off_stops_before_another_starts(clock, store):
    first, second = Candidate(clock, store, "first"), Candidate(clock, store, "second")
    clock.advance(3600)
    assert (first.terms, second.terms) == ([1], [])
    first.api.cut_off()
    stopped = clock.seconds_until(lambda: not first.election.leads(first.election.epoch) or not first.working)
    assert not second.working
    assert LEASE_SECONDS - 2 <= stopped + clock.seconds_until(lambda: second.working) <= LEASE_SECONDS + 4
    first.api.cut_off(False)
    clock.advance(60)
    assert (first.working, second.terms) == (False, [2])


def test_a_leader_that_stops_hands_over_at_once(clock, store):
    first, second = Candidate(clock, store, "first"), Candidate(clock, store, "second")
    first.task.cancel()
    assert clock.seconds_until(lambda: second.working) <= 2.1


def test_work_that_fails_begins_again_in_a_new_term(clock, store):
    only = Candidate(clock, store, "only", fails=True)
    clock.advance(5)
    assert (only.terms, len(clock.bugs)) == ([1, 2, 3], 3)
