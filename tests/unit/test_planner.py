import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpufence.quota.policy import Project
from gpufence_pipelines.cluster import _project_record
from gpufence_pipelines.errors import InsufficientVRAM
from gpufence_pipelines.planner import Candidate, Footprint, Plan, Room, plan
from tests.builders import project, usage
from tests.ledgers import FROM_RELEASE_0_1_0


def service(name, gib, priority, state="stopped"):
    size = Footprint(gib * 1024, usage(gpus=1, memory_mib=gib * 1024, pods=1))
    present = Footprint() if state == "stopped" else size
    return Candidate(name, priority, size, present, state in ("running", "held"), state == "draining", state == "held")


def limited(**spec):
    return Project.from_object(project(**spec))


def studio(speech="stopped", video="stopped", image="stopped"):
    return [service("speech", 4, 50, speech), service("video", 4, 40, video), service("image", 20, 100, image)]


@pytest.mark.parametrize(
    ("services", "wanted", "budget", "stop", "start"),
    [
        (studio(), "speech video", 22, "", "speech video"),
        (studio("running", "running"), "image", 22, "video speech", "image"),
        (studio("running", "running"), "image", 24, "video", "image"),
        (studio("running", "held"), "image", 24, "speech", "image"),
        (studio("draining", "running"), "image", 24, "speech", "image"),
        (studio("running"), "speech", 22, "", ""),
        (studio("draining"), "speech", 22, "speech", "speech"),
        (studio(image="running"), "speech", 22, "image", "speech"),
    ],
)
def test_examples(services, wanted, budget, stop, start):
    assert plan(services, wanted.split(), Room(budget * 1024)) == Plan(tuple(stop.split()), tuple(start.split()))


def test_the_projects_free_quota_binds_when_it_is_tighter():
    room = Room(100 * 1024, limited(quota={"gpus": 100, "memory": "30Gi"}), usage(memory_mib=6 * 1024))
    assert plan(studio("running", "running"), ["image"], room).stop == ("video",)


def test_a_users_own_limit_binds_and_only_their_own_services_make_room_under_it():
    room = Room(100 * 1024, limited(perUser={"gpus": 2}), usage(gpus=1), {"alice": usage(gpus=1)})
    speech, video, image = studio("running", "running")
    services = [speech._replace(user="alice"), video._replace(user="bob"), image._replace(user="alice")]
    assert plan(services, ["image"], room).stop == ("speech",)
    with pytest.raises(InsufficientVRAM, match='the limit of user "alice" is too small'):
        plan(services, ["image"], room._replace(used_by_users={"alice": usage(gpus=2)}))


def test_force_stops_a_held_service_but_never_one_of_higher_priority():
    with pytest.raises(InsufficientVRAM) as failure:
        plan(studio("held", "running"), ["image"], Room(22 * 1024))
    assert failure.value.blocking == ["speech"]
    assert plan(studio("held"), ["image"], Room(22 * 1024), force=True).stop == ("speech",)
    with pytest.raises(InsufficientVRAM, match="In use: image"):
        plan(studio(image="held"), ["speech"], Room(22 * 1024), force=True)


STATES = st.sampled_from(["stopped", "stopped", "running", "running", "held", "draining"])
SERVICES = st.lists(st.tuples(st.integers(1, 12), st.integers(0, 3), STATES), min_size=1, max_size=7).map(
    lambda rows: [service(str(number), *row) for number, row in enumerate(rows)]
)


@settings(max_examples=1000)
@given(SERVICES, st.sets(st.sampled_from("012"), min_size=1), st.integers(1, 40), st.integers(1, 7), st.booleans())
def test_a_plan_is_never_over_budget_and_never_stops_a_service_needlessly(services, wanted, budget, gpus, force):
    by_name = {each.name: each for each in services}
    wanted = wanted & by_name.keys() or {"0"}
    starting = {name for name in wanted if not by_name[name].running}
    others = {name for name, each in by_name.items() if each.present.memory_mib and name not in wanted}
    rank = max(by_name[name].priority for name in starting or wanted)
    untouchable = {name for name in others if by_name[name].held and (not force or by_name[name].priority > rank)}

    def fits(kept):
        memory = sum(by_name[name].started.memory_mib for name in wanted | kept)
        return memory <= budget * 1024 and (not starting or len(wanted | kept) <= gpus)

    try:
        steps = plan(services, wanted, Room(budget * 1024, limited(quota={"gpus": gpus})), force=force)
    except InsufficientVRAM as failure:
        assert not fits(untouchable)
        assert set(failure.blocking) == untouchable
        return
    stopped = set(steps.stop) - wanted
    assert set(steps.start) == starting
    assert fits(others - stopped)
    assert not stopped & untouchable
    assert not any(fits(others - stopped | {name}) for name in stopped)
    # A service goes only if stopping all that are less valued would not have been enough.
    for name in stopped:
        value = {n: (not by_name[n].draining, by_name[n].held, by_name[n].priority) for n in others}
        assert not fits({other for other in others if value[other] >= value[name]} | untouchable)


def test_quota_that_passes_from_one_user_to_another_is_a_change_worth_planning_again_for():
    def record(user):
        ledger = FROM_RELEASE_0_1_0.replace("alice", user)
        return _project_record({"metadata": {"uid": "a", "generation": 1}, "status": {"ledger": ledger}})

    assert record("alice") != record("carol")
