import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpufence_agent.monitor.energy.meter import LINGER_SECONDS, Meter
from gpufence_agent.sources.gpus.readings import MigReading
from tests.nodes import MPS_SERVER, labels, local_pod, memory, process, reading, snapshot

PODS = [local_pod(1, threads=10), local_pod(2, threads=20), local_pod(3)]


def split(*processes, joules=1000, idle_watts=None, node="time-slicing", given=None, **fields):
    """One interval of 10 s."""
    meter = Meter(idle_watts=idle_watts)
    for now, counter in ((0, 500), (10, 500 + joules)):
        gpu = reading(*processes, energy_joules=counter, **fields)
        meter.update(snapshot(gpu, pods=PODS, labels=labels(node), given=given), now=now)
    account = meter.gpus["GPU-a"]
    shares = {
        f"{key.pod} {method}": value for key, each in meter.containers.items() for method, value in each.joules.items()
    }
    shares |= {"idle": account.idle_joules, "unattributed": account.unattributed_joules}
    return {name: round(value, 1) for name, value in shares.items() if value}


def test_active_energy_is_shared_by_sm_utilization():
    assert split(process(1, sm=39), process(2, sm=1), process(3, sm=0.5), joules=2771, idle_watts=70) == {
        "pod-1 sm_utilization": 1994.3,
        "pod-2 sm_utilization": 51.1,
        "pod-3 sm_utilization": 25.6,
        "idle": 700,
    }


def test_a_containers_processes_add_up_and_a_strangers_share_is_unattributed():
    assert split(process(1, sm=10), process(101, sm=20), process(77, sm=10)) == {
        "pod-1 sm_utilization": 750,
        "unattributed": 250,
    }


@pytest.mark.parametrize("listed", [True, False])
def test_the_mps_servers_activity_belongs_to_its_clients_by_granted_threads(listed):
    clients = (process(pid, 1, is_mps_client=listed) for pid in (1, 101, 2))
    assert split(process(MPS_SERVER, sm=80), *clients, joules=900, node="mps") == {
        "pod-1 granted_threads": 300,
        "pod-2 granted_threads": 600,
    }


def test_mig_is_shared_by_the_size_of_the_slices_in_use():
    migs = tuple(
        MigReading(uuid=f"MIG-{n}", index=n, profile=profile, memory=memory(), processes=(process(n, 1, None),) * busy)
        for n, profile, busy in ((1, "1g.10gb", True), (2, "3g.40gb", True), (3, "3g.40gb", False))
    )
    shares = split(mig_enabled=True, mig_devices=migs, given={n: [f"MIG-{n}"] for n in (1, 2, 3)})
    assert shares == {"pod-1 slice_size": 250, "pod-2 slice_size": 750}


def test_idle_power_counts_as_0_until_it_is_learned_from_power_readings():
    meter, quiet = Meter(), snapshot(reading(power_watts=70, utilization_percent=0))
    for now in (0, 10, 20):
        meter.update(quiet, now=now)
    account = meter.gpus["GPU-a"]
    assert (account.measured_joules, account.idle_joules, account.unattributed_joules) == (1400, 0, 1400)
    meter.update(quiet, now=30)
    meter.update(snapshot(reading(process(1, sm=50), power_watts=270, utilization_percent=50), pods=PODS), now=40)
    assert (account.measured_joules, account.idle_joules) == (2100 + 1700, 1400)


def test_an_ended_containers_counter_lingers_and_then_goes():
    meter = Meter()
    meter.update(snapshot(reading(power_watts=1), pods=PODS[:1]), now=0)
    meter.update(snapshot(reading(power_watts=1)), now=LINGER_SECONDS - 1)
    assert len(meter.containers) == 1
    meter.update(snapshot(reading(power_watts=1)), now=LINGER_SECONDS)
    assert not meter.containers


PROCESSES = st.lists(
    st.builds(
        process,
        pid=st.sampled_from([1, 101, 2, 3, 77, MPS_SERVER]),
        gib=st.sampled_from([None, 0, 1]),
        sm=st.sampled_from([None, 0, 0, 0.5, 39, 100]),
        is_mps_client=st.booleans(),
    ),
    unique_by=lambda each: each.pid,
)
READINGS = st.fixed_dictionaries(
    {
        # Any order of values: resets and repeats included.
        "energy_joules": st.sampled_from([None, 0, 10, 5000, 5000, 9000, 1e7]),
        "power_watts": st.sampled_from([None, 0, 70, 700]),
        "utilization_percent": st.sampled_from([None, 0, 0, 50]),
        "fault": st.sampled_from([None] * 5 + ["lost"]),
    }
)
# A PID whose pod is left out, or renamed, has exited or been reused.
STEPS = st.tuples(
    PROCESSES, READINGS, st.sets(st.integers(0, 2)), st.sampled_from(["", "-reused"]), st.sampled_from([0, 1, 10])
)


@settings(max_examples=300)
@given(st.lists(STEPS, max_size=12), st.sampled_from([None, 0, 70]), st.sampled_from(["mps", "time-slicing"]))
def test_the_parts_add_up_to_what_was_measured_and_no_counter_falls(steps, idle_watts, node):
    meter, now, before = Meter(idle_watts=idle_watts), 0, {}
    for processes, fields, alive, suffix, seconds in steps:
        now += seconds
        pods = [PODS[n]._replace(name=PODS[n].name + suffix) for n in alive]
        meter.update(snapshot(reading(*processes, **fields), pods=pods, labels=labels(node)), now=now)
        if account := meter.gpus.get("GPU-a"):
            parts = {
                (key, method): value for key, each in meter.containers.items() for method, value in each.joules.items()
            }
            parts |= {"idle": account.idle_joules, "unattributed": account.unattributed_joules}
            assert sum(parts.values()) == pytest.approx(account.measured_joules)
            assert all(parts[key] >= value for key, value in before.items())
            before = parts
