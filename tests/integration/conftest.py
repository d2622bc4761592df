"""Each file gets a real control plane of its own, with the chart on it."""

import shutil
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

import pytest

from devtools import programs
from devtools.local.control_plane import ControlPlane
from devtools.local.installation import Installation
from tests.teams import Team

# test_settings.py has what Kubernetes 1.30 does without DRA.
collect_ignore_glob = ["test_dra_*.py"] if programs.KUBERNETES_VERSION.startswith("1.30.") else []
# Several control planes share the cores. Each then takes a fifth less of them.
THRIFTY = {"GOMAXPROCS": "1", "GOGC": "400"}


def pytest_collection_modifyitems(items):
    """Files with a `long` test begin first, so that no worker is left waiting for one at the end. Then the larger."""
    sizes, long = Counter(item.path for item in items), {item.path for item in items if item.get_closest_marker("long")}
    items.sort(key=lambda item: (item.path not in long, -sizes[item.path], item.path))


@pytest.fixture(scope="module")
def cluster(request):
    # Short, because a socket's path has about 100 characters at most.
    folder, failures = Path(tempfile.mkdtemp(prefix="gpufence-test-")), request.session.testsfailed
    flags, dra = getattr(request.module, "API_FLAGS", ()), getattr(request.module, "DRA", False)
    with ControlPlane(folder, api_flags=flags, dra=dra, env=THRIFTY) as cluster:
        yield cluster
    if request.session.testsfailed == failures:
        shutil.rmtree(folder)


@pytest.fixture(scope="module")
def installation(cluster, request):
    installation = Installation(cluster, env=getattr(request.module, "ENV", None))
    installation.install(getattr(request.module, "VALUES", None), replicas=getattr(request.module, "REPLICAS", 1))
    yield installation
    for name, process in cluster.processes.items():
        if name.startswith(("webhook", "agent", "pipelines")):
            assert "Traceback" not in process.log.read_text(), process.log


@pytest.fixture(scope="module")
def rest(installation):
    return installation.cluster.rest


@pytest.fixture(scope="module")
def new_team(rest):
    return partial(Team, rest)
