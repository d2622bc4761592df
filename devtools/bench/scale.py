"""Starting the webhook on a full cluster, at two sizes."""

import time
from collections.abc import Iterator
from statistics import median

from devtools.bench.rig import Row, create_all, fresh_installation, gpu_pod, gpu_project, resident_mib
from devtools.local.installation import Installation
from devtools.waiting import wait_for
from gpufence.api import names
from gpufence.kube.objects import Json

ROUNDS = 5
_LEASE = f"/apis/coordination.k8s.io/v1/namespaces/{names.DEFAULT_NAMESPACE}/leases/{names.LEASE_NAME}"


def measure() -> Iterator[Row]:
    for projects, target in ((50, ""), (500, "≤ 10 s, ≤ 150 MiB")):
        with fresh_installation() as installation:
            _fill(installation, projects)
            starts = [_start(installation, projects) for _ in range(ROUNDS)]
            ready, counted, memory = map(median, zip(*starts, strict=True))
            size = f"{projects * 20:,} GPU pods, {projects} projects and {projects * 2:,} namespaces"
            result = f"{ready:.1f} s; every ledger counted afresh at {counted:.1f} s; {memory:.0f} MiB at peak"
            yield Row(f"Ready with {size}", result, target)
            yield _latency(installation, "does not grow" if target else "")


def _latency(installation: Installation, target: str) -> Row:
    """Beside pods that no webhook sees, since the API server itself slows as it fills."""
    installation.start_webhooks(1)
    spaces = ["space-0", names.DEFAULT_NAMESPACE] * 300
    seconds = create_all(installation.cluster, map(gpu_pod, spaces), clients=1)[200:]
    ours, plain = median(seconds[::2]), median(seconds[1::2])
    return Row("… serial p50 there", f"{ours * 1000:.1f} ms, {ours / plain:.1f}x a pod without admission", target)


def _fill(installation: Installation, projects: int) -> None:
    cluster, spaces = installation.cluster, [f"space-{number}" for number in range(projects * 2)]
    create_all(cluster, ({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}} for name in spaces))
    wait_for(
        lambda: len(cluster.rest.items("/api/v1/serviceaccounts?fieldSelector=metadata.name=default")) > len(spaces),
        pause=1,
    )
    create_all(cluster, (gpu_project(f"team-{n}", spaces[2 * n : 2 * n + 2]) for n in range(projects)))
    config = {"apiVersion": names.API_VERSION, "kind": "MPSConfig", "spec": {"defaults": {"memory": "1Gi"}}}
    create_all(cluster, (config | {"metadata": {"name": "default", "namespace": name}} for name in spaces))
    create_all(cluster, (gpu_pod(name) for name in spaces for _ in range(10)))


def _start(installation: Installation, projects: int) -> tuple[float, float, float]:
    """As after a new install: without the Lease, no stored ledger is trusted."""
    rest = installation.cluster.rest
    rest.delete(_LEASE).checked()
    began = time.perf_counter()
    webhook = installation.start_server("webhook")
    webhook.wait_until_ready()
    ready, lease_uid = time.perf_counter() - began, rest.get(_LEASE)["metadata"]["uid"]

    def counted(bodies: list[Json]) -> bool:
        return all(lease_uid in body.get("status", {}).get("ledger", "") for body in bodies)

    # Reading one is cheap. Reading them all would slow what is being timed.
    last = max(f"team-{number}" for number in range(projects))
    wait_for(lambda: counted([rest.get(f"{names.PROJECTS_PATH}/{last}")]), pause=0.2)
    wait_for(lambda: counted(rest.items(names.PROJECTS_PATH)), pause=0.5)
    done = time.perf_counter() - began
    wait_for(lambda: all("status" in body for body in rest.items(names.CONFIGS_PATH)), pause=1)
    memory = resident_mib(webhook.process.pid)
    webhook.process.kill()
    return ready, done, memory
