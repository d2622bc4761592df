import os

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.teams")


def pytest_addoption(parser):
    parser.addoption("--kubeconfig", help="Run tests/e2e against this cluster, which they take over.")


def pytest_configure():
    # Nothing under test may find the machine's own cluster or settings.
    for name in [name for name in os.environ if name.startswith(("GPUFENCE_", "KUBERNETES_SERVICE_"))]:
        del os.environ[name]
    os.environ["KUBECONFIG"] = os.devnull
