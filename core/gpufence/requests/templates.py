"""The claim templates that gpufence keeps for `allocation: DRA`. A template's name says all that is in it."""

import re
from typing import NamedTuple

from gpufence.api import names
from gpufence.kube.objects import Json, Pod
from gpufence.quota.dimensions import EXCLUSIVE_GPUS, GPUS, MEMORY
from gpufence.quota.usage import Usage
from gpufence.requests.claims import SHAREABLE
from gpufence.requests.pod_claims import MAX_RECORDED, ClaimUse

MAX_GPUS_PER_CLAIM = 32
"""Kubernetes allows a claim no more requests."""
_NAME = re.compile(rf"{names.TEMPLATE_PREFIX}([1-9][0-9]?)-(share|whole)(?:-([1-9][0-9]{{0,8}})mi)?")


class Template(NamedTuple):
    """Shares of one size, or whole GPUs of at least one size."""

    gpus: int
    is_whole: bool
    memory_mib: int

    @classmethod
    def named(cls, name: str) -> "Template | None":
        match = _NAME.fullmatch(name)
        if match is None or int(match[1]) > MAX_GPUS_PER_CLAIM or (match[2] == "share" and not match[3]):
            return None
        return cls(int(match[1]), match[2] == "whole", int(match[3] or 0))

    @property
    def name(self) -> str:
        size = f"-{self.memory_mib}mi" if self.memory_mib else ""
        return f"{names.TEMPLATE_PREFIX}{self.gpus}-{'whole' if self.is_whole else 'share'}{size}"

    def use(self, name: str) -> ClaimUse:
        one = Usage({GPUS: 1, EXCLUSIVE_GPUS: 1} if self.is_whole else {GPUS: 1, MEMORY: self.memory_mib})
        cap_mib = 0 if self.is_whole else self.memory_mib
        return ClaimUse.charging(one.times(self.gpus), name=name, kind="own", cap_mib=cap_mib)

    def body(self) -> Json:
        exactly: Json = {"deviceClassName": names.GPU_CLASS}
        if not self.is_whole:
            # Without the selector, a share could be given all of a GPU that is not shareable.
            exactly["selectors"] = [{"cel": {"expression": SHAREABLE}}]
            exactly["capacity"] = {"requests": {"memory": f"{self.memory_mib}Mi"}}
        elif self.memory_mib:
            size = f"device.capacity['{names.DRA_DRIVER}'].memory.compareTo(quantity('{self.memory_mib}Mi')) >= 0"
            exactly["selectors"] = [{"cel": {"expression": size}}]
        # A request for each GPU: with a count, two shares can land on one GPU, and the pod never starts.
        devices: Json = {"requests": [{"name": request_name(n), "exactly": exactly} for n in range(self.gpus)]}
        if self.gpus > 1 and not self.is_whole:
            devices["constraints"] = [{"distinctAttribute": f"{names.DRA_DRIVER}/uuid"}]
        return {
            "apiVersion": "resource.k8s.io/v1",
            "kind": "ResourceClaimTemplate",
            "metadata": {"name": self.name, "labels": {names.TEMPLATE_LABEL: "true"}},
            "spec": {"spec": {"devices": devices}},
        }


def request_name(number: int) -> str:
    return f"gpu-{number}"


def templates_named_by(pod: Pod) -> tuple[str, ...]:
    named = (each.get("resourceClaimTemplateName") for each in (pod["spec"].get("resourceClaims") or [])[:MAX_RECORDED])
    return tuple(sorted({name for name in named if name and Template.named(name)}))
