"""What an agent publishes on its Node, as typed values.

    inventory = Inventory.from_node(node)       # a Node as JSON
    [gpu.uuid for gpu in inventory.gpus if gpu.fits("16Gi")]

A reading that the device cannot give is None, never 0.
"""

from collections.abc import Iterable
from typing import Literal

from pydantic import AwareDatetime, BaseModel, ConfigDict, ValidationError
from pydantic.alias_generators import to_camel

from gpufence.api import names
from gpufence.kube.conditions import find_condition, is_ready
from gpufence.kube.objects import Body
from gpufence.quantities import MIB, parse_memory_mib

STALE_REASON = "Stale"
STALE_PREFIX = "The inventory is stale: "

Status = Literal["healthy", "warning", "unknown", "critical", "failed"]
Sharing = Literal["mps", "time-slicing", "mig", "none"]
FindingKind = Literal["GpuGone", "UngrantedUse", "Overuse", "NotEnforced"]
SEVERITY: tuple[Status, ...] = ("healthy", "warning", "unknown", "critical", "failed")


class InventoryError(Exception):
    """The base of every error of this module."""


class NoInventoryError(InventoryError):
    """No agent has published on this Node."""


class InventoryFormatError(InventoryError):
    """The annotation is damaged, or of a later format."""


class StaleInventoryError(InventoryError):
    """Its agent has fallen silent, or its Node is not Ready."""


class UnknownGpuError(InventoryError):
    """No GPU or MIG device has this UUID."""


class ReadingUnavailableError(InventoryError):
    """The device does not give the reading that the question needs."""


def worst(statuses: Iterable[Status]) -> Status:
    return max(statuses, key=SEVERITY.index, default="unknown")


def staleness(node: Body) -> str | None:
    """Why a Node's inventory cannot be trusted, if so.

    Its date is no guide, since that comes from the node's own clock. The webhook times each agent's silence instead,
    and writes its verdict into the Node's condition.
    """
    if not is_ready(node):
        return "the Node is not Ready"
    health = find_condition(node, names.HEALTH_CONDITION)
    return str(health.get("message", "")).removeprefix(STALE_PREFIX) if health.get("reason") == STALE_REASON else None


class _Model(BaseModel):
    # Unknown fields are ignored, so that a newer agent can add some.
    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True, frozen=True)


class Memory(_Model):
    """A device's memory, and how much of it is promised."""

    total_bytes: int | None = None
    used_bytes: int | None = None
    free_bytes: int | None = None
    allocated_bytes: int | None = None
    available_bytes: int | None = None


class EccErrors(_Model):
    """Memory errors since the driver was loaded."""

    corrected: int | None = None
    uncorrected: int | None = None


class RowRemapping(_Model):
    """The memory rows that a GPU has replaced with spares."""

    correctable: int
    uncorrectable: int
    pending: bool
    failed: bool


class Health(_Model):
    """A GPU's status, the reasons for it, and the readings behind them."""

    status: Status
    reasons: tuple[str, ...] = ()
    temperature_celsius: int | None = None
    utilization_percent: int | None = None
    memory_utilization_percent: int | None = None
    power_watts: float | None = None
    ecc_errors: EccErrors | None = None
    throttle_reasons: tuple[str, ...] | None = None
    row_remapping: RowRemapping | None = None
    xids: tuple[int, ...] | None = None
    """Those not caused by an application, since the device was last in order."""


class Container(_Model):
    """One container's use of one GPU."""

    pod_uid: str
    name: str
    granted_bytes: int | None = None
    used_bytes: int | None = None
    utilization: int | None = None
    """The percentage of the GPU's time that its kernels ran."""
    since: AwareDatetime | None = None
    mig_uuid: str | None = None
    units: int | None = None
    """How many the kubelet gave it here, if that is known and not 1."""
    held_by: Literal["driver", "mps", "nothing"] | str | None = None
    """What really holds it to its cap on memory. None if it has no cap, or that cannot be told."""
    idle_since: AwareDatetime | None = None
    """`observed_at`, less the time for which this agent has seen it without any activity."""


class Finding(_Model):
    """Something wrong that has lasted for several samples."""

    kind: FindingKind | str
    pod_uid: str
    container: str
    gpu_uuid: str
    used_bytes: int | None = None
    granted_bytes: int | None = None


class Device(_Model):
    """A GPU or a MIG device."""

    uuid: str
    index: int | None = None
    memory: Memory = Memory()
    units: int | None = None
    """How many the kubelet can hand out on it."""

    def fits(self, amount: str) -> bool:
        """Whether an amount such as "16Gi" is available now, beside everything in use or granted."""
        if self.memory.available_bytes is None:
            raise ReadingUnavailableError(f"{self.uuid} does not report its memory")
        return parse_memory_mib(amount) * MIB <= self.memory.available_bytes


class MigDevice(Device):
    """A slice of a GPU that is isolated in hardware."""

    profile: str | None = None


class Gpu(Device):
    """One physical GPU."""

    model: str | None = None
    compute_capability: str | None = None
    pci_bus_id: str | None = None
    persistence_mode: bool | None = None
    shareable: bool | None = None
    """Whether DRA shares it by memory."""
    health: Health
    energy_joules: float | None = None
    """The device's counter, while there are Xids to remember. A lower value later means that it has been reset."""
    mig_devices: tuple[MigDevice, ...] = ()
    containers: tuple[Container, ...] = ()

    def fits(self, amount: str) -> bool:
        """Nothing fits on a failed GPU. On a partitioned one, the amount must fit in one MIG device."""
        if self.health.status == "failed":
            return False
        return any(mig.fits(amount) for mig in self.mig_devices) if self.mig_devices else super().fits(amount)


class Inventory(_Model):
    """A node's GPUs, as its agent last published them."""

    version: Literal[1] = 1
    observed_at: AwareDatetime
    simulated: bool | None = None
    driver_version: str | None = None
    cuda_version: str | None = None
    boot_id: str | None = None
    fault: Health | None = None
    """Set when NVML as a whole hangs or cannot be read."""
    sharing: Sharing | None = None
    allocation: str | None = None
    """DRA, where NVIDIA's DRA driver hands out the GPUs. `sharing` is then about plain nvidia.com/gpu requests."""
    hard_limits: bool | None = None
    """Whether the driver can limit a container's memory here."""
    share_bytes: int | None = None
    """The most memory that one unit can get."""
    share_thread_percentage: int | None = None
    """The same of threads, under MPS."""
    gpus: tuple[Gpu, ...] = ()
    findings: tuple[Finding, ...] | None = None
    notes: tuple[str, ...] | None = None
    """What is missing from this inventory, and why."""

    @property
    def status(self) -> Status:
        return worst(health.status for health in (self.fault, *(gpu.health for gpu in self.gpus)) if health)

    def device(self, uuid: str) -> Device:
        for gpu in self.gpus:
            for device in (gpu, *gpu.mig_devices):
                if device.uuid == uuid:
                    return device
        raise UnknownGpuError(f"no GPU or MIG device is {uuid}")

    def encode(self) -> str:
        return self.model_dump_json(by_alias=True, exclude_none=True)

    def staleness(self, node: Body) -> str | None:
        """Why this inventory cannot be trusted, if so."""
        return staleness(node)

    @classmethod
    def if_readable(cls, node: Body) -> "Inventory | None":
        """Stale or not."""
        try:
            return cls.from_node(node, allow_stale=True)
        except InventoryError:
            return None

    @classmethod
    def from_node(cls, node: Body, *, allow_stale: bool = False) -> "Inventory":
        name = node["metadata"]["name"]
        text = (node["metadata"].get("annotations") or {}).get(names.INVENTORY_ANNOTATION)
        if text is None:
            raise NoInventoryError(f"node {name} has no inventory: no gpufence agent has run there")
        try:
            inventory = cls.model_validate_json(text)
        except ValidationError as error:
            raise InventoryFormatError(f"node {name} has an inventory that this version cannot read") from error
        if not allow_stale and (why := inventory.staleness(node)):
            raise StaleInventoryError(f"the inventory of node {name} is stale: {why}")
        return inventory
