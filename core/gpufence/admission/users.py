"""Whose a pod is: the person who created it, or who created the built-in workload that it descends from.

A workload's creator is recorded on the workload itself. Only Kubernetes' own controllers are believed about which
workload a pod comes from, so a forged owner reference gains nothing.
"""

from collections.abc import Iterator

from gpufence import names
from gpufence.admission.asks import annotations_of, read_ask
from gpufence.admission.patch import key_operations
from gpufence.admission.workloads import TEMPLATE_PATHS, group_and_kind, template_of
from gpufence.names import Json
from gpufence.settings import Settings

UNRECORDED = "(unrecorded)"
"""Shared by all workloads without a record, so that creating them during an outage gains one allowance at most."""

_CONTROLLER_NAMES = ("replicaset", "replication", "statefulset", "daemon-set", "job", "deployment", "cronjob")
CONTROLLERS = frozenset(
    {
        "system:kube-controller-manager",
        *(f"system:serviceaccount:kube-system:{each}-controller" for each in _CONTROLLER_NAMES),
    }
)


def controlling_workload(body: Json, *, requester: str) -> Json | None:
    """The owner reference that can be believed, if any."""
    owners = (body.get("metadata") or {}).get("ownerReferences") or () if requester in CONTROLLERS else ()
    return next((each for each in owners if each.get("controller") and group_and_kind(each) in TEMPLATE_PATHS), None)


def user_of_pod(pod: Json, *, requester: str, workload: Json | None, settings: Settings) -> str | None:
    """None where a trusted creator names nobody."""
    if requester in CONTROLLERS:
        return user_of_workload(workload or {}, pod, settings)
    return (
        annotations_of(pod).get(names.USER_ANNOTATION) or None if requester in settings.trusted_creators else requester
    )


def user_of_workload(workload: Json, template: Json, settings: Settings) -> str | None:
    creator = annotations_of(workload).get(names.CREATOR_ANNOTATION, UNRECORDED)
    return _named_user(workload, template) if creator in settings.trusted_creators else creator


def record_operations(
    workload: Json, *, old: Json | None, requester: str, parent: Json | None, settings: Settings
) -> Iterator[Json]:
    """`parent` is the workload that a controller made this one from."""
    annotations = dict(annotations_of(workload))
    if requester not in CONTROLLERS:
        wanted = {names.CREATOR_ANNOTATION: _creator(workload, old, requester, settings)}
    else:
        # A Deployment's annotations reach its ReplicaSets by themselves. A CronJob's do not reach its Jobs.
        keys = (names.CREATOR_ANNOTATION, names.USER_ANNOTATION)
        wanted = {key: value for key, value in annotations_of(parent or {}).items() if key in keys}
    for key, value in wanted.items():
        yield from key_operations("/metadata/annotations", annotations, key, value)
        annotations[key] = value


def _creator(workload: Json, old: Json | None, requester: str, settings: Settings) -> str:
    if old is None or (recorded := annotations_of(old).get(names.CREATOR_ANNOTATION)) is None:
        return requester
    if recorded in settings.trusted_creators and requester not in settings.trusted_creators:
        before, after = (
            (_named_user(each, template_of(each)), read_ask(template_of(each), settings)) for each in (old, workload)
        )
        # Otherwise anyone who may edit such a workload could run GPUs under any name, or none.
        return recorded if before == after else requester
    return recorded


def _named_user(workload: Json, template: Json) -> str | None:
    return (
        annotations_of(template).get(names.USER_ANNOTATION)
        or annotations_of(workload).get(names.USER_ANNOTATION)
        or None
    )
