"""What NVIDIA's DRA driver would publish, for GPUs that do not exist."""

from collections.abc import Iterator, Sequence

from gpufence.api import names
from gpufence.kube.objects import Json

FEATURE_GATES = ("--feature-gates=DRAConsumableCapacity=true",)
"""For the API server, the scheduler and the controller manager."""
_VERSION = {"apiVersion": "resource.k8s.io/v1"}


def device_classes() -> Iterator[Json]:
    for name, kind in zip(names.GPU_CLASSES, ("gpu", "mig", "vfio"), strict=True):
        expression = (
            f"device.driver == '{names.DRA_DRIVER}' && device.attributes['{names.DRA_DRIVER}'].type == '{kind}'"
        )
        spec = {"selectors": [{"cel": {"expression": expression}}]}
        yield _VERSION | {"kind": "DeviceClass", "metadata": {"name": name}, "spec": spec}


def resource_slices(node: str, gpus: Sequence[Json], *, shareable: bool = True) -> Iterator[Json]:
    """One for each GPU: Kubernetes 1.34's scheduler looks no further in a slice than its first full device."""
    for index, gpu in enumerate(gpus):
        memory: Json = {"value": gpu["memory"]}
        attributes = {"type": "gpu", "uuid": gpu["uuid"], "productName": gpu["model"]}
        device: Json = {"name": f"gpu-{index}", "attributes": {k: {"string": v} for k, v in attributes.items()}}
        if shareable:
            steps = {"min": "1Mi", "max": gpu["memory"], "step": "1Mi"}
            memory["requestPolicy"] = {"default": gpu["memory"], "validRange": steps}
            device["allowMultipleAllocations"] = True
        spec = {
            "driver": names.DRA_DRIVER,
            "pool": {"name": node, "generation": 1, "resourceSliceCount": len(gpus)},
            "nodeName": node,
            "devices": [device | {"capacity": {"memory": memory}}],
        }
        yield _VERSION | {"kind": "ResourceSlice", "metadata": {"name": f"{node}-{index}"}, "spec": spec}
