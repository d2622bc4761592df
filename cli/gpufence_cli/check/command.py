"""Read, judge, print."""

import itertools
import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path

from gpufence.admission.fleet import Reach
from gpufence.errors import InputError
from gpufence.kube.client import Api
from gpufence.kube.objects import Json
from gpufence.settings import load_settings
from gpufence.text import quoted
from gpufence_cli.check.judging import Result, judge
from gpufence_cli.check.manifests import CONFIG, NAMESPACE, PROJECT, read_manifests
from gpufence_cli.check.policies import add_policy
from gpufence_cli.cluster import on_cluster
from gpufence_cli.cluster_state import ClusterState, ask_reach, has_live_pod, own_name, read_cluster_state
from gpufence_cli.enforcement import warn_unless_enforced
from gpufence_cli.failures import BAD_INPUT, REFUSED, complain
from gpufence_cli.options import Format, Target
from gpufence_cli.rendering import format_amounts, is_for_programs, print_document, say

_COLOURS = {"admitted": "green", "refused": "red", "not judged": "yellow"}
_APPLY_ORDER = {NAMESPACE: 0, PROJECT: 1, CONFIG: 2}


def run_check(files: Sequence[Path], policy: Sequence[Path] | None, target: Target, *, output: Format) -> int:
    reading = read_manifests(files)
    errors = reading.errors
    if not reading.sources:
        raise InputError("\n".join(map(str, errors)))
    if policy:
        state, user = _offline_world(policy, target), "(you)"
    else:
        state, user = on_cluster(target, partial(_cluster_world, wanted=reading.namespaces))
        state.ask_reach = _reach_asker(target)
        state.has_pod = lambda namespace, name: on_cluster(target, lambda api: has_live_pod(api, namespace, name))

    # Policies among the files apply to the other files, wherever they stand.
    judged: dict[int, list[Result]] = {}
    policies = sorted(reading.policies.items(), key=lambda pair: _APPLY_ORDER[pair[1].kind])
    others = (pair for pair in enumerate(reading.manifests()) if pair[0] not in reading.policies)
    for index, manifest in itertools.chain(policies, others):
        try:
            judged[index] = judge(manifest, state, user=user)
            if all(result.verdict != "refused" for result in judged[index]):
                add_policy(state, manifest)
        except InputError as error:
            errors.append(error)
    results = [result for index in sorted(judged) for result in judged[index]]

    if not is_for_programs(output):
        _print_results(results)
    else:
        print_document({"results": list(map(asdict, results)), "errors": list(map(str, errors))}, output)
    for failure in errors:
        complain(str(failure))
    return BAD_INPUT if errors else REFUSED if any(result.verdict == "refused" for result in results) else 0


def _reach_asker(target: Target) -> Callable[[str, Json], Reach | None]:
    """One dry run for each different set of constraints."""

    @cache
    def ask(namespace: str, constraints: str) -> Reach | None:
        return on_cluster(target, partial(ask_reach, namespace=namespace, constraints=json.loads(constraints)))

    return lambda namespace, constraints: ask(namespace, json.dumps(constraints, default=str))


def _offline_world(policy: Sequence[Path], target: Target) -> ClusterState:
    reading = read_manifests(policy)
    errors = reading.errors
    state = ClusterState(settings=load_settings(), default_namespace=target.namespace or "default")
    for manifest in reading.policies.values():
        try:
            add_policy(state, manifest)
        except InputError as error:
            errors.append(error)
    if errors:
        raise InputError("\n".join(map(str, errors)))
    if not state.projects:
        raise InputError(f"--policy: no GPUProject in {', '.join(map(str, policy))}")
    return state


async def _cluster_world(api: Api, wanted: Sequence[str | None]) -> tuple[ClusterState, str]:
    namespaces = {name or api.namespace for name in wanted if name != ""}
    state, user = await read_cluster_state(api, namespaces=namespaces), await own_name(api)
    for namespace in state.answers.keys() - state.settings.exempt:
        # Raises where nothing could be learnt, which would otherwise read as having no project.
        state.quota_view(namespace, user)
    # These are the namespaces that exist, for someone who may read projects. Admission is off in all or in none.
    if in_a_project := [name for name in state.labels if state.context(name).policy]:
        await warn_unless_enforced(api, min(in_a_project))
    return state, user


def _print_results(results: Sequence[Result]) -> None:
    for result in results:
        if result.verdict == "no GPU" and not result.warnings:
            continue
        subject = " ".join(filter(None, (f"{result.kind}/{result.name}", result.template)))
        where = f" in {result.namespace}" if result.namespace else ""
        if result.project:
            where += f" (project {result.project})"
        say(f"{result.place}: {subject}{where}: {result.verdict}", colour=_COLOURS.get(result.verdict))
        for line in "\n".join(result.refusals).splitlines():
            say(f"  {line}")
        for container, variables in result.variables.items():
            if variables:
                say(f"  container {quoted(container)}: {' '.join(f'{k}={v}' for k, v in variables.items())}")
        if result.charge:
            what = "charge" if result.kind == "ResourceClaim" else "charge per pod"
            say(f"  {what}: {format_amounts(result.charge | {'pods': 0})}")
        if result.models:
            say(f"  model: {', or else '.join(result.models)}")
        for label, lines in (("warning", result.warnings), ("note", result.notes)):
            for line in lines:
                say(f"  {label}: {line}")
    if counts := Counter(result.verdict for result in results):
        say(
            ", ".join(
                f"{count} {'with no GPU' if verdict == 'no GPU' else verdict}"
                for verdict, count in sorted(counts.items())
            )
        )
