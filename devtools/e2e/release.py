"""Simulated GPUs and a Helm release, on any cluster whose nodes have the image.

python -m devtools.e2e.release KUBECONFIG
"""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from devtools import device_plugin, programs
from devtools.e2e.images import IMAGE, REPOSITORY, TAG
from devtools.local.dra import device_classes, resource_slices
from devtools.local.kubeconfig import Kubeconfig, output_of
from devtools.local.rest import Rest, path_of
from devtools.paths import ROOT
from devtools.waiting import wait_for
from gpufence.admission.quota_view import ANSWER_PREFIX, query_pod
from gpufence.api import names
from gpufence.kube.conditions import is_ready
from gpufence.kube.objects import Json

UUIDS = ("GPU-simulated-0", "GPU-simulated-1")
REPLICAS = 4


def simulate_gpus(rest: Rest) -> str:
    """Gives one node a device plugin and NVIDIA's labels, and returns its name."""
    nodes = rest.items("/api/v1/nodes?labelSelector=!node-role.kubernetes.io/control-plane")
    name = str(nodes[0]["metadata"]["name"])
    labels = {"present": "true", "sharing-strategy": "mps", "replicas": str(REPLICAS)}
    path = f"/api/v1/nodes/{name}"
    rest.patch(path, {"metadata": {"labels": {f"nvidia.com/gpu.{k}": v for k, v in labels.items()}}}).checked()

    _run_plugin(rest, name, "simulated-device-plugin", "device-plugins", "plugin", str(REPLICAS), *UUIDS)
    wait_for(lambda: int(rest.get(path)["status"]["allocatable"].get("nvidia.com/gpu", 0)), "the node to offer GPUs")
    return name


@contextmanager
def simulated_dra_driver(rest: Rest, node: str) -> Iterator[None]:
    """Hands out the node's simulated GPUs through DRA as well."""
    plugin = _run_plugin(rest, node, "simulated-dra-plugin", "plugins_registry", "dra_plugin")
    wait_for(lambda: is_ready(rest.get(plugin)), "the DRA plugin to start")
    gpus = [{"uuid": each, "memory": "80Gi", "model": "Simulated"} for each in UUIDS]
    paths = [path_of(rest.apply(body).checked()) for body in (*device_classes(), *resource_slices(node, gpus))]
    try:
        yield
    finally:
        for path in paths:
            rest.delete(path)


def _run_plugin(rest: Rest, node: str, name: str, folder: str, module: str, *arguments: str) -> str:
    """Return its pod's path. `folder` is the kubelet's, for sockets."""
    metadata = {"name": name, "namespace": "kube-system"}
    sources = {file.name: file.read_text() for file in Path(device_plugin.__file__).parent.glob("*.py")}
    sockets = f"/var/lib/kubelet/{folder}"
    container = {
        "name": "plugin",
        "image": IMAGE,
        "workingDir": "/code",
        "command": ["python", "-m", f"device_plugin.{module}", *arguments],
        "securityContext": {"runAsUser": 0},
        "volumeMounts": [
            {"name": "code", "mountPath": "/code/device_plugin"},
            {"name": "sockets", "mountPath": sockets},
        ],
    }
    volumes = [{"name": "code", "configMap": {"name": name}}, {"name": "sockets", "hostPath": {"path": sockets}}]
    spec = {"nodeName": node, "automountServiceAccountToken": False, "containers": [container], "volumes": volumes}
    rest.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": sources}).checked()
    return path_of(rest.apply({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}).checked())


@dataclass(frozen=True, kw_only=True)
class Release:
    kubeconfig: Kubeconfig
    name: str = "gpufence"
    namespace: str = names.DEFAULT_NAMESPACE
    helm_version: str = programs.HELM_VERSIONS[0]
    tree: Path = ROOT
    """The checkout whose chart is installed, with the image of this `tag`."""
    tag: str = TAG

    def install(self, values: Json | None = None) -> str:
        """Or upgrade."""
        file = self.kubeconfig.path.with_name("values.json")
        file.write_text(
            json.dumps({"image": {"repository": REPOSITORY, "tag": self.tag, "pullPolicy": "Never"}, **(values or {})})
        )
        files = [f"--values={self.tree}/deploy/values/simulated.yaml", f"--values={file}"]
        notes = self._helm(
            "upgrade", "--install", self.name, self.tree / "charts/gpufence", "--create-namespace", *files
        )
        # Helm waits for the pods to be ready, and kube-proxy routes the Service to them up to a second later.
        wait_for(self._answers, "the API server to reach the webhook")
        return notes

    def roll_back(self, *, revision: int) -> None:
        self._helm("rollback", self.name, revision)

    def uninstall(self) -> None:
        self._helm("uninstall", self.name, "--ignore-not-found")

    def _answers(self) -> bool:
        return ANSWER_PREFIX in self.kubeconfig.rest.create(query_pod("default"), dry_run=True).message

    def _helm(self, *arguments: object) -> str:
        shared = (f"--namespace={self.namespace}", "--wait", "--timeout=3m")
        return output_of(self.kubeconfig.helm(*arguments, *shared, version=self.helm_version))


if __name__ == "__main__":
    cluster = Kubeconfig(Path(sys.argv[1]))
    simulate_gpus(cluster.rest)
    Release(kubeconfig=cluster).install()
