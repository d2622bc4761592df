"""Loans and preemption, by example, through the pure functions."""

from collections import Counter
from unittest.mock import AsyncMock, Mock

import pytest

from devtools.pool import Pool
from gpufence.admission.decision import decide
from gpufence.admission.workloads import decide_workload
from gpufence.api import names
from gpufence.kube.errors import ApiError
from gpufence.quota.charges import ChargeBasis
from gpufence.quota.consumers import Gang
from gpufence.quota.dimensions import EXCLUSIVE_GPUS, GPUS, MEMORY
from gpufence.quota.headroom import InUse
from gpufence.quota.policy import Project
from gpufence_webhook.controllers import preempter
from tests.builders import container, context, mutated, pod, project, usage, workload
from tests.pools import PREEMPTIBLE, member


def borrow(pool, count, project="b", *, prefix="loan", **fields):
    for number in range(count):
        pool.add(f"{prefix}{number}", project, preemptible=True, **fields)
        pool.serve()


def lenders(pool):
    return {name: each.shape.lender for name, each in pool.pods.items() if each.is_charged}


def victims(pool, project="a", **options):
    pool.now += 1
    pool.serve()
    chosen = pool.preempt(project, **options).wanted
    return sorted(pod.name for each in chosen for victim in each.victims for pod in victim.pods)


def lent_out(**spec):
    """Project a has lent its 4 GPUs to b, as loan0 to loan3."""
    pool = Pool({"a": member(4, **spec), "b": member(1)})
    pool.add("home", "b")
    pool.serve()
    borrow(pool, 4)
    return pool


def test_only_a_preemptible_pod_borrows_and_only_in_its_pool_when_its_own_quota_is_full():
    pool = Pool({"a": member(2), "b": member(1), "other": member(9, pool="other"), "c": member(9) | {"mode": "Audit"}})
    borrow(pool, 1, prefix="first")
    pool.add("plain", "b")
    borrow(pool, 3)
    assert lenders(pool) == {"first0": "", "loan0": "a", "loan1": "a"}
    assert (pool.ledgers["a"].lent[GPUS], pool.ledgers["b"].used[GPUS], pool.ledgers["b"].borrowed["a"][GPUS]) == (
        2,
        1,
        2,
    )


@pytest.mark.parametrize(
    ("lender", "borrower", "loans"),
    [
        (member(8, lend={"gpus": 3}), member(1), 3),
        (member(8, lend={"gpus": 0}), member(1), 0),
        (member(8), member(1, borrow={"gpus": 2}), 2),
        (member(8), member(1) | {"perUser": {"gpus": 5}}, 4),
        (member(8) | {"perUser": {"gpus": 1}}, member(1), 8),
        (member(8) | {"whenFull": "Refuse"}, member(1), 0),
    ],
)
def test_loans_keep_to_lend_borrow_and_the_borrowers_per_user(lender, borrower, loans):
    pool = Pool({"a": lender, "b": borrower})
    for number in range(20):
        pool.add(f"p{number}", "b", preemptible=True)
    assert len(pool.serve()) == 1 + loans


def test_borrowers_share_idle_quota_in_proportion_to_their_own():
    pool = Pool({"a": member(12), "b": member(1), "c": member(3)})
    for number in range(40):
        pool.add(f"p{number}", "bc"[number // 20], preemptible=True)
    pool.serve()
    assert Counter(each.namespace for each in pool.pods.values() if each.shape.lender) == {"b": 3, "c": 9}


def test_a_project_with_a_pod_waiting_for_room_lends_nothing_more():
    pool = Pool({"a": member(4), "b": member(1)})
    pool.add("running", "a", 3)
    pool.add("waiting", "a", 2)
    pool.add("never", "a", 5)
    borrow(pool, 2)
    assert "loan1" not in lenders(pool)
    pool.put("waiting", None)
    assert pool.serve() == ["loan1"]


def test_a_gang_borrows_whole_from_one_lender_even_beyond_its_own_quota():
    pool = Pool({"a": member(2), "b": member(1), "c": member(3)})
    borrow(pool, 3, gang=Gang("g", 3))
    assert list(lenders(pool).values()) == ["c"] * 3


def test_a_share_that_could_land_on_a_whole_gpu_gets_no_loan_from_a_project_that_limits_those():
    pool = Pool({"a": member(4) | {"quota": {"gpus": 4, "exclusiveGpus": 1}}, "b": member(1)})
    pool.add("home", "b")
    pool.serve()
    for name, memory_mib in (("plain", 0), ("capped", 2048)):
        pool.add(name, "b", preemptible=True)
        basis = ChargeBasis(usage(1, memory_mib=memory_mib, pods=1), 1, int(not memory_mib), 1, mutated=True)
        pool.put(name, pool.pods[name]._replace(shape=pool.pods[name].shape._replace(basis=basis)))
    assert pool.serve() == ["capped"]


def test_a_loan_moves_home_after_the_pods_that_wait_there():
    pool = lent_out()
    pool.add("next", "b")
    pool.put("home", None)
    assert (pool.serve(), pool.ledgers["a"].lent[GPUS]) == (["next"], 4)
    pool.put("next", None)
    pool.serve()
    assert lenders(pool) == {"loan0": "a", "loan1": "a", "loan2": "a", "loan3": ""}


def test_a_lender_takes_back_the_youngest_loans_after_min_runtime_and_no_more_than_it_needs():
    pool = lent_out(minRuntime="100s")
    pool.add("own", "a", 2)
    assert (victims(pool), pool.preempt("a").again_at) == ([], pytest.approx(101))
    pool.now = 101
    assert (victims(pool), victims(pool)) == (["loan2", "loan3"], [])


def test_a_young_loan_is_spared_if_an_older_one_that_must_go_is_enough():
    pool = Pool({"a": member(4), "b": member(1)})
    pool.add("home", "b")
    borrow(pool, 1, prefix="large", gpus=3)
    borrow(pool, 1, prefix="small")
    pool.add("own", "a", 3)
    assert victims(pool) == ["large0"]


def test_nobody_is_evicted_for_a_pod_that_would_still_not_fit_or_that_gets_room_anyway():
    pool = Pool({"a": member(4), "b": member(1)})
    pool.add("running", "a", 2)
    borrow(pool, 3)
    pool.add("large", "a", 3)
    assert victims(pool) == []
    pool.put("large", None)
    pool.put("running", pool.pods["running"]._replace(grace_end=100))
    pool.add("small", "a", 2)
    assert victims(pool) == []


def test_a_protected_loan_is_passed_over_and_a_lender_with_no_other_is_blocked():
    pool = lent_out()
    pool.add("own", "a")
    pool.now += 1
    pool.serve()
    chosen = pool.preempt("a", protected=pool.pods)
    assert (list(chosen.wanted), [each.preemptor.name for each in chosen.blocked]) == ([], ["own"])
    assert victims(pool, protected={"loan3"}) == ["loan2"]


def test_a_pod_takes_loans_and_then_its_own_projects_pods_of_strictly_lower_priority():
    pool = Pool({"a": member(4), "b": member(1)})
    for name, priority, preemptible in (("equal", 5, True), ("low", 1, True), ("no-consent", 0, False)):
        pool.add(name, "a", priority=priority, preemptible=preemptible)
    borrow(pool, 2, priority=9)
    for number, expected in enumerate((["loan1"], ["low"], [])):
        pool.add(f"urgent{number}", "a", priority=5)
        assert victims(pool) == expected


def test_a_user_at_their_own_limit_preempts_only_their_own_pods():
    pool = Pool({"a": member(4) | {"perUser": {"gpus": 1}}})
    borrow(pool, 1, "a", prefix="alices")
    borrow(pool, 1, "a", prefix="bobs", user="bob")
    pool.add("urgent", "a", priority=1)
    assert victims(pool) == ["alices0"]


def test_room_that_comes_free_bit_by_bit_is_kept_from_the_victims_replacements_and_from_holds():
    pool = Pool({"a": member(3) | {"holdAfterStop": "1h"}})
    borrow(pool, 3, "a", prefix="sweep", user="bob")
    pool.add("urgent", "a", 3, priority=1)
    released = []
    for name in victims(pool):
        pool.add(f"{name}-again", "a", user="bob", preemptible=True)
        pool.put(name, None)
        released.append(pool.serve())
    assert released == [[], [], ["urgent"]]


def test_a_gang_that_a_pod_without_consent_has_joined_keeps_no_loan_and_at_home_is_no_victim():
    pool = Pool({"a": member(2), "b": member(3)})
    pool.add("home", "b", 2)
    borrow(pool, 2, gang=Gang("g", 2))
    pool.add("shield", "b", gang=Gang("g", 2))
    pool.add("own", "a")
    assert victims(pool) == ["loan0", "loan1"]

    pool = Pool({"a": member(2)})
    pool.add("worker", "a", gang=Gang("g", 2), preemptible=True)
    pool.add("leader", "a", gang=Gang("g", 2))
    pool.serve()
    pool.add("urgent", "a", priority=1)
    assert victims(pool) == []


def test_a_lender_that_leaves_the_pool_or_is_lowered_evicts_only_for_a_pod_and_one_that_refuses_at_once():
    pool = lent_out()
    pool.save_project("a", member(2, pool=""))
    assert victims(pool) == []
    pool.add("own", "a")
    assert victims(pool) == ["loan1", "loan2", "loan3"]
    pool.save_project("a", member(2) | {"whenFull": "Refuse"})
    assert victims(pool) == ["loan0"]


def test_the_loans_of_a_deleted_lender_count_at_home_and_yield_to_its_pods():
    pool = lent_out()
    pool.delete_project("a")
    assert (victims(pool, "b"), pool.ledgers["b"].used[GPUS]) == ([], 5)
    pool.save_project("b", member(4))
    pool.add("own", "b")
    assert victims(pool, "b") == ["loan2", "loan3"]
    for name in ("loan2", "loan3"):
        pool.put(name, None)
    assert (pool.serve(), set(lenders(pool).values())) == (["own"], {""})


def test_extra_quota_raises_the_limits_that_there_are_until_its_time():
    extras = [
        {"gpus": 4, "memory": "1Gi", "until": "2027-03-01T01:00:00+01:00"},
        {"gpus": 1, "until": "2028-01-01T00:00:00Z"},
    ]
    body, end = project(quota={"gpus": 2}, extraQuota=extras), 1803859200
    assert [Project.from_object(body, now=now).quota for now in (end - 1, end)] == [{GPUS: 7}, {GPUS: 3}]
    body = project(quota={"gpus": 2, "memory": "1Gi"}, extraQuota=[extras[0] | {"exclusiveGpus": 1}])
    assert Project.from_object(body, now=0).quota == {GPUS: 6, EXCLUSIVE_GPUS: 1, MEMORY: 2048}


@pytest.mark.parametrize(
    ("annotations", "lender", "admitted"),
    [(PREEMPTIBLE, member(4), True), ({}, member(4), False), (PREEMPTIBLE, member(4, lend={"gpus": 3}), False)],
)
def test_a_pod_above_its_own_quota_is_admitted_only_if_a_loan_could_hold_it(annotations, lender, admitted):
    at_home = context(**member(1))._replace(lenders=(Project.from_object(project("a", **lender)),))
    verdict = decide(pod(container(gpus=4), annotations=annotations), at_home).verdict
    assert (not verdict.refusals, "waits for a loan" in str(verdict.warnings)) == (admitted, admitted)


@pytest.mark.parametrize(("memory", "reasons"), [("4Gi", []), ("8Gi", ["OverCeiling"])])
def test_a_borrower_is_held_to_its_own_ceiling_and_not_its_lenders(memory, reasons):
    lender = Project.from_object(project("a", **member(4), perContainer={"memory": "16Gi"}))
    at_home = context(**member(1), perContainer={"memory": "4Gi"})._replace(lenders=(lender,))
    verdict = decide(pod(container("a"), container("b"), memory=memory, annotations=PREEMPTIBLE), at_home).verdict
    assert sorted({each.reason for each in verdict.refusals}) == reasons


def test_a_new_pod_cannot_bring_a_loan_or_a_time_of_release():
    times = dict.fromkeys((names.RELEASED_AT_ANNOTATION, names.PREEMPTED_AT_ANNOTATION), "2099-01-01T00:00:00Z")
    body = pod(annotations=PREEMPTIBLE | times, labels={names.LENDER_LABEL: "rich"}, nodeName="a")
    metadata = mutated(body, context(**member(1)))["metadata"]
    assert (list(metadata["labels"]), metadata["annotations"].keys() & times) == ([names.PROJECT_LABEL], set())


def on_disruption(action):
    return {"podFailurePolicy": {"rules": [{"action": action, "onPodConditions": [{"type": "DisruptionTarget"}]}]}}


@pytest.mark.parametrize("kind", ["Job", "CronJob"])
@pytest.mark.parametrize(
    ("spec", "fails"),
    [
        ({}, False),
        ({"backoffLimit": 0}, True),
        ({"parallelism": 7}, True),
        ({"backoffLimitPerIndex": 0}, True),
        ({"backoffLimit": 0, **on_disruption("Ignore")}, False),
        (on_disruption("FailJob"), True),
    ],
)
def test_a_job_that_an_eviction_would_fail_is_warned_of(kind, spec, fails):
    job = workload(kind, pod(annotations=PREEMPTIBLE), **spec)
    warnings = decide_workload(job, context(**member(8)), in_use=InUse()).verdict.warnings
    assert ("would fail this Job" in str(warnings)) == fails


async def test_a_gang_is_spared_if_its_first_eviction_is_refused_after_all(monkeypatch):
    pool = Pool({"a": member(3), "b": member(1)})
    for name in ("g0", "g1", "g2"):
        pool.add(name, "b", preemptible=True, gang=Gang("g", 3))
    pool.serve()
    pool.add("own", "a")
    pool.now += 1
    pool.serve()
    (preemption,) = pool.preempt("a").wanted
    evict, mark = AsyncMock(side_effect=[ApiError(429, "disruption budget"), None, None]), AsyncMock()
    for name, stand_in in (("evict", evict), ("patch_pod", mark), ("post_event", AsyncMock())):
        monkeypatch.setattr(preempter, name, stand_in)
    controller = preempter.Preempter(Mock(clock=Mock(now=lambda: 1)), Mock(), Mock(), Mock(), leads=lambda: True)
    reasons = {each: victim.reason for victim in preemption.victims for each in victim.pods}
    await controller._mark_and_evict(reasons, preemption, "a")
    marks = {
        call.args[1].name: call.args[2]["annotations"][names.PREEMPTED_AT_ANNOTATION]
        for call in mark.mock_calls
        if len(call.args) > 2
    }
    assert (evict.await_count, marks) == (1, {"g0": None, "g1": None, "g2": None})
