"""Read, judge, print."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path

from gpufence.errors import InputError
from gpufence.settings import load_settings
from gpufence.text import quoted
from gpufence.usage import Usage
from gpufence_cli.check.judging import Result, judge
from gpufence_cli.check.manifests import Manifest, read_manifests
from gpufence_cli.check.world import CONFIG, NAMESPACE, PROJECT, World, read_world
from gpufence_cli.cluster import on_cluster
from gpufence_cli.failures import BAD_INPUT, REFUSED, complain
from gpufence_cli.options import Format, Target
from gpufence_cli.rendering import format_amounts, print_document, say

_COLOURS = {"admitted": "green", "refused": "red", "not judged": "yellow"}
_APPLY_ORDER = {NAMESPACE: 0, PROJECT: 1, CONFIG: 2}


def run_check(files: Sequence[Path], policy: Sequence[Path] | None, target: Target, *, output: Format) -> int:
    manifests, errors = read_manifests(files)
    if not manifests:
        raise InputError("\n".join(map(str, errors)))
    world = _offline_world(policy, target) if policy else on_cluster(target, partial(read_world, manifests=manifests))

    # Policies among the files apply to the other files, wherever they stand.
    judged: dict[int, list[Result]] = {}
    for index, manifest in sorted(enumerate(manifests), key=lambda pair: _APPLY_ORDER.get(pair[1].kind, 3)):
        try:
            judged[index] = judge(manifest, world)
            if all(result.verdict != "refused" for result in judged[index]):
                world.add(manifest)
        except InputError as error:
            errors.append(error)
    results = [result for index in sorted(judged) for result in judged[index]]

    if output == "table":
        _print_results(results)
    else:
        print_document({"results": list(map(asdict, results)), "errors": list(map(str, errors))}, output)
    for failure in errors:
        complain(str(failure))
    return BAD_INPUT if errors else REFUSED if any(result.verdict == "refused" for result in results) else 0


def _offline_world(policy: Sequence[Path], target: Target) -> World:
    manifests, errors = read_manifests(policy)
    world = World(settings=load_settings(), default_namespace=target.namespace or "default")
    for manifest in manifests:
        try:
            world.add(manifest)
            _add_use(world, manifest)
        except InputError as error:
            errors.append(error)
    if errors:
        raise InputError("\n".join(map(str, errors)))
    if not world.projects:
        raise InputError(f"--policy: no GPUProject in {', '.join(map(str, policy))}")
    return world


def _add_use(world: World, manifest: Manifest) -> None:
    """A project from `kubectl get -o yaml` says what is in use."""
    if manifest.kind == PROJECT:
        with suppress(KeyError, TypeError, ValueError):
            world.used[manifest.name] = Usage.from_json(manifest.body["status"]["used"])


def _print_results(results: Sequence[Result]) -> None:
    for result in results:
        if result.verdict == "no GPU" and not result.warnings:
            continue
        subject = " ".join(filter(None, (f"{result.kind}/{result.name}", result.template)))
        where = f" in {result.namespace}" * bool(result.namespace) + f" (project {result.project})" * bool(
            result.project
        )
        say(f"{result.place}: {subject}{where}: {result.verdict}", colour=_COLOURS.get(result.verdict))
        for line in "\n".join(result.refusals).splitlines():
            say(f"  {line}")
        for container, variables in result.variables.items():
            if variables:
                say(f"  container {quoted(container)}: {' '.join(f'{k}={v}' for k, v in variables.items())}")
        if result.charge:
            say(f"  charge per pod: {format_amounts(result.charge | {'pods': 0})}")
        for label, lines in (("warning", result.warnings), ("note", result.notes)):
            for line in lines:
                say(f"  {label}: {line}")
    if counts := Counter(result.verdict for result in results):
        say(
            ", ".join(
                f"{count} {'with ' * (verdict == 'no GPU')}{verdict}" for verdict, count in sorted(counts.items())
            )
        )
