"""The webhook's variables under a private MPS daemon, on a real GPU. It changes no GPU setting.

Each test asserts what gpufence assumes, and prints what it saw: run with -s.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import pynvml
import pytest

from devtools.paths import ROOT
from devtools.waiting import wait_for
from gpufence import names
from gpufence_agent.gpus.nvml import Nvml
from gpufence_agent.kubelet.processes import find_owners

PROBE = "import dataclasses, json, gpufence_agent.probe as p; print(json.dumps(dataclasses.asdict(p.probe())))"
PATHS = {"PYTHONPATH": os.pathsep.join([str(ROOT / "core"), str(ROOT / "agent"), *sys.path])}


@pytest.fixture(scope="module")
def uuids():
    if not shutil.which("nvidia-smi") or subprocess.run(["nvidia-smi", "-L"], capture_output=True).returncode:
        pytest.skip("no NVIDIA GPU")
    return subprocess.check_output(["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"], text=True).split()


@pytest.fixture(scope="module")
def daemon(uuids):
    """The environment of a client that sees only the first GPU."""
    if not all(map(shutil.which, ("nvidia-cuda-mps-control", "nvidia-cuda-mps-server"))):
        pytest.skip("no MPS programs")
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | PATHS | {names.PIPE_VARIABLE: folder, "CUDA_MPS_LOG_DIRECTORY": folder}
        subprocess.run(["nvidia-cuda-mps-control", "-d"], env=env, check=True)
        try:
            yield env | {"CUDA_VISIBLE_DEVICES": uuids[0]}
        finally:
            subprocess.run(["nvidia-cuda-mps-control"], input="quit\n", text=True, env=env, timeout=60)


def emitted(gpus=1, threads=25):
    from tests.builders import container, context, mutated, pod, variables

    return variables(mutated(pod(container(gpus=gpus), memory="2Gi", threads=threads), context()))


def probe(env):
    report = json.loads(subprocess.check_output([sys.executable, "-c", PROBE], env=env, timeout=120))
    print(report)
    return report


def holds(report):
    return (report["under_allocated"], report["over_allocated"]) == (True, False)


def test_the_emitted_limits_hold_under_mps(daemon):
    quarter, whole = probe(daemon | emitted()), probe(daemon | emitted(threads=100))
    assert quarter["mps"] is not False
    assert holds(quarter)
    assert quarter["multiprocessors"] == pytest.approx(whole["multiprocessors"] / 4, abs=2)


def test_without_a_daemon_they_do_nothing_and_the_probe_says_so(uuids, tmp_path):
    report = probe(os.environ | PATHS | emitted() | {names.PIPE_VARIABLE: str(tmp_path)})
    assert (bool(report["mps"]), report["over_allocated"]) == (False, True)


def test_an_entry_for_an_absent_ordinal_does_no_harm(daemon):
    """Two shares may both be on one GPU."""
    assert holds(probe(daemon | emitted(gpus=2)))


def test_ordinal_0_is_the_clients_first_gpu_and_not_the_hosts(daemon, uuids):
    if len(uuids) < 2:
        pytest.skip("needs two GPUs")
    assert holds(probe(daemon | emitted() | {"CUDA_VISIBLE_DEVICES": uuids[1]}))


@contextmanager
def busy_client(env):
    command = [sys.executable, Path(__file__).with_name("spin.py")]
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as client:
        assert client.stdout.readline() == "spinning\n"
        yield client.pid


def test_a_client_is_listed_as_one_and_its_activity_goes_to_it_or_the_server(daemon, uuids):
    with closing(Nvml()) as nvml, busy_client(daemon | emitted()) as pid:

        def active():
            gpu = next(gpu for gpu in nvml.sample().gpus if gpu.uuid == uuids[0])
            return any(each.sm_percent for each in gpu.processes) and gpu.processes

        processes = wait_for(active, "activity", pause=1)
        owners = find_owners(each.pid for each in processes)
    print(f"client {pid}", processes, owners, sep="\n")
    if pid not in owners:
        pytest.skip("NVML gives the host's PIDs, which are not visible from here")
    assert next(each for each in processes if each.pid == pid).is_mps_client
    assert all(each.pid == pid or owners[each.pid].is_mps_server for each in processes if each.sm_percent)


def test_version_2_of_the_memory_reading_leaves_the_reserve_out_of_used(uuids):
    with closing(Nvml()):
        memory = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(uuids[0]), pynvml.nvmlMemory_v2)
    print(memory)
    assert memory.reserved + memory.used + memory.free == pytest.approx(memory.total, abs=2**20)
