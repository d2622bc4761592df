import socket
import subprocess
import sys

import pytest
import trustme
from typer.testing import CliRunner

from devtools.local.kubeconfig import Kubeconfig
from gpufence_cli.main import app
from gpufence_cli.run import Request


def loaded_by(statement):
    script = f"import sys; {statement}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


def test_help_loads_no_heavy_library_and_the_agent_never_loads_kopf():
    assert not loaded_by("import gpufence_cli.main") & {"kopf", "pydantic", "aiohttp", "kubernetes", "grpc", "yaml"}
    assert not loaded_by("import gpufence_cli.main, gpufence_agent.agent") & {"kopf", "pynvml"}


@pytest.mark.parametrize("command", ["gpus", "pods", "projects", "available", "doctor"])
def test_an_unreachable_cluster_is_one_line(tmp_path, command):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        server = f"https://127.0.0.1:{closed.getsockname()[1]}"
        file = Kubeconfig.write(tmp_path / "config", server=server, ca=trustme.CA().cert_pem.bytes(), token="t").path
        result = CliRunner().invoke(app, [command, "--kubeconfig", str(file)], catch_exceptions=False)
    assert (result.exit_code, result.stderr.count("\n")) == (1, 1)
    assert result.stderr.startswith(f"error: cannot reach the cluster at {server}")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--memory", "2GB"], '--memory: "2GB" is not a memory amount: write 2Gi'),
        (["--threads", "25%"], 'write "25"'),
        (["--mig", "small"], "not a MIG profile"),
        (["--exclusive", "--memory", "2Gi"], "choose one of"),
        (["--guided", "--gpus", "2"], "leave out the flags"),
        (["-n", "../nodes"], "lower-case letters"),
    ],
)
def test_bad_flags_are_refused_before_any_request(flags, words):
    result = CliRunner().invoke(app, ["run", "x", "--image", "i", *flags], catch_exceptions=False)
    assert (result.exit_code, words in result.stderr) == (2, True)


def test_the_first_word_of_a_command_is_never_taken_for_the_name():
    result = CliRunner().invoke(app, ["run", "--image", "i", "--", "python", "train.py"], catch_exceptions=False)
    assert (result.exit_code, "give a NAME" in result.stderr) == (2, True)


def test_a_command_stays_text_for_the_shell_and_the_kubelet():
    request = Request(name="x", image="i", command=("echo", "$(GPU_QUOTA); $$"), memory="2Gi")
    assert request.command_line("dev") == "gpufence run x -n dev --image i --memory 2Gi -- echo '$(GPU_QUOTA); $$'"
    assert request.pod()["spec"]["containers"][0]["command"] == ["echo", "$$(GPU_QUOTA); $$$$"]
