"""Which of its project's models a pod may get, by its own words and by the nodes that are known."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import cast

from gpufence.admission.affinity import own_node_affinity, placed_node_affinity
from gpufence.admission.fleet import KnownNode, Reach, ReachOf, distinct_kinds
from gpufence.api import names
from gpufence.kube.objects import Body, Json, Pod, gates_of
from gpufence.kube.selectors import could_select, required_terms
from gpufence.quota.model_choice import preferred
from gpufence.quota.models import GpuModel, NodeNeeds, allowed_by, label_keys_of, model_named
from gpufence.quota.policy import Project
from gpufence.quota.usage import Usage
from gpufence.refusals import NoModel, NotMutated, Refusal
from gpufence.requests.gangs import gang_size_of
from gpufence.requests.grants import Grant
from gpufence.requests.models import needs_of, pinned_model, wanted_model
from gpufence.text import listed, quoted

# Even a T4 has this much.
_ANY_GPUS_MIB = 14 * 1024
_ON_EVERY_NODE = ("kubernetes.io/os", "kubernetes.io/arch", "nvidia.com/gpu.present")


def models_in_its_words(pod: Pod, project: Project) -> tuple[GpuModel, ...]:
    """Return those that its annotation, nodeSelector and own affinity allow."""
    wanted, spec = wanted_model(pod), _with_affinity(pod, own_node_affinity(pod))["spec"]
    models = [
        model for model in project.models if wanted in ("", model.name) and could_select(spec, dict(model.selector))
    ]
    # Mutation may be called twice.
    pinned = _pinned(pod, models)
    return (pinned,) if pinned else tuple(models)


def could_lend_a_model(pod: Pod, charge: Usage, project: Project, lender: Project) -> bool:
    if not lender.models:
        return not project.models or bool(set(models_in_its_words(pod, project)) & set(project.models_for_loans))
    spec, wanted = _with_affinity(pod, own_node_affinity(pod))["spec"], model_named(wanted_model(pod), project.models)
    return any(
        (wanted_model(pod) in ("", model.name) or (wanted and wanted.selector == model.selector))
        and could_select(spec, dict(model.selector))
        and lender.could_hold(charge, model)
        for model in lender.models
    )


def reach_within(models: Sequence[GpuModel], reach_of: ReachOf) -> ReachOf:
    """As if the cluster had no other nodes."""

    def within(pod: Pod) -> Reach | None:
        spec = _with_affinity(pod, own_node_affinity(pod))["spec"]
        pairs = [(reach_of(_on({}, model)), reach_of(_on(spec, model))) for model in models]
        if not (known := [(all_of_it, own) for all_of_it, own in pairs if all_of_it and own]):
            return None
        return Reach(
            distinct_kinds(node for all_of_it, _ in known for node in all_of_it.selected),
            distinct_kinds(node for _, own in known for node in own.selected),
            distinct_kinds(node for _, own in known for node in own.usable),
        )

    return within


def find_models(needs: NodeNeeds, models: tuple[GpuModel, ...], *, reach_of: ReachOf) -> Sequence[GpuModel]:
    """A ModelFinder. A model that has no node at all counts, so that its pool can be scaled up from zero. But a pod
    that not just any GPU will do for would rather have one that is known to suit it."""
    spec, suitable, empty = needs.spec(), [], []
    for model in allowed_by(needs, models):
        reach = reach_of(_on(spec, model))
        if spec.get("nodeName"):
            if reach is None or reach.selected:
                suitable.append(model)
        elif reach and any(_is_enough(node, needs) for node in reach.usable):
            suitable.append(model)
        elif (all_of_it := reach_of(_on({}, model))) is None or all(
            node.awaits_its_agent for node in all_of_it.selected
        ):
            empty.append(model)
    if suitable:
        empty = [model for model in empty if not _is_particular(needs, model)]
    return [model for model in models if model in suitable or model in empty]


def with_models(pod: Pod, grant: Grant, project: Project, reach_of: ReachOf | None, *, mutated: bool) -> Grant:
    """Add to a placed grant the models that it may get."""
    models = models_in_its_words(pod, project)
    if mutated and not _is_gated(pod):
        return grant._replace(models=tuple(filter(None, [_pinned(pod, models)])))
    if not mutated:
        pod = grant.conversion.pod if grant.conversion else pod
        pod = _with_affinity(pod, placed_node_affinity(pod, grant.placement))
    needs, counted = needs_of(pod, grant), grant.charge.plus(grant.named_claims)
    counted = counted.times(gang_size_of(pod)) if project.waits and not pod["spec"].get("nodeName") else counted
    searches = [partial(find_models, needs, reach_of=reach_of)] if reach_of else []
    if not reach_of or not pod["spec"].get("nodeName"):
        searches.append(partial(allowed_by, needs))
    found = preferred(models, searches, project=project, charge=counted)
    return grant._replace(models=tuple(found[:1] if needs.names_a_claim else found))


def model_refusals(pod: Pod, grant: Grant, project: Project, *, mutated: bool) -> Iterator[Refusal]:
    all_names, wanted = tuple(model.name for model in project.models), wanted_model(pod)
    if grant.models:
        return
    if wanted and wanted not in all_names:
        yield NoModel(project=project.name, models=all_names, cause="unknown", subject=wanted)
    elif not models_in_its_words(pod, project):
        yield NoModel(project=project.name, models=(wanted,) if wanted else all_names, cause="selector")
    elif mutated and not _is_gated(pod):
        yield NotMutated(project=project.name, paths=("/spec/nodeSelector",), variables=())
    elif node := pod["spec"].get("nodeName"):
        yield NoModel(project=project.name, models=(wanted,) if wanted else all_names, cause="node", subject=node)
    else:
        yield NoModel(project=project.name, models=all_names, cause="length")


def chooses_at_release(grant: Grant, project: Project) -> bool:
    """Whether its model depends on which has room. Only the ledger can say that, and mutation has no part in it."""
    return len(grant.models) > 1 and project.has_quota_on(grant.models[0])


def pod_warnings(pod: Pod, project: Project) -> Iterator[str]:
    if wanted_model(pod) and not project.models:
        yield f"annotation {names.MODEL_ANNOTATION} has no effect: the project lists no models. Use a nodeSelector."


def project_warnings(project: Project, nodes: Sequence[KnownNode]) -> Iterator[str]:
    matched = [[model for model in project.models if model.matches(node.labels)] for node in nodes]
    for model in project.models:
        if not any(model in each for each in matched):
            seen = sorted({node.labels[key] for node in nodes for key, _ in model.selector if key in node.labels})
            hint = f"The nodes have {listed([quoted(each) for each in seen], most=5)}. " if seen else ""
            yield f"model {quoted(model.name)} matches no GPU node. {hint}Its pods wait for an autoscaler to add one."
    for first, second in dict.fromkeys((each[0], each[1]) for each in matched if len(each) > 1):
        yield (
            f"some nodes match both model {quoted(first.name)} and {quoted(second.name)}, so a pod can run on them "
            "within the quota of either."
        )


def _pinned(pod: Pod, models: Iterable[GpuModel]) -> GpuModel | None:
    model = model_named(pinned_model(pod), models)
    return model if model and model.matches(pod["spec"].get("nodeSelector") or {}) else None


def _is_gated(pod: Pod) -> bool:
    return names.QUOTA_GATE in gates_of(pod)


def _with_affinity(pod: Pod, node_affinity: Json) -> Pod:
    return cast(Pod, {**pod, "spec": {**(pod.get("spec") or {}), "affinity": {"nodeAffinity": node_affinity}}})


def _on(spec: Body, model: GpuModel) -> Pod:
    """Without containers, so that all of its affinity is taken for its own."""
    kept = {key: spec[key] for key in ("nodeName", "affinity", "tolerations") if key in spec}
    selector = {**(spec.get("nodeSelector") or {}), **dict(sorted(model.selector))}
    return cast(Pod, {"spec": kept | {"nodeSelector": selector}})


def _is_enough(node: KnownNode, needs: NodeNeeds) -> bool:
    has_units = all(name in node.units and node.units[name] >= count for name, count in needs.units)
    return has_units and (node.share_mib is None or node.share_mib >= needs.memory_mib)


def _is_particular(needs: NodeNeeds, model: GpuModel) -> bool:
    spec, terms = needs.spec(), required_terms(needs.spec())
    keys = {*spec.get("nodeSelector", ())}
    keys.update(each["key"] for term in terms for part in term.values() for each in part or ())
    open_keys = keys.difference(label_keys_of([model]), _ON_EVERY_NODE)
    selects = any(not key.startswith(f"{names.GROUP}/") for key in open_keys)
    return selects or needs.memory_mib > _ANY_GPUS_MIB or any("/mig-" in name for name, _ in needs.units)
