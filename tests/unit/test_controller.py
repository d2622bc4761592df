"""The work queue and its controller, on virtual time."""

import asyncio

import pytest

from gpufence.kube.controller import RETRIES, Controller
from gpufence.kube.errors import ApiError


class Rig:
    """A controller that notes each look, by its key and time."""

    def __init__(self, clock, work=None, **options):
        self.looks, began = [], clock.loop.time()

        async def reconcile(key):
            self.looks.append((key, round(clock.loop.time() - began, 3)))
            return await work(key) if work else None

        self.controller = Controller("test", reconcile, **options)
        self.task = clock.start(self.controller.run())
        self.add = lambda key, after=0: clock.loop.call_soon(lambda: self.controller.queue.add(key, after=after))


def test_many_changes_cost_one_look_at_the_earliest_time(clock):
    rig = Rig(clock)
    for after in (9, 5, 7):
        rig.add("a", after)
    clock.advance(60)
    assert rig.looks == [("a", 5)]


def test_a_key_is_never_out_twice_and_a_change_meanwhile_is_not_lost(clock):
    rig = Rig(clock, lambda key: asyncio.sleep(10), workers=4)
    for key in "aab":
        rig.add(key)
        clock.advance(1)
    clock.advance(60)
    assert rig.looks == [("a", 0), ("b", 2), ("a", 10)]


def test_a_key_comes_back_when_it_asks_to_but_not_within_the_pause(clock):
    waits = iter([30, 0, None])
    rig = Rig(clock, lambda key: asyncio.sleep(0, next(waits)), pause_seconds=2)
    rig.add("a")
    clock.advance(600)
    assert rig.looks == [("a", 0), ("a", 30), ("a", 32)]


@pytest.mark.parametrize(("error", "is_a_bug"), [(ApiError(500, "down"), False), (KeyError("oops"), True)])
def test_a_failing_key_is_counted_and_retried_ever_later_and_the_others_go_on(clock, error, is_a_bug):
    async def work(key):
        if key == "bad":
            raise error

    rig, before = Rig(clock, work, max_backoff_seconds=0.4), RETRIES.labels("test")._value.get()
    rig.add("bad")
    rig.add("good", 0.2)
    clock.advance(1.2)
    assert rig.looks == [("bad", 0), ("bad", 0.1), ("good", 0.2), ("bad", 0.3), ("bad", 0.7), ("bad", 1.1)]
    assert (RETRIES.labels("test")._value.get() - before, bool(clock.bugs)) == (5, is_a_bug)


def test_a_queue_outlives_a_controller_that_is_cancelled_in_a_look(clock):
    first = Rig(clock, lambda key: asyncio.sleep(10))
    first.add("a")
    clock.advance(1)
    first.task.cancel()
    second = Rig(clock, queue=first.controller.queue)
    second.add("a")
    clock.advance(1)
    assert second.looks == [("a", 0)]
