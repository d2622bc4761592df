"""The agent's loop: observe, publish when it is due, and stop cleanly."""

import asyncio
import signal
import time
from contextlib import aclosing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import structlog
from prometheus_client import CollectorRegistry

from gpufence.bugs import contained
from gpufence.errors import UnhealthyError
from gpufence.inventory import Inventory, staleness
from gpufence.kube.client import Api, connect
from gpufence.kube.conditions import is_ready
from gpufence.kube.errors import ApiError
from gpufence.kube.informer import Informer
from gpufence.kube.objects import Node, labels_of
from gpufence.observability import serve_probes
from gpufence.settings import Settings
from gpufence_agent.exporters.metrics import DeviceCollector, UsageCollector
from gpufence_agent.exporters.node_patch import node_labels, node_patch
from gpufence_agent.exporters.pacing import Pacing
from gpufence_agent.monitor import health
from gpufence_agent.monitor.energy.meter import Meter
from gpufence_agent.monitor.observer import Observer
from gpufence_agent.sources.dra import Claims
from gpufence_agent.sources.gpus.readings import Gpus
from gpufence_agent.sources.kubelet.pods import local_pod

log = structlog.get_logger()


@dataclass(frozen=True, kw_only=True)
class AgentOptions:
    """The agent's command-line options."""

    node_name: str
    host: str | None
    metrics_port: int
    interval_seconds: float
    kubelet_socket: Path
    idle_watts: float | None


async def run_agent(
    gpus: Gpus, options: AgentOptions, settings: Settings, *, kubeconfig: Path | None = None, context: str | None = None
) -> None:
    """Until SIGTERM or SIGINT. Raises UnhealthyError, after publishing it, if NVML cannot be used."""
    async with connect(kubeconfig=kubeconfig, context=context) as api, aclosing(gpus):
        running = asyncio.create_task(_Agent(api, gpus, options, settings).run())
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, running.cancel)
        with suppress(asyncio.CancelledError):
            raise UnhealthyError(await running)


async def observe_once(gpus: Gpus, settings: Settings) -> Inventory:
    async with aclosing(gpus):
        return (await Observer(gpus, settings, kubelet_socket=None).observe({}, [])).inventory


class _Agent:
    def __init__(self, api: Api, gpus: Gpus, options: AgentOptions, settings: Settings) -> None:
        self._api = api
        self._options = options
        self._claims = Claims(api, options.node_name)
        self._observer = Observer(gpus, settings, kubelet_socket=options.kubelet_socket, claims=self._claims)
        self._pacing = Pacing(interval_seconds=options.interval_seconds)
        self._meter = Meter(idle_watts=options.idle_watts)
        name = options.node_name
        self._nodes = Informer(
            api, "/api/v1/nodes", convert=_slim_node, params={"fieldSelector": f"metadata.name={name}"}
        )
        self._pods = Informer(
            api,
            "/api/v1/pods",
            convert=partial(local_pod, settings=settings),
            params={"fieldSelector": f"spec.nodeName={name}"},
        )

    async def run(self) -> str:
        """Returns only when NVML cannot be used, with the reason. A restarted container often can."""
        options, registry = self._options, CollectorRegistry()
        registry.register(DeviceCollector(lambda: self._observer.latest))
        registry.register(UsageCollector(lambda: self._observer.latest, self._meter))
        async with (
            serve_probes(host=options.host, port=options.metrics_port, registry=registry, is_ready=self._is_ready),
            asyncio.TaskGroup() as tasks,
        ):
            informers: list[Informer[Any]] = [self._nodes, self._pods, self._claims.slices]
            watches = [tasks.create_task(informer.run()) for informer in informers]
            for informer in informers:
                await informer.synced.wait()
            while True:
                began = time.monotonic()
                inventory = None
                with contained("agent"):
                    inventory = await self._step()
                if inventory is not None and health.is_unreadable(inventory.fault):
                    break
                await asyncio.sleep(options.interval_seconds - (time.monotonic() - began))
            for watch in watches:
                watch.cancel()
        return " ".join(inventory.notes or ())

    def _is_ready(self) -> bool:
        return self._pacing.published is not None

    async def _step(self) -> Inventory | None:
        node = self._nodes.records.get(self._options.node_name)
        if node is None:
            log.warning("no such Node", node=self._options.node_name)
            return None
        snapshot = await self._observer.observe(node, list(self._pods.records.values()))
        self._meter.update(snapshot, now=time.monotonic())
        inventory = snapshot.inventory
        if self._pacing.is_due(inventory, now=time.monotonic()) or self._was_overwritten(node):
            await self._publish(inventory, node)
        return inventory

    def _was_overwritten(self, node: Node) -> bool:
        """The webhook marks a Node that is not Ready as stale, and a re-created Node has no labels of ours."""
        published, labels = self._pacing.published, labels_of(node)
        if published is None or not is_ready(node):
            return False
        return bool(staleness(node)) or any(labels.get(key) != value for key, value in node_labels(published).items())

    async def _publish(self, inventory: Inventory, node: Node) -> None:
        path = f"/api/v1/nodes/{self._options.node_name}/status"
        try:
            self._nodes.offer(await self._api.patch(path, node_patch(inventory, node), strategic=True))
        except ApiError as error:
            log.warning("cannot publish", status=error.status, error=str(error))
            return
        if self._pacing.published is None or self._pacing.published.status != inventory.status:
            log.info(
                "published", health=inventory.status, gpus=len(inventory.gpus), simulated=bool(inventory.simulated)
            )
        self._pacing.note_published(inventory, now=time.monotonic())


def _slim_node(node: Node) -> Node:
    node["metadata"].pop("managedFields", None)
    node.get("status", {}).pop("images", None)
    return node
