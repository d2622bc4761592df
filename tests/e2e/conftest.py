"""These tests take over the cluster that --kubeconfig names. `make e2e` and `make kind` each make one."""

from pathlib import Path

import pytest

from devtools.e2e.release import Release, simulate_gpus
from devtools.local.kubeconfig import Kubeconfig
from tests.teams import Team


@pytest.fixture(scope="session")
def admin(request):
    if not (path := request.config.getoption("--kubeconfig")):
        raise pytest.UsageError("tests/e2e needs --kubeconfig: run `make e2e`")
    return Kubeconfig(Path(path))


@pytest.fixture(scope="session")
def rest(admin):
    return admin.rest


@pytest.fixture(scope="session")
def node(rest):
    return f"/api/v1/nodes/{simulate_gpus(rest)}"


@pytest.fixture(scope="session")
def release(admin, node):
    return Release(kubeconfig=admin)


@pytest.fixture
def new_team(rest):
    teams = []

    def make(**fields):
        teams.append(Team(rest, **fields))
        return teams[-1]

    yield make
    for team in teams:
        rest.delete(team.path)
        for namespace in team.namespaces:
            rest.delete(f"/api/v1/namespaces/{namespace}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed and (admin := item.funcargs.get("admin")):
        for command in ("get pods -A", "get events -A --field-selector=type=Warning"):
            report.sections.append((command, admin.kubectl(*command.split()).stdout[-3000:]))
        logs = admin.kubectl("logs", "-n", "gpufence-system", "-l", "app.kubernetes.io/name=gpufence", "--prefix")
        report.sections.append(("logs", logs.stdout))
    return report
