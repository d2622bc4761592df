"""Each container's share of a GPU, and its utilization."""

import random

import pytest

from gpufence_agent.sources.gpus.readings import GpuReading, MigReading
from tests.nodes import MPS_SERVER, labels, local_pod, memory, process, reading, snapshot


def holders(latest):
    return [holder for _, holder in latest.holders_by_gpu()]


@pytest.mark.parametrize("strategy", ["none", "mps", "time-slicing"])
def test_the_shares_of_one_gpu_never_add_up_to_more_than_it(strategy):
    draw = random.Random(1)
    for _ in range(100):
        pods = [local_pod(number, draw.choice([0, 1, 30, 200])) for number in range(1, draw.randint(2, 9))]
        gpu = reading(memory=draw.choice([memory(), None]))
        shares = [each.share for each in holders(snapshot(gpu, pods=pods, labels=labels(strategy)))]
        assert (min(shares) > 0, sum(shares) <= 1 + 1e-9) == (True, True)


@pytest.mark.parametrize(("most", "share"), [(None, 2 / 7), (4, 1 / 2)])
def test_a_mig_device_is_its_part_of_the_compute_slices(most, share):
    mig = MigReading(uuid="MIG-a", index=0, profile="2g.12gb", memory=memory(12), processes=())
    gpu = reading(mig_enabled=True, max_mig_devices=most, mig_devices=(mig,))
    assert [each.share for each in holders(snapshot(gpu, pods=[local_pod(1)], given={1: ["MIG-a"]}))] == [share]


@pytest.mark.parametrize(
    ("processes", "expected"),
    [
        ([process(1, 1, sm=None)], [80, 0]),
        ([process(1, 1, sm=50), process(101, 1, sm=10), process(2, 1, sm=20)], [60, 20]),
        ([process(1, 1), process(2, 1)], [None, None]),
        ([process(1, 1), process(2, 1), process(MPS_SERVER, sm=80)], [None, None]),
        ([process(1, 1), process(MPS_SERVER, sm=80)], [80, 0]),
        ([process(77, 1, sm=80)], [None, None]),
    ],
)
def test_utilization_is_given_only_where_the_driver_says_whose_it_is(processes, expected):
    latest = snapshot(reading(*processes, utilization_percent=80), pods=[local_pod(1, 4), local_pod(2, 4)])
    assert [each.utilization for each in latest.inventory.gpus[0].containers] == expected


def test_a_lost_gpu_is_held_by_nobody():
    lost = GpuReading(index=0, uuid="GPU-a", fault="lost")
    assert [each.share for each in holders(snapshot(lost, pods=[local_pod(1, 4)]))] == [0]
