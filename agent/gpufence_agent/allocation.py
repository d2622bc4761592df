"""Who has been given which device, whichever source says so.

Snapshots, findings and energy know only this. A source translates its own spelling of devices into it: the
device plugin's IDs in sources/kubelet/device_plugin.py, and claims in sources/dra.py.
"""

from collections.abc import Mapping
from typing import NamedTuple


class ContainerKey(NamedTuple):
    """A container as the kubelet names it, which is without its pod's UID."""

    namespace: str
    pod: str
    container: str


class Allocation(NamedTuple):
    """One container's part of one GPU or MIG device."""

    container: ContainerKey
    device_uuid: str
    """The device may not be there any more."""
    units: int
    claimed_bytes: int | None = None
    """From a claim: its share, or 0 for all of the device."""
    share_id: str = ""
    sharers: int = 1
    """How many containers use that same share."""


class Allocations(NamedTuple):
    """All that has been given out on a node, and all that can be."""

    held: tuple[Allocation, ...]
    offered_units: Mapping[str, int]
    """By device UUID."""
    dra_devices: Mapping[str, bool] = {}
    """The UUID of each device that DRA hands out, and whether it is shareable."""
