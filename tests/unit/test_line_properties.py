"""The pure line: its promises as properties."""

import itertools
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from gpufence.quota.consumers import State
from gpufence.quota.dimensions import GPUS, MEMORY
from gpufence.quota.usage import total
from tests.line_world import OVERTAKE, World

USERS = st.sampled_from(["alice", "bob", "carol"])
JOBS = st.tuples(USERS, st.integers(1, 3), st.integers(1, 3), st.sampled_from(["1Gi", "3Gi"]), st.integers(0, 1))
STEPS = st.lists(st.one_of(JOBS, st.integers(0, 20)), max_size=40)
QUOTA = {"quota": {"gpus": 6, "memory": "12Gi"}, "perUser": {"gpus": 4}}


def add_job(world, name, user, size, gpus, memory, priority):
    for number in range(size):
        gang = name if size > 1 else None
        world.add(f"{name}.{number}", gpus, user=user, gang=gang, size=size, memory=memory, priority=priority)


def jobs_of(world, state):
    jobs = {}
    for name, record in world.pods.items():
        if record.state is state:
            jobs.setdefault(name.partition(".")[0], []).append(record)
    return jobs


def replay(world, steps):
    """A step adds a job, or ends one."""
    for number, step in enumerate(steps):
        world.now += 10
        if type(step) is tuple:
            add_job(world, f"job{number}", *step)
        elif running := list(jobs_of(world, State.ADMITTED).values()):
            for record in running[step % len(running)]:
                world.end(record.name)
        yield world.serve()


def fits(world, records):
    asked, user = total(each.shape.basis.stated for each in records), records[0].shape.user
    after = world.used().plus(asked)
    return after[GPUS] <= 6 and after[MEMORY] <= 12 * 1024 and world.used(user)[GPUS] + asked[GPUS] <= 4


@settings(max_examples=200)
@given(STEPS, st.sampled_from(["0s", "30s", "1h"]))
def test_no_limit_is_exceeded_and_no_gang_is_released_in_part(steps, overtake_for):
    world = World(**QUOTA, queue={"overtakeFor": overtake_for})
    for released in replay(world, steps):
        assert (world.used()[GPUS] <= 6, world.used()[MEMORY] <= 12 * 1024) == (True, True)
        assert all(world.used(user)[GPUS] <= 4 for user in ("alice", "bob", "carol"))
        for job, count in Counter(name.partition(".")[0] for name in released).items():
            assert count == steps[int(job.removeprefix("job"))][1]


@settings(max_examples=200)
@given(STEPS, st.sampled_from([0, 30, 3600]))
def test_no_quota_is_idle_while_a_pod_that_may_go_is_waiting(steps, overtake_for):
    world = World(**QUOTA, queue={"overtakeFor": f"{overtake_for}s"})
    for _ in replay(world, steps):
        waiting = list(jobs_of(world, State.WAITING).values())
        for job in (job for job in waiting if fits(world, job)):
            # Its only excuse is a job of no lower priority, which has waited its time and does not fit.
            assert any(
                other[0].shape.priority >= job[0].shape.priority
                and world.now - int(other[0].created) >= overtake_for
                and not fits(world, other)
                for other in waiting
            )


@settings(max_examples=60)
@given(st.integers(2, 6), st.booleans(), st.lists(st.tuples(USERS, st.integers(1, 4)), min_size=1, max_size=5))
def test_an_endless_stream_of_small_pods_starves_nobody(gpus, as_gang, stream):
    """However the small ones are timed, as long as each ends."""
    world, ends, arrivals = World(6), {}, itertools.cycle(stream)
    for tick in range(40):
        if tick == 5:
            add_job(world, "large", "alice", *((gpus, 1) if as_gang else (1, gpus)), "1Gi", 0)
        for number in range(3):
            user, ticks = next(arrivals)
            world.add(f"small{tick}-{number}-{ticks}", user=user)
        for name in ends.pop(tick, ()):
            world.end(name)
        for name in world.serve():
            if name.startswith("large"):
                return
            ends.setdefault(tick + int(name[-1]), []).append(name)
        world.now += OVERTAKE / 4
    raise AssertionError("the large job never started")
