"""GPU models, and which of them a pod's own words allow.

A model is a name for the nodes that have certain labels. A pod is pinned to one by getting those labels in its
nodeSelector, which Kubernetes never lets anyone take out again, and which the kubelet checks too.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import orjson

from gpufence.kube.objects import Json
from gpufence.kube.selectors import could_select

Labels = frozenset[tuple[str, str]]
NO_LABELS: Labels = frozenset()


class GpuModel(NamedTuple):
    """One of a project's models."""

    name: str
    selector: Labels

    def matches(self, labels: Mapping[str, str]) -> bool:
        return self.selector <= labels.items()

    def contradicts(self, labels: Labels) -> bool:
        known = dict(labels)
        return any(known.get(key, value) != value for key, value in self.selector)


class NodeNeeds(NamedTuple):
    """What a pod needs of a node."""

    constraints: bytes | None
    """Its nodeName, nodeSelector, required affinity and tolerations, as JSON. None if they are too long to keep."""
    units: tuple[tuple[str, int], ...] = ()
    memory_mib: int = 0
    """On one GPU."""
    names_a_claim: bool = False

    def spec(self) -> Json:
        return dict(orjson.loads(self.constraints or b"{}"))


ModelFinder = Callable[[NodeNeeds, tuple[GpuModel, ...]], Sequence[GpuModel]]
"""Returns those of the models whose nodes could take a pod."""


def allowed_by(needs: NodeNeeds, models: tuple[GpuModel, ...]) -> Sequence[GpuModel]:
    """The ModelFinder that knows no nodes."""
    if needs.constraints is None:
        return ()
    spec = needs.spec()
    return [model for model in models if could_select(spec, dict(model.selector))]


def model_named(name: str, models: Iterable[GpuModel]) -> GpuModel | None:
    return next((model for model in models if model.name == name), None)


def label_keys_of(models: Iterable[GpuModel]) -> frozenset[str]:
    return frozenset(key for model in models for key, _ in model.selector)
