import os
import subprocess
from pathlib import Path

import pytest

from devtools.paths import GPUFENCE
from tests.builders import MEMORY, THREADS

SOUND = {"FAKE_MPS": "1", "FAKE_LIMIT_MIB": "7900", MEMORY: "0=8192M", THREADS: "25"}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cuda")
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", folder / "libcuda.so.1", Path(__file__).with_name("fake_cuda.c")], check=True
    )
    return {"LD_LIBRARY_PATH": str(folder)}


@pytest.mark.parametrize(
    ("changes", "code", "words"),
    [
        (
            {},
            0,
            "Multiprocessors: 32, at a thread percentage of 25\n2Gi, under the cap of 8Gi: allocated\n8256Mi, over",
        ),
        ({"FAKE_MPS": "-1"}, 0, "this driver cannot say"),
        ({"FAKE_MPS": "0", "FAKE_LIMIT_MIB": "80000"}, 1, "MPS is not in effect"),
        ({"FAKE_LIMIT_MIB": "80000"}, 1, "is over the cap, and was allocated"),
        ({"FAKE_LIMIT_MIB": "100"}, 1, "is under the cap, and could not be allocated"),
        ({MEMORY: "0=600M", "FAKE_LIMIT_MIB": "86"}, 0, "The cap holds"),
        ({MEMORY: "0=512M", "FAKE_LIMIT_MIB": "-2"}, 1, "no room for a CUDA context under the cap of 512Mi"),
        ({MEMORY: ""}, 1, "no cap to test"),
        ({MEMORY: "8Gi"}, 2, "is not an MPS memory limit"),
        ({"FAKE_INIT": "805"}, 1, "cuInit failed: CUDA_ERROR_MPS_CONNECTION_FAILED"),
    ],
)
def test_the_probe_says_whether_the_cap_holds(library, changes, code, words):
    done = subprocess.run(
        [GPUFENCE, "probe"], env=os.environ | library | SOUND | changes, capture_output=True, text=True
    )
    assert (done.returncode, words in done.stdout + done.stderr) == (code, True), done


@pytest.mark.parametrize(
    ("on_the_sum", "code", "words"),
    [(True, 0, "together over the hard limit: the second was refused"), (False, 1, "two processes together held more")],
)
def test_the_probe_tests_a_hard_limit_with_two_processes_and_needs_no_mps(library, tmp_path, on_the_sum, code, words):
    env = {"FAKE_MPS": "0", "FAKE_LIMIT_MIB": "8192", "NVIDIA_GPU_MEMORY_LIMIT": "8192"}
    env |= {"FAKE_CGROUP": str(tmp_path / "cgroup")} if on_the_sum else {}
    done = subprocess.run([GPUFENCE, "probe"], env=os.environ | library | env, capture_output=True, text=True)
    assert (done.returncode, words in done.stdout) == (code, True), done


def test_a_hard_limit_that_contexts_would_fill_is_not_tried_with_two_processes(library):
    env = {"FAKE_MPS": "0", "FAKE_LIMIT_MIB": "506", "NVIDIA_GPU_MEMORY_LIMIT": "1024"}
    done = subprocess.run([GPUFENCE, "probe"], env=os.environ | library | env, capture_output=True, text=True)
    assert (done.returncode, "too small to try with two processes" in done.stdout) == (0, True), done


def test_a_small_hard_limit_is_tried_where_the_context_leaves_room(library):
    """As in the pod of `doctor --probe`, where MPS alone would make it look as if all were well."""
    env = {"FAKE_MPS": "1", "FAKE_LIMIT_MIB": "880", MEMORY: "0=1024M", "NVIDIA_GPU_MEMORY_LIMIT": "1024"}
    done = subprocess.run([GPUFENCE, "probe"], env=os.environ | library | env, capture_output=True, text=True)
    assert (done.returncode, "two processes together held more" in done.stdout) == (1, True), done
