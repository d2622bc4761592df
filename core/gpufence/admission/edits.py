"""What an edit does to a workload: whether it runs something else afterwards, or uses more GPU."""

from gpufence.admission.replicas import pods_at_once, pods_once_resumed, surge_of
from gpufence.admission.workloads import template_of
from gpufence.api import names
from gpufence.kube.objects import Body, Json, annotations_of
from gpufence.quantities import MAX_CONTAINER_MIB, read_quantity
from gpufence.quota.policy import NO_LIMITS, Limits
from gpufence.quota.usage import NOTHING
from gpufence.requests.grants import resolve
from gpufence.requests.pods import GpuRequest, read_request
from gpufence.settings import Settings

# Where a pod runs, not what. A queue such as Kueue sets these when it starts a Job.
PLACEMENT = ("nodeSelector", "affinity", "tolerations", "topologySpreadConstraints", "schedulingGates")
_CONTAINER_LISTS = ("initContainers", "containers")
_LARGEST_DEFAULTS = Limits(default_memory_mib=MAX_CONTAINER_MIB, default_threads=100)
RESTART_ANNOTATION = "kubectl.kubernetes.io/restartedAt"


def changes_the_work(old: Json, new: Json) -> bool:
    return _work_of(old) != _work_of(new)


def enlarges_each_pod(old: Json, new: Json, settings: Settings) -> bool:
    """Under any defaults, so that both stating an amount and no longer stating it count."""
    before, after = (read_request(template_of(each), settings) for each in (old, new))
    # The chart's policy cannot work out a charge, and must refuse no edit that this lets pass. It goes by these two.
    if _raises_a_count(before, after) or _raises_an_annotation(old, new):
        return True
    return any(
        resolve(after, limits).charge.beyond(resolve(before, limits).charge) != NOTHING
        for limits in (NO_LIMITS, _LARGEST_DEFAULTS)
    )


def _raises_a_count(before: GpuRequest, after: GpuRequest) -> bool:
    had = {(each.name, units.resource): units.number for each in before.containers for units in each.units}
    asks = (((each.name, units.resource), units.number) for each in after.containers for units in each.units)
    return any(number > had.get(key, 0) for key, number in asks)


def _raises_an_annotation(old: Json, new: Json) -> bool:
    """Any change to an amount counts, but from one quantity to another that is no larger."""
    before, after = (annotations_of(template_of(each)) for each in (old, new))
    for key in before.keys() | after.keys():
        is_amount = key in names.REQUEST_ANNOTATIONS or key.startswith(names.CONTAINER_PREFIXES)
        if is_amount and before.get(key) != after.get(key):
            was, becomes = (read_quantity(each.get(key, "")) for each in (before, after))
            if was is None or becomes is None or becomes > was:
                return True
    return False


def adds_pods(old: Json, new: Json) -> bool:
    """Or may: a DaemonSet's count follows from its placement, and a CronJob's from its schedule."""
    if new["kind"] == "DaemonSet" and _differ(_pod_spec(old), _pod_spec(new), PLACEMENT):
        return True
    if _differ(old["spec"], new["spec"], ("schedule", "concurrencyPolicy")):
        return True
    return any(after > before for before, after in zip(_pod_counts(old), _pod_counts(new), strict=True))


def changes_annotations(old: Json, new: Json) -> bool:
    """Injectors and the downward API can make work of a template's annotations."""
    before, after = (annotations_of(template_of(each)) for each in (old, new))
    others = (key for key in before.keys() | after.keys() if key != RESTART_ANNOTATION and names.GROUP not in key)
    return _differ(before, after, tuple(others))


def is_restart(old: Json, new: Json) -> bool:
    return _differ(annotations_of(template_of(old)), annotations_of(template_of(new)), (RESTART_ANNOTATION,))


def _differ(before: Body, after: Body, fields: tuple[str, ...]) -> bool:
    return any(before.get(field) != after.get(field) for field in fields)


def _pod_counts(workload: Json) -> tuple[int, ...]:
    """Now, once it is resumed, at the height of a rollout of any size, and for a Job, in all."""
    spec = workload["spec"]
    job = (spec.get("jobTemplate") or {}).get("spec") or spec
    return pods_at_once(workload), pods_once_resumed(workload), surge_of(workload, 100), job.get("completions") or 0


def _pod_spec(workload: Json) -> Body:
    return template_of(workload).get("spec") or {}


def _work_of(workload: Json) -> Json:
    """The pod's spec, without where it runs and how large it is."""
    work = {field: value for field, value in _pod_spec(workload).items() if field not in PLACEMENT}
    for field in _CONTAINER_LISTS:
        work[field] = [container | {"resources": None} for container in work.get(field) or ()]
    return work
