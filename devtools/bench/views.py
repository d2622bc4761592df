"""The commands, on a large cluster."""

import time
from collections.abc import Iterator
from datetime import UTC, datetime
from statistics import median

from devtools.bench.rig import Row, create_all, fresh_installation, gpu_pod, gpu_project
from devtools.local.control_plane import ControlPlane
from devtools.local.kubeconfig import output_of
from gpufence.api import names
from gpufence.inventory import Container, Gpu, Health, Inventory, Memory
from gpufence.kube.objects import Json

NODES, PODS_PER_NODE, GPUS_PER_NODE, ROUNDS = 500, 10, 8, 5


def measure() -> Iterator[Row]:
    with fresh_installation() as installation:
        cluster = installation.cluster
        yield Row("`gpufence --help`", f"{_seconds(cluster, '--help'):.2f} s", "< 0.4 s")
        # It would delete pods whose nodes do not exist yet.
        cluster.processes["kube-controller-manager"].kill()
        cluster.rest.create(gpu_project("team", ["default"])).checked()
        create_all(cluster, (gpu_pod("default", nodeName=f"node-{n % NODES}") for n in range(NODES * PODS_PER_NODE)))
        uids: dict[str, list[str]] = {}
        for pod in cluster.rest.items("/api/v1/pods"):
            uids.setdefault(pod["spec"]["nodeName"], []).append(pod["metadata"]["uid"])
        create_all(cluster, (_node(name, own) for name, own in uids.items()))
        installation.start_webhooks(1)
        times = (
            f"`{view}` {_seconds(cluster, *view.split()):.1f} s"
            for view in ("gpus", "pods -A", "projects", "available")
        )
        yield Row(f"Views over {NODES} nodes and {NODES * PODS_PER_NODE:,} GPU pods", ", ".join(times), "< 5 s")


def _seconds(cluster: ControlPlane, *arguments: str) -> float:
    def once() -> float:
        began = time.perf_counter()
        output_of(cluster.admin.gpufence(*arguments))
        return time.perf_counter() - began

    return median(once() for _ in range(ROUNDS))


def _node(name: str, pod_uids: list[str]) -> Json:
    now, gib = datetime.now(UTC), 2**30
    gpus = tuple(
        Gpu(
            uuid=f"GPU-{index:08}-0000-0000-0000-{name:0>12}",
            index=index,
            model="NVIDIA H100 80GB HBM3 (simulated)",
            memory=Memory(total_bytes=80 * gib, used_bytes=gib, free_bytes=79 * gib, available_bytes=76 * gib),
            health=Health(status="healthy", temperature_celsius=41, utilization_percent=3, power_watts=71.5),
            containers=tuple(
                Container(pod_uid=uid, name="main", granted_bytes=2 * gib, used_bytes=gib, since=now)
                for uid in pod_uids[index::GPUS_PER_NODE]
            ),
        )
        for index in range(GPUS_PER_NODE)
    )
    inventory = Inventory(observed_at=now, simulated=True, sharing="mps", share_bytes=20 * gib, gpus=gpus)
    status = {"allocatable": {"nvidia.com/gpu": "32"}, "conditions": [{"type": "Ready", "status": "True"}]}
    metadata = {"name": name, "annotations": {names.INVENTORY_ANNOTATION: inventory.encode()}}
    return {"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": status}
