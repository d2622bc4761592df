"""The driver's limit on a cgroup, as NVIDIA's container toolkit sets it. The limit goes when the cgroup does."""

import os
from pathlib import Path

import pynvml
import pytest

from gpufence.quantities import MIB
from tests.hardware import raw
from tests.hardware.programs import new_cgroup

LIMIT = 4096
CGROUPS = Path("/sys/fs/cgroup")


def read_limit(cgroup):
    limits = pynvml.c_nvmlGetMemoryLimits_v1_t(nameSpace=bytes(cgroup))
    return raw.ask("nvmlDeviceGetMemoryLimits_v1", 0, limits) or raw.plain(limits)


@pytest.fixture
def cgroup(nvml, running, record):
    driver = record("driver", nvml.sample().driver_version)
    needs = {
        "driver R615": int(str(driver or 0).partition(".")[0]) >= 615,
        "nvidia-ml-py 13.620": hasattr(pynvml, "nvmlDeviceSetMemoryLimits_v1"),
        "a writable cgroup v2": os.access(CGROUPS / "cgroup.subtree_control", os.W_OK),
    }
    if missing := [need for need, met in needs.items() if not met]:
        pytest.skip(f"needs {' and '.join(missing)}")
    record("controllers", (CGROUPS / "cgroup.subtree_control").read_text())
    cgroup = new_cgroup(CGROUPS / f"gpufence-test-{os.getpid()}", running)
    # A soft limit would leak into the parent cgroups.
    limits = pynvml.c_nvmlSetMemoryLimits_v1_t(nameSpace=bytes(cgroup), softLimit=0, hardLimit=LIMIT * MIB)
    assert record("error on setting it", raw.ask("nvmlDeviceSetMemoryLimits_v1", 0, limits)) is None
    return cgroup


@pytest.mark.parametrize("mps", [False, True], ids=["without MPS", "under MPS"])
def test_a_hard_limit_holds_across_processes(request, cgroup, client, record, mps):
    if mps:
        request.getfixturevalue("daemon")
    held = [client(cgroup=cgroup).ask(f"fill {most}")["held_mib"] for most in (LIMIT // 2, 2 * LIMIT)]
    record("filled", raw.snapshot())
    limit = record("limit", read_limit(cgroup))
    assert held[0] == LIMIT // 2 and 0 < held[1] <= LIMIT // 2
    assert isinstance(limit, dict) and limit["hardLimit"] == LIMIT * MIB
