"""Child processes that log to a file, and ports for them."""

import os
import random
import signal
import socket
import subprocess
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from devtools.waiting import wait_for

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_given_out: set[int] = set()


def free_port() -> int:
    """From below the range that outgoing connections use, so that it is still free when its server starts."""
    while True:
        port = random.SystemRandom().randrange(12000, 32000)
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            if port not in _given_out:
                _given_out.add(port)
                return port


def fetch(url: str) -> str | None:
    try:
        with _DIRECT.open(url, timeout=5) as response:
            return str(response.read().decode())
    except OSError:
        return None


def isolated_environment(**variables: str) -> dict[str, str]:
    """Nothing in it can lead to the user's own cluster or settings."""
    ours = ("KUBE", "GPUFENCE_", "HELM_", "ETCD")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    kept = {name: value for name, value in kept.items() if not name.lower().endswith("_proxy")}
    return kept | {"KUBECONFIG": os.devnull} | variables


class Process:
    def __init__(self, command: Sequence[object], *, log: Path, env: Mapping[str, str] | None = None) -> None:
        self.command = [str(word) for word in command]
        self.log = log
        self._env = isolated_environment(TMPDIR=str(log.parent), **(env or {}))
        self.start()

    def start(self) -> None:
        with self.log.open("ab") as log:
            # In its own session, so that Ctrl-C reaches only the owner, which stops things in order.
            self._child = subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self._env,
                cwd=self.log.parent,
                start_new_session=True,
            )

    @property
    def pid(self) -> int:
        return self._child.pid

    @property
    def exit_code(self) -> int | None:
        return self._child.poll()

    def send(self, number: signal.Signals) -> None:
        self._child.send_signal(number)

    def wait(self, seconds: float = 30) -> int:
        return self._child.wait(seconds)

    def kill(self) -> None:
        if self.exit_code is None:
            os.killpg(self.pid, signal.SIGKILL)
            self.wait()

    def wait_until(self, ready: Callable[[], object], *, seconds: float = 120) -> None:
        with suppress(TimeoutError):
            wait_for(lambda: self.exit_code is not None or ready(), seconds=seconds)
            if self.exit_code is None:
                return
        tail = "\n".join(self.log.read_text().splitlines()[-20:])
        raise RuntimeError(f"{self.log.stem} did not become ready. Its log ends:\n{tail}")
