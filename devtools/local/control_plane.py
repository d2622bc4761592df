"""etcd, kube-apiserver, kube-controller-manager and kube-scheduler, as processes of any user."""

import secrets
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

import trustme

from devtools import programs
from devtools.local.dra import FEATURE_GATES
from devtools.local.kubeconfig import Kubeconfig
from devtools.local.processes import Process, free_port
from devtools.paths import ROOT
from devtools.waiting import wait_for

PEOPLE = ("alice", "bob")
SERVICE_ADDRESS = "10.96.0.1"
_GROUPS = {"admin": "system:masters", "system:kube-controller-manager": "", "system:kube-scheduler": ""}


class ControlPlane:
    """Without `node_address` it listens on loopback, and expects Nodes that have no kubelet."""

    def __init__(
        self,
        folder: Path,
        *,
        version: str = programs.KUBERNETES_VERSION,
        node_address: str | None = None,
        api_flags: Sequence[str] = (),
        dra: bool = False,
        env: Mapping[str, str] | None = None,
    ) -> None:
        """`dra` turns on what sharing GPUs by memory needs, where the release has it. `env` is for every process."""
        self._env = dict(env or {})
        self.has_dra = dra and not version.startswith("1.30.")
        self._gates = FEATURE_GATES if self.has_dra else ()
        self.folder = folder
        self.version = version
        self.processes: dict[str, Process] = {}
        self.ca = trustme.CA()
        self._hollow = node_address is None
        self._address = node_address or "127.0.0.1"
        self._api_flags = (*api_flags, *self._gates)
        self._port = free_port()
        self.etcd_url = f"http://127.0.0.1:{free_port()}"
        self._tokens = {user: secrets.token_hex(16) for user in (*_GROUPS, *PEOPLE)}
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        self.admin = self.kubeconfig("admin")
        self.rest = self.admin.rest

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        for process in reversed(self.processes.values()):
            process.kill()

    def spawn(self, name: str, command: Sequence[object], env: Mapping[str, str] | None = None) -> Process:
        """Start a process that ends with the cluster."""
        if name in self.processes:
            self.processes[name].kill()
        self.processes[name] = Process(command, log=self.folder / f"{name}.log", env=self._env | dict(env or {}))
        return self.processes[name]

    def spawn_helper(self, module: str, *arguments: object) -> Process:
        """Run a module of devtools, as the cluster's admin."""
        env = {"PYTHONPATH": str(ROOT), "KUBECONFIG": str(self.admin.path)}
        return self.spawn(module.rpartition(".")[2], [sys.executable, "-m", f"devtools.{module}", *arguments], env)

    def kubeconfig(self, user: str, *, token: str | None = None, namespace: str = "default") -> Kubeconfig:
        return Kubeconfig.write(
            self.folder / f"{user.rpartition(':')[2]}.{namespace}.kubeconfig",
            server=f"https://{self._address}:{self._port}",
            ca=self.ca.cert_pem.bytes(),
            token=token or self._tokens[user],
            namespace=namespace,
        )

    def issue_certificate(self, name: str, *hosts: str) -> tuple[Path, Path]:
        issued, files = self.ca.issue_cert(*hosts), (self.folder / f"{name}.crt", self.folder / f"{name}.key")
        issued.private_key_pem.write_to_path(files[1])
        issued.cert_chain_pems[0].write_to_path(files[0])
        return files

    def wait_for_api(self) -> None:
        self.processes["kube-apiserver"].wait_until(lambda: self.rest.request("GET", "/readyz").ok)

    def start(self) -> None:
        folder, binaries = self.folder, programs.install(programs.kubernetes(self.version))
        self.ca.cert_pem.write_to_path(folder / "ca.crt")
        self._start_etcd()
        signing_key = self._start_api_server(binaries)
        shared = ["--leader-elect=false", "--secure-port=0", "--kube-api-qps=200", "--kube-api-burst=400", *self._gates]
        self.spawn(
            "kube-controller-manager",
            [
                binaries / "kube-controller-manager",
                f"--kubeconfig={self.kubeconfig('system:kube-controller-manager').path}",
                f"--service-account-private-key-file={signing_key}",
                f"--root-ca-file={folder / 'ca.crt'}",
                f"--flex-volume-plugin-dir={folder / 'volume-plugins'}",
                "--use-service-account-credentials",
                "--controllers=*,-node-lifecycle-controller" if self._hollow else "--controllers=*",
                *shared,
            ],
        )
        scheduler = self.kubeconfig("system:kube-scheduler").path
        self.spawn("kube-scheduler", [binaries / "kube-scheduler", f"--kubeconfig={scheduler}", *shared])
        self.processes["kube-controller-manager"].wait_until(lambda: self.has_service_account("default"))

    def has_service_account(self, namespace: str) -> bool:
        return self.rest.request("GET", f"/api/v1/namespaces/{namespace}/serviceaccounts/default").ok

    def create_namespace(self, name: str, labels: Mapping[str, str] | None = None) -> None:
        self.rest.apply(
            {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}
        ).checked()
        wait_for(lambda: self.has_service_account(name), pause=0.01)

    def _start_etcd(self) -> None:
        peer = f"http://127.0.0.1:{free_port()}"
        flags = {
            "data-dir": self.folder / "etcd",
            "listen-client-urls": self.etcd_url,
            "advertise-client-urls": self.etcd_url,
            "listen-peer-urls": peer,
            "initial-advertise-peer-urls": peer,
            "initial-cluster": f"default={peer}",
        }
        self.spawn("etcd", [programs.install(programs.etcd()) / "etcd", *(f"--{k}={v}" for k, v in flags.items())])

    def _start_api_server(self, binaries: Path) -> Path:
        cert, key = self.issue_certificate("kube-apiserver", self._address, SERVICE_ADDRESS, "kubernetes.default.svc")
        public, private = self.issue_certificate("service-accounts", "service-accounts.invalid")
        tokens = self.folder / "tokens.csv"
        tokens.write_text("".join(f"{t},{u},{u},{_GROUPS.get(u) or 'users'}\n" for u, t in self._tokens.items()))
        flags = {
            "etcd-servers": self.etcd_url,
            "bind-address": self._address,
            "advertise-address": self._address,
            "secure-port": self._port,
            "tls-cert-file": cert,
            "tls-private-key-file": key,
            "token-auth-file": tokens,
            "authorization-mode": "RBAC",
            "service-account-issuer": "https://kubernetes.default.svc",
            "service-account-key-file": public,
            "service-account-signing-key-file": private,
            "service-cluster-ip-range": f"{SERVICE_ADDRESS}/24",
            "allow-privileged": "true",
            "kubelet-preferred-address-types": "InternalIP",
        }
        if self._hollow:
            flags |= {"endpoint-reconciler-type": "none", "disable-admission-plugins": "TaintNodesByCondition"}
        command = [binaries / "kube-apiserver", *(f"--{k}={v}" for k, v in flags.items()), *self._api_flags]
        self.spawn("kube-apiserver", command)
        self.wait_for_api()
        return private
