"""One result for each pod, workload, claim or policy in a manifest. Each is judged alone."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal, cast

from gpufence.admission import claims, policy_edits, shapes, unmetered, workloads
from gpufence.admission.decision import Context, Decision, decide, quota_refusal
from gpufence.admission.patch import variables_by_container
from gpufence.admission.pod_groups import Group, group_warnings, replicas_at
from gpufence.admission.search import Template, Unjudged, search
from gpufence.admission.sentences import describe, describe_excesses, describe_in_audit, quota_owner
from gpufence.admission.verdict import Verdict
from gpufence.documents import FieldPath, format_path
from gpufence.kube.objects import Json, Pod
from gpufence.quota.dimensions import EXCLUSIVE_GPUS
from gpufence.quota.headroom import excesses, excesses_of_each, headroom
from gpufence.quota.usage import Usage
from gpufence.requests.preemption import is_preemptible
from gpufence.requests.templates import templates_named_by
from gpufence.text import quoted
from gpufence_cli.check.manifests import CONFIG, PROJECT, Manifest
from gpufence_cli.check.policies import read_config, read_project
from gpufence_cli.cluster_state import ClusterState

Outcome = Literal["admitted", "refused", "not judged", "no GPU", "exempt"]


@dataclass(frozen=True, kw_only=True)
class Result:
    """The verdict on one object, or on one pod template inside it."""

    place: str
    kind: str
    name: str
    template: str = ""
    """Where the pod is, inside a custom resource."""
    namespace: str = ""
    project: str = ""
    verdict: Outcome = "no GPU"
    refusals: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    exclusive: bool = False
    variables: dict[str, dict[str, str]] = field(default_factory=dict)
    """By container."""
    models: list[str] = field(default_factory=list)
    """Those that it may get, in their order."""
    charge: Json = field(default_factory=dict)


def judge(manifest: Manifest, state: ClusterState, *, user: str) -> list[Result]:
    """Raises InputError for what the API server would not even parse."""
    document, body = manifest.document, manifest.body
    context = state.context(manifest.namespace(state.default_namespace))
    context = context._replace(user=None if user in state.settings.trusted_creators else user)
    blank = Result(place=document.place(manifest.path), kind=body["kind"], name=manifest.name)
    if manifest.kind == PROJECT:
        project, others = read_project(state, manifest), state.projects.values()
        verdict = policy_edits.decide_project(
            project,
            old=state.projects.get(project.name),
            others=others,
            exempt=state.settings.exempt,
            nodes=state.nodes,
        )
        return [_with_verdict(blank, verdict)]

    blank = replace(blank, namespace=context.namespace, project=context.project_name)
    if manifest.kind == CONFIG:
        config = read_config(manifest)
        verdict = policy_edits.decide_config(config, old=None, project=context.project, namespace=context.namespace)
        return [_with_verdict(blank, verdict)]
    if manifest.kind in claims.CLAIM_KINDS:
        document.validate(shapes.Claim, body, manifest.path)
        results = [_claim(body, blank, context, state)]
    elif manifest.kind in workloads.TEMPLATE_PATHS:
        results = [_workload(manifest, blank, context, state)]
    elif manifest.kind == ("", "Pod"):
        results = [_pod(manifest, Template((), ("spec",), cast(Pod, body)), blank, context, state)]
    else:
        results = list(_custom(manifest, blank, context, state)) or [blank]
    if context.namespace in state.settings.exempt:
        return [blank if all(each.verdict == "no GPU" for each in results) else replace(blank, verdict="exempt")]
    return results


def _claim(body: Json, blank: Result, context: Context, state: ClusterState) -> Result:
    request, verdict = claims.decide_claim(body, context)
    if request is None or context.project is None:
        return _with_verdict(blank, verdict, audit=context.audit) if verdict.refusals else blank
    found = excesses(headroom(context.project, context.user, state.in_use(context)), request.charge)
    if found and not verdict.refusals and body["kind"] == "ResourceClaim" and not context.waits:
        verdict = Verdict((claims.claim_over_quota(body, context, found, could_fit=True),))
    result = _with_verdict(blank, verdict, audit=context.audit)
    return result if result.verdict == "refused" else replace(result, charge=request.charge.to_json())


def _workload(manifest: Manifest, blank: Result, context: Context, state: ClusterState) -> Result:
    manifest.document.validate(shapes.Workload, manifest.body, manifest.path)
    template, path = workloads.template_of(manifest.body), workloads.TEMPLATE_PATHS[manifest.kind]
    _check_shape(manifest, Template(path, (*path, "spec"), template), state)
    # The status in a file describes some earlier object.
    decision = workloads.decide_workload({**manifest.body, "status": None}, context, in_use=state.in_use(context))
    return _with_decision(blank, template, decision, context)


def _pod(manifest: Manifest, template: Template, blank: Result, context: Context, state: ClusterState) -> Result:
    _check_shape(manifest, template, state)
    grant, verdict = decide(template.pod, context)
    if context.policy is not None and not verdict.refusals:
        project = context.policy.project
        if found := excesses_of_each(headroom(project, context.user, state.in_use(context)), grant.charges):
            if manifest.kind == ("", "Pod") and state.has_pod and state.has_pod(context.namespace, manifest.name):
                exists = "a pod of this name exists already, so this one is not judged against the free quota."
                verdict = Verdict(warnings=(*verdict.warnings, exists))
            elif context.waits and context.gates(template.pod, grant):
                owner = quota_owner(project.name, found)
                waits = f"it would wait for the GPU quota of {owner}: {describe_excesses(found)}."
                if project.pool and is_preemptible(template.pod) and not found[0].room.user:
                    waits += " It may also get a loan."
                verdict = Verdict(warnings=(*verdict.warnings, waits))
            else:
                verdict = Verdict((quota_refusal(context, grant, found, could_fit=True),))
    return _with_decision(blank, template.pod, Decision(grant, verdict), context)


def _custom(manifest: Manifest, blank: Result, context: Context, state: ClusterState) -> Iterator[Result]:
    unjudged: dict[FieldPath, Unjudged] = {}
    judged: list[tuple[Template, Result]] = []
    for found in search(manifest.body, state.settings):
        if isinstance(found, Template):
            place = manifest.document.place((*manifest.path, *found.path))
            located = replace(blank, place=place, template=format_path(found.path))
            if (result := _pod(manifest, found, located, context, state)).verdict != "no GPU" or result.warnings:
                judged.append((found, result))
        elif str(found.amount) != "0":
            unjudged.setdefault((*found.path[:-2], found.resource), found)
    yield from _with_group_warnings(manifest, judged, context, state)
    for found in unjudged.values():
        note = (
            f"{format_path(found.path[:-1])} asks for {quoted(found.resource)} outside a pod template. "
            "The pods that are made from it are judged when they are created."
        )
        place = manifest.document.place((*manifest.path, *found.path))
        yield replace(blank, place=place, verdict="not judged", notes=[note])


def _with_group_warnings(
    manifest: Manifest, judged: list[tuple[Template, Result]], context: Context, state: ClusterState
) -> Iterator[Result]:
    """What concerns all of a custom resource's pods together is said of its last GPU template."""
    admitted = [(template, result) for template, result in judged if result.verdict == "admitted" and result.charge]
    groups = [
        Group(template.pod, Usage.from_json(result.charge), replicas_at(manifest.body, template.path))
        for template, result in admitted
    ]
    warnings = list(group_warnings(groups, context, in_use=state.in_use(context)))
    for _, result in judged:
        is_last = bool(admitted) and result is admitted[-1][1]
        yield replace(result, warnings=[*result.warnings, *warnings]) if is_last else result


def _check_shape(manifest: Manifest, template: Template, state: ClusterState) -> None:
    path, spec_path = (*manifest.path, *template.path), (*manifest.path, *template.spec_path)
    shapes.check_pod(manifest.document, template.pod, path=path, spec_path=spec_path, settings=state.settings)


def _with_verdict(result: Result, verdict: Verdict, *, audit: bool = False) -> Result:
    if audit:
        refusals, warnings = [], [*map(describe_in_audit, verdict.refusals), *verdict.warnings]
    else:
        refusals, warnings = list(map(describe, verdict.refusals)), list(verdict.warnings)
    return replace(result, verdict="refused" if refusals else "admitted", refusals=refusals, warnings=warnings)


def _with_decision(result: Result, pod: Pod, decision: Decision, context: Context) -> Result:
    grant, verdict = decision
    notes = list(unmetered.notes(pod, context.settings))
    result = replace(_with_verdict(result, verdict, audit=context.audit), notes=notes)
    if result.verdict == "refused":
        return result
    if not grant.uses_gpus:
        return result if verdict.refusals else replace(result, verdict="not judged" if notes else "no GPU")
    variables = {
        container: {name: value for name, value in wanted.items() if value is not None}
        for container, wanted in ({} if context.audit else variables_by_container(grant, context)).items()
    }
    if grant.conversion:
        templates = templates_named_by(grant.conversion.pod)
        result = replace(result, notes=[*notes, f"its GPUs become claims, from {', '.join(templates)}."])
    charge = grant.charge.to_json() if context.policy else {}
    exclusive, models = bool(grant.charge[EXCLUSIVE_GPUS]), [model.name for model in grant.models]
    return replace(result, exclusive=exclusive, variables=variables, models=models, charge=charge)
