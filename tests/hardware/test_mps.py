"""The webhook's variables under a private MPS daemon."""

import pytest

from gpufence.api import names
from gpufence.quantities import MIN_CONTAINER_MIB
from tests.hardware.programs import limits

CAP = 2048
# A limit that does not hold is plain by here, and the rest of the GPU is left alone.
FILL = f"fill {3 * CAP}"


def holds(answer, cap=CAP):
    """The client's context counts against the cap too."""
    return cap - 1024 < answer["held_mib"] <= cap


def test_the_limits_hold_under_mps(daemon, client):
    quarter, whole = client(limits(CAP)).ask(FILL), client(limits(CAP, threads=100)).ask(FILL)
    assert holds(quarter)
    assert quarter["multiprocessors"] == pytest.approx(whole["multiprocessors"] / 4, abs=2)


@pytest.mark.parametrize(("cap", "threads"), [(CAP, 25), (MIN_CONTAINER_MIB, 50), (600, 100)])
def test_the_probe_passes_under_mps(daemon, client, cap, threads):
    assert client(limits(cap, threads)).ask("probe")["problems"] == []


def test_a_context_counts_against_the_cap_and_the_probe_says_so(daemon, client):
    with pytest.raises(AssertionError, match="no room for a CUDA context under the cap of 64Mi"):
        client(limits(64, threads=100)).ask("probe")


def test_without_a_daemon_they_do_nothing_and_the_probe_says_so(client):
    report = client(limits(CAP)).ask("probe")
    assert (bool(report["mps"]), report["over_allocated"]) == (False, True)


def test_an_entry_for_an_absent_ordinal_drops_every_limit_and_the_daemons_too(daemon, client):
    """Which is why the webhook names the first GPU alone."""
    daemon.tell(f"set_default_device_pinned_mem_limit 0 {2 * CAP}M")
    assert client({names.MEMORY_VARIABLE: f"0={CAP}M,1={CAP}M"}).ask(FILL)["held_mib"] == 3 * CAP


def test_an_entry_may_name_its_gpu_by_uuid(daemon, client, uuids):
    assert holds(client({names.MEMORY_VARIABLE: f"{uuids[0]}={CAP}M"}).ask(FILL))


def test_ordinal_0_is_the_clients_first_gpu_and_not_the_hosts(daemon, client, uuids):
    if len(uuids) < 2:
        pytest.skip("needs two GPUs")
    assert holds(client(limits(CAP), gpu=1).ask(FILL))


@pytest.mark.parametrize(
    ("ours", "cap", "part"),
    [({}, 2 * CAP, 1 / 2), (limits(CAP, threads=25), CAP, 1 / 4), (limits(4 * CAP, threads=100), 2 * CAP, 1 / 2)],
    ids=["none of ours", "ours are lower", "ours are higher"],
)
def test_the_lower_of_the_daemons_limit_and_ours_holds(daemon, client, env, ours, cap, part):
    # With no pipe to find there, this client runs without MPS, and counts the whole GPU.
    outside = client({names.PIPE_VARIABLE: f"{env[names.PIPE_VARIABLE]}/none"})
    whole = outside.ask("fill 0")["multiprocessors"]
    outside.close()
    # As NVIDIA's device plugin sets its share.
    daemon.tell(f"set_default_device_pinned_mem_limit 0 {2 * CAP}M")
    daemon.tell("set_default_active_thread_percentage 50")
    daemon.tell("get_default_device_pinned_mem_limit 0")
    answer = client(ours).ask(FILL)
    assert holds(answer, cap)
    assert answer["multiprocessors"] == pytest.approx(whole * part, abs=2)
