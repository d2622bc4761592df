"""Tests on a real GPU. They need only pytest and nvidia-ml-py, and leave the GPU's settings alone.

Each records what it saw before it asserts what gpufence assumes, so that a failure still answers its question.
"""

import fcntl
import json
import os
import platform
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, closing
from dataclasses import asdict, is_dataclass
from pathlib import Path

import pynvml
import pytest

from devtools.waiting import wait_for
from gpufence.api import names
from gpufence_agent.sources.gpus.nvml import Nvml
from tests.hardware import raw
from tests.hardware.programs import CONTROL, SECONDS, Client, Daemon


def append_reading(folder, test, name, value):
    with (folder / "readings.jsonl").open("a") as file:
        line = {"test": test, "reading": name, "value": value}
        print(json.dumps(line, default=lambda each: asdict(each) if is_dataclass(each) else repr(each)), file=file)


def pytest_runtest_makereport(item, call):
    if (folder := item.config.getoption("--readings")) and folder.is_dir() and (call.when == "call" or call.excinfo):
        append_reading(folder, item.name, "outcome", call.excinfo.exconly() if call.excinfo else "passed")


@pytest.fixture(scope="session")
def folder(request, tmp_path_factory):
    """Where the readings go."""
    asked = request.config.getoption("--readings")
    if not shutil.which("nvidia-smi") or subprocess.run(["nvidia-smi", "-L"], timeout=SECONDS).returncode:
        (pytest.fail if asked else pytest.skip)("no NVIDIA GPU")
    folder = (asked or tmp_path_factory.mktemp("readings")).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "nvidia-smi.txt").open("w") as file:
        subprocess.run(["nvidia-smi", "-q"], stdout=file, stderr=file, timeout=SECONDS)
    machine = {
        "kernel": platform.release(),
        "uid": os.getuid(),
        "mps_control": shutil.which(CONTROL),
        "cgroup": Path("/proc/self/cgroup").read_text(),
    }
    append_reading(folder, "", "machine", machine)
    return folder


@pytest.fixture
def record(request, folder):
    def record(name, value):
        append_reading(folder, request.node.name, name, value)
        return value

    return record


@pytest.fixture(autouse=True)
def nvml(record):
    """The agent's adapter. One test has the GPU at a time, also under xdist, and leaves it as it found it."""
    with Path(__file__).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with closing(Nvml()) as nvml:
            record("at the start", raw.snapshot())
            before = raw.listed_pids()
            yield nvml
            wait_for(lambda: raw.listed_pids() <= before, "this test's processes to leave the GPU", seconds=SECONDS)


@pytest.fixture
def uuids(nvml):
    return [raw.ask("nvmlDeviceGetUUID", index) for index in range(pynvml.nvmlDeviceGetCount())]


@pytest.fixture
def env():
    """With pipes of its own, so that no client can reach the machine's own MPS daemon."""
    # Not under tmp_path, which is too long for a socket's name.
    with tempfile.TemporaryDirectory() as pipes:
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("CUDA_")}
        yield inherited | {names.PIPE_VARIABLE: pipes}


@pytest.fixture
def running(nvml, env):
    """What it holds ends in reverse, so clients end before their daemon."""
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def daemon(request, running, env, folder, record):
    if not shutil.which(CONTROL):
        (pytest.fail if request.config.getoption("--readings") else pytest.skip)(f"{CONTROL} is not on the PATH")
    daemon = running.enter_context(closing(Daemon(env, folder, record)))
    daemon.wait_until_ready()
    return daemon


@pytest.fixture
def client(running, env, uuids, record):
    """Starts a client that sees one GPU, as a container does."""

    def start(variables=None, *, gpu=0, cgroup=None):
        own = env | {"CUDA_VISIBLE_DEVICES": uuids[gpu]} | (variables or {})
        started = running.enter_context(closing(Client(own, record)))
        if cgroup:
            (cgroup / "cgroup.procs").write_text(str(started.pid))
        return started

    return start
