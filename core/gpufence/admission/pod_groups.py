"""How many pods a custom resource makes at once, and whether they fit together.

Operators agree on little but the words `replicas` and `parallelism`, somewhere above a template. A template with
neither, such as a workflow's step, may not run beside the others, and is left out of the sums.
"""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from gpufence.admission.decision import Context, decide
from gpufence.admission.gangs import never_forms
from gpufence.admission.search import Template, search
from gpufence.admission.sentences import describe, describe_whole_quota, quota_owner
from gpufence.admission.shapes import is_well_formed
from gpufence.admission.workloads import does_not_fit
from gpufence.api import names
from gpufence.documents import FieldPath, format_path
from gpufence.kube.objects import Json, Pod, annotations_of
from gpufence.quota.headroom import InUse, excesses, headroom
from gpufence.quota.usage import Usage, total
from gpufence.requests.gangs import gang_size_of
from gpufence.text import counted

_COUNTS = ("replicas", "parallelism", "numOfHosts")
_MAX_TEMPLATES = 32


class Group(NamedTuple):
    """The pods of one template."""

    template: Pod
    charge: Usage
    replicas: int | None
    """None if nothing says."""


def replicas_at(body: Json, path: FieldPath) -> int | None:
    counts: list[int] = []
    part: Any = body
    for step in path:
        if isinstance(part, dict):
            counts += [int(part[key]) for key in _COUNTS if _is_count(part.get(key))]
            # A LeaderWorkerSet's size includes its leader.
            if step == "workerTemplate" and _is_count(part.get("size")):
                counts.append(int(part["size"]) - int("leaderTemplate" in part))
        part = part[step]
    return math.prod(max(0, count) for count in counts) if counts else None


def _is_count(value: object) -> bool:
    """Quoted too, as templating often leaves it."""
    return isinstance(value, int | str) and re.fullmatch("[0-9]{1,10}", str(value)) is not None


def custom_resource_warnings(body: Json, context: Context) -> Iterator[str]:
    """What its author should hear now, since only its operator will hear about its pods."""
    groups = []
    templates = (each for each in search(body.get("spec"), context.settings, ("spec",)) if isinstance(each, Template))
    for path, _, pod in islice(templates, _MAX_TEMPLATES):
        if not is_well_formed(pod):
            continue
        grant, verdict = decide(pod, context)
        for refusal in verdict.refusals[:1]:
            yield f"the pods of {format_path(path)} would be refused: {describe(refusal)}"
        yield from verdict.warnings
        if grant.uses_gpus and not verdict.refusals:
            groups.append(Group(pod, grant.certain_charge, replicas_at(body, path)))
    # Not against the free quota: it may be suspended, or hold that quota itself.
    yield from group_warnings(groups, context, in_use=InUse())


def group_warnings(groups: Sequence[Group], context: Context, *, in_use: InUse) -> Iterator[str]:
    known = [(group, group.replicas) for group in groups if group.replicas is not None]
    if context.project is None or not known:
        return
    pods, charge = sum(count for _, count in known), total(group.charge.times(count) for group, count in known)
    if pods > 1 and (found := excesses(headroom(context.project, context.user, InUse()), charge)):
        yield (
            f"{counted(pods, 'pod')} can never fit the GPU quota of {quota_owner(context.project_name, found)} "
            f"together: {describe_whole_quota(found)}. If they need each other, they will never finish."
        )
    elif pods > 1 and (found := excesses(headroom(context.project, context.user, in_use), charge)):
        yield does_not_fit(counted(pods, "pod"), found, context)

    members = [group for group in groups if gang_size_of(group.template) > 1]
    # A gang with a name of its own may have members elsewhere.
    if (
        context.waits
        and members
        and not any(names.GANG_ANNOTATION in annotations_of(each.template) for each in members)
    ):
        size = max(gang_size_of(each.template) for each in members)
        made = sum(1 if each.replicas is None else each.replicas for each in members)
        if 0 < made < size:
            yield never_forms(size, made, f"Annotate each GPU template, or lower {names.GANG_SIZE_ANNOTATION}.")
