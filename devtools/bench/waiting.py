"""The line, with the real scheduler: how soon freed quota is used, and how fast a crowd is released."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from statistics import median

from devtools.bench.rig import (
    Row,
    add_node,
    create_all,
    fresh_installation,
    gpu_pod,
    gpu_project,
    on_cluster,
    pod_changes,
    resident_mib,
)
from devtools.local.control_plane import ControlPlane
from devtools.waiting import wait_for
from gpufence.api import names
from gpufence.kube.client import Api
from gpufence.kube.gates import remove_gate
from gpufence.kube.objects import Json
from gpufence.kube.pods import PodReference

HANDOVERS = 50
CROWD = 200
ROUNDS = 5
_OTHER_GATE = "example.com/bench"


def measure() -> Iterator[Row]:
    with fresh_installation(scheduler=True) as installation:
        cluster = installation.cluster
        installation.start_webhooks(1)
        add_node(cluster)
        for name in ("line", "crowd"):
            cluster.create_namespace(name)
            cluster.rest.create(gpu_project(name, [name], gpus=1, whenFull="Wait")).checked()

        _fill_line(cluster, "line", HANDOVERS + 10)
        short = on_cluster(cluster, _handovers)
        yield Row("Freed quota to the next pod bound, median", f"{short:.0f} ms", "≤ 50 ms")
        yield _crowd(cluster)
        _fill_line(cluster, "line", 10_000 + HANDOVERS)
        long, memory = on_cluster(cluster, _handovers), resident_mib(installation.webhooks[0].process.pid)
        result = f"{long:.0f} ms, {long / short:.1f}x the above; {memory:.0f} MiB at peak"
        yield Row("Freed quota to the next pod bound, with 10,000 waiting", result, "≤ 3x, ≤ 200 MiB")


def _status(cluster: ControlPlane, project: str) -> Json:
    return dict(cluster.rest.get(f"{names.PROJECTS_PATH}/{project}").get("status", {}))


def _fill_line(cluster: ControlPlane, project: str, waiting: int) -> None:
    """With one more that holds the quota."""
    wait_for(lambda: "waitingPods" in _status(cluster, project))
    status = _status(cluster, project)
    count = waiting + 1 - status["waitingPods"] - status["used"]["pods"]
    create_all(cluster, (gpu_pod(project) for _ in range(count)))
    wait_for(lambda: _status(cluster, project)["waitingPods"] == waiting)


async def _handovers(api: Api) -> float:
    """From sending the delete until the watch shows the next pod with a node."""
    path, bound = "/api/v1/namespaces/line/pods", {"fieldSelector": "spec.nodeName=node"}
    while not (holders := await api.items(path, bound)):
        await asyncio.sleep(0.1)
    holder, milliseconds = holders[0]["metadata"]["name"], []
    async with pod_changes(api, "line", bound) as events:
        for _ in range(HANDOVERS):
            began = time.perf_counter()
            await api.request("DELETE", f"{path}/{holder}", {"gracePeriodSeconds": 0})
            while (event := await anext(events))["type"] != "ADDED":
                pass
            milliseconds.append((time.perf_counter() - began) * 1000)
            holder = event["object"]["metadata"]["name"]
            # Each from rest, as when pods run for longer than a moment.
            await asyncio.sleep(0.2)
    return median(milliseconds)


def _crowd(cluster: ControlPlane) -> Row:
    rest, project, rounds = cluster.rest, f"{names.PROJECTS_PATH}/crowd", []

    async def raise_the_quota(api: Api) -> None:
        await api.patch(project, {"spec": {"quota": {"gpus": CROWD + 1}}})

    async def patch_each(api: Api) -> None:
        async def client() -> None:
            for pod in pending:
                await remove_gate(api, pod, _OTHER_GATE)

        await asyncio.gather(*(client() for _ in range(16)))

    def seconds_to_ungate(namespace: str, act: Callable[[Api], Awaitable[None]]) -> float:
        async def timed(api: Api) -> float:
            async with pod_changes(api, namespace, {}) as events:
                began, ungated = time.perf_counter(), set[str]()
                acting = asyncio.ensure_future(act(api))
                while len(ungated) < CROWD:
                    pod = (await anext(events))["object"]
                    if not pod["spec"].get("schedulingGates"):
                        ungated.add(pod["metadata"]["uid"])
                await acting
                return time.perf_counter() - began

        seconds = on_cluster(cluster, timed)
        path = f"/api/v1/namespaces/{namespace}/pods"
        wait_for(lambda: not rest.items(f"{path}?fieldSelector=spec.nodeName="), pause=0.2)
        rest.request("DELETE", path, {"gracePeriodSeconds": 0}).checked()
        return seconds

    for _ in range(ROUNDS):
        rest.patch(project, {"spec": {"quota": {"gpus": 1}}}).checked()
        wait_for(lambda: _status(cluster, "crowd").get("used", {}).get("pods") == 0)
        _fill_line(cluster, "crowd", CROWD)
        ours = seconds_to_ungate("crowd", raise_the_quota)
        # In an exempt namespace, where no webhook is called.
        bare = names.DEFAULT_NAMESPACE
        create_all(cluster, (gpu_pod(bare, schedulingGates=[{"name": _OTHER_GATE}]) for _ in range(CROWD)))
        stored = (pod["metadata"] for pod in rest.items(f"/api/v1/namespaces/{bare}/pods"))
        pending = iter([PodReference(bare, each["name"], each["uid"]) for each in stored])
        rounds.append((ours, seconds_to_ungate(bare, patch_each)))
    ours, theirs = (CROWD / median(each) for each in zip(*rounds, strict=True))
    result = f"{median(b / a for a, b in rounds):.2f}x ({ours:.0f} against {theirs:.0f} pods/s)"
    return Row(f"Releasing {CROWD} pods, against bare gate patches", result, "≥ 0.5x")
