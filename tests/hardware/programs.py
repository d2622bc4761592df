"""The programs that the tests drive. No wait for one is endless."""

import json
import os
import select
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from devtools.waiting import wait_for
from gpufence.api import names
from gpufence.quantities import format_mps_memory

SECONDS = 30
CONTROL = "nvidia-cuda-mps-control"


def limits(mib, threads=25):
    """The variables that the webhook gives a container."""
    return {names.MEMORY_VARIABLE: format_mps_memory(mib), names.THREADS_VARIABLE: str(threads)}


def end(process):
    try:
        process.wait(SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()


def new_cgroup(folder, running):
    """It is removed once the clients that start after this have ended."""

    def is_removed():
        with suppress(OSError):
            folder.rmdir()
        return not folder.exists()

    folder.mkdir()
    running.callback(wait_for, is_removed, "the cgroup to empty")
    return folder


class Client:
    """client.py. It opens the GPU at its first command."""

    def __init__(self, env, record):
        self._record = record
        self._variables = {name: value for name, value in env.items() if name.startswith("CUDA_")}
        command = [sys.executable, Path(__file__).with_name("client.py")]
        env = env | {"PYTHONPATH": os.pathsep.join(sys.path)}
        self._process = subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.pid = self._process.pid

    def ask(self, command):
        print(command, file=self._process.stdin, flush=True)
        answered = select.select([self._process.stdout], [], [], SECONDS)[0]
        line = self._process.stdout.readline() if answered else ""
        answer = json.loads(line) if line else {"error": f"no answer; its exit code is {self._process.poll()}"}
        self._record("client", {"pid": self.pid, "env": self._variables, "command": command, "answer": answer})
        assert "error" not in answer, answer["error"]
        return answer

    def close(self):
        self._process.stdin.close()
        end(self._process)


class Daemon:
    """A private MPS control daemon. Its logs go on in `logs`, from one test to the next."""

    def __init__(self, env, logs, record):
        self._record = record
        self._env = env | {"CUDA_MPS_LOG_DIRECTORY": str(logs)}
        with (logs / "mps-output.log").open("a") as output:
            self._process = subprocess.Popen([CONTROL, "-f"], env=self._env, stdout=output, stderr=output)

    def wait_until_ready(self):
        wait_for(lambda: self._run("get_default_active_thread_percentage").returncode == 0, CONTROL, seconds=SECONDS)

    def tell(self, command):
        done = self._run(command)
        self._record("daemon", {"command": command, "code": done.returncode, "answer": done.stdout + done.stderr})
        return done.stdout

    def close(self):
        try:
            self.tell("quit")
        finally:
            end(self._process)

    def _run(self, command):
        return subprocess.run(
            [CONTROL], input=f"{command}\n", env=self._env, capture_output=True, text=True, timeout=SECONDS
        )
