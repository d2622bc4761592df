"""The checks on waiting pods, which fail nothing and so can go unnoticed."""

from collections.abc import Iterator

from gpufence.api import names
from gpufence.kube.client import Api
from gpufence.kube.conditions import find_condition
from gpufence.kube.objects import annotations_of, gates_of
from gpufence.quantities import format_duration
from gpufence.quota.lanes import Cause
from gpufence.quota.preemption import FINDING
from gpufence.text import counted, quoted
from gpufence_cli.doctor.checks import Facts, Outcome, outcome_of
from gpufence_cli.lines import Lines, read_lines

# A controller takes a moment to create all of a gang.
_FORMING_SECONDS = 60


async def check_waiting(api: Api, facts: Facts) -> list[Outcome]:
    lines = Lines(facts.state, {})
    if any(
        names.QUOTA_GATE in gates_of(pod) or names.RELEASED_AT_ANNOTATION in annotations_of(pod) for pod in facts.pods
    ):
        lines = await read_lines(api, facts.state)
    late = {(pod.namespace, pod.membership.gang.name) for pod in lines.in_late_gangs() if pod.membership}
    return [
        outcome_of(
            "Waiting pods that no freed quota will start",
            list(_stuck(lines)),
            "warning",
            "Raise the quota, add the model, complete the gang, or delete them. With the webhook gone for good, a "
            "cluster admin can run gpufence release.",
        ),
        outcome_of(
            "Gangs that have not all found a node",
            [f"{namespace}: gang {quoted(name)}" for namespace, name in sorted(late)],
            "warning",
            "The members that run hold GPUs for nothing. See why the others are Pending, or delete the gang.",
        ),
        outcome_of(
            "Projects that cannot get their quota back",
            [
                f"project {name}: {blocked['message']}"
                for name, body in facts.state.bodies.items()
                if (blocked := find_condition(body, FINDING))
            ],
            "warning",
            "Relax that budget, or end those pods. gpufence never forces an eviction.",
        ),
    ]


def _stuck(lines: Lines) -> Iterator[str]:
    for project in lines.state.projects:
        for place in lines.places(project):
            is_unformed = place.cause == Cause.GANG.value and place.waited_seconds > _FORMING_SECONDS
            may_borrow = place.preemptible and bool(lines.state.projects[project].pool)
            if is_unformed or (place.cause in (Cause.TOO_LARGE.value, Cause.NO_MODEL.value) and not may_borrow):
                waited = format_duration(place.waited_seconds)
                yield f"{place.namespace}/{place.name} has waited {waited} for {place.waits_for}"
    if orphans := [pod for pod in lines.pods.get("", ()) if pod.is_waiting]:
        yield f"{counted(len(orphans), 'pod')} outside any project, such as {orphans[0].namespace}/{orphans[0].name}"
