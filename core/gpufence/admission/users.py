"""Whose a pod is: the person who created it, or the creator of the built-in workload that it descends from.

A workload's creator is recorded on the workload itself. Whoever changes what it runs, or raises its GPU use, becomes
its creator, so that nobody can work at a colleague's cost. Only Kubernetes' own controllers are believed about which
workload a pod comes from, so a forged owner reference gains nothing.
"""

from collections.abc import Iterator

from gpufence.admission import edits
from gpufence.admission.workloads import TEMPLATE_PATHS, group_and_kind, template_of
from gpufence.api import names
from gpufence.kube.objects import Json, Pod, annotations_of
from gpufence.quota.consumers import bounded_name
from gpufence.settings import Settings
from gpufence.text import quoted

UNRECORDED = "(unrecorded)"
"""Shared by all workloads without a record, so that creating them during an outage gains one allowance at most."""

_SERVICE_ACCOUNT = "system:serviceaccount:"
_CONTROLLER_NAMES = ("replicaset", "replication", "statefulset", "daemon-set", "job", "deployment", "cronjob")
CONTROLLERS = frozenset(
    {
        "system:kube-controller-manager",
        *(f"system:serviceaccount:kube-system:{each}-controller" for each in _CONTROLLER_NAMES),
    }
)


def creator_of(workload: Json) -> str | None:
    return annotations_of(workload).get(names.CREATOR_ANNOTATION)


def record_of(workload: Json) -> dict[str, str]:
    """The annotations that name people."""
    keys = (names.CREATOR_ANNOTATION, names.USER_ANNOTATION)
    return {key: value for key, value in annotations_of(workload).items() if key in keys}


def scales_for_others(requester: str, *, namespace: str, settings: Settings) -> bool:
    """Autoscalers, queues and the like, which run outside the namespaces that they serve. A service account of the
    workload's own namespace is not one: anyone with `edit` there can act as it."""
    if requester in CONTROLLERS or requester in settings.trusted_creators:
        return True
    return requester.startswith(_SERVICE_ACCOUNT) and not requester.startswith(f"{_SERVICE_ACCOUNT}{namespace}:")


def controlling_workload(body: Json, *, requester: str) -> Json | None:
    """The owner reference that can be believed, if any."""
    owners = (body.get("metadata") or {}).get("ownerReferences") or () if requester in CONTROLLERS else ()
    return next((each for each in owners if each.get("controller") and group_and_kind(each) in TEMPLATE_PATHS), None)


def user_of_pod(pod: Pod, *, requester: str, workload: Json | None, settings: Settings) -> str | None:
    """None where a trusted creator names nobody."""
    if requester in CONTROLLERS:
        return user_of_workload(workload or {}, pod, settings)
    return _named_user({}, pod) if requester in settings.trusted_creators else bounded_name(requester)


def user_of_workload(workload: Json, template: Pod, settings: Settings) -> str | None:
    creator = annotations_of(workload).get(names.CREATOR_ANNOTATION, UNRECORDED)
    return _named_user(workload, template) if creator in settings.trusted_creators else bounded_name(creator)


def record_warnings(workload: Json, *, old: Json | None, requester: str, settings: Settings) -> Iterator[str]:
    """For the requester, when a workload that was someone else's becomes theirs."""
    before = annotations_of(old or workload).get(names.CREATOR_ANNOTATION, requester)
    if (
        requester in CONTROLLERS
        or before == requester
        or creator_after(workload, old, requester, settings) != requester
    ):
        return
    if old is None:
        yield (
            f"this workload's GPU pods will count as yours, not as those of {quoted(before)}. Only the chart's "
            "trustedCreators can restore a workload with its creator."
        )
    else:
        yield takeover_warning(before)


def takeover_warning(previous_creator: str) -> str:
    return f"from now on, this workload's new GPU pods count as yours, not as those of {quoted(previous_creator)}."


def creator_after(workload: Json, old: Json | None, requester: str, settings: Settings) -> str | None:
    """The chart's policy gpufence-creator guards the same record while the webhook is down. It must allow whatever
    this returns."""
    trusted = requester in settings.trusted_creators
    given, recorded = creator_of(workload), creator_of(old or {})
    # Anyone may name themselves, and a trusted account anyone, as in a restore.
    if given and given != recorded and (trusted or given == requester):
        return given
    if old is None:
        return requester
    if edits.changes_the_work(old, workload) or edits.enlarges_each_pod(old, workload, settings):
        # A trusted account that names nobody, as in a restore over the old workload, must not lift its limits.
        keeps_creator = trusted and given and not _named_user(workload, template_of(workload))
        return given if keeps_creator else requester
    autoscaler = scales_for_others(requester, namespace=old["metadata"]["namespace"], settings=settings)
    if not autoscaler and (edits.adds_pods(old, workload) or edits.changes_annotations(old, workload)):
        return requester
    if recorded is None:
        return None if edits.is_restart(old, workload) or (autoscaler and not trusted) else requester
    renamed = _named_user(old, template_of(old)) != _named_user(workload, template_of(workload))
    # Otherwise anyone who may edit such a workload could run GPUs under any name, or none.
    return requester if renamed and recorded in settings.trusted_creators and not trusted else recorded


def _named_user(workload: Json, template: Pod) -> str | None:
    name = annotations_of(template).get(names.USER_ANNOTATION) or annotations_of(workload).get(names.USER_ANNOTATION)
    return bounded_name(name) if name else None
