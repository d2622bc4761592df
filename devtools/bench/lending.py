"""Taking a loan back, on a real API server."""

import asyncio
import time
from collections.abc import Iterator
from statistics import median

from devtools.bench.rig import Row, add_node, fresh_installation, gpu_pod, gpu_project, on_cluster, pod_changes
from gpufence.api import names
from gpufence.kube.client import Api
from gpufence.kube.objects import gates_of

ROUNDS = 30
_LENDING = {"pool": "bench", "minRuntime": "0s"}


def measure() -> Iterator[Row]:
    with fresh_installation(scheduler=True) as installation:
        cluster = installation.cluster
        installation.start_webhooks(1)
        add_node(cluster)
        for name, gpus in (("lender", 2), ("borrower", 1)):
            cluster.create_namespace(name)
            cluster.rest.create(gpu_project(name, [name], gpus=gpus, whenFull="Wait", lending=_LENDING)).checked()
        seconds = on_cluster(cluster, _reclaims)
    result = f"{median(seconds):.2f} s, at worst {max(seconds):.2f} s"
    yield Row("A lender's pod, from its arrival to its release", result, "≤ 1 s")


async def _reclaims(api: Api) -> list[float]:
    """The borrower's pod has no grace period, so its own shutdown takes no time."""
    own, loan = (gpu_pod(name, gpus=2, terminationGracePeriodSeconds=0) for name in ("lender", "borrower"))
    loan["metadata"]["annotations"][names.PREEMPTIBLE_ANNOTATION] = "true"
    seconds = []
    for _ in range(ROUNDS):
        await api.request("POST", "/api/v1/namespaces/borrower/pods", loan)
        while not await api.items("/api/v1/namespaces/borrower/pods", {"fieldSelector": "spec.nodeName=node"}):
            await asyncio.sleep(0.1)
        async with pod_changes(api, "lender", {}) as events:
            began = time.perf_counter()
            await api.request("POST", "/api/v1/namespaces/lender/pods", own)
            while gates_of((await anext(events))["object"]):
                pass
            seconds.append(time.perf_counter() - began)
        await api.request("DELETE", "/api/v1/namespaces/lender/pods")
    return seconds
