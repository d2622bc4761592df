"""The checks on a GPUProject or MPSConfig that need other objects, and so cannot be in the CRD schema.

Only what a save changes is judged, so that an object which others have overtaken can still be edited.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence

from gpufence.admission import models
from gpufence.admission.fleet import KnownNode
from gpufence.admission.verdict import Verdict
from gpufence.api.specs import Amounts, ConfigSpec
from gpufence.quota.dimensions import EXCLUSIVE_GPUS, Dimension
from gpufence.quota.policy import Project, lenders_of, limits_in
from gpufence.refusals import ConfigOverCeiling, NamespaceTaken
from gpufence.text import quoted

MOVE_SECONDS = 45
"""How long the waiting pods of a namespace that has left its project go on waiting, in case it is only being moved."""


def decide_project(
    project: Project,
    *,
    old: Project | None,
    others: Collection[Project],
    exempt: frozenset[str],
    missing: Iterable[str] = (),
    nodes: Sequence[KnownNode] | None = None,
) -> Verdict:
    added = set(project.spec.namespaces).difference(old.spec.namespaces if old else ())
    refusals = [
        NamespaceTaken(project=project.name, namespace=namespace, owner=other.name)
        for other in others
        if other.name != project.name
        for namespace in sorted(added.intersection(other.spec.namespaces))
    ]
    warnings = [
        f'namespace "{namespace}" is exempt from gpufence: its pods are neither limited nor counted.'
        for namespace in sorted(added & exempt)
    ]
    warnings += [f'namespace "{namespace}" does not exist yet.' for namespace in sorted(added.intersection(missing))]
    if old and old.waits and set(old.spec.namespaces).difference(project.spec.namespaces):
        warnings.append(
            f"pods that wait in a removed namespace are all released, unless it joins another project within "
            f"{MOVE_SECONDS} s."
        )
    if old and old.pool and not project.waits:
        warnings.append("pods of other projects that run on this quota will be evicted, each after its minRuntime.")
    is_new_pool = project.pool and not (old and old.pool == project.pool)
    if is_new_pool and not lenders_of(project, others):
        warnings.append(f"no other project that waits is in pool {quoted(project.pool)} yet.")
    if nodes is not None and not (old and old.models == project.models):
        warnings += models.project_warnings(project, nodes)
    known = set(_surprises(old)) if old else set()
    return Verdict(tuple(refusals), (*warnings, *(each for each in _surprises(project) if each not in known)))


def _surprises(project: Project) -> Iterator[str]:
    """What is valid, but unlikely to be meant."""
    spec = project.spec
    if not spec.namespaces and spec.namespace_selector is None:
        yield "this project has no namespaces: set spec.namespaces or spec.namespaceSelector."
    if (selector := spec.namespace_selector) and not (selector.match_labels or selector.match_expressions):
        yield "an empty spec.namespaceSelector matches every namespace."
    if spec.idle.action == "Evict" and not spec.idle.after:
        yield "spec.idle.action has no effect without spec.idle.after."
    if "exclusive_gpus" in spec.quota.model_fields_set and EXCLUSIVE_GPUS not in project.quota:
        yield "spec.quota.exclusiveGpus: 0 sets no limit here. It means none only where memory or threads are limited."
    if "queue" in spec.model_fields_set and not project.waits:
        yield "spec.queue has no effect without spec.whenFull: Wait."
    if "lending" in spec.model_fields_set and not project.waits:
        yield "spec.lending has no effect without spec.whenFull: Wait."
    if {"lend", "borrow"} & spec.lending.model_fields_set and not spec.lending.pool:
        yield "spec.lending.lend and borrow have no effect without spec.lending.pool."
    for index, extra in enumerate(spec.extra_quota):
        if extra not in project.extras:
            yield f"spec.extraQuota[{index}] has ended, and adds nothing."
        elif unlimited := [each.resource for each in limits_in(extra) if each not in project.quota]:
            yield f"spec.extraQuota[{index}].{unlimited[0]} has no effect: the project has no such limit."
    for dimension, limit in project.quota.items():
        if dimension.model and limit > project.quota.get(dimension.on_any_model, limit):
            yield f"the quota on {dimension.name} is above the project's own, which still applies."
    if 0 < spec.quota.memory < spec.per_container.memory:
        yield "spec.perContainer.memory is above spec.quota.memory, so a pod that gets it as its default is refused."


def decide_config(config: ConfigSpec, *, old: ConfigSpec | None, project: Project | None, namespace: str) -> Verdict:
    before = set(config_overruns(old, project)) if old else set()
    refusals = tuple(each for each in config_overruns(config, project) if each not in before)
    if project is None:
        return Verdict(
            refusals, (f"namespace {quoted(namespace)} belongs to no GPUProject, so this has no effect yet.",)
        )
    zeros = (key for key, amount in config.max.model_dump(by_alias=True, exclude_unset=True).items() if not amount)
    return Verdict(refusals, tuple(f"spec.max.{key}: 0 sets no limit, so the project's applies." for key in zeros))


def config_overruns(config: ConfigSpec, project: Project | None) -> Iterator[ConfigOverCeiling]:
    """Yield each amount in a config that a ceiling overrides."""
    if project is not None:
        yield from _overruns("max", config.max, project.spec.per_container, project.name)
        yield from _overruns("defaults", config.defaults, project.spec.per_container, project.name)
    yield from _overruns("defaults", config.defaults, config.max, "")


def _overruns(section: str, amounts: Amounts, ceilings: Amounts, project: str) -> Iterator[ConfigOverCeiling]:
    for name, info in type(amounts).model_fields.items():
        dimension, amount, ceiling = Dimension(info.alias or name), getattr(amounts, name), getattr(ceilings, name)
        if 0 < ceiling < amount:
            yield ConfigOverCeiling(
                project=project, section=section, dimension=dimension, amount=amount, ceiling=ceiling
            )
