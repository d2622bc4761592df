"""What NVML says of a client. Its PIDs are the host's, so a client is known here by when it appears."""

from contextlib import suppress

import pytest

from devtools.waiting import wait_for
from gpufence.quantities import MIB, MIN_CONTAINER_MIB
from gpufence_agent.sources.kubelet.processes import find_owners
from tests.hardware import raw
from tests.hardware.programs import limits


@pytest.fixture
def look(nvml, record):
    """The first GPU's processes as the agent reads them, once `until` holds of them or 10 seconds have passed."""

    def look(moment, until=lambda processes: True):
        samples = []

        def sample():
            samples.append({each.pid: each for each in nvml.sample().gpus[0].processes or ()})
            return until(samples[-1])

        with suppress(TimeoutError):
            wait_for(sample, seconds=10, pause=0.5)
        record(moment, {"nvml": raw.snapshot(), "agent": samples[-1], "owners": find_owners(samples[-1])})
        return samples[-1]

    return look


@pytest.fixture
def before_the_client(daemon, client, look):
    """The daemon starts its server for the first client, and keeps it afterwards."""
    first = client()
    first.ask("fill 0")
    beside = look("beside the first client")
    first.close()
    return look("the server alone", until=lambda processes: len(processes) < len(beside) or not beside)


def newcomer(before, after):
    new = [process for pid, process in after.items() if pid not in before]
    assert new, "NVML lists no new process"
    return max(new, key=lambda process: process.used_bytes or 0)


def busy(processes):
    return {pid for pid, process in processes.items() if process.sm_percent}


def test_a_plain_process_is_listed_with_its_memory_and_its_activity(client, look):
    before, plain = look("before"), client()
    plain.ask("fill 1024")
    plain.ask("spin")
    process = newcomer(before, look("busy", until=lambda processes: busy(processes) - before.keys()))
    assert not process.is_mps_client
    assert (process.used_bytes or 0) >= 1024 * MIB
    assert process.sm_percent


def test_an_mps_client_is_listed_as_one_and_its_activity_goes_to_it_or_the_server(
    daemon, client, look, before_the_client
):
    worker = client(limits(2048))
    worker.ask("fill 512")
    worker.ask("spin")
    processes = look("busy", until=busy)
    for server in daemon.tell("get_server_list").split():
        daemon.tell(f"get_client_list {server}")
    assert newcomer(before_the_client, processes).is_mps_client
    # On a GPU that nothing else uses, the two are all there is.
    assert busy(processes) and len(processes) <= 2


@pytest.mark.parametrize(
    ("cap", "threads"), [(MIN_CONTAINER_MIB, 25), (MIN_CONTAINER_MIB, 50), (4096, 25), (4096, 100)]
)
def test_a_client_filled_to_its_cap_reads_as_its_cap(client, look, before_the_client, record, cap, threads):
    """A context grows with its threads. The least cap must hold one with 50%, the most that a share of a GPU has."""
    worker = client(limits(cap, threads))
    worker.ask("spin")
    held = worker.ask(f"fill {2 * cap}")["held_mib"]
    used = newcomer(before_the_client, look("filled")).used_bytes
    record("MiB", {"cap": cap, "allocated": held, "nvml": used and used / MIB})
    assert used is not None
    assert 0 < held * MIB <= used <= (cap + 8) * MIB
