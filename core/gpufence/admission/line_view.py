"""A project's line as people see it: each pod's place, and in words, what it waits for."""

from collections.abc import Iterable, Iterator

from pydantic import BaseModel

from gpufence.admission.sentences import describe_excesses, describe_whole_quota
from gpufence.kube.objects import Json
from gpufence.quota.consumer_index import ConsumerIndex
from gpufence.quota.consumers import Consumer
from gpufence.quota.lanes import Cause, Lane, Obstacle
from gpufence.quota.ledger import Ledger
from gpufence.quota.line import Line
from gpufence.quota.models import ModelFinder, allowed_by
from gpufence.quota.policy import Project
from gpufence.text import quoted

_WAITING = "Waiting for GPU quota"


class Place(BaseModel):
    """One waiting pod."""

    place: int | None
    """None for a pod that cannot go, whatever quota comes free."""
    namespace: str
    name: str
    user: str
    priority: int
    gang: str | None
    preemptible: bool = False
    models: list[str] = []
    """Those that it may get."""
    request: Json
    waited_seconds: int
    cause: str
    waits_for: str


def places_in(
    ledger: Ledger, project: Project, pods: Iterable[Consumer], *, now: float, find_models: ModelFinder = allowed_by
) -> Iterator[Place]:
    """`pods` are all the project's, since those that run or have succeeded count towards their gangs."""
    consumers = ConsumerIndex(find_models)
    for pod in pods:
        consumers.observe(None, pod, now=now)
    words: dict[Lane, str] = {}
    for number, (pod, lane, obstacle) in enumerate(Line(ledger, project, consumers, now=now).in_order(), start=1):
        if lane not in words:
            words[lane] = _waits_for(lane, obstacle) + _or_a_loan(lane, obstacle, project)
        yield Place(
            place=None if lane.obstacle else number,
            namespace=pod.namespace,
            name=pod.name,
            user=pod.shape.user,
            priority=pod.shape.priority,
            gang=pod.membership.gang.name if pod.membership else None,
            preemptible=pod.shape.is_preemptible,
            models=[choice.model.name for choice in lane.on_models if choice.model],
            request=pod.shape.basis.charge(project).to_json(),
            waited_seconds=max(0, int(now - pod.created)),
            cause=obstacle.cause.value,
            waits_for=words[lane],
        )


def _waits_for(lane: Lane, obstacle: Obstacle) -> str:
    together = f", for its gang of {lane.at_once}" if lane.gang and lane.at_once > 1 else ""
    match obstacle.cause:
        case Cause.QUOTA:
            return f"the project's quota{together} ({describe_excesses(obstacle.excesses)})"
        case Cause.USER_QUOTA:
            return f"the user's own limit{together} ({describe_excesses(obstacle.excesses)})"
        case Cause.TOO_LARGE:
            limit = "limit per user" if obstacle.excesses[0].room.user else "quota"
            return f"a larger {limit}{together} ({describe_whole_quota(obstacle.excesses)})"
        case Cause.GANG:
            return f"the rest of its gang ({obstacle.members} of {lane.gang.size if lane.gang else 0} exist)"
        case Cause.TURN:
            return "its turn: the free quota is kept for another pod"
        case Cause.NO_MODEL:
            return f"a model that {'all of its gang' if lane.gang else 'it'} may use"
        case Cause.OTHER_GATE:
            return "another scheduling gate"


def _or_a_loan(lane: Lane, obstacle: Obstacle, project: Project) -> str:
    lacks_room = obstacle.cause in (Cause.QUOTA, Cause.TURN, Cause.TOO_LARGE, Cause.NO_MODEL)
    is_users_own = any(excess.room.user for excess in obstacle.excesses)
    return ", or a loan" if project.pool and lane.may_borrow and lacks_room and not is_users_own else ""


def pod_message(lane: Lane, obstacle: Obstacle, project: Project, *, namespace: str) -> str:
    """Return what a waiting pod says. It has no figure that moves, or every pod that ends would cost a write to all."""
    resources = " and ".join(excess.room.dimension.name for excess in obstacle.excesses)
    needs = f"its gang of {lane.at_once} needs" if lane.gang and lane.at_once > 1 else "it needs"
    match obstacle.cause:
        case Cause.GANG if lane.gang:
            text = f"Waiting for its gang: not all {lane.gang.size} members of {quoted(lane.gang.name)} exist yet."
        case Cause.TOO_LARGE:
            whose = "one user may have in" if obstacle.excesses[0].room.user else "there is in"
            text = (
                f'Waiting for a larger GPU quota: {needs} more than {whose} project "{project.name}" '
                f"({describe_whole_quota(obstacle.excesses)})."
            )
        case Cause.NO_MODEL:
            who = "all of its gang" if lane.gang else "it"
            text = f'Waiting for a GPU model: project "{project.name}" has none that {who} may use.'
        case Cause.USER_QUOTA:
            text = f'{_WAITING}: {needs} more {resources} than perUser leaves its user in project "{project.name}".'
        case Cause.QUOTA:
            text = f'{_WAITING}: {needs} more {resources} than project "{project.name}" has free.'
        case _:
            text = f'{_WAITING}: what project "{project.name}" has free is kept for a pod that has waited longer.'
    if _or_a_loan(lane, obstacle, project):
        text += " It may also get a loan."
    return f"{text} See: gpufence queue -n {namespace}"


def topic_of(message: str) -> str:
    """Return what stays the same in a pod's message while only the limit that binds changes."""
    return message.partition(":")[0]
