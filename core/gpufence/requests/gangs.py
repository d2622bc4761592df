"""The gang that a pod says it is in."""

from collections.abc import Iterator

from gpufence.api import names
from gpufence.kube.objects import Pod, annotations_of, controller_of, labels_of
from gpufence.quota.consumers import Gang, bounded_name
from gpufence.refusals import GangWithoutName, Malformed, Refusal
from gpufence.text import quoted

# A gang is granted in one write, which must fit in etcd.
MAX_GANG_SIZE = 1000
# What other controllers label the pods of one group with. They count CPU pods too, so a gang states its own size.
_GROUP_LABELS = (
    "kueue.x-k8s.io/pod-group-name",
    "scheduling.x-k8s.io/pod-group",
    "jobset.sigs.k8s.io/jobset-uid",
    "leaderworkerset.sigs.k8s.io/group-key",
    "training.kubeflow.org/job-name",
    "ray.io/cluster",
)
_SIZES = {str(size): size for size in range(1, MAX_GANG_SIZE + 1)}


def gang_size_of(pod: Pod) -> int:
    """1 for a pod that starts alone."""
    return _SIZES.get(annotations_of(pod).get(names.GANG_SIZE_ANNOTATION, ""), 1)


def stated_gang_name(pod: Pod) -> str | None:
    labels = labels_of(pod)
    return annotations_of(pod).get(names.GANG_ANNOTATION) or next(filter(None, map(labels.get, _GROUP_LABELS)), None)


def gang_of(pod: Pod) -> Gang | None:
    if (size := gang_size_of(pod)) == 1:
        return None
    if name := stated_gang_name(pod):
        return Gang(bounded_name(name), size)
    if owner := controller_of(pod):
        # With its UID, so that a Job that is created again is another gang.
        return Gang(bounded_name(f"{owner.get('name')}/{str(owner.get('uid'))[:8]}"), size)
    return None


def gang_problems(pod: Pod) -> Iterator[Refusal]:
    annotations = annotations_of(pod)
    if (size := annotations.get(names.GANG_SIZE_ANNOTATION, "1")) not in _SIZES:
        problem = f'{quoted(size)} is not valid: write a whole number from "1" to "{MAX_GANG_SIZE}"'
        yield Malformed(container=None, source=f"annotation {names.GANG_SIZE_ANNOTATION}", problem=problem)
    if (preemptible := annotations.get(names.PREEMPTIBLE_ANNOTATION, "false")) not in ("true", "false"):
        problem = f'{quoted(preemptible)} is not valid: write "true" or "false"'
        yield Malformed(container=None, source=f"annotation {names.PREEMPTIBLE_ANNOTATION}", problem=problem)
    # A template has no kind, and its pods will have an owner.
    if pod.get("kind") == "Pod" and gang_size_of(pod) > 1 and gang_of(pod) is None:
        yield GangWithoutName()
