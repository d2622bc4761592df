"""A cluster as its users reach it: one kubeconfig file, and the programs that are pointed at it."""

import base64
import ssl
import subprocess
from functools import cached_property
from pathlib import Path

import yaml

from devtools import programs
from devtools.local.processes import isolated_environment
from devtools.local.rest import Rest
from devtools.paths import GPUFENCE

Finished = subprocess.CompletedProcess[str]


class Kubeconfig:
    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def write(cls, path: Path, *, server: str, ca: bytes, token: str, namespace: str = "default") -> "Kubeconfig":
        cluster = {"server": server, "certificate-authority-data": base64.b64encode(ca).decode()}
        document = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "local",
            "clusters": [{"name": "local", "cluster": cluster}],
            "users": [{"name": "local", "user": {"token": token}}],
            "contexts": [{"name": "local", "context": {"cluster": "local", "user": "local", "namespace": namespace}}],
        }
        path.touch(mode=0o600)
        path.write_text(yaml.safe_dump(document))
        return cls(path)

    @cached_property
    def rest(self) -> Rest:
        """For a file with one cluster and one user, as this class and kind write them."""
        document = yaml.safe_load(self.path.read_text())
        cluster, user = document["clusters"][0]["cluster"], document["users"][0]["user"]
        tls = ssl.create_default_context(cadata=base64.b64decode(cluster["certificate-authority-data"]).decode())
        if "client-certificate-data" in user:
            pair = self.path.with_suffix(".pem")
            pair.touch(mode=0o600)
            pair.write_bytes(b"".join(base64.b64decode(user[f"client-{part}-data"]) for part in ("certificate", "key")))
            tls.load_cert_chain(pair)
        return Rest.connect(cluster["server"], tls, user.get("token"))

    def kubectl(self, *arguments: object, stdin: str = "") -> Finished:
        return self.run(programs.install(programs.kubectl()) / "kubectl", *arguments, stdin=stdin)

    def helm(self, *arguments: object, version: str = programs.HELM_VERSIONS[0]) -> Finished:
        return self.run(programs.install(programs.helm(version)) / "helm", *arguments)

    def gpufence(self, *arguments: object, stdin: str = "") -> Finished:
        return self.run(GPUFENCE, *arguments, stdin=stdin)

    def run(self, *command: object, stdin: str = "") -> Finished:
        # With HOME beside the file, caches and plugins stay out of the user's own.
        env = isolated_environment(KUBECONFIG=str(self.path), HOME=str(self.path.parent))
        words = [str(word) for word in command]
        return subprocess.run(words, input=stdin, env=env, capture_output=True, text=True, timeout=400, check=False)


def output_of(finished: Finished) -> str:
    if finished.returncode:
        raise RuntimeError(f"{' '.join(finished.args)} failed:\n{finished.stdout}{finished.stderr}")
    return finished.stdout
