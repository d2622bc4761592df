"""Stands in for the kubelet plugin of NVIDIA's DRA driver. It prepares every claim, and delivers no device.

python -m device_plugin.dra_plugin
"""

import asyncio
from pathlib import Path
from typing import Any

import grpc

from . import device_plugin_pb2 as messages

_DRIVER = "gpu.nvidia.com"
_SOCKET = Path("/var/lib/kubelet/plugins_registry/simulated-dra.sock")


async def _info(*_: Any) -> bytes:
    info = messages.PluginInfo(
        type="DRAPlugin", name=_DRIVER, endpoint=str(_SOCKET), supported_versions=["v1.DRAPlugin"]
    )
    return info.SerializeToString()


async def _nothing(*_: Any) -> bytes:
    return b""


async def _all_done(request: bytes, _: Any) -> bytes:
    claims = messages.Claims.FromString(request).claims
    return messages.DoneByClaim(claims={claim.uid: messages.Done() for claim in claims}).SerializeToString()


async def serve() -> None:
    services: dict[str, dict[str, Any]] = {
        "pluginregistration.Registration": {"GetInfo": _info, "NotifyRegistrationStatus": _nothing},
        "k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin": {
            "NodePrepareResources": _all_done,
            "NodeUnprepareResources": _all_done,
        },
    }
    server = grpc.aio.server()
    for service, methods in services.items():
        handlers: dict[str, Any] = {name: grpc.unary_unary_rpc_method_handler(each) for name, each in methods.items()}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, handlers)])
    server.add_insecure_port(f"unix:{_SOCKET}")
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    asyncio.run(serve())
