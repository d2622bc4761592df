"""The fields of Kubernetes' own objects that gpufence reads, and ways to get at them.

Objects stay plain dicts, since admission cannot afford to parse a pod into classes. These types only let mypy check
each key. Any field may be absent, and in a user's file also null, which is why readers say `.get(…) or {}`.
"""

import re
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any, TypedDict

Json = dict[str, Any]
Body = Mapping[str, Any]
"""An object of any kind, only to be read."""
OBJECT_NAME = re.compile(r"[a-z0-9][-.a-z0-9]{0,252}")
"""A name that is safe to put into a path."""


class OwnerReference(TypedDict, total=False):
    """An object that another belongs to."""

    apiVersion: str
    kind: str
    name: str
    uid: str
    controller: bool


class ObjectMeta(TypedDict, total=False):
    """What every object has."""

    name: str
    generateName: str
    namespace: str
    uid: str
    resourceVersion: str
    creationTimestamp: str
    deletionTimestamp: str
    labels: dict[str, str]
    annotations: dict[str, str]
    ownerReferences: list[OwnerReference]
    managedFields: list[Json]


class EnvVar(TypedDict, total=False):
    """One of a container's variables."""

    name: str
    value: str
    valueFrom: Json


class Resources(TypedDict, total=False):
    """A container's requests and limits. A count may be a string or a number."""

    requests: Json
    limits: Json
    claims: list[Json]


class VolumeMount(TypedDict, total=False):
    """Where a container has a volume."""

    mountPath: str


class Container(TypedDict, total=False):
    """An init, app or ephemeral container."""

    name: str
    image: str
    imagePullPolicy: str
    env: list[EnvVar]
    resources: Resources
    restartPolicy: str
    volumeMounts: list[VolumeMount]
    securityContext: Json


class Toleration(TypedDict, total=False):
    """A pod's leave to run on a tainted node."""

    key: str
    operator: str
    value: str
    effect: str


class PodSpec(TypedDict, total=False):
    """What a pod runs, and where it may."""

    initContainers: list[Container]
    containers: list[Container]
    ephemeralContainers: list[Container]
    nodeName: str
    nodeSelector: dict[str, str]
    affinity: Json
    tolerations: list[Toleration]
    schedulingGates: list[dict[str, str]]
    priority: int
    restartPolicy: str
    hostIPC: bool
    securityContext: Json
    resourceClaims: list[Json]
    terminationGracePeriodSeconds: int


class ContainerStatus(TypedDict, total=False):
    """What the kubelet says of one container."""

    name: str
    containerID: str
    restartCount: int
    state: Json


class PodStatus(TypedDict, total=False):
    """What the kubelet and the scheduler say of a pod."""

    phase: str
    message: str
    startTime: str
    conditions: list[Json]
    initContainerStatuses: list[ContainerStatus]
    containerStatuses: list[ContainerStatus]
    ephemeralContainerStatuses: list[ContainerStatus]
    resourceClaimStatuses: list[Json]


class Pod(TypedDict, total=False):
    """A pod, or a workload's template for one."""

    kind: str
    metadata: ObjectMeta
    spec: PodSpec
    status: PodStatus


class NodeSpec(TypedDict, total=False):
    """What admins and controllers set on a node."""

    taints: list[dict[str, str]]


class NodeStatus(TypedDict, total=False):
    """What the kubelet says of its node."""

    capacity: dict[str, str]
    allocatable: dict[str, str]
    conditions: list[Json]
    nodeInfo: dict[str, str]
    images: list[Json]


class Node(TypedDict, total=False):
    """A node."""

    metadata: ObjectMeta
    spec: NodeSpec
    status: NodeStatus


def containers_of(pod: Pod) -> Iterator[tuple[str, int, Container]]:
    """Init and app containers, each with its list's name and its index there."""
    spec = pod.get("spec") or {}
    for index, container in enumerate(spec.get("initContainers") or ()):
        yield "initContainers", index, container
    for index, container in enumerate(spec.get("containers") or ()):
        yield "containers", index, container


def annotations_of(body: Body) -> dict[str, str]:
    return (body.get("metadata") or {}).get("annotations") or {}


def labels_of(body: Body) -> dict[str, str]:
    return (body.get("metadata") or {}).get("labels") or {}


def created_at(body: Body) -> float:
    """In seconds since the epoch, and 0 for an object that is not stored."""
    stamp = body["metadata"].get("creationTimestamp")
    return datetime.fromisoformat(stamp).timestamp() if stamp else 0


def controller_of(body: Body) -> OwnerReference | None:
    owners: list[OwnerReference] = (body.get("metadata") or {}).get("ownerReferences") or []
    return next((owner for owner in owners if owner.get("controller")), None)


def gates_of(pod: Pod) -> list[str]:
    return [gate.get("name", "") for gate in (pod.get("spec") or {}).get("schedulingGates") or ()]


def variable_of(container: Container, name: str) -> EnvVar | None:
    """The entry that takes effect: of duplicates, the last."""
    for entry in reversed(container.get("env") or ()):
        if entry.get("name") == name:
            return entry
    return None
