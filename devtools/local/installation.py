"""The chart on a control plane without kubelets.

Everything that the chart renders is applied, with only the webhooks' address and CA rewritten. Its workloads run as
local processes instead, with their own arguments, environment and ServiceAccount.
"""

import base64
from dataclasses import dataclass
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from devtools.local import chart
from devtools.local.control_plane import ControlPlane
from devtools.local.kubeconfig import Kubeconfig
from devtools.local.processes import Process, fetch, free_port
from devtools.paths import GPUFENCE
from devtools.waiting import wait_for
from gpufence.api import names
from gpufence.kube.objects import Json

NAMESPACE = names.DEFAULT_NAMESPACE
_WORKLOADS = ("Deployment", "DaemonSet", "Job")


@dataclass(frozen=True, kw_only=True)
class Service:
    """One of gpufence's own processes."""

    process: Process
    port: int
    metrics_port: int

    def is_ready(self) -> bool:
        return bool(fetch(f"http://127.0.0.1:{self.metrics_port}/readyz"))

    def wait_until_ready(self) -> None:
        self.process.wait_until(self.is_ready)

    def restart(self) -> None:
        self.process.kill()
        self.process.start()
        self.wait_until_ready()

    def metric(self, name: str, **labels: str) -> float:
        """The sum over the series that have these labels."""
        families = text_string_to_metric_families(fetch(f"http://127.0.0.1:{self.metrics_port}/metrics") or "")
        samples = (sample for family in families for sample in family.samples)
        return float(sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items()))


class Installation:
    def __init__(self, cluster: ControlPlane, *, env: dict[str, str] | None = None) -> None:
        """`env` overrides the chart's variables in every process."""
        self.cluster = cluster
        self._env = env or {}
        self.objects: list[Json] = []
        self.webhooks: list[Service] = []
        self.certificate = cluster.issue_certificate("gpufence", "127.0.0.1")

    def install(self, values: Json | None = None, *, replicas: int = 1) -> None:
        """Also an upgrade: the webhook's processes are replaced."""
        self.apply_chart(values)
        self.start_webhooks(replicas)

    def apply_chart(self, values: Json | None = None) -> None:
        """All but the webhook configurations, which wait for their processes."""
        rest = self.cluster.rest
        self.objects = chart.render(values, "--no-hooks")
        self.cluster.create_namespace(NAMESPACE)
        for body in self.objects:
            if body["kind"] not in _WORKLOADS and "webhooks" not in body:
                rest.apply(body).checked()
        wait_for(lambda: all(rest.request("GET", path).ok for path in (names.PROJECTS_PATH, names.CONFIGS_PATH)))

    def start_webhooks(self, replicas: int) -> None:
        for webhook in self.webhooks:
            webhook.process.kill()
        # A killed holder's Lease would otherwise have to expire first.
        lease = f"/apis/coordination.k8s.io/v1/namespaces/{NAMESPACE}/leases/gpufence-accountant"
        self.cluster.rest.patch(lease, {"spec": {"holderIdentity": ""}})
        self.webhooks = [self.start_server("webhook", number) for number in range(replicas)]
        # Before the balancer, which would lead all of the API server's connections to the first that it finds ready.
        for webhook in self.webhooks:
            webhook.wait_until_ready()
        port = self.webhooks[0].port
        if replicas > 1:
            port, backends = free_port(), (f"{each.port}:{each.metrics_port}" for each in self.webhooks)
            self.cluster.spawn_helper("local.balancer", port, *backends)
        for configuration in self.webhook_configurations(port):
            self.cluster.rest.apply(configuration).checked()
        self._wait_until_called()

    def webhook_configurations(self, port: int) -> list[Json]:
        ca = base64.b64encode(self.cluster.ca.cert_pem.bytes()).decode()

        def local(webhook: Json) -> Json:
            url = f"https://127.0.0.1:{port}{webhook['clientConfig']['service'].get('path', '')}"
            return webhook | {"clientConfig": {"url": url, "caBundle": ca}}

        return [body | {"webhooks": list(map(local, body["webhooks"]))} for body in self.objects if "webhooks" in body]

    def start_server(self, component: str, number: int = 0) -> Service:
        port, (cert, key) = free_port(), self.certificate
        flags = [f"--port={port}", f"--tls-cert={cert}", f"--tls-key={key}"]
        workload = chart.find(self.objects, "Deployment", f"gpufence-{component}")
        return self._start(f"{component}-{number}", workload, self.account(component), flags, port=port)

    def start_agent(self, node: str, *flags: str, env: dict[str, str] | None = None) -> Service:
        workload = chart.find(self.objects, "DaemonSet", "gpufence-agent")
        own = [f"--node-name={node}", f"--kubelet-socket={self.kubelet_socket(node)}", *flags]
        return self._start(f"agent-{node}", workload, self.account("agent", node=node), own, env=env)

    def kubelet_socket(self, node: str) -> Path:
        return self.cluster.folder / f"{node}.sock"

    def account(self, component: str, *, node: str | None = None) -> Kubeconfig:
        """With a node, the token is that of a pod there, and so carries the node's name."""
        rest, name = self.cluster.rest, f"gpufence-{component}"
        spec: Json = {"expirationSeconds": 7 * 86400}
        if node is not None:
            containers = [{"name": component, "image": "gpufence"}]
            pod = {"nodeName": node, "serviceAccountName": name, "containers": containers}
            metadata: Json = {"name": f"{name}-{node}", "namespace": NAMESPACE}
            metadata["labels"] = {"app.kubernetes.io/name": "gpufence", "app.kubernetes.io/component": component}
            rest.apply({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod}).checked()
            spec["boundObjectRef"] = {"apiVersion": "v1", "kind": "Pod", "name": metadata["name"]}
        path = f"/api/v1/namespaces/{NAMESPACE}/serviceaccounts/{name}/token"
        token = rest.request("POST", path, {"spec": spec}).checked()["status"]["token"]
        return self.cluster.kubeconfig(f"{name}-{node or 'any'}", token=token)

    def _start(
        self,
        name: str,
        workload: Json,
        account: Kubeconfig,
        flags: list[str],
        *,
        port: int = 0,
        env: dict[str, str] | None = None,
    ) -> Service:
        container, metrics_port = workload["spec"]["template"]["spec"]["containers"][0], free_port()
        variables = {entry["name"]: entry["value"].replace("$$", "$") for entry in container["env"] if "value" in entry}
        # Of a flag that is given twice, the last counts.
        command = [GPUFENCE, *container["args"], "--host=127.0.0.1", f"--metrics-port={metrics_port}", *flags]
        process = self.cluster.spawn(
            name, command, variables | self._env | {"KUBECONFIG": str(account.path)} | (env or {})
        )
        return Service(process=process, port=port, metrics_port=metrics_port)

    def _wait_until_called(self) -> None:
        """The API server takes a moment to notice new webhook configurations."""
        metadata = {"name": "probe", "namespace": "default", "annotations": {names.MEMORY_ANNOTATION: "1Gi"}}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata}
        pod["spec"] = {"containers": [{"name": "main", "image": "probe"}]}

        def both_answer() -> bool:
            self.cluster.rest.create(pod, dry_run=True)
            count = "gpufence_admission_duration_seconds_count"
            return all(
                any(each.metric(count, phase=phase) for each in self.webhooks) for phase in ("mutate", "validate")
            )

        wait_for(both_answer, "the API server to call the webhook")
