"""`doctor --probe`: `gpufence probe` as a real pod on each MPS node, through admission like any other."""

import asyncio
import secrets
from contextlib import suppress

from gpufence.admission.affinity import REQUIRED
from gpufence.kube.client import Api
from gpufence.kube.errors import ApiError
from gpufence.kube.pods import has_ended
from gpufence.names import Json
from gpufence_cli.doctor.checks import Outcome
from gpufence_cli.run import Request

_SECONDS = 120
_AT_ONCE = 2
_AGENTS = {"labelSelector": "app.kubernetes.io/name=gpufence,app.kubernetes.io/component=agent"}


async def probe_nodes(api: Api, nodes: list[str], *, own_namespace: str) -> list[Outcome]:
    agents = await api.items(f"/api/v1/namespaces/{own_namespace}/pods", _AGENTS)
    if not agents or not nodes:
        return [Outcome("Probe on MPS nodes", "failed", ["there is no MPS node with an agent to probe"])]
    # Each probe takes some of the project's quota.
    room = asyncio.Semaphore(_AT_ONCE)

    async def probe(node: str) -> Outcome:
        async with room:
            return await _probe(api, node, agents[0]["spec"])

    return list(await asyncio.gather(*map(probe, nodes)))


def _pod(node: str, agent: Json) -> Json:
    """With the agent's image and runtime."""
    name, image = f"gpufence-probe-{secrets.token_hex(4)}", agent["containers"][0]["image"]
    pod = Request(name=name, image=image, command=("gpufence", "probe"), memory="1Gi").pod()
    here = {"nodeSelectorTerms": [{"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}]}
    pod["spec"] |= {
        "affinity": {"nodeAffinity": {REQUIRED: here}},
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


async def _probe(api: Api, node: str, agent: Json) -> Outcome:
    title, pod, pods = f"Probe on {node}", _pod(node, agent), f"/api/v1/namespaces/{api.namespace}/pods"
    path = f"{pods}/{pod['metadata']['name']}"
    try:
        pod = await api.request("POST", pods, pod)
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
        why = "It waits while the node has no free share, or while MPS serves clients of another UID."
        return Outcome(title, "failed", [f"the probe was still {pod['status']['phase']} after {_SECONDS} s"], why)
    finally:
        with suppress(ApiError):
            await api.request("DELETE", path)
    if pod["status"]["phase"] == "Succeeded":
        return Outcome(title, "ok", lines)
    return Outcome(title, "failed", lines, "See NVIDIA's MPS control daemon and the container runtime on that node.")
