"""A state machine of two real replicas on virtual time, and the faults that can befall them."""

from contextlib import ExitStack, suppress

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from gpufence.api.names import USER_ANNOTATION
from gpufence.kube.pods import has_ended
from gpufence.quota.dimensions import GPUS
from gpufence.quota.ledger import Batch
from gpufence.quota.policy import Project
from gpufence_webhook.ledger.writer import PolicyChangedError
from tests.builders import GPU
from tests.virtual import Cluster, virtual_time

QUOTA, PER_USER = 4, 3
# The API server gives up on a create after this long.
CREATE_SECONDS = 34
WHICH, ANY = st.integers(0, 1), st.integers(0, 5)


def gpus_of(pods):
    """Of pods that have one name, only one can exist."""
    by_name = {}
    for pod in pods:
        name, gpus = pod["metadata"]["name"], int(pod["spec"]["containers"][0]["resources"]["limits"][GPU])
        by_name[name] = max(by_name.get(name, 0), gpus)
    return sum(by_name.values())


class Faults(RuleBasedStateMachine):
    """A subclass has add_projects, check and check_at_rest."""

    def __init__(self):
        super().__init__()
        self.stack = ExitStack()
        self.clock = self.stack.enter_context(virtual_time())
        self.cluster, self.faults = Cluster(self.clock), []
        self.store = self.cluster.store
        self.add_projects()
        self.processes = [self.cluster.start_replica(), self.cluster.start_replica()]
        # Most writes only renew the Lease, which no check looks at.
        self.store.after_write = lambda: self.store.events[-1][0] == "leases" or self.check()

    @rule(seconds=st.sampled_from([0.001, 0.01, 0.3, 15, 70]))
    def wait(self, seconds):
        self.clock.advance(seconds)

    @rule(who=WHICH, resources=st.sets(st.sampled_from(["pods", "gpuprojects"])), compacted=st.booleans())
    def lag(self, who, resources, compacted):
        if compacted:
            self.store.compacted = len(self.store.events)
        self.processes[who].api.lag(*resources)

    @rule(who=st.sampled_from([0, 1, None]))
    def partition(self, who):
        for index, process in enumerate(self.processes):
            process.api.cut_off(index == who)

    @rule(who=WHICH, cleanly=st.booleans())
    def restart(self, who, cleanly):
        self.processes[who].stop() if cleanly else self.processes[who].crash()
        self.processes[who] = self.cluster.start_replica()

    @invariant()
    def nothing_went_wrong(self):
        assert not self.faults
        if self.clock.bugs:
            # No AssertionError, which would pass for a rule's absence being noticed.
            raise RuntimeError(self.clock.bugs)

    def settle(self):
        self.partition(None)
        for process in self.processes:
            process.api.lag()
        self.clock.advance(100)

    def teardown(self):
        with self.stack:
            self.settle()
            self.nothing_went_wrong()
            self.check_at_rest()


class Replicas(Faults):
    def add_projects(self):
        self.owner, self.in_flight, self.creates = "a", [], []
        for name, namespaces in (("a", ["dev"]), ("b", [])):
            self.cluster.add_project(name, namespaces, quota={"gpus": QUOTA}, perUser={"gpus": PER_USER})

    def may_come_to_run(self):
        self.in_flight = [(pod, deadline) for pod, deadline in self.in_flight if self.clock.loop.time() < deadline]
        return [pod for pod in self.store.all("pods") if not has_ended(pod)] + [pod for pod, _ in self.in_flight]

    def check(self):
        """After every write, and not only between steps."""
        possible = self.may_come_to_run()
        by_user = ([pod for pod in possible if pod["metadata"]["annotations"][USER_ANNOTATION] == u] for u in "uv")
        if gpus_of(possible) > QUOTA or max(map(gpus_of, by_user)) > PER_USER:
            self.faults.append("over quota")
        holders = [name for name in "ab" if "dev" in self.cluster.ledger(name).namespaces]
        if len(holders) > 1:
            self.faults.append("two ledgers have the namespace")
        for name in holders:
            batch = Batch(self.cluster.ledger(name), Project.from_object(self.store.find("gpuprojects", name)))
            if batch.total[GPUS] < gpus_of(possible):
                self.faults.append("a ledger counts less than may come to run")

    async def create(self, process, pod, stored_at_once):
        deadline = self.clock.loop.time() + CREATE_SECONDS
        with suppress(TimeoutError, PolicyChangedError):
            if process.replica.policies.context("dev").project and not await process.reserve(pod):
                self.in_flight.append((pod, deadline))
                self.check()
                if stored_at_once:
                    self.store_pod(len(self.in_flight) - 1)

    def store_pod(self, index):
        pod, _ = self.in_flight.pop(index)
        if self.store.find("pods", pod["metadata"]["name"], "dev") is None:
            self.store.save("pods", pod)

    @rule(
        who=WHICH,
        name=st.sampled_from("pqr"),
        gpus=st.integers(1, 2),
        user=st.sampled_from("uv"),
        at_once=st.booleans(),
    )
    def admit(self, who, name, gpus, user, at_once):
        pod = self.cluster.new_pod(name, gpus=gpus, user=user)
        self.creates.append(self.clock.start(self.create(self.processes[who], pod, at_once)))
        # Part of the way, so that the next step can race with it.
        self.clock.advance(0.0015)

    @precondition(lambda self: self.may_come_to_run() and self.in_flight)
    @rule(which=ANY, fails=st.booleans())
    def finish_create(self, which, fails):
        if fails:
            self.in_flight.pop(which % len(self.in_flight))
        else:
            self.store_pod(which % len(self.in_flight))

    @precondition(lambda self: self.store.all("pods"))
    @rule(which=ANY, deleted=st.booleans())
    def end(self, which, deleted):
        pods = self.store.all("pods")
        pod = pods[which % len(pods)]
        if deleted:
            self.store.delete("pods", pod["metadata"]["name"], "dev")
        else:
            self.store.save("pods", pod | {"status": {"phase": "Succeeded"}})

    @rule()
    def move_namespace(self):
        self.cluster.edit_project(self.owner, namespaces=[])
        self.owner = "b" if self.owner == "a" else "a"
        self.cluster.edit_project(self.owner, namespaces=["dev"])

    def check_at_rest(self):
        """Once all is quiet, the ledger is exact."""
        for create in self.creates:
            create.result()
        ledger = self.cluster.ledger(self.owner)
        assert (ledger.used[GPUS], ledger.reservations) == (gpus_of(self.may_come_to_run()), ())
        for pod in self.store.all("pods"):
            self.store.delete("pods", pod["metadata"]["name"], "dev")
        self.clock.advance(1)
        assert self.cluster.ledger(self.owner).used[GPUS] == 0


def explore(machine, examples):
    limits = settings(
        max_examples=examples, stateful_step_count=30, phases=[Phase.generate], report_multiple_bugs=False
    )
    run_state_machine_as_test(machine, settings=limits)
