"""The machine of test_replica_machine.py, with gated pods: a line, gangs, holds, and releases that are held up.

Its ungated creates are then pods with a nodeName, which race with the line.
"""

import itertools

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import initialize, precondition, rule

from gpufence.api import names
from gpufence.kube.objects import gates_of
from gpufence.kube.pods import has_ended
from gpufence.quota.consumer_index import ConsumerIndex
from gpufence.quota.lanes import Lane
from gpufence.quota.reserving import Reserver
from gpufence_webhook.controllers import releaser
from gpufence_webhook.controllers.releaser import Releaser
from tests.replicas import PER_USER, WHICH, Replicas, explore

USERS = st.sampled_from("uv")


def is_gated(pod):
    return names.QUOTA_GATE in gates_of(pod)


class Waiting(Replicas):
    def __init__(self):
        self.gangs, self.numbers = [], itertools.count()
        super().__init__()

    def may_come_to_run(self):
        granted = {each.uid for name in "ab" for each in self.cluster.ledger(name).reservations}
        return [pod for pod in super().may_come_to_run() if not is_gated(pod) or pod["metadata"]["uid"] in granted]

    def check(self):
        super().check()
        live = {pod["metadata"]["uid"] for pod in self.store.all("pods") if not has_ended(pod)}
        started = {pod["metadata"]["uid"] for pod in self.may_come_to_run()}
        if any(gang <= live and 0 < len(gang & started) < len(gang) for gang in self.gangs):
            self.faults.append("half a gang")

    @initialize(hold=st.sampled_from(["0", "20s"]), frozen=st.booleans(), slow_create=st.booleans())
    def begin(self, hold, frozen, slow_create):
        """Where a race is one step away."""
        for name in "ab":
            self.cluster.edit_project(name, whenFull="Wait", holdAfterStop=hold, queue={"overtakeFor": "10s"})
        self.hold_up_releases(frozen)
        if slow_create:
            self.admit(0, "slow", PER_USER, "u", False)
        for name in "" if slow_create else "stu":
            self.cluster.add_waiting_pod(name, gpus=2, user="uv"[name == "s"])
        self.clock.advance(3)

    @rule(name=st.sampled_from("stu"), gpus=st.integers(1, PER_USER), user=USERS)
    def replace_pod(self, name, gpus, user):
        if self.store.find("pods", name, "dev"):
            self.store.delete("pods", name, "dev")
        self.cluster.add_waiting_pod(name, gpus=gpus, user=user)
        self.clock.advance(0.0035)

    @rule(user=USERS, size=st.integers(2, 3))
    def add_gang(self, user, size):
        name = f"gang{next(self.numbers)}"
        gang = {names.GANG_ANNOTATION: name, names.GANG_SIZE_ANNOTATION: str(size)}
        pods = [self.cluster.add_waiting_pod(f"{name}-{n}", user=user, annotations=gang) for n in range(size)]
        self.gangs.append({pod["metadata"]["uid"] for pod in pods})

    @rule(who=WHICH, name=st.sampled_from("pqr"), gpus=st.integers(1, 2), user=USERS, late=st.booleans())
    def admit_behind_the_gate(self, who, name, gpus, user, late):
        """As under Refuse, where creates may fail."""
        pod = self.cluster.new_pod(name, gpus=gpus, user=user, schedulingGates=[{"name": names.QUOTA_GATE}])
        self.creates.append(self.clock.start(self.create(self.processes[who], pod, not late)))
        self.clock.advance(0.0035)

    @precondition(lambda self: self.store.all("pods"))
    @rule(seconds=st.sampled_from([0.3, 15]))
    def schedule(self, seconds):
        """Only a pod that has had a node leaves a hold."""
        for pod in self.store.all("pods"):
            if not is_gated(pod):
                self.store.save("pods", pod | {"spec": pod["spec"] | {"nodeName": "node"}})
        self.clock.advance(seconds)

    @rule(frozen=st.booleans())
    def hold_up_releases(self, frozen):
        for process in self.processes:
            process.api.patches_go_through.clear() if frozen else process.api.patches_go_through.set()

    def settle(self):
        """Whoever can go does, once those before have ended."""
        self.hold_up_releases(False)
        super().settle()
        while live := [pod for pod in self.store.all("pods") if not has_ended(pod) and not is_gated(pod)]:
            for pod in live:
                self.store.delete("pods", pod["metadata"]["name"], "dev")
            self.clock.advance(25)
        waiting = {pod["metadata"]["uid"] for pod in self.store.all("pods") if not has_ended(pod)}
        broken_gangs = [gang for gang in self.gangs if not gang <= waiting]
        assert not waiting.difference(*broken_gangs), "a pod is stuck"


def test_released_pods_never_exceed_a_quota_and_none_is_left_stuck():
    explore(Waiting, 120)


def retire_when_seen(consumers, reservation, has_seen=ConsumerIndex.has_seen):
    return bool(consumers.waiting_for(reservation)) or has_seen(consumers, reservation)


async def release_by_name(api, pod, gate, annotations):
    gates = {"schedulingGates": [{"name": gate, "$patch": "delete"}]}
    await api.patch(pod.path, {"metadata": {}, "spec": gates})


def finish_only_own_grants(self, *parts, begin=Releaser.__init__, **options):
    begin(self, *parts, **options)
    ledgers = self._policies.ledgers()
    self._released.update(grant.uid for ledger in ledgers for grant in ledger.reservations)


def reserve_as_firm(self, create, add=Reserver._add):
    add(self, create._replace(gated=False))


@pytest.mark.parametrize(
    ("owner", "name", "without_the_rule"),
    [
        (Releaser, "_grant_for", lambda self, pod: releaser._Grant("a")),
        (releaser, "remove_gate", release_by_name),
        (Lane, "head", property(lambda lane: lane.pods[lane.served : lane.served + 1])),
        (ConsumerIndex, "has_seen", retire_when_seen),
        (Releaser, "__init__", finish_only_own_grants),
        (Reserver, "_add", reserve_as_firm),
    ],
    ids=["10 grant first", "10 by UID", "10 whole gang", "11 never revoked", "12 any leader", "13 no grant"],
)
def test_the_machine_notices_a_missing_rule(monkeypatch, owner, name, without_the_rule):
    monkeypatch.setattr(owner, name, without_the_rule)
    with pytest.raises(AssertionError):
        explore(Waiting, 300)
