"""A stand-in for the kubelets of simulated Nodes. It runs no container.

It hands out device IDs, serves them on the pod-resources API, reports pods as running, and completes their deletion.
A pod whose image is called "never-ready" stays unready.

    python -m devtools.local.hollow_kubelet SOCKET_FOLDER
"""

import asyncio
import hashlib
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import grpc
import yaml

from gpufence.kube.client import Api, connect
from gpufence.kube.conditions import timestamp
from gpufence.kube.errors import ApiError
from gpufence.kube.informer import Informer
from gpufence.kube.objects import Json, annotations_of
from gpufence_agent.sources.kubelet import pod_resources_pb2 as messages
from gpufence_agent.sources.kubelet.pod_resources import SERVICE

DEVICES_ANNOTATION = "simulated.invalid/devices"


class _Node:
    def __init__(self, devices: dict[str, list[str]]) -> None:
        self._devices = devices
        self.pods: dict[str, messages.Pod] = {}

    def allocate(self, pod: Json) -> None:
        held = self.pods[pod["metadata"]["uid"]] = messages.Pod(
            name=pod["metadata"]["name"], namespace=pod["metadata"]["namespace"]
        )
        for spec in pod["spec"]["containers"]:
            container = held.containers.add(name=spec["name"])
            for resource, count in spec["resources"].get("limits", {}).items():
                if resource in self._devices:
                    taken = {
                        i for p in self.pods.values() for c in p.containers for d in c.devices for i in d.device_ids
                    }
                    free = [each for each in self._devices[resource] if each not in taken]
                    container.devices.add(resource_name=resource, device_ids=free[: int(count)])

    async def serve(self, socket: Path) -> None:
        async def pods(*_: Any) -> bytes:
            return messages.Pods(pods=self.pods.values()).SerializeToString()

        async def allocatable(*_: Any) -> bytes:
            devices = [messages.Devices(resource_name=name, device_ids=ids) for name, ids in self._devices.items()]
            return messages.Allocatable(devices=devices).SerializeToString()

        methods = {"List": pods, "GetAllocatableResources": allocatable}
        handlers: dict[str, Any] = {name: grpc.unary_unary_rpc_method_handler(each) for name, each in methods.items()}
        server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler(SERVICE, handlers)])
        server.add_insecure_port(f"unix:{socket}")
        await server.start()
        await server.wait_for_termination()


def container_id(pod_uid: str, container: str) -> str:
    return hashlib.sha256(f"{pod_uid}/{container}".encode()).hexdigest()


def _running(pod: Json) -> Json:
    containers = pod["spec"]["containers"]
    ready = all(container["image"] != "never-ready" for container in containers)
    return {
        "phase": "Running",
        "startTime": timestamp(),
        "conditions": [{"type": "Ready", "status": str(ready), "lastTransitionTime": timestamp()}],
        "containerStatuses": [
            {
                "name": container["name"],
                "image": container["image"],
                "imageID": "",
                "containerID": f"hollow://{container_id(pod['metadata']['uid'], container['name'])}",
                "ready": ready,
                "restartCount": 0,
                "state": {"running": {"startedAt": timestamp()}},
            }
            for container in containers
        ],
    }


async def _sync(api: Api, node: _Node, pod: Json, *, gone: bool) -> None:
    metadata, phase = pod["metadata"], pod["status"]["phase"]
    path = f"/api/v1/namespaces/{metadata['namespace']}/pods/{metadata['name']}"
    if gone or phase in ("Succeeded", "Failed") or "deletionTimestamp" in metadata:
        node.pods.pop(metadata["uid"], None)
    elif metadata["uid"] not in node.pods:
        node.allocate(pod)
    with suppress(ApiError):
        if not gone and "deletionTimestamp" in metadata:
            if phase not in ("Succeeded", "Failed"):
                await api.patch(f"{path}/status", {"metadata": {"uid": metadata["uid"]}, "status": {"phase": "Failed"}})
            await api.request("DELETE", path, {"gracePeriodSeconds": 0, "preconditions": {"uid": metadata["uid"]}})
        elif not gone and phase == "Pending":
            await api.patch(
                f"{path}/status", {"metadata": {"uid": metadata["uid"]}, "status": _running(pod)}, strategic=True
            )


async def run(folder: Path) -> None:
    nodes: dict[str, _Node] = {}
    async with connect() as api, asyncio.TaskGroup() as tasks:

        def node_changed(_: Json | None, node: Json | None) -> None:
            if node and (name := node["metadata"]["name"]) not in nodes and DEVICES_ANNOTATION in annotations_of(node):
                nodes[name] = _Node(yaml.safe_load(annotations_of(node)[DEVICES_ANNOTATION]))
                tasks.create_task(nodes[name].serve(folder / f"{name}.sock"))

        def pod_changed(old: Json | None, new: Json | None) -> None:
            if (pod := new or old) and (node := nodes.get(pod["spec"].get("nodeName"))):
                tasks.create_task(_sync(api, node, pod, gone=new is None))

        tasks.create_task(Informer(api, "/api/v1/nodes", convert=dict, on_change=node_changed).run())
        bound = {"fieldSelector": "spec.nodeName!="}
        tasks.create_task(Informer(api, "/api/v1/pods", convert=dict, on_change=pod_changed, params=bound).run())


if __name__ == "__main__":
    asyncio.run(run(Path(sys.argv[1])))
