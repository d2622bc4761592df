"""What the benchmarks share."""

import asyncio
import tempfile
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import aclosing, asynccontextmanager, contextmanager
from pathlib import Path
from typing import NamedTuple, TypeVar

import uvloop

from devtools.local.control_plane import ControlPlane
from devtools.local.installation import Installation
from devtools.local.rest import collection_of
from gpufence.api import names
from gpufence.kube.client import Api, connect
from gpufence.kube.informer import version_of
from gpufence.kube.objects import Json


class Row(NamedTuple):
    measure: str
    result: str
    target: str = ""


@contextmanager
def fresh_installation(
    api_flags: Sequence[str] = (), values: Json | None = None, *, scheduler: bool = False, dra: bool = False
) -> Iterator[Installation]:
    """With the chart applied and nothing of gpufence running. A scheduler mostly competes for the cores."""
    with tempfile.TemporaryDirectory() as folder, ControlPlane(Path(folder), api_flags=api_flags, dra=dra) as cluster:
        if not scheduler:
            cluster.processes["kube-scheduler"].kill()
        installation = Installation(cluster)
        installation.apply_chart(values)
        yield installation


def gpu_pod(namespace: str, *, labels: dict[str, str] | None = None, gpus: int = 1, **spec: object) -> Json:
    container = {"name": "main", "image": "app", "resources": {"limits": {"nvidia.com/gpu": str(gpus)}}}
    annotations = {names.MEMORY_ANNOTATION: "2Gi", names.THREADS_ANNOTATION: "25"}
    metadata = {"generateName": "pod-", "namespace": namespace, "labels": labels, "annotations": annotations}
    if not gpus:
        del metadata["annotations"]
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"containers": [container], **spec}}


def minimal_pod(namespace: str) -> Json:
    """It states nothing but its GPU, so it gets its project's default, and a warning that says so."""
    pod = gpu_pod(namespace)
    del pod["metadata"]["annotations"]
    return pod


def gpu_project(name: str, namespaces: Sequence[str], *, gpus: int = 1_000_000, **more: object) -> Json:
    spec = {"namespaces": namespaces, "quota": {"gpus": gpus}, "perContainer": {"memory": "16Gi"}, **more}
    return {"apiVersion": names.API_VERSION, "kind": "GPUProject", "metadata": {"name": name}, "spec": spec}


def create_all(cluster: ControlPlane, bodies: Iterable[Json], *, clients: int = 32) -> list[float]:
    """The seconds that each create took."""
    pending, seconds = iter(bodies), []

    async def client(api: Api) -> None:
        for body in pending:
            began = time.perf_counter()
            await api.request("POST", collection_of(body), body)
            seconds.append(time.perf_counter() - began)

    async def run() -> None:
        async with connect(kubeconfig=cluster.admin.path) as api:
            await asyncio.gather(*(api.get("/version") for _ in range(clients)))
            await asyncio.gather(*(client(api) for _ in range(clients)))

    uvloop.run(run())
    return seconds


def resident_mib(pid: int, *, peak: bool = True) -> float:
    fields = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(fields["VmHWM" if peak else "VmRSS"].split()[0]) / 1024


def cpu_seconds(pid: int) -> float:
    return sum(int(task.read_text().split()[0]) for task in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9


Result = TypeVar("Result")


def on_cluster(cluster: ControlPlane, work: Callable[[Api], Awaitable[Result]]) -> Result:
    async def connected() -> Result:
        async with connect(kubeconfig=cluster.admin.path) as api:
            return await work(api)

    return uvloop.run(connected())


def add_node(cluster: ControlPlane, name: str = "node", *, gpus: int = 1000) -> None:
    capacity = {"cpu": "64", "memory": "512Gi", "pods": "1000", "nvidia.com/gpu": str(gpus)}
    status = {"capacity": capacity, "allocatable": capacity, "conditions": [{"type": "Ready", "status": "True"}]}
    cluster.rest.create(
        {
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {"name": name, "labels": {"kubernetes.io/hostname": name}},
            "status": status,
        }
    ).checked()


@asynccontextmanager
async def pod_changes(api: Api, namespace: str, params: dict[str, str]) -> AsyncIterator[AsyncIterator[Json]]:
    path = f"/api/v1/namespaces/{namespace}/pods"
    version = version_of(await api.get(path, {"limit": "1"}))

    async def resumed(since: int) -> AsyncGenerator[Json, None]:
        # The API server ends a watch that falls behind.
        while True:
            async with aclosing(api.watch(path, params, since=since)) as events:
                async for event in events:
                    since = version_of(event["object"])
                    if event["type"] != "BOOKMARK":
                        yield event

    async with aclosing(resumed(version)) as changes:
        yield changes
