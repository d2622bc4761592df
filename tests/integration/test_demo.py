import os
import re
import signal
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from devtools.local.kubeconfig import Kubeconfig
from devtools.paths import ROOT
from devtools.waiting import wait_for


@pytest.fixture
def scratch():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def make(scratch, *arguments):
    env = os.environ | {"TMPDIR": str(scratch), "DEMO_RECORD": str(scratch / "kept.json")}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(["make", *arguments], cwd=ROOT, env=env, text=True, start_new_session=True, **pipes)


def leftovers(scratch):
    found = list(scratch.iterdir())
    for output in Path("/proc").glob("[0-9]*/fd/1"):
        with suppress(OSError):
            found += [output] * str(output.readlink()).startswith(str(scratch))
    return found


@pytest.mark.long
def test_the_demo_can_leave_its_cluster_up_and_remove_it_later(scratch):
    demo = make(scratch, "demo", "KEEP=1")
    try:
        printed = demo.communicate()[0]
        assert demo.returncode == 0, printed
        assert "SIMULATED" in printed
        kubeconfig = Kubeconfig(Path(re.search("export KUBECONFIG=(.*)", printed)[1]))
        assert "vision" in kubeconfig.kubectl("get", "gpuprojects").stdout
    finally:
        make(scratch, "demo-down").communicate()
    wait_for(lambda: not leftovers(scratch))


def test_ctrl_c_leaves_nothing_behind(scratch):
    demo = make(scratch, "demo")
    assert any("== A GPU pod" in line for line in demo.stdout)
    assert leftovers(scratch)
    os.killpg(demo.pid, signal.SIGINT)
    assert "Traceback" not in demo.communicate()[0]
    assert leftovers(scratch) == []
