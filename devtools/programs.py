"""etcd, Kubernetes, Helm and Prometheus, installed under .cache/ on first use.

They come from conda-forge where a conda is on PATH (Prometheus from Debian, where apt is), and else from each
project's own releases, with its checksums.
"""

import fcntl
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tarfile
import tempfile
import urllib.request
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from devtools.paths import CACHE

KUBERNETES_VERSION = os.environ.get("KUBERNETES_VERSION", "1.34.3")
HELM_VERSIONS = ("4.2.0", "3.19.0")
_ARCH = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())


class InstallError(Exception):
    pass


class Download(NamedTuple):
    """A program, or a tar.gz with programs in it."""

    url: str
    checksums_url: str


class Bundle(NamedTuple):
    name: str
    programs: tuple[str, ...]
    conda_packages: tuple[str, ...]
    downloads: tuple[Download, ...]
    debian_packages: tuple[str, ...] = ()


def kubernetes(version: str = KUBERNETES_VERSION) -> Bundle:
    return _kubernetes(version, "server", "kube-apiserver", "kube-controller-manager", "kube-scheduler")


def kubernetes_node(version: str = KUBERNETES_VERSION) -> Bundle:
    return _kubernetes(version, "node", "kubelet", "kube-proxy")


def kubectl(version: str = KUBERNETES_VERSION) -> Bundle:
    return _kubernetes(version, "client", "kubectl")


def _kubernetes(version: str, part: str, *programs: str) -> Bundle:
    urls = (f"https://dl.k8s.io/release/v{version}/bin/linux/{_ARCH}/{program}" for program in programs)
    downloads = tuple(Download(url, f"{url}.sha256") for url in urls)
    return Bundle(f"kubernetes-{part}-{version}", programs, (f"kubernetes-{part}={version}",), downloads)


def etcd() -> Bundle:
    release = "https://github.com/etcd-io/etcd/releases/download/v3.5.21"
    download = Download(f"{release}/etcd-v3.5.21-linux-{_ARCH}.tar.gz", f"{release}/SHA256SUMS")
    return Bundle("etcd", ("etcd", "etcdctl"), ("etcd>=3.4",), (download,))


def helm(version: str = HELM_VERSIONS[0]) -> Bundle:
    url = f"https://get.helm.sh/helm-v{version}-linux-{_ARCH}.tar.gz"
    return Bundle(f"helm-{version}", ("helm",), (f"kubernetes-helm={version}",), (Download(url, f"{url}.sha256sum"),))


def prometheus() -> Bundle:
    release = "https://github.com/prometheus/prometheus/releases/download/v2.53.4"
    download = Download(f"{release}/prometheus-2.53.4.linux-{_ARCH}.tar.gz", f"{release}/sha256sums.txt")
    # conda-forge's build has no promtool.
    return Bundle("prometheus", ("prometheus", "promtool"), (), (download,), ("^(prometheus|promtool)$",))


def install(bundle: Bundle, *, under: Path = CACHE / "programs") -> Path:
    """The folder that holds the bundle's programs."""
    under.mkdir(parents=True, exist_ok=True)
    prefix = under / bundle.name
    with (under / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / ".complete").exists():
            shutil.rmtree(prefix, ignore_errors=True)
            print(f"Installing {bundle.name}", file=sys.stderr)
            conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
            if conda and bundle.conda_packages:
                _from_conda(conda, bundle, prefix)
            elif not _from_debian(bundle, prefix):
                _from_releases(bundle, prefix / "bin")
            if missing := [program for program in bundle.programs if not (prefix / "bin" / program).exists()]:
                raise InstallError(f"{bundle.name} came without {', '.join(missing)}")
            (prefix / ".complete").touch()
    return prefix / "bin"


def _from_conda(conda: str, bundle: Bundle, prefix: Path) -> None:
    command = [conda, "create", "-y", "-q", "-p", str(prefix), "--override-channels", "-c", "conda-forge"]
    done = subprocess.run([*command, *bundle.conda_packages], capture_output=True, text=True, check=False)
    if done.returncode:
        raise InstallError(f"{conda} could not install {bundle.name}:\n{done.stdout}{done.stderr}")


def _from_debian(bundle: Bundle, prefix: Path) -> bool:
    """Unpacked and not installed, which needs no privileges."""
    if not bundle.debian_packages or not shutil.which("apt-get"):
        return False
    with tempfile.TemporaryDirectory() as scratch:
        if subprocess.run(
            ["apt-get", "download", *bundle.debian_packages], cwd=scratch, capture_output=True, check=False
        ).returncode:
            return False
        for package in Path(scratch).glob("*.deb"):
            subprocess.run(["dpkg-deb", "--extract", package, prefix], check=True)
    (prefix / "bin").symlink_to("usr/bin")
    return True


def _from_releases(bundle: Bundle, folder: Path) -> None:
    if sys.platform != "linux":
        raise InstallError("Kubernetes releases its servers for Linux only. Elsewhere, use `make kind`")
    folder.mkdir(parents=True)
    for download in bundle.downloads:
        name = PurePosixPath(download.url).name
        with tempfile.TemporaryDirectory() as scratch:
            file = _fetch(download.url, Path(scratch, name))
            _verify(file, _fetch(download.checksums_url, Path(scratch, "checksums")).read_text())
            if name.endswith(".tar.gz"):
                _unpack(file, bundle.programs, folder)
            else:
                shutil.move(file, folder / name)
    for program in folder.iterdir():
        program.chmod(0o755)


def _fetch(url: str, file: Path) -> Path:
    try:
        with urllib.request.urlopen(url, timeout=60) as response, file.open("wb") as out:
            shutil.copyfileobj(response, out)
    except OSError as error:
        raise InstallError(f"cannot download {url}: {error}. With micromamba on PATH, conda-forge is used") from error
    return file


def _verify(file: Path, checksums: str) -> None:
    """A line is a digest alone, or a digest and a file's name."""
    lines = [line.split() for line in checksums.splitlines() if line.strip()]
    with file.open("rb") as stream:
        digest = hashlib.file_digest(stream, "sha256").hexdigest()
    if [digest] not in lines and [digest, file.name] not in lines:
        raise InstallError(f"{file.name} does not match its published checksum")


def _unpack(archive: Path, programs: tuple[str, ...], folder: Path) -> None:
    with tarfile.open(archive) as tar:
        for member in tar:
            name = PurePosixPath(member.name).name
            if name in programs and member.isfile() and (content := tar.extractfile(member)):
                (folder / name).write_bytes(content.read())
