"""Inside the new namespaces: make them a node, and run the tests on it.

python -m devtools.e2e.node FOLDER [PYTEST_ARGUMENT...]
"""

import json
import subprocess
import sys
from pathlib import Path

from devtools import programs
from devtools.e2e.images import ARCHIVES, SANDBOX_IMAGE
from devtools.local.control_plane import ControlPlane
from gpufence.kube.conditions import is_ready

_NAME, _ADDRESS, _SUBNET = "gpu-node", "10.244.0.1", "10.244.0.0/24"
_SOCKET = "/run/containerd/containerd.sock"
_SCRATCH_FOLDERS = ("/run", "/var/lib/kubelet", "/var/lib/cni", "/var/log")
# The kubelet writes these, and they belong to the whole machine.
_HOST_SETTINGS = ("vm/overcommit_memory", "kernel/panic", "kernel/panic_on_oops")


def _run(*command: object) -> None:
    subprocess.run([str(word) for word in command], check=True, stdout=subprocess.DEVNULL)


def _isolate(folder: Path) -> None:
    _run("hostname", _NAME)
    for words in (
        "link set lo up",
        "link add cni0 type bridge",
        f"addr add {_ADDRESS}/24 dev cni0",
        "link set cni0 up",
    ):
        _run("ip", *words.split())
    _run("ip", "route", "add", "default", "dev", "cni0")
    for path in _SCRATCH_FOLDERS:
        Path(path).mkdir(exist_ok=True)
        _run("mount", "-t", "tmpfs", "tmpfs", path)
    for setting in _HOST_SETTINGS:
        copy = folder / setting.replace("/", "-")
        copy.write_text(Path("/proc/sys", setting).read_text())
        _run("mount", "--bind", copy, Path("/proc/sys", setting))
    _run("mount", "--make-rshared", "/")


def _start_containerd(cluster: ControlPlane) -> None:
    folder = cluster.folder
    addresses = {"type": "host-local", "subnet": _SUBNET, "routes": [{"dst": "0.0.0.0/0"}]}
    bridge = {"type": "bridge", "bridge": "cni0", "isGateway": True, "hairpinMode": True, "ipam": addresses}
    (folder / "cni").mkdir()
    (folder / "cni/pods.conflist").write_text(json.dumps({"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]}))
    (folder / "containerd.toml").write_text(f"""
        version = 2
        root = "{folder}/containerd"
        [plugins."io.containerd.internal.v1.opt"]
        path = "{folder}/opt"
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{SANDBOX_IMAGE}"
        restrict_oom_score_adj = true
        disable_apparmor = true
        disable_hugetlb_controller = true
        cni = {{bin_dir = "/usr/lib/cni", conf_dir = "{folder}/cni"}}
    """)
    cluster.spawn("containerd", ["containerd", f"--config={folder}/containerd.toml"]).wait_until(Path(_SOCKET).exists)
    for archive in ARCHIVES.values():
        _run("ctr", "-n", "k8s.io", "images", "import", archive)


def _start_kubelet(cluster: ControlPlane) -> None:
    binaries, file = programs.install(programs.kubernetes_node()), cluster.folder / "kubelet.json"
    configuration = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": f"unix://{_SOCKET}",
        "cgroupDriver": "cgroupfs",
        "failSwapOn": False,
        "resolvConf": "",
        "evictionHard": {"nodefs.available": "0%", "nodefs.inodesFree": "0%", "imagefs.available": "0%"},
        "imageGCHighThresholdPercent": 100,
        "syncFrequency": "5s",
        "volumePluginDir": str(cluster.folder / "volume-plugins"),
        # Nothing outside these namespaces can reach it.
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
    }
    file.write_text(json.dumps(configuration))
    kubeconfig = f"--kubeconfig={cluster.admin.path}"
    kubelet = cluster.spawn("kubelet", [binaries / "kubelet", kubeconfig, f"--config={file}", f"--node-ip={_ADDRESS}"])
    untouched = ("max-per-core", "tcp-timeout-established", "tcp-timeout-close-wait")
    flags = ["--proxy-mode=iptables", f"--cluster-cidr={_SUBNET}", "--oom-score-adj=0"]
    cluster.spawn(
        "kube-proxy", [binaries / "kube-proxy", kubeconfig, *flags, *(f"--conntrack-{each}=0" for each in untouched)]
    )
    kubelet.wait_until(lambda: any(map(is_ready, cluster.rest.items("/api/v1/nodes"))))


def main(folder: Path, pytest_arguments: list[str]) -> int:
    _isolate(folder)
    with ControlPlane(folder, node_address=_ADDRESS, dra=True) as cluster:
        _start_containerd(cluster)
        _start_kubelet(cluster)
        command = [sys.executable, "-m", "pytest", "tests/e2e", f"--kubeconfig={cluster.admin.path}", *pytest_arguments]
        return subprocess.run(command, check=False).returncode


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
