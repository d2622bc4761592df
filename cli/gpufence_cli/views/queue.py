"""`gpufence queue`: who waits for quota, in which order, and for what."""

from typing import NamedTuple

from pydantic.alias_generators import to_camel

from gpufence.admission.line_view import Place
from gpufence.admission.quota_view import LINE_QUERY, Loan, loans_of
from gpufence.api import names
from gpufence.errors import UnhealthyError
from gpufence.kube.client import Api
from gpufence.kube.objects import Json
from gpufence.quantities import format_duration
from gpufence.quota.lanes import Cause
from gpufence.text import counted, quoted
from gpufence_cli.cluster import if_allowed
from gpufence_cli.cluster_state import ask_webhook, no_answer_in, read_cluster_state
from gpufence_cli.failures import complain
from gpufence_cli.lines import read_lines
from gpufence_cli.options import Format, Target
from gpufence_cli.rendering import format_amounts, is_for_programs, print_document, say
from gpufence_cli.tables import Cell, print_table
from gpufence_cli.views.reservations import loan_entry, print_loans

_HEADINGS = ("PROJECT", "PLACE", "NAMESPACE", "NAME", "USER", "PRIORITY", "REQUEST", "MODELS", "WAITED", "WAITS FOR")
_NARROW = ("PLACE", "NAME", "USER", "REQUEST", "MODELS", "WAITED", "WAITS FOR")
_IN_SHORT = {
    Cause.QUOTA: "quota",
    Cause.USER_QUOTA: "user's limit",
    Cause.TURN: "its turn",
    Cause.GANG: "its gang",
    Cause.TOO_LARGE: "larger quota",
    Cause.NO_MODEL: "a model",
    Cause.OTHER_GATE: "another gate",
}


class _Found(NamedTuple):
    lines: dict[str, list[Place]]
    loans: list[Loan]
    hidden: list[str]


async def show_queue(
    api: Api, target: Target, *, project: str | None, user: str | None, model: str | None, output: Format
) -> None:
    everywhere = target.all_namespaces or (bool(project) and not target.namespace)
    lines, loans, hidden = await _as_viewer(api, project, everywhere=everywhere) or await _from_webhook(
        api, project, everywhere=everywhere
    )
    entries = [
        {"project": name} | {to_camel(field): value for field, value in place.model_dump().items()}
        for name, places in sorted(lines.items())
        for place in places
        if user in (None, place.user) and model in (None, *place.models)
    ]
    if is_for_programs(output):
        print_document({"pods": entries, "loans": list(map(loan_entry, loans)), "hidden": hidden}, output)
    elif entries:
        _print(entries, wide=output == "wide")
    else:
        whose = f" of user {quoted(user)}" if user else ""
        where = f" in namespace {api.namespace}" if hidden else f" in project {min(lines)}" if len(lines) == 1 else ""
        on_model = f" on model {quoted(model)}" if model else ""
        complain(f"no pod{whose} waits for quota{on_model}{where}", prefix="none")
    if not is_for_programs(output):
        print_loans(loans)
    if hidden:
        complain(f"{'; '.join(hidden)}. The ClusterRole gpufence-viewer shows them.", prefix="hidden")


async def _as_viewer(api: Api, project: str | None, *, everywhere: bool) -> _Found | None:
    """Return None to someone who may not see all projects and pods."""
    if await if_allowed(api.get(names.PROJECTS_PATH, {"limit": "1"})) is None:
        return None
    state = await read_cluster_state(api, namespaces=None)
    if project and project not in state.projects:
        raise UnhealthyError(f"there is no project {quoted(project)}: see `gpufence projects`")
    wanted = (
        [project] if project else list(state.projects) if everywhere else [state.context(api.namespace).project_name]
    )
    if wanted == [""]:
        raise _no_project(api)
    if (lines := await if_allowed(read_lines(api, state))) is None:
        return None
    ledgers = [(name, state.ledger_of(name)) for name in state.projects]
    loans = {loan for name in wanted for loan in loans_of(name, ledgers)}
    return _Found({name: lines.places(name) for name in wanted}, sorted(loans), [])


async def _from_webhook(api: Api, project: str | None, *, everywhere: bool) -> _Found:
    if (view := await ask_webhook(api, api.namespace, query=LINE_QUERY)) is None:
        raise no_answer_in(api.namespace)
    if view.project is None:
        raise _no_project(api)
    if project not in (None, view.project):
        raise UnhealthyError(f"you may see only the line of your namespace's project, which is {view.project}")
    places, hidden = view.line or [], []
    if (others := view.waiting_pods - sum(place.cause != "OtherGate" for place in places)) > 0:
        hidden.append(f"{counted(others, 'more pod')} in this line")
    if everywhere and not project:
        hidden.append("other projects")
    return _Found({view.project: places}, view.loans, hidden)


def _no_project(api: Api) -> UnhealthyError:
    return UnhealthyError(f"namespace {api.namespace} belongs to no GPUProject: choose another with -n, or all with -A")


def _print(entries: list[Json], *, wide: bool) -> None:
    differing = [key.upper() for key in ("project", "namespace") if len({each[key] for each in entries}) > 1]
    narrow = (*_NARROW, *differing)
    rows = [_row(entry, wide=wide) for entry in entries]
    print_table(_HEADINGS, rows, right=("PLACE", "PRIORITY", "WAITED"), only=narrow, wide=wide)
    if not wide:
        say(f"{entries[0]['name']} waits for {entries[0]['waitsFor']}.")


def _row(entry: Json, *, wide: bool) -> list[Cell]:
    request = entry["request"]
    in_short = counted(request["gpus"], "whole GPU" if request["exclusiveGpus"] == request["gpus"] else "GPU")
    if request["memory"] != "0":
        in_short += f", {request['memory']}"
    return [
        *(str(entry[key] or "-") for key in ("project", "place", "namespace", "name", "user")),
        str(entry["priority"]),
        format_amounts(request | {"pods": 0}) if wide else in_short,
        ",".join(entry["models"]) or "-",
        format_duration(entry["waitedSeconds"]),
        entry["waitsFor"] if wide else _IN_SHORT[Cause(entry["cause"])],
    ]
