"""`doctor --probe`: `gpufence probe` as a real pod on each MPS node, through admission like any other.

An MPS server serves one UID at a time. A probe under its own would stall the server's clients, so it runs only on a
node that has none.
"""

import asyncio
import secrets
from contextlib import suppress
from typing import cast

from gpufence.admission.fleet import KnownNode
from gpufence.api import names
from gpufence.inventory import Inventory
from gpufence.kube.client import Api
from gpufence.kube.errors import ApiError
from gpufence.kube.objects import Json, Pod
from gpufence.kube.pods import has_ended
from gpufence.kube.selectors import REQUIRED
from gpufence.requests.pods import read_request
from gpufence.settings import Settings
from gpufence_cli.doctor.checks import Outcome
from gpufence_cli.run import Request

_SECONDS = 120
_AT_ONCE = 2
_AGENTS = {"labelSelector": "app.kubernetes.io/name=gpufence,app.kubernetes.io/component=agent"}
_NO_GPU_POD = {
    "labelSelector": {"matchExpressions": [{"key": names.PROJECT_LABEL, "operator": "Exists"}]},
    "namespaceSelector": {},
    "topologyKey": "kubernetes.io/hostname",
}


async def probe_nodes(api: Api, nodes: list[KnownNode], settings: Settings) -> list[Outcome]:
    agents = await api.items(f"/api/v1/namespaces/{settings.namespace}/pods", _AGENTS)
    if not agents or not nodes:
        return [Outcome("Probe on MPS nodes", "failed", ["there is no MPS node with an agent to probe"])]
    # Each probe takes some of the project's quota.
    room = asyncio.Semaphore(_AT_ONCE)

    async def probe(node: KnownNode) -> Outcome:
        async with room:
            if await _has_gpu_work(api, node.name, settings):
                why = "GPU pods are running there, and a probe could stall them"
                return Outcome(f"Probe on {node.name}", "skipped", [why], "Try again when the node is idle.")
            return await _probe(api, node.name, _pod(node.name, agents[0]["spec"], host_ipc=node.is_gke_mps))

    return list(await asyncio.gather(*map(probe, nodes)))


async def _has_gpu_work(api: Api, node: str, settings: Settings) -> bool:
    """By the pods that ask for a GPU there, and by those that the agent has found on one."""
    inventory = Inventory.if_readable(await api.get(f"/api/v1/nodes/{node}"))
    holders = {each.pod_uid for gpu in (inventory.gpus if inventory else ()) for each in gpu.containers}
    async for pod in api.each("/api/v1/pods", {"fieldSelector": f"spec.nodeName={node}"}):
        if not has_ended(pod) and (pod["metadata"]["uid"] in holders or read_request(pod, settings).uses_gpus):
            return True
    return False


def _pod(node: str, agent: Json, *, host_ipc: bool) -> Json:
    """With the agent's image and runtime."""
    name, image = f"gpufence-probe-{secrets.token_hex(4)}", agent["containers"][0]["image"]
    pod = Request(name=name, image=image, command=("gpufence", "probe"), memory="1Gi").pod(host_ipc=host_ipc)
    here = {"nodeSelectorTerms": [{"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}]}
    pod["spec"] |= {
        # This holds both ways: it also keeps new GPU pods away for the few seconds that the probe runs.
        "affinity": {"nodeAffinity": {REQUIRED: here}, "podAntiAffinity": {REQUIRED: [_NO_GPU_POD]}},
        "tolerations": [{"operator": "Exists", "effect": "NoSchedule"}],
        "activeDeadlineSeconds": _SECONDS,
        "automountServiceAccountToken": False,
    }
    pod["spec"].update((key, agent[key]) for key in ("runtimeClassName", "imagePullSecrets") if key in agent)
    pod["spec"]["containers"][0] |= {
        "imagePullPolicy": agent["containers"][0]["imagePullPolicy"],
        "env": [
            {"name": "NVIDIA_DRIVER_CAPABILITIES", "value": "compute,utility"},
            # Where GKE's device plugin mounts the driver.
            {"name": "LD_LIBRARY_PATH", "value": "/usr/local/nvidia/lib64"},
        ],
        "securityContext": {
            "runAsNonRoot": True,
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
    return pod


async def _probe(api: Api, node: str, manifest: Json) -> Outcome:
    title, pods = f"Probe on {node}", f"/api/v1/namespaces/{api.namespace}/pods"
    path = f"{pods}/{manifest['metadata']['name']}"
    try:
        pod = cast(Pod, await api.request("POST", pods, manifest))
        async with asyncio.timeout(_SECONDS):
            while not has_ended(pod):
                await asyncio.sleep(1)
                pod = await api.get(path)
        lines = (pod["status"].get("message") or await api.text(f"{path}/log")).splitlines()
    except ApiError as error:
        return Outcome(
            title, "failed", str(error).splitlines(), "Choose, with -n, a namespace whose project has 1Gi free."
        )
    except TimeoutError:
        why = "It waits while the node is cordoned, or once another GPU pod has come there."
        return Outcome(title, "failed", [f"the probe was still {pod['status']['phase']} after {_SECONDS} s"], why)
    finally:
        with suppress(ApiError):
            await api.request("DELETE", path)
    if pod["status"]["phase"] == "Succeeded":
        return Outcome(title, "ok", lines)
    return Outcome(title, "failed", lines, "See NVIDIA's MPS control daemon and the container runtime on that node.")
