"""tests/hardware against stand-ins. This says nothing about GPUs: it keeps a slip in those tests from wasting one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from devtools.fake_nvml import FakeNvml, h100
from devtools.paths import ROOT

HERE = Path(__file__).parent
# All that a machine with a GPU need have.
ONLY_PYTEST_AND_PYNVML = """
import sys, pytest
absent = ["pydantic", "pydantic_settings", "yaml", "aiohttp", "kopf", "kubernetes", "grpc", "click"]
sys.modules.update(dict.fromkeys(absent))
sys.exit(pytest.main())
"""


@pytest.fixture
def run(tmp_path):
    nvml = FakeNvml(tmp_path)
    subprocess.run(["cc", "-shared", "-fPIC", "-o", tmp_path / "libcuda.so.1", HERE / "fake_cuda.c"], check=True)
    for name in ("nvidia-smi", "nvidia-cuda-mps-control", "show-clients"):
        (tmp_path / name).write_text(f"#!{sys.executable} -S\n{(HERE / 'fake_tools.py').read_text()}")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "clients").mkdir()
    machine = {"PATH": str(tmp_path), "FAKE_CLIENTS": str(tmp_path / "clients"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}

    def run(gpu, *arguments, **env):
        """The outcome of each test, and every reading."""
        nvml.show(gpu)
        command = [sys.executable, "-c", ONLY_PYTEST_AND_PYNVML, "tests/hardware", f"--readings={tmp_path / 'out'}"]
        command += ["-p", "no:cacheprovider", *arguments]
        subprocess.run(command, cwd=ROOT, env=os.environ | nvml.env | machine | env, timeout=300)
        readings = [json.loads(line) for line in (tmp_path / "out/readings.jsonl").read_text().splitlines()]
        return {each["test"]: each["value"] for each in readings if each["reading"] == "outcome"}, readings

    return run


def test_one_run_answers_all_that_one_gpu_and_its_driver_can(run, tmp_path):
    outcomes, readings = run(h100())
    assert {test.partition("[")[0]: text.split(" and ")[0] for test, text in outcomes.items() if text != "passed"} == {
        "test_ordinal_0_is_the_clients_first_gpu_and_not_the_hosts": "Skipped: needs two GPUs",
        "test_a_hard_limit_holds_across_processes": "Skipped: needs driver R615",
    }
    assert {"cap": 4096, "allocated": 3796, "nvml": 4096} in [each["value"] for each in readings]
    files = {file.name for file in (tmp_path / "out").iterdir()}
    assert files == {"readings.jsonl", "nvidia-smi.txt", "control.log", "mps-output.log"}


def test_a_limit_that_does_not_hold_fails_with_its_readings_kept(run):
    outcomes, readings = run(h100(), "-k", "by_uuid or (filled and 25)", FAKE_LIMIT_MIB="80000")
    assert [text.startswith(("assert", "AssertionError")) for text in outcomes.values()] == [True] * 3
    assert {"cap": 4096, "allocated": 8192, "nvml": 8492} in [each["value"] for each in readings]


def test_a_reading_that_the_driver_lacks_is_recorded_as_such(run):
    outcomes, readings = run(
        h100(memory=None, compute=None, mps=None, graphics=None), "-k", "version_2 or (filled and 25)"
    )
    assert [text.startswith(("assert", "AssertionError")) for text in outcomes.values()] == [True] * 3
    filled = next(each["value"] for each in readings if each["reading"] == "filled")
    assert "NotSupported" in filled["nvml"]["mps"]


def test_readings_that_are_asked_for_need_a_gpu(tmp_path):
    command = [sys.executable, "-m", "pytest", "tests/hardware", "-p", "no:cacheprovider", f"--readings={tmp_path}"]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | {"PATH": str(tmp_path)}, capture_output=True, text=True)
    assert (done.returncode, "no NVIDIA GPU" in done.stdout) == (1, True)
