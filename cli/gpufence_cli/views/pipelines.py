"""Pipelines through the Kubernetes API alone, so that these commands need no route to the controller."""

import asyncio
import secrets
import time

from gpufence.errors import InputError, UnhealthyError
from gpufence.kube.client import Api
from gpufence.kube.conditions import find_condition
from gpufence.kube.errors import ApiError
from gpufence.quantities import format_mib, parse_memory_mib
from gpufence_cli.failures import REFUSED, complain
from gpufence_cli.options import Format
from gpufence_cli.rendering import bar, is_for_programs, print_document, say
from gpufence_cli.tables import Cell, Coloured, print_table
from gpufence_pipelines.resource import REQUEST_ANNOTATION, Pipeline, phase_to_json, pipelines_path

_POLL_SECONDS = 0.25
# Longer than the controller's Lease, after which a successor would have spoken.
_SILENCE_SECONDS = 30
_COLOURS = {"Ready": "green", "Missing": "red", "Stopped": None}


async def _pipelines(api: Api, name: str | None, *, everywhere: bool = False) -> list[Pipeline]:
    try:
        bodies = await api.items(
            pipelines_path(None if everywhere else api.namespace),
            {"fieldSelector": f"metadata.name={name}"} if name else {},
        )
    except ApiError as error:
        if error.status == 404:
            raise UnhealthyError(
                "this cluster has no pipelines: install the chart with pipelines.enabled=true"
            ) from error
        raise
    if not bodies:
        what = f"GPUPipeline {name}" if name else "GPUPipeline"
        raise UnhealthyError(f"no {what}" if everywhere else f"no {what} in namespace {api.namespace}")
    return list(map(Pipeline.from_object, bodies))


async def show_pipelines(api: Api, *, name: str | None, everywhere: bool, output: Format) -> None:
    pipelines = await _pipelines(api, name, everywhere=everywhere)
    if is_for_programs(output):
        entries = [
            {"namespace": p.namespace, "name": p.body["metadata"]["name"], "spec": p.body["spec"], "status": p.status}
            for p in pipelines
        ]
        print_document({"pipelines": entries}, output)
        return
    for number, pipeline in enumerate(pipelines):
        if number:
            say()
        _print(pipeline)


def _print(pipeline: Pipeline) -> None:
    ready, budget = find_condition(pipeline.body, "Ready"), pipeline.spec.memory_budget
    used = parse_memory_mib(pipeline.status.get("memoryUsed", "0"))
    message = ready.get("message", "The controller has not seen it yet.")
    say(f"{pipeline.namespace}/{pipeline.body['metadata']['name']}: {message}")
    say(f"Budget: {bar(used, budget)} {format_mib(used)}/{format_mib(budget)}")
    states = {each["name"]: each for each in pipeline.status.get("services", ())}
    rows: list[list[Cell]] = []
    for service in pipeline.spec.services:
        seen = states.get(service.name, {})
        state, phases, holders = seen.get("state", "-"), ",".join(service.phases), ",".join(seen.get("heldBy", ()))
        shown = Coloured(state, _COLOURS.get(state, "yellow"))
        rows.append(
            [service.name, shown, seen.get("memory", "-"), str(service.priority), phases or "-", holders or "-"]
        )
    print_table(("SERVICE", "STATE", "MEMORY", "PRIORITY", "PHASES", "HELD BY"), rows, right=("MEMORY", "PRIORITY"))


async def prepare_phase(api: Api, *, phase: str, name: str | None, force: bool, output: Format) -> int:
    pipeline, *others = await _pipelines(api, name)
    if others:
        raise InputError(f"namespace {api.namespace} has several pipelines: choose one with --pipeline")
    if not pipeline.spec.needed_by(phase):
        raise InputError(pipeline.spec.explain_unknown(phase))
    request = secrets.token_hex(4) + ("-force" if force else "")
    patch = {"metadata": {"annotations": {REQUEST_ANNOTATION: request}}, "spec": {"phase": phase_to_json(phase)}}
    pipeline, began, said = Pipeline.from_object(await api.patch(pipeline.path, patch)), time.monotonic(), ""
    heard, heard_at = pipeline.status, began

    while pipeline.status.get("observedRequest") != request:
        ready = find_condition(pipeline.body, "Ready")
        if pipeline.request != request or pipeline.spec.phase != phase:
            raise UnhealthyError(f"someone else has since asked for phase {pipeline.spec.phase}")
        if ready.get("reason") == "Preparing" and ready["message"] != said:
            complain(said := ready["message"], prefix=f"{time.monotonic() - began:4.0f}s")
        if pipeline.status != heard:
            heard, heard_at = pipeline.status, time.monotonic()
        if time.monotonic() - heard_at > _SILENCE_SECONDS:
            raise UnhealthyError("the pipeline controller does not answer. It will prepare the phase when it is back")
        await asyncio.sleep(_POLL_SECONDS)
        pipeline = Pipeline.from_object(await api.get(pipeline.path))

    ready = find_condition(pipeline.body, "Ready")
    success = ready["status"] == "True" and pipeline.status.get("phase") == phase
    if is_for_programs(output):
        failure = {} if success else {"error": ready["reason"], "message": ready["message"]}
        print_document({"success": success, "phase": phase_to_json(phase), **failure}, output)
    elif success:
        say(ready["message"], colour="green")
    else:
        complain(f"{ready['reason']}: {ready['message']}")
    return 0 if success else REFUSED
