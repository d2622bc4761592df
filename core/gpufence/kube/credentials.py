"""Reading a kubeconfig, and running its credential plugin.

The official client does the first. It also runs plugins, but it hides their prompts, and after a failure it only logs
and goes on anonymously.
"""

import asyncio
import json
import os
import re
import ssl
import sys
import tempfile
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import yaml
from kubernetes.aio.client import Configuration
from kubernetes.aio.client.rest import RESTClientObject
from kubernetes.aio.config import ConfigException, kube_config, load_incluster_config
from kubernetes.aio.config.exec_provider import ExecProvider

from gpufence.errors import InputError
from gpufence.kube.errors import ApiError
from gpufence.kube.objects import Json

_OWN_NAMESPACE_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class Plugin:
    """A kubeconfig's `exec` section. It runs at the first request, and again when its credentials have expired."""

    def __init__(self, section: kube_config.ConfigNode, *, folder: Path, cluster: Json) -> None:
        self._provider = ExecProvider(section)
        self._section: Json = section.value
        self._folder = folder
        self._cluster = cluster
        self._lock = asyncio.Lock()
        self._valid_until: datetime | None = None

    def forget(self) -> None:
        self._valid_until = None

    async def refresh(self, configuration: Configuration, tls: ssl.SSLContext) -> None:
        async with self._lock:
            if self._valid_until and datetime.now(UTC) < self._valid_until:
                return
            try:
                status = await self._run()
                if re.fullmatch("[!-~]+", token := (status.get("token") or "").strip()):
                    configuration.api_key["BearerToken"] = f"Bearer {token}"
                else:
                    _load_certificate(tls, f"{status['clientCertificateData']}\n{status['clientKeyData']}")
                self._valid_until = datetime.fromisoformat(status.get("expirationTimestamp") or "9999-01-01T00:00Z")
            except OSError as error:
                raise self._failure(f"{error.strerror}. {self._section.get('installHint', '')}".strip()) from error
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                raise self._failure("it printed no credentials") from error

    async def _run(self) -> Json:
        command, *arguments = self._provider.args
        is_interactive = os.isatty(0) and self._section.get("interactiveMode") != "Never"
        spec: Json = {"interactive": is_interactive}
        if self._section.get("provideClusterInfo"):
            extensions = {each["name"]: each["extension"] for each in self._cluster.get("extensions") or ()}
            spec["cluster"] = self._cluster | {"config": extensions.get("client.authentication.k8s.io/exec")}
        request = {"apiVersion": self._provider.api_version, "kind": "ExecCredential", "spec": spec}
        process = await asyncio.create_subprocess_exec(
            self._folder / command if os.sep in command else command,
            *arguments,
            env=self._provider.env | {"KUBERNETES_EXEC_INFO": json.dumps(request, default=str)},
            stdin=sys.stdin if is_interactive else asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
        )
        printed, _ = await process.communicate()
        if process.returncode:
            raise self._failure(f"it exited with {process.returncode}")
        return dict(json.loads(printed)["status"])

    def _failure(self, why: str) -> ApiError:
        return ApiError(0, f"the kubeconfig's credential plugin {self._provider.args[0]} failed: {why}")


def _load_certificate(tls: ssl.SSLContext, pem: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        (pair := Path(folder, "client.pem")).write_text(pem)
        tls.load_cert_chain(pair)


class _Loader(kube_config.KubeConfigLoader):  # type: ignore[misc]
    plugin: Plugin | None = None

    def impersonation(self) -> list[tuple[str, str]]:
        user = self._user.value if self._user else {}
        headers = [("Impersonate-User", user.get("as")), ("Impersonate-Uid", user.get("as-uid"))]
        headers += (("Impersonate-Group", group) for group in user.get("as-groups") or ())
        return [(name, str(value)) for name, value in headers if value]

    async def load_from_exec_plugin(self) -> bool:
        self.plugin = Plugin(
            self._user["exec"], folder=Path(self._user.path).absolute().parent, cluster=self._cluster.value
        )
        return True


class Access(NamedTuple):
    """All that is needed to reach the API server."""

    configuration: Configuration
    tls: ssl.SSLContext
    namespace: str
    plugin: Plugin | None
    headers: list[tuple[str, str]]

    async def authorization(self) -> str | None:
        if self.plugin:
            await self.plugin.refresh(self.configuration, self.tls)
        header: str | None = await self.configuration.get_api_key_with_prefix("BearerToken")
        return header


async def load_access(kubeconfig: Path | None, context: str | None) -> Access:
    """As kubectl does: the flag, then KUBECONFIG, then the pod's service account, then ~/.kube/config."""
    configuration, plugin, headers = Configuration(), None, []
    files = str(kubeconfig or os.environ.get("KUBECONFIG") or "")
    if files and not any(Path(file).exists() for file in files.split(os.pathsep)):
        raise InputError(f"the kubeconfig {files} does not exist")
    try:
        if not files and not context and "KUBERNETES_SERVICE_HOST" in os.environ:
            load_incluster_config(client_configuration=configuration)
            namespace = _OWN_NAMESPACE_FILE.read_text().strip()
        else:
            loader = _Loader(
                kube_config.KubeConfigMerger(files or "~/.kube/config").config, context, config_base_path=None
            )
            if loader.provider not in (None, "gcp", "oidc"):
                raise ConfigException(f"the auth-provider {loader.provider} is not supported: use a credential plugin")
            await loader.load_and_set(configuration)
            headers = loader.impersonation()
            namespace, plugin = loader.current_context["context"].get("namespace") or "default", loader.plugin
        return Access(configuration, RESTClientObject(configuration).ssl_context, namespace, plugin, headers)
    except (ConfigException, OSError, yaml.YAMLError, TypeError, AttributeError) as error:
        raise InputError(f"cannot use the kubeconfig {files or '~/.kube/config'}: {error}") from error
