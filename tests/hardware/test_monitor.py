"""From the driver's samples to findings and energy. The clients are in cgroups that are named as a kubelet's are."""

import os
import secrets
import time
import uuid
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path

import pytest

pytest.importorskip("pydantic_settings", reason="needs gpufence's own dependencies")

from devtools.waiting import wait_for
from gpufence.api import names
from gpufence.quantities import MIB
from gpufence_agent.allocation import Allocation, Allocations, ContainerKey
from gpufence_agent.monitor.energy.meter import Meter
from gpufence_agent.monitor.findings import SUSTAINED_SAMPLES, Findings
from gpufence_agent.monitor.snapshot import NodeFacts, process_ids, take_snapshot
from gpufence_agent.sources.kubelet.pods import LocalContainer, LocalPod
from gpufence_agent.sources.kubelet.processes import find_owners
from tests.hardware.programs import limits, new_cgroup

CAP = 2048
DEFAULT_INTERVAL_SECONDS = 10


class Node:
    """The first GPU in four shares, and the agent's monitor. Only the kubelet's word on who has a share is made up."""

    def __init__(self, nvml, gpu, cgroups, running, record):
        self._nvml, self._gpu, self._cgroups, self._running, self._record = nvml, gpu, cgroups, running, record
        self._pods, self._findings = {}, Findings()
        self.sharing, self.meter, self.samples, self.inventory = "time-slicing", Meter(), [], None

    def add_pod(self, name, *, cap=0, threads=0):
        """Before its clients, so that it is removed after them. Returns their cgroup."""
        uid, runtime_id = str(uuid.uuid4()), secrets.token_hex(32)
        container = LocalContainer("main", runtime_id, None, True, cap * MIB, threads)
        self._pods[uid] = LocalPod(uid, "test", name, "test", "", False, (container,))
        return new_cgroup(self._cgroups / f"pod{uid}-{runtime_id}", self._running)

    def observe(self, intervals, *, seconds=1.0):
        """Time is what is measured here, so it has to pass."""
        for _ in range(intervals):
            time.sleep(seconds)
            sample, now = self._nvml.sample(), time.monotonic()
            held = tuple(
                Allocation(ContainerKey("test", pod.name, "main"), self._gpu, 1) for pod in self._pods.values()
            )
            facts = NodeFacts(
                labels={names.NVIDIA_SHARING_LABEL: self.sharing},
                pods=list(self._pods.values()),
                allocations=Allocations(held, {self._gpu: 4}),
                owners=find_owners(process_ids(sample)),
            )
            snapshot = take_snapshot(sample, facts, previous=None, now=datetime.now(UTC))
            snapshot = self._findings.added_to(snapshot, now=now)
            self.meter.update(snapshot, now=now)
            self.samples.append((now, sample.gpus[0]))
            self.inventory = snapshot.inventory
        self._record("inventory", self.inventory.model_dump(mode="json", exclude_none=True))

    @property
    def containers(self):
        return {self._pods[each.pod_uid].name: each for each in self.inventory.gpus[0].containers}

    @property
    def findings(self):
        return {(self._pods[each.pod_uid].name, each.kind) for each in self.inventory.findings or ()}

    @property
    def joules(self):
        return self._record("joules", {series.pod: each.joules for series, each in self.meter.containers.items()})


@pytest.fixture
def node(nvml, uuids, running, record):
    own = Path("/sys/fs/cgroup" + Path("/proc/self/cgroup").read_text().strip().rpartition(":")[2])
    if not os.access(own / "cgroup.subtree_control", os.W_OK):
        pytest.skip("needs a writable cgroup v2")
    return Node(nvml, uuids[0], own, running, record)


def test_only_those_who_escape_their_cap_have_a_finding(daemon, node, client, env):
    node.sharing = "mps"
    full, forked, outside = (node.add_pod(name, cap=CAP, threads=25) for name in ("full", "forked", "outside"))
    for cgroup in (full, forked, forked):
        client(limits(CAP), cgroup=cgroup).ask(f"fill {2 * CAP}")
    client(limits(CAP) | {names.PIPE_VARIABLE: f"{env[names.PIPE_VARIABLE]}/none"}, cgroup=outside).ask("fill 0")
    node.observe(SUSTAINED_SAMPLES, seconds=0)
    assert node.findings == {("forked", "Overuse"), ("outside", "NotEnforced")}
    assert {name: each.held_by for name, each in node.containers.items()} == {
        "full": "mps",
        "forked": "mps",
        "outside": "nothing",
    }


def test_under_mps_a_container_is_idle_only_while_its_whole_gpu_is(daemon, node, client):
    node.sharing = "mps"
    cgroups = [node.add_pod("small", cap=CAP, threads=5), node.add_pod("large", cap=CAP, threads=20)]
    small, large = client(limits(CAP, 5), cgroup=cgroups[0]), client(limits(CAP, 20), cgroup=cgroups[1])
    small.ask("fill 0"), large.ask("fill 0")
    wait_for(lambda: node.observe(1) or all(each.idle_since for each in node.containers.values()), seconds=20)
    node.observe(4)
    before = node.joules
    small.ask("spin")
    node.observe(4)
    assert not any(each.idle_since for each in node.containers.values())
    gained = {
        name: each["granted_threads"] - before[name].get("granted_threads", 0) for name, each in node.joules.items()
    }
    assert gained["large"] == pytest.approx(4 * gained["small"])


def test_energy_follows_activity_and_the_counter_agrees_with_the_power(node, client, record):
    cgroups = [node.add_pod(name) for name in ("long", "short", "resting")]
    long, short, _ = clients = [client(cgroup=cgroup) for cgroup in cgroups]
    for each in clients:
        each.ask("fill 0")
    node.observe(8)
    for each, seconds in ((long, 9), (short, 3)):
        each.ask("burn")
        node.observe(seconds)
        each.ask("fill 0")
    node.observe(2)

    (account,) = (each for each in node.meter.gpus.values() if each.reading.index == 0)
    by_power = sum(
        (end - start) * (a.power_watts + b.power_watts) / 2 for (start, a), (end, b) in pairwise(node.samples)
    )
    record(
        "GPU", {"joules": account.measured_joules, "by power": by_power, "idle watts": node.meter.idle_watts(account)}
    )
    record("unattributed", account.unattributed_joules)
    joules = {name: sum(each.values()) for name, each in node.joules.items()}
    assert account.measured_joules == pytest.approx(by_power, rel=0.1)
    assert joules["long"] / joules["short"] == pytest.approx(3, rel=0.2)
    assert joules["resting"] < 0.01 * joules["long"]
    assert (bool(node.containers["resting"].idle_since), bool(node.containers["short"].idle_since)) == (True, False)


def test_a_burst_is_still_seen_at_the_end_of_its_interval(node, client):
    worker = client(cgroup=node.add_pod("bursty"))
    worker.ask("fill 0")
    wait_for(lambda: node.observe(1) or node.containers["bursty"].idle_since, seconds=20)
    worker.ask("spin")
    time.sleep(1)
    worker.ask("fill 0")
    node.observe(1, seconds=DEFAULT_INTERVAL_SECONDS - 1)
    assert node.samples[-1][1].utilization_percent == 0
    assert not node.containers["bursty"].idle_since
