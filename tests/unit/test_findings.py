import pytest

from gpufence_agent.monitor import health
from gpufence_agent.monitor.findings import Findings
from gpufence_agent.monitor.snapshot import fault_snapshot
from gpufence_agent.sources.gpus.readings import MigReading
from gpufence_webhook.cache.evidence import evidence_in
from gpufence_webhook.controllers.violations import Case
from tests.nodes import MPS_SERVER, START, labels, local_pod, memory, process, reading, snapshot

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
