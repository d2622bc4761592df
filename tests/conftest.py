import os

import pytest

pytest.register_assert_rewrite("tests.teams")


def pytest_addoption(parser):
    parser.addoption("--kubeconfig", help="Run tests/e2e against this cluster, which they take over.")


def pytest_configure():
    # Nothing under test may find the machine's own cluster or settings.
    for name in [name for name in os.environ if name.startswith(("GPUFENCE_", "KUBERNETES_SERVICE_"))]:
        del os.environ[name]
    os.environ["KUBECONFIG"] = os.devnull
