"""Which devices the kubelet gave to which container."""

from typing import NamedTuple


class ContainerKey(NamedTuple):
    namespace: str
    pod: str
    container: str


class Allocations(NamedTuple):
    """Device IDs of GPU resources, as the device plugin spells them."""

    held: dict[ContainerKey, list[str]]
    allocatable: list[str]
