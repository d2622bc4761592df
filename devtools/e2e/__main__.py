"""Prepare what needs the network, run the node and the tests cut off from it, and leave nothing behind."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from devtools import programs
from devtools.e2e.images import build_images
from devtools.paths import CACHE
from devtools.waiting import wait_for

_PACKAGES = {
    "containerd": "containerd",
    "runc": "runc",
    "/usr/lib/cni/bridge": "containernetworking-plugins",
    "busybox": "busybox-static",
    "iptables": "iptables",
    "ip": "iproute2",
    "buildah": "buildah",
    "debootstrap": "debootstrap",
    "unshare": "util-linux",
    "git": "git",
}
_UNSHARE = ["unshare", "--net", "--mount", "--pid", "--uts", "--ipc", "--fork", "--kill-child", "--mount-proc"]


def _lacks() -> str | None:
    if sys.platform != "linux" or os.geteuid() != 0:
        return "root on Linux, since it runs a kubelet"
    if missing := [package for program, package in _PACKAGES.items() if not shutil.which(program)]:
        return f"these Debian packages: apt-get install {' '.join(missing)}"
    if subprocess.run([*_UNSHARE, "true"], capture_output=True, check=False).returncode:
        return "the right to create namespaces, which a container has only when privileged"
    if any((cgroup / "cgroup.procs").read_text() for cgroup in _pod_cgroups()):
        return "a machine on which no other kubelet runs pods"
    return None


def _pod_cgroups() -> list[Path]:
    """Innermost first."""
    tops = (*Path("/sys/fs/cgroup").glob("kubepods"), *Path("/sys/fs/cgroup").glob("*/kubepods"))
    return [Path(folder) for top in tops for folder, _, _ in os.walk(top, topdown=False)]


def _remove_pod_cgroups() -> bool:
    for cgroup in _pod_cgroups():
        with suppress(OSError):
            cgroup.rmdir()
    return not _pod_cgroups()


def main() -> int:
    if lack := _lacks():
        print(f"make e2e needs {lack}", file=sys.stderr)
        return 2
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    for bundle in (programs.etcd(), programs.kubernetes(), programs.kubernetes_node(), programs.kubectl()):
        programs.install(bundle)
    for version in programs.HELM_VERSIONS:
        programs.install(programs.helm(version))
    build_images()

    folder = Path(tempfile.mkdtemp(prefix="gpufence-e2e-"))
    # A shell is PID 1, since it reaps the orphans that container runtimes leave. When it ends, everything does.
    inside = ["sh", "-c", '"$@"; exit $?', "-", sys.executable, "-m", "devtools.e2e.node", str(folder), *sys.argv[1:]]
    node = subprocess.Popen([*_UNSHARE, *inside], start_new_session=True)
    try:
        return node.wait()
    except KeyboardInterrupt:
        return 130
    finally:
        node.kill()
        node.wait()
        wait_for(_remove_pod_cgroups, "the pods' cgroups to empty")
        for log in folder.glob("*.log"):
            shutil.copy(log, CACHE / "e2e")
        shutil.rmtree(folder)


sys.exit(main())
