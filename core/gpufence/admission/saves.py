"""The checks on a GPUProject or MPSConfig that need other objects, and so cannot be in the CRD schema.

Only what a save changes is judged, so that an object which others have overtaken can still be edited.
"""

from collections.abc import Iterable, Iterator

from gpufence.admission.verdict import Refusal, Verdict
from gpufence.policy import Project
from gpufence.resources import Amounts, ConfigSpec
from gpufence.text import quoted
from gpufence.usage import format_amount


def decide_project(
    project: Project, *, old: Project | None, others: Iterable[Project], exempt: frozenset[str]
) -> Verdict:
    added = set(project.spec.namespaces).difference(old.spec.namespaces if old else ())
    refusals = [
        Refusal(
            "NamespaceTaken",
            f'spec.namespaces: "{namespace}" is already listed by project "{other.name}". Remove it there first.',
        )
        for other in others
        if other.name != project.name
        for namespace in sorted(added.intersection(other.spec.namespaces))
    ]
    warnings = [
        f'namespace "{namespace}" is exempt from gpufence: its pods are neither limited nor counted.'
        for namespace in sorted(added & exempt)
    ]
    return Verdict(tuple(refusals), tuple(warnings))


def decide_config(config: ConfigSpec, *, old: ConfigSpec | None, project: Project | None, namespace: str) -> Verdict:
    before = set(config_overruns(old, project)) if old else set()
    refusals = tuple(Refusal("OverCeiling", each) for each in config_overruns(config, project) if each not in before)
    if project is None:
        return Verdict(
            refusals, (f"namespace {quoted(namespace)} belongs to no GPUProject, so this has no effect yet.",)
        )
    return Verdict(refusals)


def config_overruns(config: ConfigSpec, project: Project | None) -> Iterator[str]:
    """Each amount in a config that a ceiling overrides."""
    if project is not None:
        ceilings, whose = project.spec.per_container, f'the ceiling of project "{project.name}"'
        yield from _overruns("max", config.max, ceilings, whose)
        yield from _overruns("defaults", config.defaults, ceilings, whose)
    yield from _overruns("defaults", config.defaults, config.max, "spec.max")


def _overruns(section: str, amounts: Amounts, ceilings: Amounts, whose: str) -> Iterator[str]:
    for name, info in type(amounts).model_fields.items():
        field, amount, ceiling = info.alias or name, getattr(amounts, name), getattr(ceilings, name)
        if 0 < ceiling < amount:
            asked, most = format_amount(field, amount), format_amount(field, ceiling)
            yield f"spec.{section}.{field}: {asked} is above {whose}, {most}. Set {most} or less."
