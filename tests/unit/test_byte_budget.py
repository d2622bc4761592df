"""Large reviews take turns, on virtual time."""

import asyncio

import pytest

from gpufence_webhook.admission.byte_budget import ByteBudget, NoRoomError

LARGE, HUGE = 100 * 2**10, 4 * 2**20


def waits(clock, reviews):
    """For how many seconds each waits, if each takes one. None if its turn never comes."""
    budget, began = ByteBudget(), clock.loop.time()

    async def review(namespace, size):
        try:
            async with budget.room_for(size, namespace=namespace, deadline=began + 5.5):
                waited = round(clock.loop.time() - began)
                await asyncio.sleep(1)
        except NoRoomError:
            return None
        return waited

    return [clock.finish(task) for task in [clock.start(review(*each)) for each in reviews]]


@pytest.mark.parametrize(
    ("flood", "other", "seconds"), [(LARGE, LARGE, 0), (HUGE, LARGE, 0), (LARGE, HUGE, 0), (HUGE, HUGE, 1)]
)
def test_a_flood_from_one_namespace_delays_another_by_one_review_at_most(clock, flood, other, seconds):
    *_, last_of_the_flood, others = waits(clock, [("flood", flood)] * 100 + [("other", other)])
    assert (last_of_the_flood, others) == (None, seconds)


@pytest.mark.parametrize(("size", "at_once"), [(LARGE, 20), (HUGE, 1)])
def test_many_namespaces_together_stay_within_the_budget(clock, size, at_once):
    assert waits(clock, [(f"team-{n}", size) for n in range(100)]).count(0) == at_once
