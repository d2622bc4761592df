"""Advertises replicas of GPUs that do not exist, as <uuid>::<n>, over the kubelet's real gRPC API.

python -m device_plugin.plugin REPLICAS UUID...
"""

import asyncio
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import grpc

from . import device_plugin_pb2 as messages

_FOLDER = Path("/var/lib/kubelet/device-plugins")
_SOCKET = _FOLDER / "simulated-gpus.sock"


async def _nothing(*_: Any) -> bytes:
    return b""


async def _allocate(request: bytes, _: Any) -> bytes:
    answer = messages.Answer()
    for container in messages.Request.FromString(request).containers:
        uuids = dict.fromkeys(device_id.partition("::")[0] for device_id in container.device_ids)
        answer.containers.add(envs={"NVIDIA_VISIBLE_DEVICES": ",".join(uuids)})
    return answer.SerializeToString()


async def serve(device_ids: list[str]) -> None:
    """Until a restarting kubelet removes the socket. The container then restarts, and registers again."""

    async def list_and_watch(*_: Any) -> AsyncIterator[bytes]:
        yield messages.Devices(
            devices=[messages.Device(id=each, health="Healthy") for each in device_ids]
        ).SerializeToString()
        await asyncio.Event().wait()

    handlers: dict[str, Any] = {
        "GetDevicePluginOptions": grpc.unary_unary_rpc_method_handler(_nothing),
        "ListAndWatch": grpc.unary_stream_rpc_method_handler(list_and_watch),
        "Allocate": grpc.unary_unary_rpc_method_handler(_allocate),
    }
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", handlers)])
    server.add_insecure_port(f"unix:{_SOCKET}")
    await server.start()
    options = [("grpc.default_authority", "localhost")]
    async with grpc.aio.insecure_channel(f"unix:{_FOLDER / 'kubelet.sock'}", options=options) as channel:
        register: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary("/v1beta1.Registration/Register")
        registration = messages.Registration(version="v1beta1", endpoint=_SOCKET.name, resource_name="nvidia.com/gpu")
        await register(registration.SerializeToString())
    while _SOCKET.exists():
        await asyncio.sleep(1)


if __name__ == "__main__":
    asyncio.run(serve([f"{uuid}::{number}" for uuid in sys.argv[2:] for number in range(int(sys.argv[1]))]))
