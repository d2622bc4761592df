"""The installed package, away from the checkout."""

import json
import shutil
import subprocess
import sys

import pytest

from devtools.local import installation as installation_module
from devtools.local.nodes import SimulatedNode, gpu
from devtools.local.processes import isolated_environment
from devtools.paths import EXAMPLES, ROOT
from gpufence.inventory import Inventory
from tests.builders import MEMORY, variables


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=isolated_environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(folder):
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, ROOT, cwd=folder)
    return next(folder.glob("*.whl"))


def git_url(folder):
    """Of the working tree as it is, so that uncommitted changes are tested too."""
    copy = shutil.copytree(ROOT, folder / "repository", ignore=shutil.ignore_patterns(".*", "__pycache__"))
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
        run("git", *command, cwd=copy)
    return f"git+{copy.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
@pytest.mark.long
def test_an_install_runs_the_webhook_the_agent_and_check(source, tmp_path, installation, new_team, monkeypatch):
    # pip compiles nothing, which saves time, so Python must keep what it compiles.
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    run(sys.executable, "-m", "venv", "--without-pip", "env", cwd=tmp_path)
    pip = [sys.executable, "-m", "pip", "--python", "env/bin/python", "install", "--no-compile"]
    run(*pip, "--constraint", ROOT / "constraints.txt", source(tmp_path), cwd=tmp_path)
    command = tmp_path / "env/bin/gpufence"

    checked = run(
        command.with_name("kubectl-gpufence"), "check", "-f", EXAMPLES / "pod.yaml", "--policy", EXAMPLES, cwd="/"
    )
    assert "0=4096M" in checked

    monkeypatch.setattr(installation_module, "GPUFENCE", command)
    installation.start_webhooks(1)
    assert variables(new_team().create(memory="1Gi").checked())[MEMORY] == "0=1024M"

    node = SimulatedNode(installation=installation, name=source.__name__.replace("_", "-"), gpus=[gpu("24Gi")])
    node.register()
    node.start_agent().wait_until_ready()
    assert Inventory.from_node(installation.cluster.rest.get(node.path)).gpus[0].memory.total_bytes == 24 * 2**30
    assert json.loads(run(command, "agent", "--once", "--simulate", node.file, cwd="/"))["simulated"]
