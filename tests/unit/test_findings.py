import pytest

from gpufence_agent.monitor import health
from gpufence_agent.monitor.findings import Findings
from gpufence_agent.monitor.snapshot import NodeFacts, fault_snapshot, take_snapshot
from gpufence_agent.sources.dra import Claims, Device, Result, allocations_from, with_claimed_caps
from gpufence_agent.sources.gpus.readings import MemoryReading, MigReading, Sample
from gpufence_agent.sources.kubelet.processes import ProcessOwner
from gpufence_webhook.cache.evidence import evidence_in
from gpufence_webhook.controllers.violations import Case
from tests.memory_api import Connection, Store
from tests.nodes import GIB, MPS_SERVER, START, labels, local_pod, memory, process, reading, snapshot

CAPPED, PLAIN, NO_GPU = [local_pod(1, 4)], [local_pod(1)], [local_pod(1, gpu=False)]
SLICED = {"labels": labels("time-slicing")}
OTHER = reading(uuid="GPU-b", index=1)
MIG = {"mig_enabled": True, "mig_devices": (MigReading(uuid="MIG-1", index=0, memory=memory(), processes=()),)}


def client(pid, gib):
    return process(pid, gib, is_mps_client=True)


def found(*snapshots):
    findings = Findings()
    inventory = [findings.added_to(each, now=10 * n) for n, each in enumerate(snapshots)][-1].inventory
    idle = any(container.idle_since for gpu in inventory.gpus for container in gpu.containers)
    return " ".join([each.kind for each in inventory.findings or ()] + ["Idle"] * idle)


def changed(pod, **fields):
    return pod._replace(containers=(pod.containers[0]._replace(**fields),))


CASES = {
    "processes together above the grant": (snapshot(reading(client(1, 3), client(101, 3)), pods=CAPPED), "Overuse"),
    "a context's worth above the grant": (snapshot(reading(client(1, 4.5)), pods=CAPPED), ""),
    "at the grant": (snapshot(reading(client(1, 4)), pods=CAPPED), ""),
    "use unknown": (snapshot(reading(client(1, None), client(101, 5)), pods=CAPPED), ""),
    "no cap to exceed": (snapshot(reading(process(1, 70)), pods=PLAIN, **SLICED), ""),
    "never asked for a GPU": (snapshot(reading(process(1, 1)), pods=NO_GPU), "UngrantedUse"),
    "was given another": (snapshot(reading(process(1, 1)), OTHER, pods=PLAIN, given={1: ["GPU-b"]}), "UngrantedUse"),
    "exempt": (snapshot(reading(process(1, 1)), pods=[local_pod(1, gpu=False, exempt=True)]), ""),
    "no kubelet socket": (snapshot(reading(process(1, 1)), pods=NO_GPU, allocations=None), ""),
    "an init container, which the kubelet omits": (snapshot(reading(process(1, 1)), pods=PLAIN, given={}), ""),
    "has a claim": (snapshot(reading(process(1, 1)), pods=[changed(NO_GPU[0], has_other_devices=True)]), ""),
    "capped on time slices": (snapshot(reading(), pods=CAPPED, **SLICED), "NotEnforced"),
    "MPS is configured but bypassed": (snapshot(reading(process(1, 1)), pods=CAPPED), "NotEnforced"),
    "a server with unlisted clients": (snapshot(reading(process(1, 1), process(MPS_SERVER, 0.1)), pods=CAPPED), ""),
    "lost": (snapshot(reading(fault="lost"), pods=PLAIN), "GpuGone"),
    "MIG device destroyed": (snapshot(reading(**MIG), pods=PLAIN, given={1: ["MIG-2"]}), "GpuGone"),
    "MIG devices unreadable": (snapshot(reading(mig_enabled=True), pods=PLAIN, given={1: ["MIG-2"]}), ""),
    "MIG mode unreadable": (snapshot(reading(mig_unreadable=True), pods=PLAIN, given={1: ["MIG-2"]}), ""),
    "not started yet": (snapshot(reading(utilization_percent=0), pods=[changed(PLAIN[0], runtime_id="")]), ""),
    "GPU unreadable": (snapshot(reading(fault="unreadable"), OTHER, pods=PLAIN), ""),
    "GPU may not be opened": (snapshot(reading(fault="forbidden"), OTHER, pods=PLAIN), ""),
    "whole GPU quiet": (snapshot(reading(client(1, 1), utilization_percent=0), pods=CAPPED), "Idle"),
    "an MPS neighbour is busy": (snapshot(reading(client(1, 1), utilization_percent=9), pods=CAPPED), ""),
    "a time-slice neighbour is busy": (
        snapshot(reading(process(1, 1), process(77, 1, sm=9), utilization_percent=9), pods=PLAIN, **SLICED),
        "Idle",
    ),
    "busy, and the driver does not say who": (
        snapshot(reading(process(1, 1), utilization_percent=9), pods=PLAIN, **SLICED),
        "",
    ),
    "activity unknown": (snapshot(reading(process(1, 1, sm=None)), pods=PLAIN, **SLICED), ""),
    "busy on its other GPU": (
        snapshot(
            reading(process(1, 1, sm=5)),
            reading(uuid="GPU-b", utilization_percent=0),
            pods=PLAIN,
            given={1: ["GPU-a", "GPU-b"]},
        ),
        "",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_finding_needs_three_samples_in_a_row(name):
    sample, expected = CASES[name]
    hang = fault_snapshot(health.HUNG, "", previous=sample, boot_id=None, now=START)
    assert found(sample, sample, sample) == expected
    assert found(sample, sample) == found(sample, sample, hang, sample, sample) == ""


@pytest.mark.parametrize("step", [3 * 3600, -3 * 3600])
def test_a_step_of_the_clock_changes_no_idle_time(step):
    findings = Findings()
    for now in (0, 40, 80, 120):
        quiet = snapshot(reading(client(1, 1), utilization_percent=0), pods=CAPPED, seconds=now + step * (now > 50))
        inventory = findings.added_to(quiet, now=now).inventory
    assert [each.idle_seconds for each in evidence_in(inventory)] == [120]


def test_a_case_is_ripe_only_on_fresh_evidence_from_after_its_grace():
    def ripe(*, now, heard_at):
        return Case(warned_at=0).is_ripe(heard_at=heard_at, now=now, grace_seconds=60)

    assert not ripe(now=59, heard_at=59)
    assert not ripe(now=70, heard_at=59)
    assert not ripe(now=300, heard_at=70)
    assert ripe(now=70, heard_at=70)


def with_claims(*readings, shares, **fields):
    """`shares` maps each claim's size in GiB, 0 for a whole GPU, to the numbers of the pods that use it."""
    results = {
        (f"uid-{n}", "c"): [Result(str(gib), "r", "node", "gpu-0", gib * 1024)]
        for gib, pods in shares.items()
        for n in pods
    }
    pods = [
        changed(local_pod(n, gpu=False), claims=(("c", ""),), has_other_devices=True, **fields)
        for pods in shares.values()
        for n in pods
    ]
    allocations = allocations_from(pods, results, [Device("node", "gpu-0", "GPU-a", True, 80 * 1024)])
    owners = {each.pid: ProcessOwner(f"uid-{each.pid}", f"c{each.pid}") for gpu in readings for each in gpu.processes}
    facts = NodeFacts(pods=with_claimed_caps(pods, allocations.held), allocations=allocations, owners=owners)
    return take_snapshot(Sample(gpus=readings), facts, previous=None, now=START)


@pytest.mark.parametrize(
    ("readings", "shares", "expected"),
    [
        ([reading(process(1, 4))], {4: [1]}, ""),
        ([reading(process(1, 5))], {4: [1]}, "Overuse"),
        ([reading(process(1, 4))], {4: [1, 2]}, ""),
        ([reading(process(1, 4), process(2, 2))], {4: [1, 2]}, "Overuse"),
        ([reading(process(1, 79))], {0: [1]}, ""),
        ([reading(), reading(process(1, 1), uuid="GPU-b", index=1)], {4: [1]}, "UngrantedUse"),
        ([OTHER], {4: [1]}, "GpuGone"),
    ],
)
def test_the_holders_of_claims_have_findings_too(readings, shares, expected):
    assert found(*[with_claims(*readings, shares=shares)] * 3) == expected


@pytest.mark.parametrize(
    ("shares", "allocated", "reasons"),
    [({60: [1, 2, 3], 19: [4]}, 79, ()), ({0: [1]}, 80, ()), ({60: [1], 20: [2]}, 80, ("Overcommitted",))],
)
def test_a_shared_claim_counts_once_and_grants_beyond_what_a_gpu_can_give_are_reported(shares, allocated, reasons):
    beside_the_reserve = MemoryReading(total_bytes=80 * GIB, used_bytes=0, free_bytes=int(79.5 * GIB))
    (gpu,) = with_claims(reading(memory=beside_the_reserve), shares=shares).inventory.gpus
    assert (gpu.memory.allocated_bytes / GIB, gpu.health.reasons) == (allocated, reasons)


@pytest.mark.parametrize(
    ("sample", "held_by"),
    [
        (snapshot(reading(client(1, 1)), pods=CAPPED), "mps"),
        (snapshot(reading(process(1, 1)), pods=CAPPED), "nothing"),
        (snapshot(reading(), pods=CAPPED, **SLICED), "nothing"),
        (
            snapshot(
                reading(hard_limits=(("c1", 4 * GIB),)), pods=[changed(CAPPED[0], hard_cap_bytes=4 * GIB)], **SLICED
            ),
            "driver",
        ),
        (snapshot(reading(client(1, 1)), pods=[changed(CAPPED[0], hard_cap_bytes=4 * GIB)]), "mps"),
        (snapshot(reading(client(1, 1)), pods=PLAIN), None),
        (snapshot(reading(client(1, 1)), OTHER, pods=CAPPED, given={1: ["GPU-a::0", "GPU-a::1"]}), "mps"),
        (snapshot(reading(client(1, 1)), OTHER, pods=CAPPED, given={1: ["GPU-a::0", "GPU-b::0"]}), "nothing"),
        (with_claims(reading(hard_limits=(("c1", 4 * GIB),)), shares={4: [1]}, hard_cap_bytes=4 * GIB), "driver"),
        (with_claims(reading(hard_limits=(("c1", 60 * GIB),)), shares={4: [1]}, hard_cap_bytes=60 * GIB), "nothing"),
    ],
)
def test_the_inventory_says_what_holds_each_cap(sample, held_by):
    assert Findings().added_to(sample, now=0).inventory.gpus[0].containers[0].held_by == held_by


@pytest.mark.parametrize(("is_running", "expected"), [(True, "NotEnforced"), (False, "")])
def test_a_hard_limit_is_looked_for_only_while_its_container_runs(is_running, expected):
    assert (
        found(*[with_claims(reading(), shares={4: [1]}, hard_cap_bytes=4 * GIB, is_running=is_running)] * 3) == expected
    )


def test_a_pod_that_names_thousands_of_claims_costs_the_agent_few_reads_and_hides_no_other(clock):
    store = Store()
    results = [{"request": "r", "driver": "gpu.nvidia.com", "pool": "node", "device": "gpu-0"}]
    status = {"allocation": {"devices": {"results": results}}}
    store.save("resourceclaims", {"metadata": {"name": "real", "namespace": "dev"}, "status": status})
    claims = Claims(api := Connection(store), "node")
    claims.slices.records["node"] = (Device("node", "gpu-0", "GPU-a", True, 80 * 1024),)
    greedy = changed(local_pod(1), claims=tuple((f"c{n}", "") for n in range(5000)), is_running=False)
    held = clock.finish(claims.allocations([greedy, changed(local_pod(2), claims=(("real", ""),))])).held
    assert ([each.container.pod for each in held], len(api.calls) <= 100) == (["pod-2"], True)
