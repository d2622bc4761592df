"""An inventory as the annotations, labels and condition of its Node."""

from gpufence.api import names
from gpufence.inventory import Inventory
from gpufence.kube.conditions import condition, timestamp
from gpufence.kube.objects import Json, Node
from gpufence.quantities import MIB
from gpufence_agent.monitor.snapshot import total_of

MAX_ANNOTATION_BYTES = 64 * 1024


def node_patch(inventory: Inventory, node: Node) -> Json:
    """For a strategic merge into nodes/status. None removes a key whose value is not known any more."""
    usable = [gpu for gpu in inventory.gpus if gpu.health.status != "failed"]
    available = total_of([gpu.memory.available_bytes for gpu in usable])
    total = total_of([gpu.memory.total_bytes for gpu in inventory.gpus])
    return {
        "metadata": {
            "annotations": {
                names.INVENTORY_ANNOTATION: encode_within_limit(inventory),
                names.VRAM_TOTAL_ANNOTATION: _mib(total),
                names.VRAM_FREE_ANNOTATION: _mib(total_of([gpu.memory.free_bytes for gpu in inventory.gpus])),
                names.VRAM_AVAILABLE_ANNOTATION: _mib(None if total is None else available or 0),
            },
            "labels": node_labels(inventory),
        },
        "status": {"conditions": [_health_condition(inventory, node) | {"lastHeartbeatTime": timestamp()}]},
    }


def node_labels(inventory: Inventory) -> dict[str, str | None]:
    return {
        names.HEALTH_LABEL: inventory.status,
        names.SHARING_LABEL: inventory.sharing,
        names.HARD_LIMITS_LABEL: "true" if inventory.hard_limits else None,
        names.SHARE_MEMORY_LABEL: _mib(inventory.share_bytes),
        names.SHARE_GIB_LABEL: None if inventory.share_bytes is None else str(inventory.share_bytes // MIB // 1024),
        names.SHARE_THREADS_LABEL: str(threads) if (threads := inventory.share_thread_percentage) else None,
    }


def encode_within_limit(inventory: Inventory) -> str:
    """Drops detail until it fits, and says so. The sums and every GPU's health always stay."""
    text = inventory.encode()
    if len(text.encode()) < MAX_ANNOTATION_BYTES:
        return text
    most = max((len(gpu.containers) for gpu in inventory.gpus), default=0)
    note = "Too large for the annotation: containers' start times are left out."
    while True:
        gpus = tuple(
            gpu.model_copy(
                update={"containers": tuple(each.model_copy(update={"since": None}) for each in gpu.containers[:most])}
            )
            for gpu in inventory.gpus
        )
        text = inventory.model_copy(update={"gpus": gpus, "notes": (*(inventory.notes or ()), note)}).encode()
        if len(text.encode()) < MAX_ANNOTATION_BYTES or not most:
            return text
        most = most * 4 // 5
        note = f"Too large for the annotation: at most {most} containers per GPU are listed, without start times."


def _mib(amount_bytes: int | None) -> str | None:
    return None if amount_bytes is None else str(amount_bytes // MIB)


def _health_condition(inventory: Inventory, node: Node) -> Json:
    troubles = [
        f"GPU {gpu.index} is {gpu.health.status} ({', '.join(gpu.health.reasons)})"
        for gpu in inventory.gpus
        if gpu.health.status != "healthy"
    ]
    if inventory.fault:
        message = " ".join(inventory.notes or ())
    else:
        message = "; ".join(troubles) or ("All GPUs are healthy" if inventory.gpus else "NVML reports no GPU")
    return condition(
        node,
        names.HEALTH_CONDITION,
        status={"healthy": "True", "unknown": "Unknown"}.get(inventory.status, "False"),
        reason=inventory.status.capitalize(),
        message=message + (" (simulated)" if inventory.simulated else ""),
    )
