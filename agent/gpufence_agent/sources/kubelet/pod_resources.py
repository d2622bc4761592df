"""Asking the kubelet's pod-resources API."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import grpc

from gpufence.settings import Settings
from gpufence_agent.allocation import ContainerKey
from gpufence_agent.sources.kubelet import pod_resources_pb2 as messages
from gpufence_agent.sources.kubelet.device_plugin import DeviceIds

SERVICE = "v1.PodResourcesLister"
_CALL_SECONDS = 3
_MAX_BYTES = 16 * 2**20


class KubeletUnavailableError(Exception):
    """The kubelet's socket does not answer."""


async def read_device_ids(socket: Path, settings: Settings) -> DeviceIds:
    """A new connection each time, because a restarted kubelet makes a new socket."""

    def gpu_ids(devices: Iterable[messages.Devices]) -> list[str]:
        return [
            name for each in devices if settings.unit_mib(each.resource_name) is not None for name in each.device_ids
        ]

    options = [
        ("grpc.max_receive_message_length", _MAX_BYTES),
        ("grpc.default_authority", "localhost"),
        ("grpc.use_local_subchannel_pool", 1),
    ]
    try:
        async with grpc.aio.insecure_channel(f"unix:{socket}", options=options) as channel:

            async def call(method: str) -> bytes:
                rpc: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(f"/{SERVICE}/{method}")
                return await rpc(b"", timeout=_CALL_SECONDS)

            pods = messages.Pods.FromString(await call("List"))
            allocatable = messages.Allocatable.FromString(await call("GetAllocatableResources"))
    except grpc.aio.AioRpcError as error:
        raise KubeletUnavailableError(f"{socket}: {error.code().name}") from error

    held: dict[ContainerKey, list[str]] = defaultdict(list)
    for pod in pods.pods:
        for container in pod.containers:
            if ids := gpu_ids(container.devices):
                held[ContainerKey(pod.namespace, pod.name, container.name)].extend(ids)
    return DeviceIds(dict(held), gpu_ids(allocatable.devices))
