"""The I/O behind one snapshot."""

import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from gpufence.inventory import Inventory
from gpufence.kube.objects import Node, labels_of
from gpufence.quantities import parse_count
from gpufence.settings import Settings
from gpufence_agent.allocation import Allocations
from gpufence_agent.monitor import health
from gpufence_agent.monitor.findings import Findings
from gpufence_agent.monitor.snapshot import NodeFacts, Snapshot, fault_snapshot, process_ids, take_snapshot
from gpufence_agent.sources.dra import Claims, with_claimed_caps
from gpufence_agent.sources.gpus.readings import Gpus, GpusHungError, GpusUnavailableError, Sample
from gpufence_agent.sources.kubelet.device_plugin import allocations_from
from gpufence_agent.sources.kubelet.pod_resources import KubeletUnavailableError, read_device_ids
from gpufence_agent.sources.kubelet.pods import LocalPod
from gpufence_agent.sources.kubelet.processes import find_owners


class Observer:
    """Reads every source, and keeps the latest snapshot."""

    def __init__(
        self, gpus: Gpus, settings: Settings, *, kubelet_socket: Path | None, claims: Claims | None = None
    ) -> None:
        self._claims = claims
        self._gpus = gpus
        self._settings = settings
        self._kubelet_socket = kubelet_socket
        self._findings = Findings()
        self.latest: Snapshot | None = None

    async def observe(self, node: Node, pods: Sequence[LocalPod]) -> Snapshot:
        """`node` is empty without a cluster."""
        self.latest = self._findings.added_to(await self._snapshot(node, pods), now=time.monotonic())
        return self.latest

    async def _snapshot(self, node: Node, pods: Sequence[LocalPod]) -> Snapshot:
        previous = self.latest or _published_on(node)
        status = node.get("status") or {}
        boot_id = (status.get("nodeInfo") or {}).get("bootID") or None
        limited = [
            each.runtime_id for pod in pods for each in pod.containers if each.hard_cap_bytes and each.is_running
        ]
        try:
            sample = await self._gpus.sample(limited)
        except (GpusHungError, GpusUnavailableError) as error:
            fault = health.HUNG if isinstance(error, GpusHungError) else health.UNREADABLE
            return fault_snapshot(fault, str(error), previous=previous, boot_id=boot_id, now=_now())
        capacity = status.get("capacity") or status.get("allocatable") or {}
        allocations = await self._allocations(sample)
        if self._claims and (claimed := await self._claims.allocations(pods)).dra_devices:
            from_plugin = allocations or Allocations((), {})
            allocations = Allocations(from_plugin.held + claimed.held, from_plugin.offered_units, claimed.dra_devices)
            pods = with_claimed_caps(pods, claimed.held)
        facts = NodeFacts(
            labels=labels_of(node),
            capacity=sum(parse_count(capacity.get(name, "0")) for name in self._settings.shareable_resources),
            boot_id=boot_id,
            pods=pods,
            owners=find_owners(process_ids(sample)),
            allocations=allocations,
        )
        return take_snapshot(sample, facts, previous=previous, now=_now())

    async def _allocations(self, sample: Sample) -> Allocations | None:
        if self._kubelet_socket is None:
            return Allocations((), {})
        with suppress(KubeletUnavailableError):
            return allocations_from(await read_device_ids(self._kubelet_socket, self._settings), sample.gpus)
        return None


def _now() -> datetime:
    return datetime.now(UTC).replace(microsecond=0)


def _published_on(node: Node) -> Snapshot | None:
    """The Node is the agent's only memory: it holds the GPUs that have vanished, and their fatal Xids."""
    inventory = Inventory.if_readable(node) if node else None
    return Snapshot(inventory=inventory) if inventory else None
