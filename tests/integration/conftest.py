"""Each file gets a real control plane of its own, with the chart on it."""

import shutil
import tempfile
from functools import partial
from pathlib import Path

import pytest

from devtools import programs
from devtools.local.control_plane import ControlPlane
from devtools.local.installation import Installation
from tests.teams import Team

# test_settings.py has what Kubernetes 1.30 does without DRA.
collect_ignore_glob = ["test_dra_*.py"] if programs.KUBERNETES_VERSION.startswith("1.30.") else []


@pytest.fixture(scope="module")
def cluster(request):
    # Short, because a socket's path has about 100 characters at most.
    folder, failures = Path(tempfile.mkdtemp(prefix="gpufence-test-")), request.session.testsfailed
    with ControlPlane(
        folder, api_flags=getattr(request.module, "API_FLAGS", ()), dra=getattr(request.module, "DRA", False)
    ) as cluster:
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
