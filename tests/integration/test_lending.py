"""Loans, preemption and extra quota, with the real API server, scheduler and controllers."""

import json
import signal
import time
from collections import Counter
from contextlib import contextmanager
from datetime import UTC, datetime

import pytest

from devtools.local.nodes import SimulatedNode, gpu
from devtools.local.rest import path_of
from devtools.waiting import wait_for
from gpufence.api import names
from gpufence.kube.conditions import find_condition, timestamp
from gpufence.requests.preemption import lender_of
from tests.builders import container, project, workload
from tests.ledgers import read_ledger
from tests.lines import (
    ENDS,
    events_of,
    gang,
    is_gated,
    leader_of,
    names_of,
    released,
    wait_for_line,
    wait_for_released,
)
from tests.pools import PREEMPTIBLE, member, new_pool, wait_for_loans
from tests.reviews import path_in_use, post, review
from tests.teams import bind
from tests.watching import looking

REPLICAS = 2
LOAN = {"annotations": PREEMPTIBLE, **ENDS}


@pytest.fixture(scope="module")
def pool(installation, new_team, rest):
    SimulatedNode(installation=installation, name="node", gpus=[gpu()], sharing="mps", replicas=400).register()
    rest.create(
        {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "urgent"}, "value": 9}
    ).checked()
    return lambda *quotas, **lending: new_pool(new_team, *quotas, **lending)


def lend(lender, borrower, count, **fields):
    """Fills the borrower's own quota of 1, and then borrows for loan-0, loan-1…"""
    borrower.create(name="home", **ENDS).checked()
    wait_for_released(borrower, 1)
    for number in range(count):
        borrower.create(name=f"loan-{number}", **LOAN | fields).checked()
        if names.GANG_SIZE_ANNOTATION not in (LOAN | fields)["annotations"]:
            wait_for_released(borrower, number + 2)
    wait_for_loans(lender, count)
    wait_for(lambda: all(pod["status"]["phase"] == "Running" for pod in borrower.pods()))


def add_budget(team, labels, least):
    spec = {"minAvailable": least, "selector": {"matchLabels": labels}}
    body = {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "spec": spec}
    path = path_of(team.rest.create(body | {"metadata": {"name": "keep", "namespace": team.namespace}}).checked())
    wait_for(lambda: team.rest.get(path)["status"]["currentHealthy"] >= least)
    return path


@pytest.mark.parametrize("attempt", range(3))
def test_per_user_binds_a_borrower_whose_node_name_pod_races_the_loan(installation, pool, rest, attempt):
    lender, borrower = pool(2, 2)
    borrower.edit(perUser={"gpus": 2})
    borrower.wait_until_counted()
    bind(rest, "bob", "edit", borrower.namespace).create(borrower.pod(name="bobs", **ENDS)).checked()
    wait_for_released(borrower, 1)
    # Sent straight to the standby, which knows nothing of the leader's plans.
    standby = 1 - installation.webhooks.index(leader_of(installation))
    direct = review(borrower.create(nodeName="node", dry_run=True).checked(), userInfo={"username": "admin"})
    path = path_in_use(rest, "validate")

    borrower.create(container(gpus=2), name="loan", **LOAN).checked()
    wait_for(lambda: read_ledger(lender)["format"] == 2, "the loan to be written", pause=0.002)
    if post(installation, path, direct, replica=standby).json()["response"]["allowed"]:
        lender.create(container(gpus=2), **ENDS).checked()
        wait_for_released(lender, 1, seconds=10)
        # The loan's pod was neither released nor evicted.
        assert (names_of(released(borrower)), names_of(borrower.live_pods())) == (["bobs"], ["bobs", "loan"])
    else:
        assert names_of(wait_for_released(borrower, 2)) == ["bobs", "loan"]


def test_idle_quota_is_lent_and_taken_back_and_the_evicted_job_resumes(installation, pool, rest):
    lender, borrower = pool(3, 1)
    rest.create(workload("Job", borrower.pod(**LOAN), parallelism=4, completions=4)).checked()
    wait_for_loans(lender, 3)
    wait_for(lambda: borrower.status()["borrowed"]["gpus"] == 3)
    assert (lender.status()["used"]["gpus"], borrower.status()["used"]["gpus"]) == (0, 1)
    assert not find_condition(rest.get(borrower.path), "OverQuota")

    own = lender.create(container(gpus=2), memory="1Gi", **ENDS).checked()
    wait_for_released(lender, 1)
    told = [each["message"] for each in events_of(borrower, "GPUPreempted")]
    assert [f'project "{lender.name}" needs the GPU quota that it has lent' in each for each in told] == [True] * 2
    wait_for_loans(lender, 1)
    rest.delete(path_of(own)).checked()
    wait_for_loans(lender, 3)
    leader = leader_of(installation)
    assert leader.metric("gpufence_preemptions_total", project=lender.name, reason="Reclaimed") == 2
    wait_for(lambda: leader.metric("gpufence_loans_total", project=borrower.name, lender=lender.name) == 5)
    assert leader.metric("gpufence_project_lent", project=lender.name, resource="gpus") == 3


def test_a_loan_moves_home_and_nobody_else_can_change_its_lender(pool, rest):
    lender, borrower = pool(2, 1)
    lend(lender, borrower, 1)
    path, alice = f"/api/v1/namespaces/{borrower.namespace}/pods", bind(rest, "alice", "admin", borrower.namespace)
    for name, label in (("home", lender.name), ("loan-0", borrower.name)):
        assert alice.patch(f"{path}/{name}", {"metadata": {"labels": {names.LENDER_LABEL: label}}}).status == 403
    removal = {"metadata": {"labels": {names.LENDER_LABEL: None}}}
    assert alice.patch(f"{path}/loan-0", removal).checked()["metadata"]["labels"][names.LENDER_LABEL] == lender.name
    rest.delete(f"{path}/home").checked()
    wait_for_loans(lender, 0)
    borrower.wait_for_use(gpus=1)
    assert [(lender_of(pod), pod["status"]["phase"]) for pod in borrower.live_pods()] == [("", "Running")]


def test_an_urgent_pod_evicts_only_a_preemptible_one_and_only_after_min_runtime(pool):
    (team,) = pool(2, minRuntime="3s")
    team.create(name="no-consent", **ENDS).checked()
    began = time.monotonic()
    team.create(name="sweep", **LOAN).checked()
    wait_for_released(team, 2)
    for name in ("urgent-0", "urgent-1"):
        team.create(name=name, priorityClassName="urgent", **ENDS).checked()
    wait_for(lambda: names_of(released(team)) == ["no-consent", "urgent-0"])
    assert time.monotonic() - began > 3
    assert "urgent-0 of a higher priority" in events_of(team, "GPUPreempted")[0]["message"]


def test_a_budget_is_never_forced_another_loan_is_taken_and_a_blocked_lender_is_reported(
    cluster, installation, pool, rest
):
    lender, borrower = pool(2, 1)
    lend(lender, borrower, 2)
    rest.patch(
        f"/api/v1/namespaces/{borrower.namespace}/pods/loan-1", {"metadata": {"labels": {"app": "kept"}}}
    ).checked()
    budget = add_budget(borrower, {"app": "kept"}, 1)
    assert 'budget "keep" covers it' in str(borrower.create(labels={"app": "kept"}, dry_run=True, **LOAN).warnings)
    assert "covers it" in str(rest.create(workload("Job", borrower.pod(**LOAN), name="kept"), dry_run=True).warnings)
    assert "covers it" not in str(borrower.create(dry_run=True, **LOAN).warnings)

    for _ in range(2):
        lender.create(**ENDS).checked()
    wait_for_released(lender, 1)
    blocked = wait_for(lambda: find_condition(rest.get(lender.path), "PreemptionBlocked"))
    assert f"{borrower.namespace}/keep" in blocked["message"]
    assert names_of(borrower.live_pods()) == ["home", "loan-1"]
    wait_for(lambda: events_of(lender, "GPUPreemptionBlocked"))
    assert f"project {lender.name}: Preemptible pods keep" in cluster.admin.gpufence("doctor").stdout
    rest.delete(budget).checked()
    wait_for_released(lender, 2)
    wait_for(lambda: not find_condition(rest.get(lender.path), "PreemptionBlocked"))


def test_one_large_loan_is_taken_where_a_budget_does_not_allow_two_small_ones(pool, rest):
    lender, borrower = pool(4, 1)
    lend(lender, borrower, 0)
    for count, (name, gpus) in enumerate((("large", 2), ("small-0", 1), ("small-1", 1)), start=2):
        borrower.create(container(gpus=gpus), name=name, labels={"app": "kept"}, **LOAN).checked()
        wait_for_released(borrower, count)
    budget = add_budget(borrower, {"app": "kept"}, 2)
    wait_for(lambda: rest.get(budget)["status"]["disruptionsAllowed"] == 1)
    lender.create(container(gpus=2), **ENDS).checked()
    wait_for_released(lender, 1)
    assert names_of(borrower.live_pods()) == ["home", "small-0", "small-1"]


def test_a_gang_is_evicted_whole_or_if_its_budget_allows_only_part_not_at_all(pool, rest):
    lender, borrower = pool(3, 1)
    lend(lender, borrower, 3, labels={"app": "gang"}, **gang(3, "g", **PREEMPTIBLE))
    budget = add_budget(borrower, {"app": "gang"}, 2)
    wait_for(lambda: rest.get(budget)["status"]["disruptionsAllowed"] == 1)
    lender.create(**ENDS).checked()
    assert (
        "allows 1 of the 3" in wait_for(lambda: find_condition(rest.get(lender.path), "PreemptionBlocked"))["message"]
    )
    assert (len(borrower.live_pods()), events_of(borrower, "GPUPreempted")) == (4, [])
    rest.delete(budget).checked()
    wait_for_released(lender, 1)
    wait_for(lambda: names_of(borrower.live_pods()) == ["home"])


@pytest.mark.parametrize(
    ("change", "left"), [({"quota": {"gpus": 2}}, ["loan-0"]), ({"lending": {"pool": None}}, ["loan-0", "loan-1"])]
)
def test_a_lender_that_is_lowered_or_leaves_the_pool_still_gets_its_quota_back(pool, change, left):
    lender, borrower = pool(3, 1)
    lend(lender, borrower, 3)
    lender.edit(**change)
    lender.wait_until_counted()
    borrower.create(name="late", **LOAN).checked()
    wait_for_line(borrower, 1)
    assert len(released(borrower)) == 4
    lender.create(**ENDS).checked()
    wait_for_released(lender, 1)
    assert names_of(released(borrower)) == ["home", *left]


def test_a_lender_that_switches_to_refuse_recalls_its_loans(pool):
    lender, borrower = pool(2, 1)
    lend(lender, borrower, 2)
    lender.edit(whenFull="Refuse")
    wait_for_loans(lender, 0)
    assert lender.create(container(gpus=2)).ok


def test_the_loans_of_a_deleted_lender_count_at_home_and_yield_there(pool, rest):
    lender, borrower = pool(2, 1)
    lend(lender, borrower, 2)
    rest.delete(lender.path).checked()
    borrower.wait_for_use(gpus=3)
    borrower.edit(quota={"gpus": 2})
    borrower.create(name="own", **ENDS).checked()
    wait_for(lambda: names_of(released(borrower)) == ["home", "own"])


@contextmanager
def never_overdrawn(rest, teams, gpus):
    """Checks consistent lists of all pods, for as long as the block runs."""
    most, owners = Counter(), ",".join(team.name for team in teams)

    def look():
        pods = rest.items(f"/api/v1/pods?labelSelector={names.PROJECT_LABEL}%20in%20({owners})")
        live = (pod for pod in pods if not is_gated(pod) and pod["status"]["phase"] in ("Pending", "Running"))
        most.update(Counter(lender_of(pod) or pod["metadata"]["labels"][names.PROJECT_LABEL] for pod in live) - most)

    with looking(look, every=0.05):
        yield
    assert most == dict.fromkeys((team.name for team in teams), gpus)


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_a_failover_with_loans_open_overdraws_nobody_and_leaves_nobody_stuck(installation, pool, rest, fault):
    lender, borrower = pool(12, 12, lend={"gpus": 0})
    for _ in range(30):
        borrower.create(**LOAN).checked()
    wait_for_line(borrower, 18)
    leader = leader_of(installation)
    with never_overdrawn(rest, [lender, borrower], 12):
        lender.edit(lending={"lend": None})
        wait_for(lambda: '"loans"' in (status := lender.status())["ledger"] or status["lent"]["gpus"], pause=0.001)
        leader.restart() if fault == "kill" else leader.process.send(signal.SIGSTOP)
        try:
            wait_for_loans(lender, 12)
        finally:
            leader.process.send(signal.SIGCONT)
        for _ in range(12):
            wait_for(lambda: lender.create(**ENDS).ok)
        wait_for_released(lender, 12, seconds=90)
        wait_for_loans(lender, 0)
    assert len(released(borrower)) == 12


def test_extra_quota_ends_by_itself_and_stops_no_running_pod(cluster, new_team, pool, rest):
    team = new_team(quota={"gpus": 1}, extraQuota=[{"gpus": 2, "until": "2099-01-01T00:00:00Z"}])
    assert [team.create().status for _ in range(4)] == [201, 201, 201, 403]
    shown = cluster.admin.gpufence("projects", "-n", team.namespace).stdout
    assert ("3/3" in shown, "extra quota until 2099-01-01T00:00:00Z: gpus 2" in shown) == (True, True)
    team.edit(extraQuota=[{"gpus": 9, "until": timestamp(datetime.fromtimestamp(time.time() + 3, UTC))}])
    wait_for(lambda: find_condition(rest.get(team.path), "OverQuota"))
    wait_for(lambda: "in use 3 of 1" in team.create(dry_run=True).message)
    assert len(team.live_pods()) == 3


@pytest.mark.parametrize(
    ("spec", "ok", "words"),
    [
        ({"lending": {"pool": "a"}}, True, "no effect without spec.whenFull: Wait"),
        (member(1, pool="lonely"), True, 'is in pool "lonely" yet'),
        ({"extraQuota": [{"gpus": 1, "until": "2020-01-01T00:00:00Z"}]}, True, "has ended"),
        ({"extraQuota": [{"memory": "1Gi", "until": "2099-01-01T00:00:00Z"}]}, True, "memory has no effect"),
        ({"extraQuota": [{"gpus": 1, "until": "2099-01-01"}]}, False, "until"),
        ({"extraQuota": [{"gpus": 1, "until": "2099-02-30T00:00:00Z"}]}, False, "until"),
        ({"extraQuota": [{"gpus": 1}]}, False, "until: Required"),
        ({"lending": {"lend": {"memory": "2GB"}}}, False, "write a quantity"),
    ],
)
def test_saving_a_project_says_what_is_wrong_with_its_loans_or_extra_quota(rest, spec, ok, words):
    response = rest.create(project("draft", ["default"], **spec), dry_run=True)
    assert (response.ok, words in (" ".join(response.warnings) if ok else response.message)) == (ok, True)


def test_the_commands_show_who_runs_on_whose_quota(cluster, pool, rest):
    lender, borrower = pool(1, 1)
    bind(rest, "alice", "edit", borrower.namespace)
    alice = cluster.kubeconfig("alice", namespace=borrower.namespace)
    run = ("run", "--image", "app", "--preemptible", "--priority-class", "urgent")
    assert alice.gpufence(*run, "home").returncode == 0
    assert f"It runs on the quota of project {lender.name}" in alice.gpufence(*run, "loan").stdout
    alice.gpufence(*run, "waiting")
    assert {pod["spec"]["priority"] for pod in borrower.pods()} == {9}

    listed = json.loads(alice.gpufence("pods", "-o", "json").stdout)["pods"]
    assert {each["name"]: each["lender"] for each in listed} == {"home": None, "loan": lender.name, "waiting": None}
    assert "\nloan " in cluster.admin.gpufence("pods", "--project", lender.name).stdout
    sentence = f"Project {borrower.name} has 1 pod on the quota of {lender.name}: gpus 1"
    for shown in (alice.gpufence("queue"), cluster.admin.gpufence("queue", "--project", lender.name)):
        assert sentence in shown.stdout
    assert "or a loan" in alice.gpufence("queue", "-o", "json").stdout
    assert f"Project {lender.name} has lent: gpus 1" in cluster.admin.gpufence("projects").stdout
    assert "1 of it lent" in lender.create(nodeName="node").message
    assert "and its pods add up to" not in cluster.admin.gpufence("doctor").stdout


def fill_annotations(rest, pod):
    """Up to the API server's limit, so that no record of ours fits."""
    taken = sum(len(key + value) for key, value in rest.get(path_of(pod))["metadata"]["annotations"].items())
    rest.patch(path_of(pod), {"metadata": {"annotations": {"a": "x" * (256 * 2**10 - taken - 1)}}}).checked()


def test_a_borrower_without_room_for_our_annotations_is_released_and_evicted_all_the_same(pool, rest):
    lender, borrower = pool(1, 1)
    busy = lender.create(**ENDS).checked()
    wait_for_released(lender, 1)
    lend(lender, borrower, 0)
    fill_annotations(rest, borrower.create(name="padded", **LOAN).checked())
    rest.delete(path_of(busy)).checked()
    wait_for_loans(lender, 1)
    lender.create(**ENDS).checked()
    wait_for_released(lender, 1)
    assert [pod["metadata"]["name"] for pod in borrower.live_pods()] == ["home"]


def test_a_loan_whose_release_is_refused_shows_in_every_view(cluster, pool, rest):
    lender, borrower = pool(1, 1)
    lend(lender, borrower, 0)
    with no_updates_to_pods_in(rest, borrower):
        borrower.create(name="refused", **LOAN).checked()
        wait_for(lambda: events_of(borrower, "GPUNotReleased"))
        assert "1 reserved" in cluster.admin.gpufence("projects", "-n", lender.namespace).stdout
        line = f"Project {lender.name}: reserved as a loan for {borrower.namespace}/refused: gpus 1"
        assert line in cluster.admin.gpufence("pods", "-A").stdout
        assert line in cluster.admin.gpufence("doctor").stdout
        assert "in use 1 of 1 (1 of it lent)" in lender.create(nodeName="node").message
        bind(rest, "alice", "edit", lender.namespace)
        theirs = cluster.kubeconfig("alice").gpufence("pods", "-n", lender.namespace).stdout
        assert ("reserved as a loan in other namespaces: gpus 1" in theirs, "refused" in theirs) == (True, False)
    wait_for_loans(lender, 1)


@contextmanager
def no_updates_to_pods_in(rest, team):
    about = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": team.name}}
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["UPDATE"]}
    checks = [{"expression": f"request.namespace != '{team.namespace}'"}]
    policy = {"matchConstraints": {"resourceRules": [rule]}, "validations": checks}
    binding = {"policyName": team.name, "validationActions": ["Deny"]}
    rest.create(about | {"kind": "ValidatingAdmissionPolicy", "spec": policy}).checked()
    bound = rest.create(about | {"kind": "ValidatingAdmissionPolicyBinding", "spec": binding}).checked()
    probe = f"/api/v1/namespaces/{team.namespace}/pods/home?dryRun=All"
    wait_for(lambda: not rest.patch(probe, {"metadata": {"labels": {"a": "b"}}}).ok)
    try:
        yield
    finally:
        rest.delete(path_of(bound)).checked()
