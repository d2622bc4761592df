"""The pure line: its order by example."""

import itertools

import pytest

from gpufence.quota import line, ranking
from gpufence.quota.consumers import State
from gpufence.quota.line import is_full
from gpufence.quota.policy import Project
from tests.builders import SETTINGS, project
from tests.line_world import GATE, OVERTAKE, World, full


def test_the_line_goes_by_priority_then_the_smallest_share_then_age():
    world = full()
    for name, user, priority in (("a1", "alice", 0), ("b1", "bob", 0), ("b2", "bob", 0), ("c1", "carol", 0)):
        world.add(name, user=user, priority=priority)
    world.add("urgent", priority=5)
    assert [name for _, name, _ in world.places()] == ["urgent", "b1", "c1", "b2", "a1"]
    released = [world.end(f"r{number}") or world.serve() for number in range(4)]
    assert released == [["urgent"], ["b1"], ["c1"], ["a1"]]


def test_a_share_is_the_largest_fraction_of_any_limit():
    world = World(quota={"gpus": 4, "memory": "10Gi"})
    world.add("much-memory", user="alice", memory="7Gi")
    for name, user in (("b0", "bob"), ("b1", "bob"), ("c0", "carol")):
        world.add(name, user=user, memory="512Mi")
    assert len(world.serve()) == 4
    world.add("a", user="alice", memory="512Mi")
    world.add("b", user="bob", memory="512Mi")
    world.end("c0")
    assert world.serve() == ["b"]


def test_smaller_pods_pass_until_the_first_is_overdue_and_higher_priorities_always():
    world = full()
    world.add("large", 3)
    world.serve()
    world.now += OVERTAKE - 1
    world.end("r0")
    world.add("early", user="bob")
    assert world.serve() == ["early"]
    world.now += 1
    world.end("early")
    world.add("late", user="bob")
    assert (world.serve(), (1, "late", "Turn") in world.places()) == ([], True)
    world.add("urgent", user="bob", priority=1)
    assert world.serve() == ["urgent"]
    for name in ("urgent", "r1", "r2"):
        world.end(name)
    assert world.serve() == ["large"]


def test_nobody_waits_for_a_pod_that_per_user_or_endless_pods_or_its_size_keep_out():
    by_user, by_endless, by_size = World(perUser={"gpus": 3}), World(), World()
    by_user.add("running")
    by_endless.add("running", 2, restartPolicy="Always")
    for world, gpus in ((by_user, 3), (by_endless, 3), (by_size, 5)):
        world.serve()
        world.add("large", gpus)
        world.serve()
        world.now += OVERTAKE
        world.add("small", 2, user="bob")
        assert world.serve() == ["small"]
    assert by_size.places() == [(None, "large", "TooLarge")]


def test_a_pod_passes_an_overdue_one_with_quota_that_it_does_not_need():
    world = World(quota={"gpus": 8, "exclusiveGpus": 2})
    world.add("running", 2)
    world.add("whole", 2)
    assert world.serve() == ["running"]
    world.now += OVERTAKE
    world.add("share", user="bob")
    assert world.serve() == ["share"]


def test_a_gang_waits_for_its_members_counts_succeeded_ones_and_its_replacement_goes_first():
    world = World(3)
    world.add("g0", gang="g", size=3)
    world.add("g1", gang="g", size=3)
    assert world.places() == [(None, "g0", "Gang"), (None, "g1", "Gang")]
    world.add("g2", gang="g", size=3)
    assert world.serve() == ["g0", "g1", "g2"]
    world.end("g0", succeeded=True)
    world.add("filler", user="bob")
    assert world.serve() == ["filler"]
    world.add("urgent", user="carol", priority=9)
    world.end("g1")
    world.add("again", gang="g", size=3)
    assert world.serve() == ["again"]


@pytest.mark.parametrize(("seconds", "released"), [(12, ["again"]), (60, ["sweep"])])
def test_a_lost_members_quota_is_kept_while_its_controller_backs_off(seconds, released):
    world = World(2)
    for name in ("g0", "g1"):
        world.add(name, gang="g", owned=True)
    world.serve()
    world.add("sweep", user="bob")
    world.end("g1")
    assert world.serve() == []
    world.now += seconds
    early = world.serve()
    world.add("again", gang="g", owned=True)
    assert early + world.serve() == released


def test_the_size_of_a_failed_attempt_does_not_bind_the_next():
    world = World()
    world.add("failed", gang="g", size=8)
    world._set("failed", world.pods["failed"]._replace(state=State.ENDED))
    for name in ("g0", "g1"):
        world.add(name, gang="g")
    assert world.serve() == ["g0", "g1"]


@pytest.mark.parametrize(("ended", "newcomer"), [("r0", {"size": 3}), ("g1", {"gpus": 2})])
def test_growing_a_gang_is_no_way_to_the_front(ended, newcomer):
    world = full(2)
    world.project = Project.from_object(project(quota={"gpus": 4}, whenFull="Wait"))
    for name in ("g0", "g1"):
        world.add(name, gang="g", user="bob")
    world.serve()
    for name in {ended, "r1"}:
        world.end(name)
    world.add("urgent", 2, priority=1)
    world.add("more", gang="g", user="bob", **newcomer)
    assert world.serve() == ["urgent"]


def test_a_pod_that_its_users_urgent_one_displaces_keeps_its_clock():
    world = full()
    world.add("large", 3)
    world.serve()
    world.add("urgent", priority=1)
    world.serve()
    world.now += OVERTAKE
    for name in ("r0", "r1"):
        world.end(name)
    world.add("small", user="bob")
    assert world.serve() == ["urgent"]


@pytest.mark.parametrize("by_user", [False, True])
def test_the_work_of_serving_grows_with_the_lanes_and_not_with_their_square(monkeypatch, by_user):
    def steps(count):
        world, calls = World(count // 2, queue={"overtakeFor": "0s"}), itertools.count()
        for number in range(count):
            world.add(f"p{number}", user=f"u{number * by_user}", memory=f"{512 + number}Mi")
        for module, name in ((ranking, "_rank"), (line, "_excesses")):
            real = getattr(module, name)
            monkeypatch.setattr(module, name, lambda *words, real=real: (next(calls), real(*words))[1])
        world.places()
        monkeypatch.undo()
        return next(calls)

    assert steps(400) < 5 * steps(100)


def test_members_beyond_a_gangs_size_go_one_by_one_after_it():
    world = World(3)
    for number in range(5):
        world.add(f"g{number}", gang="g")
    assert (world.serve(), world.serve(), world.serve()) == (["g0", "g1"], ["g2"], [])


def test_a_gang_of_two_users_keeps_to_the_limit_of_each():
    world = World(perUser={"gpus": 1})
    world.add("running", user="bob")
    world.add("g0", gang="g")
    world.serve()
    world.add("g1", gang="g", user="bob")
    assert world.serve() == []
    world.end("running")
    assert world.serve() == ["g0", "g1"]


def test_a_pod_behind_another_gate_joins_the_line_only_under_refuse():
    for when_full, released in (("Wait", []), ("Refuse", ["kept"])):
        world = World(whenFull=when_full)
        world.add("kept", schedulingGates=[{"name": "kueue.x-k8s.io/admission"}, GATE])
        assert (world.serve(), world.ledger.line.pods) == (released, 0)


def test_under_refuse_no_gang_waits_for_members_and_in_audit_nobody_waits():
    refusing, auditing = World(whenFull="Refuse"), World(1, mode="Audit")
    for world in (refusing, auditing):
        world.add("half", 2, gang="g")
        assert world.serve() == ["half"]


def test_a_hold_is_only_for_its_users_waiting_pod():
    world = full(1, holdAfterStop="1m")
    world.add("bobs", user="bob")
    world.serve()
    world.end("r0")
    assert world.serve() == []
    world.add("next")
    assert (world.serve(), world.serve(), world.ledger.holds) == (["next"], [], ())


def test_a_controllers_replacement_has_a_moment_to_take_its_rightful_place():
    def after_a_drain(priority):
        world = World(1)
        world.add("serve", user="bob", restartPolicy="Always", priority=priority, owned=True)
        world.serve()
        world.add("sweep")
        world.serve()
        world.end("serve")
        return world

    assert after_a_drain(priority=0).serve() == ["sweep"]
    kept, lapsed = after_a_drain(priority=1), after_a_drain(priority=1)
    assert kept.serve() == lapsed.serve() == []
    kept.add("serve-again", user="bob", priority=1)
    lapsed.now += 3
    assert (kept.serve(), lapsed.serve()) == (["serve-again"], ["sweep"])


def test_one_users_full_line_does_not_lock_the_others_out():
    world = full(1, settings=SETTINGS.model_copy(update={"max_waiting_pods": 5}))

    def add(user, count):
        for _ in range(count):
            world.add(f"p{len(world.pods)}", user=user)
        world.serve()
        return [is_full(world.ledger.line, each, max_pods=5) for each in ("alice", "bob")]

    assert [add("alice", 4), add("alice", 1), add("carol", 5)] == [[False, False], [True, False], [True, True]]
