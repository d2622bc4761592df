"""The models that waiting pods may get together, from their own project or from a lender."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

from gpufence.quota.consumers import Consumer
from gpufence.quota.models import NO_LABELS, GpuModel, Labels, ModelFinder, NodeNeeds, allowed_by, model_named
from gpufence.quota.policy import Project
from gpufence.quota.usage import Usage

# Each is tried on every node. Further ones go by the pod's own words alone, until the line has moved on.
_MAX_KINDS_OF_NEEDS = 200


def preferred(
    models: tuple[GpuModel, ...],
    searches: Iterable[Callable[[tuple[GpuModel, ...]], Sequence[GpuModel]]],
    *,
    project: Project,
    charge: Usage,
) -> Sequence[GpuModel]:
    """Return what the first search finds that finds any: among the models whose quota could hold `charge`, else all.

    The search by the known nodes comes first, since a pod would rather wait for a larger quota than hold one on nodes
    that cannot take it. Where no known node could, an autoscaler may yet add one.
    """
    large_enough = tuple(model for model in models if project.could_hold(charge, model))
    return next(filter(None, (search(some) for search in searches for some in (large_enough, models))), ())


class ModelChooser:
    """For the pods of one project. `pins` has the models of those that have a grant, by UID."""

    def __init__(self, project: Project, find_models: ModelFinder, pins: Mapping[str, GpuModel]) -> None:
        self._project = project
        self._find_models = find_models
        self._pins = pins
        self._tried: set[NodeNeeds] = set()

    def at_home(self, pods: Sequence[Consumer], charge: Usage, *, beside: Iterable[Consumer]) -> list[GpuModel]:
        models = _matching(map(self._model_labels, beside), self._project.models)
        searches = [partial(self._for_all, pods, find=find) for find in (self._with_nodes, allowed_by)]
        return list(preferred(models, searches, project=self._project, charge=charge))

    def on_loan(self, pods: Sequence[Consumer], lender: Project, *, beside: Iterable[Consumer]) -> list[GpuModel]:
        labels = (self._model_labels(pod) or pod.shape.basis.node_labels for pod in beside)
        return self._for_all(pods, _matching(labels, lender.models or self._project.models_for_loans), self._with_nodes)

    def of_its_gang(self, pods: Sequence[Consumer], *, beside: Iterable[Consumer]) -> list[GpuModel]:
        """In a project that lists no models, a gang on a loan may still have one of its lender's."""
        for member in beside:
            basis = member.shape.basis
            model = self._pins.get(member.uid) or GpuModel(basis.model, basis.node_labels & member.node_selector)
            if model.name and model.selector:
                return self._for_all(pods, (model,), allowed_by)
        return []

    def _model_labels(self, pod: Consumer) -> Labels:
        basis = pod.shape.basis
        if model := self._pins.get(pod.uid):
            return model.selector | basis.node_labels
        if not pod.shape.lender and (model := basis.model_in(self._project)):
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


def _matching(of_members: Iterable[Labels], models: tuple[GpuModel, ...]) -> tuple[GpuModel, ...]:
    """Return those that the running members of a gang leave to the others."""
    labels = next(filter(None, of_members), None)
    return tuple(model for model in models if model.selector <= labels) if labels else models
