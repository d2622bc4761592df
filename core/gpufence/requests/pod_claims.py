"""A pod's record of its GPU claims.

A pod only names claims and templates, and anyone with `edit` can swap those. So mutation writes down what they were,
in an annotation that cannot change, and that is what the pod is charged. A claim that turns out to be anything more is
charged by itself.
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError
from pydantic.alias_generators import to_camel

from gpufence.api import names
from gpufence.kube.objects import Pod, annotations_of, containers_of
from gpufence.quantities import MAX_CONTAINER_MIB, MAX_UNITS
from gpufence.quota.dimensions import EXCLUSIVE_GPUS, GPUS, MEMORY
from gpufence.quota.usage import Usage

# Each costs a read. A pod's further claims are charged by themselves.
MAX_RECORDED = 32
_Count = Annotated[int, Field(ge=0, le=32 * MAX_UNITS * MAX_CONTAINER_MIB)]
_Text = Annotated[str, Field(max_length=253)]


class ClaimUse(BaseModel):
    """One entry of a pod's resourceClaims that is for GPUs."""

    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True, frozen=True)

    name: _Text
    kind: Literal["own", "shared", "charged", "unknown"]
    """Made from a template for this pod; named, and charged only while in use; named, and charged anyway; or not to be
    found when the pod was admitted, and perhaps not for GPUs at all."""
    gpus: _Count = 0
    exclusive_gpus: _Count = 0
    memory_mib: _Count = 0
    cap_mib: _Count = 0
    """On each GPU, if all are shares."""
    uid: _Text = ""
    pod_uid: _Text = ""
    """The pod that a shared claim was made for."""
    is_allocated: bool = False

    @classmethod
    def charging(cls, charge: Usage, **fields: object) -> "ClaimUse":
        amounts = {"gpus": charge[GPUS], "exclusive_gpus": charge[EXCLUSIVE_GPUS], "memory_mib": charge[MEMORY]}
        return cls.model_validate(amounts | fields)

    @property
    def charge(self) -> Usage:
        return Usage({GPUS: self.gpus, EXCLUSIVE_GPUS: self.exclusive_gpus, MEMORY: self.memory_mib})


_USES = TypeAdapter(tuple[ClaimUse, ...])


def encode_uses(uses: tuple[ClaimUse, ...]) -> str | None:
    return _USES.dump_json(uses, by_alias=True, exclude_defaults=True).decode() if uses else None


def recorded_uses(pod: Pod) -> tuple[ClaimUse, ...]:
    text = annotations_of(pod).get(names.CLAIMS_ANNOTATION)
    return _decode(text) if text and len(text) < 2**15 else ()


@lru_cache(maxsize=256)
def _decode(text: str) -> tuple[ClaimUse, ...]:
    try:
        return _USES.validate_json(text)
    except ValidationError:
        return ()


def caps_by_container(pod: Pod, uses: Iterable[ClaimUse]) -> tuple[tuple[str, int], ...]:
    """Return each container that uses a GPU claim, with its cap on each GPU, or 0 if it has a whole one."""
    caps = {use.name: use.cap_mib for use in uses if use.gpus}
    found = []
    for _, _, container in containers_of(pod) if caps else ():
        named = (each.get("name") for each in (container.get("resources") or {}).get("claims") or ())
        if own := [caps[name] for name in named if name in caps]:
            found.append((container.get("name", ""), max(own) if all(own) else 0))
    return tuple(found)
