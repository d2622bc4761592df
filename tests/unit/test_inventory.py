import itertools
import json
import random
from datetime import UTC, datetime, timedelta

import pytest

from gpufence import inventory as api
from gpufence.api import names
from gpufence_agent.exporters.node_patch import MAX_ANNOTATION_BYTES, encode_within_limit
from gpufence_agent.exporters.pacing import Pacing
from gpufence_agent.monitor import health
from gpufence_agent.monitor.snapshot import fault_snapshot
from gpufence_agent.sources.kubelet.device_plugin import DeviceIds
from gpufence_agent.sources.kubelet.processes import parse_cgroup
from tests.nodes import GIB, START, labels, local_pod, process, reading, snapshot

GKE = {"cloud.google.com/gke-gpu-sharing-strategy": "mps", "cloud.google.com/gke-max-shared-clients-per-gpu": "8"}
UID, ID = "0f6a1c2e-1111-2222-3333-444455556666", "ab" * 32


@pytest.mark.parametrize(
    ("node", "cap", "used", "allocated", "available"),
    [
        (labels("mps"), 10, 0, 10, 70),
        (labels("mps"), 10, 4, 10, 70),
        (labels("mps"), 10, 15, 10, 65),
        (labels("mps"), 0, 4, 20, 60),
        (labels("mps"), 30, 4, 20, 60),
        (labels("time-slicing"), 30, 30, 30, 50),
        (labels("none", 1), 10, 4, 80, 0),
    ],
)
def test_memory_in_use_is_never_subtracted_twice(node, cap, used, allocated, available):
    memory = snapshot(reading(process(1, used)), pods=[local_pod(1, cap)], labels=node).inventory.gpus[0].memory
    assert (memory.allocated_bytes, memory.available_bytes) == (allocated * GIB, available * GIB)


def test_use_that_cannot_be_placed_is_not_subtracted_twice_either():
    (gpu,) = snapshot(reading(process(77, 6)), pods=[local_pod(1, 10)]).inventory.gpus
    assert (gpu.containers[0].used_bytes, gpu.memory.available_bytes) == (None, 70 * GIB)


def test_without_the_socket_containers_are_found_by_their_processes_and_it_says_so():
    pods = [local_pod(1, 10), local_pod(2, 10)]
    inventory = snapshot(reading(process(1, 3), process(101, 2)), pods=pods, allocations=None).inventory
    assert [(each.pod_uid, each.used_bytes) for each in inventory.gpus[0].containers] == [("uid-1", 5 * GIB)]
    assert "socket cannot be read" in inventory.notes[0]


@pytest.mark.parametrize(
    ("facts", "readings", "sharing", "share"),
    [
        ({"labels": labels("mps")}, {}, "mps", 20),
        ({"labels": labels("time-slicing")}, {}, "time-slicing", 80),
        ({"labels": GKE}, {}, "mps", 10),
        ({"allocations": DeviceIds({}, ["GPU-a::0", "GPU-a::1"])}, {"exclusive_process_mode": True}, "mps", 40),
        ({"allocations": DeviceIds({}, ["nvidia0/vgpu0", "nvidia0/vgpu1"])}, {"minor_number": 0}, "time-slicing", 80),
        (
            {"labels": labels("none", 1), "allocations": DeviceIds({}, ["GPU-a::0", "GPU-a::1"])},
            {},
            "time-slicing",
            80,
        ),
        (
            {"labels": labels("none", 1), "capacity": 4, "allocations": None},
            {"exclusive_process_mode": True},
            "mps",
            20,
        ),
        ({"labels": labels("mps", 4), "allocations": DeviceIds({}, ["GPU-a::0", "GPU-a::1"])}, {}, "mps", 40),
        ({"labels": labels("mps", 4), "allocations": DeviceIds({}, ["GPU-a"])}, {}, "none", 80),
        ({"capacity": 1}, {}, "none", 80),
        ({}, {}, None, 80),
    ],
)
def test_sharing_comes_from_device_ids_then_labels_then_counts(facts, readings, sharing, share):
    inventory = snapshot(reading(**readings), **{"labels": {}} | facts).inventory
    assert (inventory.sharing, inventory.share_bytes) == (sharing, share * GIB)


@pytest.mark.parametrize(
    "path",
    [
        f"/kubepods/burstable/pod{UID}/{ID}",
        f"/../../pod{UID}/{ID}",
        *(
            f"/kubepods.slice/kubepods-besteffort-pod{UID.replace('-', '_')}.slice/{runtime}-{ID}.scope"
            for runtime in ("cri-containerd", "crio", "docker")
        ),
        f"/system.slice/containerd.service/kubepods-pod{UID.replace('-', '_')}.slice:cri-containerd:{ID}",
        f"/docker/{'cd' * 32}/kubelet-kubepods-pod{UID.replace('-', '_')}.slice/cri-containerd-{ID}.scope",
    ],
)
def test_a_cgroup_gives_its_pod_and_container(path):
    assert parse_cgroup(f"1:name=systemd:/\n0::{path}\n") == (UID, ID)


@pytest.mark.parametrize(("containers", "dropped"), [(384, False), (600, True), (3000, True)])
def test_the_annotation_stays_under_64_kib_and_says_what_it_dropped(containers, dropped):
    pods = [local_pod(n, 1)._replace(uid=f"uid-{n:032}") for n in range(containers)]
    gpus = [reading(uuid=f"GPU-{n:036}", index=n) for n in range(8)]
    inventory = snapshot(*gpus, pods=pods, given={n: [gpus[n % 8].uuid] for n in range(containers)}).inventory
    text = encode_within_limit(inventory)
    assert len(text) < MAX_ANNOTATION_BYTES
    assert ("Too large" in text) == dropped
    assert json.loads(text)["gpus"][0]["memory"]["allocatedBytes"] == containers // 8 * GIB


def writes(inventories):
    pacing = Pacing(interval_seconds=10)
    for now, inventory in zip(itertools.count(0, 10), inventories):
        if pacing.is_due(inventory, now=now):
            pacing.note_published(inventory, now=now)
            yield now


def test_noisy_but_steady_readings_are_written_once_in_one_to_two_minutes_with_jitter():
    noise = random.Random(0)
    samples = (reading(used=noise.uniform(30, 40), temperature_celsius=noise.randint(60, 80)) for _ in range(1000))
    pauses = [b - a for a, b in itertools.pairwise(writes(snapshot(each).inventory for each in samples))]
    assert min(pauses) >= 60
    assert max(pauses) <= 120
    assert len(set(pauses)) > 1


def test_a_change_of_health_is_written_at_once():
    def at(*temperatures):
        return list(writes(snapshot(reading(temperature_celsius=each)).inventory for each in temperatures))

    assert at(60, 60, 90, 96, 60) == [0, 20, 30, 40]


@pytest.mark.parametrize(("cool", "hot"), [(1, 1), (1, 5), (5, 1), (7, 1), (11, 1), (12, 1), (13, 1), (3, 3)])
def test_a_gpu_that_hovers_at_a_threshold_is_written_at_most_once_a_minute(cool, hot):
    noise = random.Random(0)
    temperatures = itertools.islice(itertools.cycle([85] * cool + [86] * hot), 600)
    samples = (reading(temperature_celsius=each, used=noise.uniform(30, 40)) for each in temperatures)
    times = list(writes(snapshot(each).inventory for each in samples))
    assert len(times) <= 100
    assert max(b - a for a, b in itertools.pairwise(times)) <= 120


def node_with(text, *, ready="True"):
    annotations = {} if text is None else {names.INVENTORY_ANNOTATION: text}
    return {
        "metadata": {"name": "n", "annotations": annotations},
        "status": {"conditions": [{"type": "Ready", "status": ready}]},
    }


def test_the_api_answers_whether_an_amount_fits_and_names_each_error():
    taken = snapshot(reading(used=64), reading(uuid="GPU-b", index=1, memory=None)).inventory
    # Its own date decides nothing, since that comes from the node's clock.
    fresh = taken.model_copy(update={"observed_at": datetime.now(UTC) - timedelta(minutes=6)})
    marked = node_with(fresh.encode())
    marked["status"]["conditions"].append(
        {"type": "GPUHealthy", "status": "Unknown", "reason": "Stale", "message": "x"}
    )
    inventory = api.Inventory.from_node(node_with(fresh.encode()))
    assert (inventory.device("GPU-a").fits("16Gi"), inventory.device("GPU-a").fits("17Gi")) == (True, False)
    for error, question in [
        (api.UnknownGpuError, lambda: inventory.device("GPU-z")),
        (api.ReadingUnavailableError, lambda: inventory.device("GPU-b").fits("1Gi")),
        (api.NoInventoryError, lambda: api.Inventory.from_node(node_with(None))),
        (api.InventoryFormatError, lambda: api.Inventory.from_node(node_with('{"version": 2}'))),
        (api.StaleInventoryError, lambda: api.Inventory.from_node(marked)),
        (api.StaleInventoryError, lambda: api.Inventory.from_node(node_with(fresh.encode(), ready="Unknown"))),
    ]:
        with pytest.raises(error):
            question()


def test_a_reboot_forgets_a_failed_gpu_only_once_nvml_answers():
    failed = snapshot(reading(fault="lost"), boot_id="first")
    blind = fault_snapshot(health.UNREADABLE, "", previous=failed, boot_id="second", now=START)
    assert blind.inventory.status == "failed"
    assert snapshot(reading(uuid="GPU-new"), previous=blind, boot_id="second").inventory.status == "healthy"


def test_a_gpu_that_gives_its_uuid_and_nothing_else_stays_failed():
    failed = snapshot(reading(fault="lost"))
    assert snapshot(reading(memory=None), previous=failed).inventory.status == "failed"
    assert snapshot(reading(), previous=failed).inventory.status == "healthy"


@pytest.mark.parametrize("after", [[], [reading(uuid=None, fault="forbidden"), reading(uuid="GPU-b", index=1)]])
def test_after_a_reboot_a_failed_gpu_that_cannot_be_seen_stays_failed(after):
    failed = snapshot(reading(new_xids=(79,)), boot_id="first")
    blind = snapshot(*after, previous=failed, boot_id="second")
    assert blind.inventory.status == "failed"
    assert snapshot(reading(), *after[1:], previous=blind, boot_id="second").inventory.status == "healthy"
