"""Publishing on a Node in place of an agent."""

from datetime import UTC, datetime, timedelta

from gpufence.api import names
from gpufence.inventory import Container, Finding, Gpu, Health, Inventory


def finding(pod, kind="Overuse"):
    amounts = {"used_bytes": 3 * 2**30, "granted_bytes": 2 * 2**30}
    return Finding(kind=kind, pod_uid=pod["metadata"]["uid"], container="main", gpu_uuid="GPU-a", **amounts)


def publish(rest, node, *findings, idle=(), age=0):
    """`idle` has pairs of a pod and its seconds without activity."""
    now = datetime.now(UTC) - timedelta(seconds=age)
    containers = [
        Container(pod_uid=pod["metadata"]["uid"], name="main", idle_since=now - timedelta(seconds=s)) for pod, s in idle
    ]
    gpus = [Gpu(uuid="GPU-a", health=Health(status="healthy"), containers=containers)]
    text = Inventory(observed_at=now, simulated=True, gpus=gpus, findings=findings).encode()
    rest.patch(node.path, {"metadata": {"annotations": {names.INVENTORY_ANNOTATION: text}}}).checked()


def events(rest, pod):
    metadata = pod["metadata"]
    selector = f"source=gpufence,involvedObject.uid={metadata['uid']}"
    path = f"/api/v1/namespaces/{metadata['namespace']}/events?fieldSelector={selector}"
    return sorted((event["reason"], event["message"]) for event in rest.items(path))
