"""The record of a person's scale-up, which charges them for the pods that it adds before they are the creator.

It is needed twice. A Scale has no annotations, so its record is written before anyone knows whether it will be carried
out. And in a rollout, Kubernetes spreads a Deployment's new pods over all its ReplicaSets, but copies the creator only
to the newest. Pods cannot simply go by the Deployment's creator, since a Deployment adopts anyone's ReplicaSet.

So the record changes nothing by itself. It lists what may grow, and each of those passes to the person once it has.
"""

import hashlib
import re
from typing import NamedTuple, Self

import orjson

from gpufence.admission import users
from gpufence.api import names
from gpufence.kube.objects import Json, annotations_of, labels_of
from gpufence.settings import Settings

# The chart's policies read it too.
_FORMAT = re.compile(r"(done|\d{1,10}) (\d{1,15}) (\S+) (-|(?:\w+=\d{1,10},)+) (.+)", re.DOTALL)


class ScaleUp(NamedTuple):
    """The annotation gpufence.dev/scale-up."""

    replicas: int | None
    """What the person has asked for. None once that is done, and the workload has moved on."""
    milliseconds: int
    """When, by the API server's clock."""
    uid: str
    """Of the scaled workload, since Kubernetes copies a Deployment's annotations to its ReplicaSet."""
    sizes: dict[str, int]
    """The replicas that each had before, by `key_of`: the workload itself, and a Deployment's ReplicaSets."""
    person: str

    @classmethod
    def on(cls, workload: Json) -> Self | None:
        match = _FORMAT.fullmatch(annotations_of(workload).get(names.SCALE_UP_ANNOTATION, ""))
        if match is None or match[3] != workload["metadata"].get("uid"):
            return None
        sizes = {key: int(size) for key, size in re.findall(r"(\w+)=(\d+)", match[4])}
        return cls(None if match[1] == "done" else int(match[1]), int(match[2]), match[3], sizes, match[5])

    @property
    def text(self) -> str:
        sizes = "".join(f"{key}={size}," for key, size in self.sizes.items()) or "-"
        replicas = "done" if self.replicas is None else self.replicas
        return f"{replicas} {self.milliseconds} {self.uid} {sizes} {self.person}"

    def is_carried_out(self, workload: Json) -> bool:
        return self.replicas in (None, size_of(workload))

    def has_grown(self, workload: Json) -> bool:
        return size_of(workload) > self.sizes.get(key_of(workload), size_of(workload))


def size_of(workload: Json) -> int:
    return int(workload["spec"].get("replicas", 0))


def revision_of(workload: Json) -> str:
    """A Deployment has that of its newest ReplicaSet."""
    return annotations_of(workload).get("deployment.kubernetes.io/revision", "1")


def key_of(workload: Json) -> str:
    """It covers the template, so that work which is put there afterwards passes to nobody."""
    subject = orjson.dumps((workload["metadata"]["uid"], workload["spec"].get("template")), option=orjson.OPT_SORT_KEYS)
    return hashlib.sha256(subject).hexdigest()[:24]


def new_creator(workload: Json) -> str | None:
    """Who has taken it over by a Scale, if its annotation does not say so yet."""
    scale_up = ScaleUp.on(workload)
    if scale_up is None or scale_up.person == users.creator_of(workload):
        return None
    return scale_up.person if scale_up.replicas == size_of(workload) and scale_up.has_grown(workload) else None


def new_creator_under(deployment: Json, replica_set: Json) -> str | None:
    """Who has taken a ReplicaSet over by scaling up its Deployment, if its annotation does not say so yet."""
    scale_up = ScaleUp.on(deployment)
    if scale_up is None or scale_up.person == users.creator_of(replica_set) or not scale_up.has_grown(replica_set):
        return None
    return scale_up.person if _stands(scale_up, deployment) else None


def _stands(scale_up: ScaleUp, workload: Json) -> bool:
    creator = new_creator(workload) or users.creator_of(workload)
    return scale_up.is_carried_out(workload) and scale_up.person == creator


def takeover_records(workload: Json) -> dict[str, str | None]:
    """What to write, so that its annotations name its `new_creator`. Empty if there is none."""
    person = new_creator(workload)
    return {names.CREATOR_ANNOTATION: person, names.SOLE_CREATOR_ANNOTATION: None} if person else {}


def records_before_a_change(workload: Json) -> dict[str, str | None]:
    """Only its size tells whether a scale was carried out, so that must be written down before the size moves on."""
    scale_up = ScaleUp.on(workload)
    if scale_up is None or scale_up.replicas is None:
        return {}
    done = scale_up._replace(replicas=None).text if _stands(scale_up, workload) else None
    return takeover_records(workload) | {names.SCALE_UP_ANNOTATION: done}


def is_wholly_theirs(workload: Json, person: str | None) -> bool:
    """Whether a scale-up of theirs needs no record. The chart's policies must then let it pass without one."""
    if person is None or users.creator_of(workload) != person or new_creator(workload):
        return False
    if workload["kind"] != "Deployment":
        return True
    return annotations_of(workload).get(names.SOLE_CREATOR_ANNOTATION) == person or _is_at_rest(workload)


def grows_as_a_colleagues(deployment: Json, orphan: Json) -> bool:
    """Whether a new Deployment may enlarge a ReplicaSet that it adopts, and leave that to someone else."""
    if users.creator_of(orphan) in (None, users.creator_of(deployment)) or size_of(orphan) >= size_of(deployment):
        return False
    ours, its = deployment["spec"]["template"], orphan["spec"]["template"]
    labels = {key: value for key, value in labels_of(its).items() if key != "pod-template-hash"}
    is_newest = its | {"metadata": its["metadata"] | {"labels": labels}} == ours
    return not is_newest and bool(size_of(orphan) or deployment["spec"].get("paused"))


def is_observed(deployment: Json) -> bool:
    """Whether Kubernetes has sized its ReplicaSets for its present spec, and copied its annotations."""
    return bool(deployment.get("status", {}).get("observedGeneration", 0) >= deployment["metadata"]["generation"])


def _is_at_rest(deployment: Json) -> bool:
    """Whether only its newest ReplicaSet is in use."""
    status = deployment.get("status", {})
    if deployment["spec"].get("paused") or ScaleUp.on(deployment):
        return False
    if not is_observed(deployment):
        return bool(deployment["metadata"]["generation"] == 1)
    # An old ReplicaSet may be in use though it has no pods, as when they are over the quota.
    has_rolled_out = revision_of(deployment) == "1" or any(
        each.get("reason") == "NewReplicaSetAvailable" for each in status.get("conditions", ())
    )
    return has_rolled_out and status.get("replicas") == status.get("updatedReplicas")


def records_after_edit(
    workload: Json, *, old: Json | None, requester: str, settings: Settings
) -> dict[str, str | None]:
    """All of a workload's records, whatever the edit itself says of them."""
    if old is None:
        creator = users.creator_after(workload, None, requester, settings)
        return dict.fromkeys(names.WORKLOAD_RECORDS) | {names.CREATOR_ANNOTATION: creator}

    changes_spec = old["spec"] != workload["spec"]
    if changes_spec and (settled := records_before_a_change(old)):
        if users.creator_of(workload) == users.creator_of(old):
            workload = _with_records(workload, settled)
        old = _with_records(old, settled)
    creator = users.creator_after(workload, old, requester, settings)

    scale_up = ScaleUp.on(old)
    if scale_up and creator not in (users.creator_of(old), scale_up.person):
        scale_up = None
    # Noted before a rollout, since nothing else on a Deployment says whose its old ReplicaSets are.
    is_worth_keeping = changes_spec or names.SOLE_CREATOR_ANNOTATION in annotations_of(old)
    is_sole = workload["kind"] == "Deployment" and is_worth_keeping and is_wholly_theirs(old, creator)
    return {
        names.CREATOR_ANNOTATION: creator,
        names.SCALE_UP_ANNOTATION: scale_up.text if scale_up else None,
        names.SOLE_CREATOR_ANNOTATION: creator if is_sole else None,
    }


def records_after_a_controller(workload: Json, *, old: Json | None) -> dict[str, str | None]:
    """A Deployment that resizes its ReplicaSet must neither carry out nor undo someone's scale of that.

    Nor may it leave a copy of its own record there, which `kubectl rollout undo` would bring back.
    """
    if old is not None and old["spec"] == workload["spec"] and ScaleUp.on(workload):
        return {}
    return takeover_records(old or {}) | {names.SCALE_UP_ANNOTATION: None}


def _with_records(workload: Json, records: dict[str, str | None]) -> Json:
    annotations = {key: value for key, value in {**annotations_of(workload), **records}.items() if value is not None}
    return workload | {"metadata": workload["metadata"] | {"annotations": annotations}}
