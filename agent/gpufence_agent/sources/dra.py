"""From this node's claims to allocations.

A claim names its device, and the ResourceSlice has that device's UUID. The kubelet's socket would add nothing: a pod
runs only once its claims are prepared, and it does not give their amounts.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from gpufence.api import names
from gpufence.kube.client import Api
from gpufence.kube.errors import ApiError
from gpufence.kube.informer import Informer
from gpufence.kube.objects import Json
from gpufence.quantities import MIB, capacity_mib
from gpufence_agent.allocation import Allocation, Allocations, ContainerKey
from gpufence_agent.sources.kubelet.pods import LocalContainer, LocalPod

_MAX_READS_PER_SAMPLE = 100


class Device(NamedTuple):
    """One GPU or MIG device in a ResourceSlice."""

    pool: str
    name: str
    uuid: str
    is_shareable: bool
    memory_mib: int


class Result(NamedTuple):
    """One device that a claim has been given."""

    claim_uid: str
    request: str
    pool: str
    device: str
    memory_mib: int
    """0 for all of it."""


class Claims:
    """This node's ResourceSlices, and the claims of its pods. An allocation never changes while a pod uses it."""

    def __init__(self, api: Api, node_name: str) -> None:
        self._api = api
        self._results: dict[tuple[str, str], tuple[Result, ...]] = {}
        self.slices = Informer(
            api,
            f"{names.DRA_PATH}/resourceslices",
            convert=_devices_in,
            params={"fieldSelector": f"spec.nodeName={node_name},spec.driver={names.DRA_DRIVER}"},
            optional=True,
        )

    async def allocations(self, pods: Sequence[LocalPod]) -> Allocations:
        devices = [device for each in self.slices.records.values() for device in each]
        wanted = {(pod.uid, claim): pod for pod in pods for each in pod.containers for claim, _ in each.claims}
        self._results = {key: results for key, results in self._results.items() if key in wanted}
        # A pod can name any number of claims that do not exist, but then none of its containers runs.
        started = {pod.uid for pod in pods if any(each.is_running for each in pod.containers)}
        unread = sorted(wanted.keys() - self._results.keys(), key=lambda key: key[0] not in started)
        for uid, claim in unread[:_MAX_READS_PER_SAMPLE] if devices else ():
            # One that cannot be read now is asked for again at the next sample.
            with suppress(ApiError):
                body = await self._api.get(
                    f"{names.DRA_PATH}/namespaces/{wanted[uid, claim].namespace}/resourceclaims/{claim}"
                )
                if allocation := body.get("status", {}).get("allocation"):
                    self._results[uid, claim] = _results_in(body["metadata"]["uid"], allocation)
        return allocations_from(pods, self._results, devices)


def allocations_from(
    pods: Iterable[LocalPod], results: Mapping[tuple[str, str], Sequence[Result]], devices: Sequence[Device]
) -> Allocations:
    by_name = {(device.pool, device.name): device for device in devices}
    users: defaultdict[Result, list[tuple[LocalPod, LocalContainer]]] = defaultdict(list)
    for pod in pods:
        for container in pod.containers:
            for claim, request in container.claims:
                for result in results.get((pod.uid, claim), ()):
                    if request in ("", result.request.partition("/")[0]):
                        users[result].append((pod, container))
    held = []
    for result, containers in users.items():
        if (device := by_name.get((result.pool, result.device))) is None:
            continue
        # An init container only borrows the claim of those that come after it.
        lasting = [(pod, each) for pod, each in containers if not each.is_init] or containers
        share_mib = result.memory_mib if result.memory_mib < device.memory_mib else 0
        share_id = f"{result.claim_uid}/{result.request}"
        for pod, container in lasting:
            key = ContainerKey(pod.namespace, pod.name, container.name)
            held.append(Allocation(key, device.uuid, 1, share_mib * MIB, share_id, sharers=len(lasting)))
    return Allocations(tuple(held), {}, {device.uuid: device.is_shareable for device in devices})


def with_claimed_caps(pods: Iterable[LocalPod], held: Iterable[Allocation]) -> list[LocalPod]:
    """Return the pods with each container that has a claimed GPU as a GPU container, capped at its shares."""
    shares: defaultdict[ContainerKey, defaultdict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for each in held:
        shares[each.container][each.device_uuid].append(each.claimed_bytes or 0)

    def updated(pod: LocalPod, container: LocalContainer) -> LocalContainer:
        if not (own := shares.get(ContainerKey(pod.namespace, pod.name, container.name))):
            return container
        cap = max(map(sum, own.values())) if all(map(all, own.values())) else 0
        return container._replace(asks_for_gpu=True, cap_bytes=cap, has_other_devices=False, has_claimed_gpus=True)

    return [pod._replace(containers=tuple(updated(pod, each) for each in pod.containers)) for pod in pods]


def _devices_in(resource_slice: Json) -> tuple[Device, ...]:
    devices = []
    for device in resource_slice["spec"].get("devices") or ():
        attributes = {name: value.get("string") for name, value in device.get("attributes", {}).items()}
        # NVML does not see a GPU that is bound to VFIO.
        if attributes.get("type") in ("gpu", "mig") and attributes.get("uuid"):
            memory_mib = capacity_mib(device.get("capacity", {}).get("memory", {}).get("value", "0"))
            pool, is_shareable = resource_slice["spec"]["pool"]["name"], bool(device.get("allowMultipleAllocations"))
            devices.append(Device(pool, device["name"], attributes["uuid"], is_shareable, memory_mib))
    return tuple(devices)


def _results_in(claim_uid: str, allocation: Json) -> tuple[Result, ...]:
    return tuple(
        Result(claim_uid, each["request"], each["pool"], each["device"], _consumed_mib(each))
        for each in allocation.get("devices", {}).get("results", ())
        if each["driver"] == names.DRA_DRIVER and not each.get("adminAccess")
    )


def _consumed_mib(result: Json) -> int:
    consumed = result.get("consumedCapacity") or {}
    return capacity_mib(consumed.get("memory") or consumed.get(f"{names.DRA_DRIVER}/memory") or "0")
