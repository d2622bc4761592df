"""The known GPU nodes, and which of them a pod's own selectors and tolerations let it use."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

import orjson

from gpufence.admission.affinity import own_node_affinity
from gpufence.api import names
from gpufence.inventory import Inventory
from gpufence.kube.objects import Json, Node, Pod, labels_of
from gpufence.kube.selectors import REQUIRED, Taint, selects, tolerates
from gpufence.quantities import MIB, parse_count
from gpufence.quota.charges import NodeShare
from gpufence.settings import Settings

LARGEST_FREE_SHARE = f"{names.GPU_CLASS}/memory"
"""In MiB, among the `free` of a node whose GPUs are handed out by DRA."""
_SHARING_MODES = ("none", "mps", "time-slicing", "mig")
_KIND_LABELS = (
    names.HEALTH_LABEL,
    names.SHARING_LABEL,
    names.HARD_LIMITS_LABEL,
    names.SHARE_MEMORY_LABEL,
    names.SHARE_GIB_LABEL,
    names.SHARE_THREADS_LABEL,
    names.GKE_SHARING_LABEL,
    names.GKE_CLIENTS_LABEL,
)
# These come and go with a node's state. And a pod that asks for a GPU is often given a toleration of the GPU's name.
_IGNORED_TAINTS = (
    "node.kubernetes.io/",
    "node.cloudprovider.kubernetes.io/",
    "karpenter.sh/",
    "ToBeDeletedByClusterAutoscaler",
    "nvidia.com/gpu",
)
# A pod's constraints are tried on every node, while other pods wait for their answers.
_MAX_CONSTRAINT_BYTES = 16 * 2**10


class KnownNode(NamedTuple):
    """What placement needs to know of a GPU node."""

    name: str
    labels: Mapping[str, str]
    units: Mapping[str, int]
    """Allocatable, by GPU resource."""
    free: Mapping[str, int]
    """Less those that its inventory lists as given out."""
    taints: tuple[Taint, ...] = ()

    @property
    def sharing(self) -> str | None:
        mode = self.labels.get(names.SHARING_LABEL)
        return mode if mode in _SHARING_MODES else None

    @property
    def awaits_its_agent(self) -> bool:
        return self.labels.get(names.SHARING_LABEL) == names.SHARING_PENDING

    @property
    def has_hard_limits(self) -> bool:
        return self.labels.get(names.HARD_LIMITS_LABEL) == "true"

    @property
    def has_failed(self) -> bool:
        return self.labels.get(names.HEALTH_LABEL) == "failed"

    @property
    def share_mib(self) -> int | None:
        """The most memory that one unit can get."""
        return self.number_in(names.SHARE_MEMORY_LABEL)

    @property
    def share_threads(self) -> int | None:
        """The same of threads, where MPS divides them."""
        if self.is_gke_mps and (clients := self.number_in(names.GKE_CLIENTS_LABEL)):
            return max(1, 100 // clients)
        return self.number_in(names.SHARE_THREADS_LABEL)

    @property
    def share(self) -> NodeShare:
        return NodeShare(self.sharing == "none", self.share_mib or 0, self.share_threads or 0)

    @property
    def is_gke_mps(self) -> bool:
        return self.labels.get(names.GKE_SHARING_LABEL, "").lower() == "mps"

    def number_in(self, label: str) -> int | None:
        text = self.labels.get(label, "")
        return int(text) if text.isdecimal() else None

    def kind(self) -> "KnownNode":
        """Without what tells it from other nodes that are set up alike."""
        return KnownNode("", {key: self.labels[key] for key in _KIND_LABELS if key in self.labels}, self.units, {})


def known_node(node: Node, settings: Settings, inventory: Inventory | None = None) -> KnownNode:
    allocatable = (node.get("status") or {}).get("allocatable") or {}
    units = {name: parse_count(text) for name, text in allocatable.items() if settings.unit_mib(name) is not None}
    if inventory and inventory.allocation == "DRA" and not any(units.values()):
        return _dra_node(node, inventory)
    free = Counter(units)
    shareable = max(settings.shareable_resources, key=free.__getitem__, default="")
    for gpu in inventory.gpus if inventory else ():
        resources = {mig.uuid: f"nvidia.com/mig-{mig.profile}" for mig in gpu.mig_devices}
        for holder in gpu.containers:
            resource = resources.get(holder.mig_uuid or "", "")
            free[resource if resource in units else shareable] -= 1 if holder.units is None else holder.units
    return KnownNode(
        node["metadata"]["name"], labels_of(node), units, {name: max(0, free[name]) for name in units}, _taints_of(node)
    )


def _dra_node(node: Node, inventory: Inventory) -> KnownNode:
    gpus = [gpu for gpu in inventory.gpus if not gpu.mig_devices]
    unclaimed = ((gpu.memory.total_bytes or 0) - (gpu.memory.allocated_bytes or 0) for gpu in gpus if gpu.shareable)
    free = {
        names.GPU_CLASS: sum(not gpu.containers for gpu in gpus),
        LARGEST_FREE_SHARE: max([0, *unclaimed]) // MIB,
    }
    return KnownNode(node["metadata"]["name"], labels_of(node), {names.GPU_CLASS: len(gpus)}, free, _taints_of(node))


def _taints_of(node: Node) -> tuple[Taint, ...]:
    return tuple(
        Taint(each["key"], each.get("value", ""), each["effect"])
        for each in (node.get("spec") or {}).get("taints") or ()
        if each["effect"] != "PreferNoSchedule" and not each["key"].startswith(_IGNORED_TAINTS)
    )


class Reach(NamedTuple):
    """Kinds of GPU node, each list within the one before."""

    every: tuple[KnownNode, ...]
    selected: tuple[KnownNode, ...]
    """By the pod's nodeName, nodeSelector and own affinity."""
    usable: tuple[KnownNode, ...]
    """With no taint that it does not tolerate."""


ReachOf = Callable[[Pod], Reach | None]
"""Given a pod. None where that cannot be told."""


def constraints_of(pod: Pod) -> Json:
    """The part of a pod's spec by which its author limits its nodes."""
    spec = pod.get("spec") or {}
    constraints: Json = {
        field: spec.get(field) for field in ("nodeName", "nodeSelector", "tolerations") if spec.get(field)
    }
    if (required := own_node_affinity(pod).get(REQUIRED)) is not None:
        constraints["affinity"] = {"nodeAffinity": {REQUIRED: required}}
    return constraints


class Fleet:
    """The nodes at one moment. Most pods have the same constraints as many others, so answers are kept."""

    def __init__(self, nodes: Collection[KnownNode]) -> None:
        self._nodes = [(node, node.kind()) for node in nodes]
        self._every = distinct_kinds(kind for _, kind in self._nodes)
        self._reach = lru_cache(maxsize=256)(self._find_reach)

    def reach_of(self, pod: Pod) -> Reach | None:
        constraints = orjson.dumps(constraints_of(pod), default=str)
        if len(constraints) <= _MAX_CONSTRAINT_BYTES:
            return self._reach(constraints)
        # No affinity guards a pod that names its node, so that node must be known whatever else the pod says.
        if node_name := pod["spec"].get("nodeName"):
            return self._reach(orjson.dumps({"nodeName": node_name[:253], "tolerations": [{"operator": "Exists"}]}))
        return None

    def _find_reach(self, constraints: bytes) -> Reach:
        spec = orjson.loads(constraints)
        selected = [(node, kind) for node, kind in self._nodes if selects(spec, node.name, node.labels)]
        usable = (kind for node, kind in selected if tolerates(spec, node.taints))
        return Reach(self._every, distinct_kinds(kind for _, kind in selected), distinct_kinds(usable))


def distinct_kinds(kinds: Iterable[KnownNode]) -> tuple[KnownNode, ...]:
    return tuple({(*kind.labels.items(), *kind.units.items()): kind for kind in kinds}.values())
