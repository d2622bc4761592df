"""The amounts that a quota can limit. The ledger's sums, statuses, metrics and commands all follow from this table."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from gpufence.quantities import MIB, format_mib, parse_memory_mib


class Dimension(NamedTuple):
    """One amount that is counted and may be limited: a resource, on one GPU model or on any."""

    resource: str
    """As specs and statuses spell it."""
    model: str = ""

    @property
    def on_any_model(self) -> "Dimension":
        return Dimension(self.resource)

    @property
    def name(self) -> str:
        return f"{self.resource} of model {self.model}" if self.model else self.resource


class Presentation(NamedTuple):
    """How one resource is shown."""

    description: str
    heading: str
    metric_label: str
    is_memory: bool = False
    """Counted in MiB, written as a quantity, and exported in bytes."""

    @property
    def metric_scale(self) -> int:
        return MIB if self.is_memory else 1


GPUS = Dimension("gpus")
EXCLUSIVE_GPUS = Dimension("exclusiveGpus")
MEMORY = Dimension("memory")
THREADS = Dimension("threadPercentage")
PODS = Dimension("pods")

RESOURCES = {
    GPUS.resource: Presentation("GPU units.", "GPUS", "gpus"),
    EXCLUSIVE_GPUS.resource: Presentation("Whole GPUs.", "EXCLUSIVE", "exclusive_gpus"),
    MEMORY.resource: Presentation("GPU memory.", "MEMORY", "memory_bytes", is_memory=True),
    THREADS.resource: Presentation("Threads, where 100 is one GPU's worth.", "THREADS", "thread_percentage"),
    PODS.resource: Presentation("GPU pods.", "PODS", "pods"),
}
DIMENSIONS = tuple(map(Dimension, RESOURCES))
"""Each resource, on any model."""


def format_amount(dimension: Dimension, amount: int) -> str:
    return format_mib(amount) if RESOURCES[dimension.resource].is_memory else str(amount)


def amounts_to_json(amounts: Mapping[Dimension, int], model: str = "") -> dict[str, Any]:
    return {
        dimension.resource: format_mib(amount) if RESOURCES[dimension.resource].is_memory else amount
        for dimension, amount in amounts.items()
        if dimension.model == model
    }


def amounts_from_json(document: Mapping[str, Any]) -> dict[Dimension, int]:
    return {
        Dimension(name): parse_memory_mib(str(document[name])) if resource.is_memory else document[name]
        for name, resource in RESOURCES.items()
        if name in document
    }
