"""How full the stock scheduler packs GPUs under `allocation: DRA`, and how long a pod takes to be bound."""

import itertools
import random
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import fmean, median

from devtools.bench.rig import (
    Row,
    add_node,
    create_all,
    fresh_installation,
    gpu_pod,
    gpu_project,
    on_cluster,
    pod_changes,
)
from devtools.local.control_plane import ControlPlane
from devtools.local.dra import device_classes, resource_slices
from devtools.local.nodes import gpu
from devtools.waiting import wait_for
from gpufence.api import names
from gpufence.kube.client import Api
from gpufence.kube.conditions import find_condition
from gpufence.kube.objects import Json
from gpufence.quantities import parse_memory_mib

NODES, GPUS_PER_NODE, GPU_GIB, PODS = 4, 4, 80, 200
SIZES_GIB = (2, 2, 4, 4, 8, 8, 16, 16, 24, 30, 40, 60)
CHURN_ROUNDS, TIMED = 10, 30
_REPLICAS = (1, 2, 3, 4, 5, 8, 10, 16, 20, 40)
_CAPACITY_GIB = NODES * GPUS_PER_NODE * GPU_GIB
_PODS = "/api/v1/namespaces/dra/pods"


def measure() -> Iterator[Row]:
    with fresh_installation(scheduler=True, dra=True) as installation:
        cluster, chance = installation.cluster, random.Random(0)
        _add_gpus(cluster)
        installation.start_webhooks(1)
        for name, allocation in (("dra", "DRA"), ("plugin", "DevicePlugin")):
            cluster.create_namespace(name)
            cluster.rest.create(gpu_project(name, [name], allocation=allocation, perContainer={})).checked()

        ours, theirs = on_cluster(cluster, _times_to_bind)
        result = f"{ours / theirs:.1f}x a device-plugin pod ({ours:.0f} against {theirs:.0f} ms)"
        yield Row("Create to bound under `allocation: DRA`, median", result)

        sizes = chance.choices(SIZES_GIB, k=PODS)
        fill = sum(_fill_after_adding(cluster, sizes).values()) / _CAPACITY_GIB
        result = f"{fill:.1%}; the best layout of equal shares, computed: {_best_equal_shares(sizes):.0%}"
        yield Row(f"Fill of {NODES * GPUS_PER_NODE} GPUs by {PODS} pods of 2 to 60Gi", result, "≥ 95%")
        rounds = [_churn(cluster, chance) for _ in range(CHURN_ROUNDS)]
        fill = fmean(sum(min(gib, GPU_GIB) for gib in each.values()) for each in rounds) / _CAPACITY_GIB
        over = sum(gib > GPU_GIB for each in rounds for gib in each.values())
        readings = len(rounds) * NODES * GPUS_PER_NODE
        yield Row("… under churn", f"{fill:.1%} on average; a GPU was overcommitted in {over} of {readings} readings")


def _add_gpus(cluster: ControlPlane) -> None:
    add_node(cluster, "plugin")
    for body in device_classes():
        cluster.rest.create(body).checked()
    for node in (f"dra-{number}" for number in range(NODES)):
        add_node(cluster, node, gpus=0)
        gpus = [gpu(f"{GPU_GIB}Gi", uuid=f"GPU-{node}-{index}") for index in range(GPUS_PER_NODE)]
        for body in resource_slices(node, gpus):
            cluster.rest.create(body).checked()


async def _times_to_bind(api: Api) -> tuple[float, float]:
    milliseconds: dict[str, list[float]] = {"dra": [], "plugin": []}
    for namespace in list(milliseconds) * TIMED:
        path = f"/api/v1/namespaces/{namespace}/pods"
        async with pod_changes(api, namespace, {"fieldSelector": "spec.nodeName!="}) as events:
            began = time.perf_counter()
            await api.request("POST", path, gpu_pod(namespace))
            await anext(events)
            milliseconds[namespace].append((time.perf_counter() - began) * 1000)
    await api.request("DELETE", _PODS, {"gracePeriodSeconds": 0})
    return median(milliseconds["dra"]), median(milliseconds["plugin"])


def _pod(gib: int) -> Json:
    pod = gpu_pod("dra")
    pod["metadata"]["annotations"] = {names.MEMORY_ANNOTATION: f"{gib}Gi"}
    return pod


def _claimed_gib(cluster: ControlPlane) -> Counter[tuple[str, str]]:
    """By GPU, as the scheduler has allocated it."""
    claimed: Counter[tuple[str, str]] = Counter()
    for claim in cluster.rest.items(f"{names.DRA_PATH}/resourceclaims"):
        for result in claim["status"].get("allocation", {}).get("devices", {}).get("results", ()):
            claimed[result["pool"], result["device"]] += parse_memory_mib(result["consumedCapacity"]["memory"]) // 1024
    return claimed


def _gib_of(pod: Json) -> int:
    return parse_memory_mib(pod["metadata"]["annotations"][names.MEMORY_ANNOTATION]) // 1024


def _at_rest(cluster: ControlPlane) -> Counter[tuple[str, str]]:
    """Wait until the scheduler has tried every pod, and has placed all that fit."""

    def is_at_rest() -> bool:
        pods, claimed = cluster.rest.items(_PODS), _claimed_gib(cluster)
        pending = [pod for pod in pods if not pod["spec"].get("nodeName")]
        if sum(map(_gib_of, pods)) - sum(map(_gib_of, pending)) != claimed.total():
            return False
        most_free = GPU_GIB - (min(claimed.values()) if len(claimed) == NODES * GPUS_PER_NODE else 0)
        return all(find_condition(pod, "PodScheduled") and _gib_of(pod) > most_free for pod in pending)

    wait_for(is_at_rest, "the scheduler to finish", seconds=180, pause=0.5)
    return _claimed_gib(cluster)


def _fill_after_adding(cluster: ControlPlane, sizes: Sequence[int]) -> Counter[tuple[str, str]]:
    _at_rest(cluster)
    create_all(cluster, map(_pod, sizes), clients=1)
    return _at_rest(cluster)


def _churn(cluster: ControlPlane, chance: random.Random) -> Counter[tuple[str, str]]:
    """A fifth of the running pods end, and as many new ones join those that are Pending."""
    bound = cluster.rest.items(f"{_PODS}?fieldSelector=spec.nodeName!=")
    ending = chance.sample(bound, len(bound) // 5)
    for pod in ending:
        cluster.rest.request("DELETE", f"{_PODS}/{pod['metadata']['name']}", {"gracePeriodSeconds": 0}).checked()
    return _fill_after_adding(cluster, chance.choices(SIZES_GIB, k=len(ending)))


def _best_equal_shares(sizes: Sequence[int]) -> float:
    """Over every choice of shares per GPU for each node. Each pod in turn takes the smallest free share that fits."""

    def fill(layout: Sequence[int]) -> int:
        free, placed = sorted(GPU_GIB / each for each in layout for _ in range(each * GPUS_PER_NODE)), 0
        for size in sizes:
            if (share := next((each for each in free if each >= size), None)) is not None:
                free.remove(share)
                placed += size
        return placed

    return max(map(fill, itertools.combinations_with_replacement(_REPLICAS, NODES))) / _CAPACITY_GIB
