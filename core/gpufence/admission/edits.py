"""What an edit does to a workload: whether it runs something else afterwards, or uses more GPU."""

from gpufence.admission.asks import annotations_of, read_ask
from gpufence.admission.grants import resolve
from gpufence.admission.workloads import pods_at_once, template_of
from gpufence.names import Json
from gpufence.policy import NO_LIMITS, Limits
from gpufence.quantities import MOST_CONTAINER_MIB
from gpufence.settings import Settings
from gpufence.usage import NOTHING

# Where a pod runs, not what. A queue such as Kueue sets these when it starts a Job.
_PLACEMENT = ("nodeSelector", "affinity", "tolerations", "topologySpreadConstraints", "schedulingGates")
_CONTAINER_LISTS = ("initContainers", "containers")
_LARGEST_DEFAULTS = Limits(default_memory_mib=MOST_CONTAINER_MIB, default_threads=100)
_RESTART_ANNOTATION = "kubectl.kubernetes.io/restartedAt"


def changes_the_work(old: Json, new: Json) -> bool:
    return _work_of(old) != _work_of(new)


def enlarges_each_pod(old: Json, new: Json, settings: Settings) -> bool:
    """Under any defaults, so that both stating an amount and no longer stating it count."""
    before, after = (read_ask(template_of(each), settings) for each in (old, new))
    return any(
        resolve(after, limits).charge.beyond(resolve(before, limits).charge) != NOTHING
        for limits in (NO_LIMITS, _LARGEST_DEFAULTS)
    )


def adds_pods(old: Json, new: Json) -> bool:
    """Or may: a DaemonSet's count follows from its placement, and a CronJob's from its schedule."""
    if new["kind"] == "DaemonSet":
        return _differ(_pod_spec(old), _pod_spec(new), _PLACEMENT)
    if new["kind"] == "CronJob" and _differ(old["spec"], new["spec"], ("schedule", "concurrencyPolicy")):
        return True
    return pods_at_once(new) > pods_at_once(old)


def is_restart(old: Json, new: Json) -> bool:
    return _differ(annotations_of(template_of(old)), annotations_of(template_of(new)), (_RESTART_ANNOTATION,))


def _differ(before: Json, after: Json, fields: tuple[str, ...]) -> bool:
    return any(before.get(field) != after.get(field) for field in fields)


def _pod_spec(workload: Json) -> Json:
    return template_of(workload).get("spec") or {}


def _work_of(workload: Json) -> Json:
    """The pod's spec, without where it runs and how large it is."""
    work = {field: value for field, value in _pod_spec(workload).items() if field not in _PLACEMENT}
    for field in _CONTAINER_LISTS:
        work[field] = [container | {"resources": None} for container in work.get(field) or ()]
    return work
