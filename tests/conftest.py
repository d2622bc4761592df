import os
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.teams", "tests.hardware.programs")


def pytest_addoption(parser):
    parser.addoption("--kubeconfig", help="Run tests/e2e against this cluster, which they take over.")
    parser.addoption("--readings", type=Path, help="The folder for what tests/hardware reads. It then needs a GPU.")


def pytest_configure():
    # Nothing under test may find the machine's own cluster or settings.
    for name in [name for name in os.environ if name.startswith(("GPUFENCE_", "KUBERNETES_SERVICE_"))]:
        del os.environ[name]
    os.environ["KUBECONFIG"] = os.devnull
