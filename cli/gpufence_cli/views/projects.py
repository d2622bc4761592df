"""`gpufence projects`: use against quota."""

from collections.abc import Iterator
from datetime import UTC, datetime

from gpufence.api import names
from gpufence.api.statuses import project_status_of
from gpufence.kube.client import Api
from gpufence.kube.conditions import timestamp
from gpufence.kube.objects import Json
from gpufence.quota.codec import decode_ledger
from gpufence.quota.dimensions import (
    DIMENSIONS,
    GPUS,
    PODS,
    RESOURCES,
    amounts_from_json,
    amounts_to_json,
    format_amount,
)
from gpufence.quota.policy import Project, limits_in
from gpufence.quota.reserved import reserved_in
from gpufence.quota.usage import NOTHING, Usage, total
from gpufence.settings import Settings
from gpufence_cli.cluster import installed_settings, require
from gpufence_cli.failures import complain
from gpufence_cli.options import Format
from gpufence_cli.rendering import bar, format_amounts, is_for_programs, print_document, say
from gpufence_cli.tables import Cell, Coloured, print_table

_HEADINGS = ("PROJECT", "MODE", *(each.heading for each in RESOURCES.values()), "NAMESPACES", "NOTES")
_NARROW = ("PROJECT", "GPUS", "EXCLUSIVE", "MEMORY", "THREADS", "NOTES")
_MAX_NAMESPACES_SHOWN = 3


async def show_projects(api: Api, *, namespace: str | None, output: Format) -> None:
    bodies, settings = await require(api.items(names.PROJECTS_PATH), "GPUProjects"), await installed_settings(api)
    entries = [_entry(body, settings, now=api.clock.now()) for body in bodies]
    entries = [entry for entry in entries if namespace is None or namespace in entry["namespaces"]]
    if is_for_programs(output):
        print_document({"projects": entries}, output)
    elif entries:
        wide = output == "wide"
        print_table(_HEADINGS, [row for each in entries for row in _rows(each, wide=wide)], only=_NARROW, wide=wide)
        for entry in entries:
            _print_remarks(entry)
    else:
        complain(f"no GPUProject has namespace {namespace}" if namespace else "no GPUProject", prefix="none")


def _entry(body: Json, settings: Settings, *, now: float) -> Json:
    project, status = Project.from_object(body, now=now), project_status_of(body)
    troubles = (
        each for each in status.get("conditions", ()) if (each["status"] == "True") != (each["type"] == "Ready")
    )
    reserved = reserved_in(decode_ledger(status.get("ledger", "")), project)
    problems = [each["reason"] for each in troubles]
    if status.get("observedGeneration") != project.generation:
        problems.append("NotCountedYet")
    used_on = {each["name"]: each["used"] for each in status.get("models", ())}
    return {
        "name": project.name,
        "mode": settings.mode_of(project.spec.mode),
        "namespaces": status.get("namespaces", []),
        "quota": amounts_to_json(project.quota),
        "used": status.get("used", {}),
        "models": [
            {"name": name, "quota": amounts_to_json(project.quota, name), "used": used_on.get(name, {})}
            for name, _ in project.models
        ],
        "pool": project.pool or None,
        "lent": status.get("lent") or NOTHING.to_json(),
        "borrowed": status.get("borrowed") or NOTHING.to_json(),
        "extraQuota": [
            amounts_to_json(limits_in(extra)) | {"until": timestamp(datetime.fromtimestamp(extra.until, UTC))}
            for extra in sorted(project.extras, key=lambda extra: extra.until)
        ],
        "reserved": total(each.amounts for each in reserved).to_json(),
        "whenFull": project.spec.when_full,
        "waitingPods": status.get("waitingPods", 0),
        "holds": status.get("holds", []),
        "uncappedPods": status.get("uncappedPods", 0),
        "problems": problems,
    }


def _rows(entry: Json, *, wide: bool) -> Iterator[list[Cell]]:
    """The project's, and one for each of its models."""
    spaces, held = entry["namespaces"], sum(hold["held"]["gpus"] for hold in entry["holds"])
    more = f" and {len(spaces) - _MAX_NAMESPACES_SHOWN} more" if len(spaces) > _MAX_NAMESPACES_SHOWN else ""
    counts = (
        (entry["waitingPods"], "waiting"),
        (entry["reserved"]["gpus"], "reserved"),
        (held, "held"),
        (entry["lent"]["gpus"], "lent"),
        (entry["borrowed"]["gpus"], "borrowed"),
        (entry["uncappedPods"], "uncapped"),
    )
    notes = [*entry["problems"], *(f"{count} {what}" for count, what in counts if count)]
    if entry["mode"] == "Audit" and not wide:
        notes.insert(0, "Audit")
    yield [
        entry["name"],
        entry["mode"],
        *_use_of(entry, wide=wide),
        ",".join(spaces[:_MAX_NAMESPACES_SHOWN]) + more or "-",
        Coloured(", ".join(notes) or "-", "yellow" if entry["problems"] else None),
    ]
    for model in entry["models"]:
        yield [f"{entry['name']}/{model['name']}", "-", *_use_of(model, wide=wide), "-", "-"]


def _print_remarks(entry: Json) -> None:
    for key in ("lent", "borrowed"):
        if amounts := format_amounts(entry[key] | {"pods": 0}):
            say(f"Project {entry['name']} has {key}: {amounts}")
    for extra in entry["extraQuota"]:
        say(f"Project {entry['name']} has extra quota until {extra['until']}: {format_amounts(extra | {'until': 0})}")


def _use_of(entry: Json, *, wide: bool) -> Iterator[str]:
    used, quota = Usage.from_json(entry["used"]), amounts_from_json(entry["quota"])
    for dimension in DIMENSIONS:
        amount, limit = format_amount(dimension, used[dimension]), quota.get(dimension)
        if limit is None:
            # A project cannot limit its pods, so that is not worth saying.
            yield f"{amount} (no limit)" if wide and dimension != PODS else amount
        elif limit and (wide or dimension == GPUS):
            yield f"{bar(used[dimension], limit)} {amount}/{format_amount(dimension, limit)}"
        else:
            yield f"{amount}/{format_amount(dimension, limit)}"
