"""Two real replicas and three projects that lend, against lagging watches, partitions, crashes and held-up patches."""

import itertools
from contextlib import suppress

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import initialize, precondition, rule

from gpufence.api import names
from gpufence.kube.objects import annotations_of, gates_of
from gpufence.kube.pods import has_ended
from gpufence.quota.consumer_index import ConsumerIndex
from gpufence.quota.dimensions import GPUS
from gpufence.quota.ledger import Ledger
from gpufence.requests.preemption import is_preemptible, lender_of
from gpufence_webhook.ledger.recounter import Recounter
from gpufence_webhook.ledger.writer import PolicyChangedError
from tests.pools import PREEMPTIBLE, member
from tests.replicas import ANY, WHICH, Faults, explore, gpus_of
from tests.virtual import Cluster

QUOTA, PER_USER = 2, 4
PROJECTS = "abc"


def is_gated(pod):
    return names.QUOTA_GATE in gates_of(pod)


def payer(pod):
    return lender_of(pod) or pod["metadata"]["namespace"]


def start_pool(cluster):
    for name in PROJECTS:
        cluster.add_project(name, [name], **member(QUOTA), perUser={"gpus": PER_USER})


class Lending(Faults):
    def add_projects(self):
        self.numbers = itertools.count()
        start_pool(self.cluster)

    def running(self):
        return [pod for pod in self.store.all("pods") if not has_ended(pod) and not is_gated(pod)]

    def check(self):
        running = self.running()
        for name in PROJECTS:
            if gpus_of(pod for pod in running if payer(pod) == name) > QUOTA:
                self.faults.append("over quota")
            if gpus_of(pod for pod in running if pod["metadata"]["namespace"] == name) > PER_USER:
                self.faults.append("over perUser")
        if any("deletionTimestamp" in pod["metadata"] and not is_preemptible(pod) for pod in running):
            self.faults.append("evicted without consent")

    @initialize(frozen=st.booleans(), count=st.sampled_from([3, 6]))
    def begin(self, frozen, count):
        self.hold_up_releases(frozen)
        self.add_pods("a", count, preemptible=True, priority=0)

    @rule(
        project=st.sampled_from(PROJECTS),
        count=st.integers(1, 3),
        preemptible=st.booleans(),
        priority=st.integers(0, 1),
    )
    def add_pods(self, project, count, preemptible, priority):
        for _ in range(count):
            annotations = PREEMPTIBLE if preemptible else {}
            self.cluster.add_waiting_pod(
                f"p{next(self.numbers)}", namespace=project, annotations=annotations, priority=priority
            )
        self.clock.advance(0.2)

    @rule(who=WHICH, project=st.sampled_from(PROJECTS))
    def add_pod_with_a_node_name(self, who, project):
        async def create(process, pod):
            with suppress(TimeoutError, PolicyChangedError):
                if process.replica.policies.context(project).project and not await process.reserve(pod):
                    self.store.save("pods", pod)

        pod = self.cluster.new_pod(f"p{next(self.numbers)}", namespace=project, nodeName="node")
        self.clock.start(create(self.processes[who], pod))
        self.clock.advance(0.0015)

    @precondition(lambda self: self.store.all("pods"))
    @rule(which=ANY)
    def delete_pod(self, which):
        pods = self.store.all("pods")
        self.remove(pods[which % len(pods)])
        self.clock.advance(0.0035)

    @rule()
    def end_the_evicted(self):
        for pod in self.store.all("pods"):
            if "deletionTimestamp" in pod["metadata"]:
                self.remove(pod)

    @rule(frozen=st.booleans())
    def hold_up_releases(self, frozen):
        for process in self.processes:
            process.api.patches_go_through.clear() if frozen else process.api.patches_go_through.set()

    def remove(self, pod):
        self.store.delete("pods", pod["metadata"]["name"], pod["metadata"]["namespace"])

    def check_at_rest(self):
        self.hold_up_releases(False)
        for _ in range(4):
            self.clock.advance(20)
            self.end_the_evicted()
        self.clock.advance(100)
        self.nothing_went_wrong()
        for name in PROJECTS:
            ledger, charged = self.cluster.ledger(name), [pod for pod in self.running() if payer(pod) == name]
            assert (ledger.used[GPUS] + ledger.lent[GPUS], ledger.all_reservations) == (gpus_of(charged), ())
            if any(is_gated(pod) and pod["metadata"]["namespace"] == name for pod in self.store.all("pods")):
                own = gpus_of(pod for pod in self.running() if pod["metadata"]["namespace"] == name)
                assert ledger.used[GPUS] == QUOTA or own == PER_USER, "a lender's pod is stuck"
            assert not ledger.borrowed or ledger.used[GPUS] + ledger.lent[GPUS] == QUOTA, "a loan has not moved home"


def test_loans_never_overdraw_a_quota_and_every_lender_gets_its_own_back():
    explore(Lending, 100)


def stored_ledgers_only(recounter, stored, recount=Recounter.recount):
    ledger = recount(recounter, stored)
    recounter.note_written(stored.project.name)
    return ledger


@pytest.mark.parametrize(
    ("owner", "name", "without_the_rule"),
    [
        (Ledger, "all_lent", property(lambda ledger: ledger.lent)),
        (ConsumerIndex, "borrowing_for", lambda consumers, reservation: None),
        (Recounter, "recount", stored_ledgers_only),
    ],
    ids=["14 a grant", "15 moving home", "16 being written"],
)
def test_the_machine_notices_a_missing_rule(monkeypatch, owner, name, without_the_rule):
    monkeypatch.setattr(owner, name, without_the_rule)
    with pytest.raises(AssertionError):
        explore(Lending, 300)


@pytest.fixture
def cluster(clock):
    cluster = Cluster(clock)
    start_pool(cluster)
    yield cluster
    assert not clock.bugs


def evicted(cluster):
    return sorted(
        pod["metadata"]["name"] for pod in cluster.store.all("pods") if "deletionTimestamp" in pod["metadata"]
    )


def lend_to_a_gang(clock, cluster):
    cluster.edit_project("c", **member(QUOTA, pool=""))
    cluster.add_waiting_pod("home", namespace="a", gpus=2)
    clock.advance(1)
    gang = PREEMPTIBLE | {names.GANG_ANNOTATION: "g", names.GANG_SIZE_ANNOTATION: "2"}
    for name in ("g0", "g1"):
        cluster.add_waiting_pod(name, namespace="a", annotations=gang)
    clock.advance(1)
    assert cluster.ledger("b").lent[GPUS] == 2


def test_a_loans_late_patch_never_labels_a_pod_that_another_grant_has_released(clock, cluster):
    leader = cluster.start_replica()
    cluster.add_waiting_pod("home", namespace="a", gpus=2)
    clock.advance(1)
    leader.api.patches_go_through.clear()
    body = cluster.add_waiting_pod("loan", namespace="a", annotations=PREEMPTIBLE)
    clock.advance(0.5)
    assert any(cluster.ledger(name).loans for name in "bc")
    cluster.store.save("pods", body | {"spec": body["spec"] | {"schedulingGates": []}})
    leader.api.patches_go_through.set()
    clock.advance(5)
    assert not lender_of(cluster.store.find("pods", "loan", "a"))


@pytest.mark.parametrize(
    "has_begun",
    [
        lambda pod: "deletionTimestamp" in pod["metadata"],
        lambda pod: names.PREEMPTED_AT_ANNOTATION in annotations_of(pod),
    ],
)
def test_the_next_leader_finishes_a_gang_whose_eviction_was_begun(clock, cluster, has_begun):
    leader, _ = cluster.start_replica(), cluster.start_replica()
    lend_to_a_gang(clock, cluster)
    cluster.store.after_write = lambda: any(map(has_begun, cluster.store.all("pods"))) and leader.api.cut_off()
    cluster.add_waiting_pod("own", namespace="b")
    clock.advance(1)
    assert len(evicted(cluster)) < 2
    cluster.store.delete("pods", "own", "b")
    clock.advance(30)
    assert evicted(cluster) == ["g0", "g1"]


def test_a_lender_that_is_made_again_keeps_its_open_loans(clock, cluster):
    leader = cluster.start_replica()
    cluster.edit_project("c", **member(QUOTA, pool=""))
    cluster.add_waiting_pod("home", namespace="a", gpus=2)
    clock.advance(1)
    leader.api.patches_go_through.clear()
    cluster.add_waiting_pod("loan", namespace="a", gpus=2, annotations=PREEMPTIBLE)
    clock.advance(1)
    cluster.store.delete("gpuprojects", "b")
    cluster.add_project("b", ["b"], **member(QUOTA))
    cluster.add_waiting_pod("own", namespace="b")
    clock.advance(1)
    assert ([each.name for each in cluster.ledger("b").loans], cluster.ledger("b").reservations) == (["loan"], ())


def test_a_pool_at_rest_touches_only_the_lease(clock, cluster):
    leader = cluster.start_replica()
    for number in range(9):
        cluster.add_waiting_pod(f"p{number}", namespace="a", annotations=PREEMPTIBLE)
    clock.advance(20)
    assert len(cluster.released()) == PER_USER
    leader.api.calls.clear()
    clock.advance(3600)
    assert {path.rpartition("/")[2] for _, path in leader.api.calls} == {"gpufence-accountant"}
