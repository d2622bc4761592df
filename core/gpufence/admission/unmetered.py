"""Requests for GPUs that gpufence does not meter: other vendors' resources, and other schedulers' shares."""

import re
from collections.abc import Iterator
from contextlib import suppress

from gpufence.api import names
from gpufence.kube.objects import Container, Pod, annotations_of, containers_of
from gpufence.quantities import QuantityError, parse_count
from gpufence.settings import Settings
from gpufence.text import quoted

KAI_ANNOTATIONS = ("gpu-fraction", "gpu-memory")
HAMI_RESOURCES = ("nvidia.com/gpumem", "nvidia.com/gpumem-percentage", "nvidia.com/gpucores")
_RUN_AI = re.compile(r"(.*\.)?run\.ai/gpu.*")
# Vendors call their GPUs anything, so any device may be one, but for these: networking, virtualization and storage.
_OTHER_DEVICES = re.compile(
    r"rdma|roce|sriov|mlnx|mellanox|hostdev|infiniband|/ib|/efa|-eni|networking\.|/ip$|kvm|/tun|vhost|fuse|sgx|/qat"
    r"|hugepages|attachable-volumes|storageclass|kubernetes\.io/(batch|mid)-|^count/",
    re.I,
)


def is_unmetered_device(resource: str, settings: Settings) -> bool:
    return "/" in resource and settings.unit_mib(resource) is None and not _OTHER_DEVICES.search(resource)


def unmetered_in(container: Container, settings: Settings) -> list[str]:
    return [name for name in _asked_by(container) if is_unmetered_device(name, settings)]


def notes(pod: Pod, settings: Settings) -> Iterator[str]:
    for _, _, container in containers_of(pod):
        for resource in unmetered_in(container, settings):
            yield (
                f"container {quoted(container.get('name', ''))} asks for {quoted(resource)}, which gpufence does "
                "not meter (chart: shareableResources, sizedResources)."
            )
    for key in annotations_of(pod):
        if key in KAI_ANNOTATIONS or _RUN_AI.fullmatch(key):
            yield f"annotation {quoted(key)} asks another scheduler for a GPU, which gpufence does not meter."
    if pod["spec"].get("resourceClaims"):
        yield "the pod uses resource claims. Each claim or template is judged by itself, and is not in this charge."


def share_warnings(pod: Pod) -> Iterator[str]:
    annotations = annotations_of(pod)
    asked = {key: annotations[key] for key in KAI_ANNOTATIONS if key in annotations}
    for _, _, container in containers_of(pod):
        asked |= {name: amount for name, amount in _asked_by(container).items() if name in HAMI_RESOURCES}
    for name, amount in asked.items():
        ours = f"{names.MEMORY_ANNOTATION}, such as 4Gi"
        with suppress(QuantityError):
            if name in ("gpu-memory", "nvidia.com/gpumem"):
                ours = f"{names.MEMORY_ANNOTATION}: {parse_count(amount)}Mi"
            elif name == "nvidia.com/gpucores":
                ours = f'{names.THREADS_ANNOTATION}: "{parse_count(amount)}"'
        yield (
            f"{name} asks {'KAI' if name in KAI_ANNOTATIONS else 'HAMi'} for a share, and gpufence does not count it. "
            f"Here, ask for nvidia.com/gpu: 1 with the annotation {ours}."
        )


def _asked_by(container: Container) -> dict[str, str]:
    resources = container.get("resources") or {}
    amounts = {**(resources.get("requests") or {}), **(resources.get("limits") or {})}
    return {name: str(amount) for name, amount in amounts.items() if str(amount) != "0"}
