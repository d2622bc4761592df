"""The models that waiting pods may get together, from their own project or from a lender."""

from collections.abc import Iterable, Mapping, Sequence

from gpufence.quota.consumers import Consumer
from gpufence.quota.models import NO_LABELS, GpuModel, Labels, ModelFinder, NodeNeeds, allowed_by, model_named
from gpufence.quota.policy import Project

# Each is tried on every node. Further ones go by the pod's own words alone, until the line has moved on.
_MAX_KINDS_OF_NEEDS = 200


class ModelChooser:
    """For the pods of one project. `pins` has the models of those that have a grant, by UID."""

    def __init__(self, project: Project, find_models: ModelFinder, pins: Mapping[str, GpuModel]) -> None:
        self._project = project
        self._find_models = find_models
        self._pins = pins
        self._tried: set[NodeNeeds] = set()

    def at_home(self, pods: Sequence[Consumer], *, beside: Iterable[Consumer]) -> list[GpuModel]:
        """Where no known node could take them, an autoscaler may yet add one."""
        models = self._beside(beside, self._project.models)
        return self._for_all(pods, models, self._with_nodes) or self._for_all(pods, models, allowed_by)

    def on_loan(self, pods: Sequence[Consumer], lender: Project, *, beside: Iterable[Consumer]) -> list[GpuModel]:
        return self._for_all(pods, self._beside(beside, lender.models or self._project.models), self._with_nodes)

    def _beside(self, running: Iterable[Consumer], models: tuple[GpuModel, ...]) -> tuple[GpuModel, ...]:
        """Return those that the running members of a gang leave to the others."""
        labels = next(filter(None, map(self._model_labels, running)), None)
        return tuple(model for model in models if model.selector <= labels) if labels else models

    def _model_labels(self, pod: Consumer) -> Labels:
        basis = pod.shape.basis
        if model := self._pins.get(pod.uid) or basis.model_in(self._project):
            return model.selector | basis.node_labels
        return basis.node_labels if basis.model else NO_LABELS

    def _for_all(self, pods: Sequence[Consumer], models: tuple[GpuModel, ...], find: ModelFinder) -> list[GpuModel]:
        common = list(models)
        for wanted, needs in {(pod.shape.wanted_model, pod.shape.needs) for pod in pods}:
            named = self._named(wanted, models) if wanted else models
            found = find(needs, named) if needs else named
            # The pods that share a claim must all come to its node.
            found = found[:1] if needs and needs.names_a_claim else found
            common = [model for model in common if model in found]
        return common

    def _named(self, name: str, models: tuple[GpuModel, ...]) -> tuple[GpuModel, ...]:
        """A lender may have another name for the same nodes."""
        if model := model_named(name, models):
            return (model,)
        own = model_named(name, self._project.models)
        return tuple(model for model in models if own and model.selector == own.selector)

    def _with_nodes(self, needs: NodeNeeds, models: tuple[GpuModel, ...]) -> Sequence[GpuModel]:
        if len(self._tried) < _MAX_KINDS_OF_NEEDS:
            self._tried.add(needs)
        return (self._find_models if needs in self._tried else allowed_by)(needs, models)
