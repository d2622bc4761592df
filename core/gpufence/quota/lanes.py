"""A project's waiting pods, sorted into lanes. Only the head of a lane can be next, so a line never looks further."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cache, reduce
from typing import NamedTuple

from gpufence.quota.consumer_index import ConsumerIndex
from gpufence.quota.consumers import Consumer, Gang, Shape
from gpufence.quota.gangs import Muster, muster
from gpufence.quota.headroom import Excess
from gpufence.quota.ledger import Ledger
from gpufence.quota.model_choice import ModelChooser
from gpufence.quota.models import GpuModel
from gpufence.quota.policy import Project
from gpufence.quota.usage import NOTHING, Usage, total
from gpufence.quota.waiting_index import Vacancy, age_order


class Cause(Enum):
    """Why a pod waits."""

    QUOTA = "Quota"
    USER_QUOTA = "UserQuota"
    TURN = "Turn"
    """It fits, but the room is kept for another."""
    GANG = "Gang"
    """Not all of its gang exists."""
    TOO_LARGE = "TooLarge"
    """It would not fit if nothing else ran."""
    NO_MODEL = "NoModel"
    """None of its project's models is one that it, and the rest of its gang, may use."""
    OTHER_GATE = "OtherGate"
    """It has not joined the line yet."""


class Obstacle(NamedTuple):
    """What a lane's head waits for."""

    cause: Cause
    excesses: Sequence[Excess] = ()
    members: int = 0
    """Of a gang that is not complete."""


class Choice(NamedTuple):
    """One way to release a lane's head."""

    model: GpuModel | None
    charge: Usage


@dataclass(kw_only=True, eq=False, slots=True)
class Lane:
    """Pods that differ only in age and go one by one, or a gang that goes at once. A vacancy has no pods."""

    pods: Sequence[Consumer]
    user: str
    charge: Usage
    """Of its head, on no model."""
    on_models: Sequence[Choice] = ()
    """The models that it may get, in their order."""
    beside: Sequence[Consumer] = ()
    """The running members of its gang."""
    by_user: dict[str, Usage] | None = None
    """The same, for a gang whose members have several users."""
    priority: int
    gang: Gang | None = None
    at_once: int = 1
    """How many pods its head is. Those behind a gang's head are its members beyond its size."""
    may_borrow: bool = False
    replaces: bool = False
    """It completes a gang that is running."""
    obstacle: Obstacle | None = None
    """One that no free quota can remove."""
    served: int = 0

    @property
    def head(self) -> Sequence[Consumer]:
        return self.pods[self.served : self.served + self.at_once]

    @property
    def choices(self) -> Sequence[Choice]:
        return self.on_models or (Choice(None, self.charge),)

    @property
    def users(self) -> dict[str, Usage]:
        return self.by_user or {self.user: self.charge}

    @property
    def has_next(self) -> bool:
        # A gang's further members get a lane of their own at the next look.
        return self.served < len(self.pods) and not (self.gang and self.served)

    @property
    def age(self) -> tuple[float, str]:
        return age_order(self.pods[self.served]) if self.pods else (math.inf, "")


class LaneSorter:
    """Makes one project's lanes."""

    def __init__(self, consumers: ConsumerIndex, project: Project, models: ModelChooser, ledger: Ledger) -> None:
        self._granted = ledger.granted
        self._revocable = ledger.revocable & self._granted
        self._just_admitted = ledger.admitted_on
        """Refuse has admitted these one by one, each on a model with room for it, whatever its gang got."""
        self._models = models
        self._index = consumers.waiting
        self._claims = consumers.claims
        self._charged_claims = cache(consumers.claims.charged_in)
        self._project = project
        self._charge_of = cache(lambda shape: shape.basis.charge(project))

    def lanes(self, namespaces: Collection[str], *, now: float) -> Iterator[Lane]:
        for namespace in sorted(self._index.namespaces.intersection(namespaces)):
            for alike in self._index.alike_in(namespace):
                if pods := [pod for pod in alike if pod.uid not in self._granted] if self._granted else alike:
                    yield self._with_models(self._one_by_one(pods))
            for members in self._index.gangs_waiting_in(namespace):
                if self._revocable and any(pod.uid in self._revocable for pod in members):
                    # A member beyond the gang's size would run alone, if the others' quota came to nothing.
                    continue
                gang = muster(members, granted=self._granted)
                if alone := [pod for pod in gang.waiting if pod.uid in self._just_admitted]:
                    yield from map(self._with_models, self._singly(alone))
                    gang = gang._replace(waiting=[pod for pod in gang.waiting if pod.uid not in self._just_admitted])
                for lane in self._gang_lanes(gang):
                    lane.beside = gang.running
                    yield self._with_models(lane)
        if self._project.waits:
            yield from self._vacancy_lanes(self._index.vacancies_in(namespaces, now=now))

    def _with_models(self, lane: Lane) -> Lane:
        if not self._project.models:
            if lane.beside:
                gangs = self._models.of_its_gang(lane.pods, beside=lane.beside)
                lane.on_models = [Choice(model, lane.charge) for model in gangs]
            return lane
        counted = total(self._charge_of(pod.shape).plus(pod.shape.basis.named_claims) for pod in lane.head)
        lane.on_models = [
            Choice(model, lane.charge.plus(counted.on_model(model.name)))
            for model in self._models.at_home(lane.pods if lane.gang else lane.head, counted, beside=lane.beside)
        ]
        if not lane.on_models and lane.obstacle is None:
            lane.obstacle = Obstacle(Cause.NO_MODEL)
        return lane

    def _vacancy_lanes(self, vacancies: Iterable[Vacancy]) -> Iterator[Lane]:
        open_places: dict[tuple[str, str], int] = {}
        for namespace, shape, _, name in vacancies:
            if name is None:
                yield self._lane_of(shape, ())
                continue
            if (namespace, name) not in open_places:
                gang = muster(self._index.members_of(namespace, name), granted=self._granted)
                open_places[namespace, name] = gang.lacking - len(gang.waiting) if gang.has_started else 0
            if open_places[namespace, name] > 0:
                open_places[namespace, name] -= 1
                yield self._lane_of(shape, (), replaces=True)

    def _lane_of(self, shape: Shape, pods: Sequence[Consumer], *, replaces: bool = False) -> Lane:
        charge = self._charge_of(shape)
        return Lane(pods=pods, user=shape.user, charge=charge, priority=shape.priority, replaces=replaces)

    def _one_by_one(self, pods: Sequence[Consumer]) -> Lane:
        lane = self._lane_of(pods[0].shape, pods)
        lane.may_borrow = _may_borrow(pods[0].shape)
        lane.charge = lane.charge.plus(total(self._unpaid_claims(pods[:1]).values()))
        # Under Refuse, a pod is charged from its creation, whatever other gates it has.
        if pods[0].behind_other_gate and self._project.waits:
            lane.obstacle = Obstacle(Cause.OTHER_GATE)
        return lane

    def _unpaid_claims(self, pods: Sequence[Consumer]) -> dict[tuple[str, str], Usage]:
        """Return the claims that releasing these pods would add, each once, by its UID and its first pod's user."""
        unpaid: dict[str, tuple[str, Usage]] = {}
        for pod in pods:
            for claim in pod.shape.shared_claims:
                if not self._claims.is_paid_for(claim, self._charged_claims(pod.namespace)):
                    unpaid.setdefault(claim.uid, (pod.shape.user, claim.charge))
        return {(uid, user): charge for uid, (user, charge) in unpaid.items()}

    def _singly(self, pods: Iterable[Consumer]) -> Iterator[Lane]:
        kinds: defaultdict[tuple[Shape, bool], list[Consumer]] = defaultdict(list)
        for pod in pods:
            kinds[pod.shape, pod.behind_other_gate].append(pod)
        return map(self._one_by_one, kinds.values())

    def _gang_lanes(self, gang: Muster) -> Iterator[Lane]:
        waiting, lacking = sorted(gang.waiting, key=age_order), gang.lacking
        joined = [pod for pod in waiting if not pod.behind_other_gate]
        is_complete = len(joined) >= lacking
        # Under Refuse the missing members may be refused, so nobody waits for them.
        if not lacking or not joined or not (is_complete or self._project.waits):
            yield from self._singly(waiting)
            return
        if len(joined) < len(waiting):
            yield from self._singly(pod for pod in waiting if pod.behind_other_gate)
        shapes, by_user = Counter(pod.shape for pod in joined[:lacking]), dict[str, Usage]()
        for shape, count in shapes.items():
            by_user[shape.user] = by_user.get(shape.user, NOTHING).plus(self._charge_of(shape).times(count))
        for (_, user), charge in self._unpaid_claims(joined[:lacking]).items():
            by_user[user] = by_user[user].plus(charge)
        yield Lane(
            pods=joined,
            user=joined[0].shape.user,
            charge=total(by_user.values()),
            by_user=by_user if len(by_user) > 1 else None,
            priority=min(shape.priority for shape in shapes),
            gang=gang.gang,
            at_once=shapes.total(),
            may_borrow=all(_may_borrow(pod.shape) for pod in (*joined, *gang.running)),
            replaces=gang.has_started and self._are_like_the_others(shapes, gang),
            obstacle=None if is_complete else Obstacle(Cause.GANG, members=gang.gang.size - lacking + len(joined)),
        )

    def _are_like_the_others(self, shapes: Iterable[Shape], gang: Muster) -> bool:
        """Otherwise one small pod that runs would take any other to the front."""
        largest = reduce(Usage.largest, (self._charge_of(pod.shape) for pod in gang.running))
        return all(self._charge_of(shape).beyond(largest) == NOTHING for shape in shapes)


def _may_borrow(shape: Shape) -> bool:
    # A claim that a pod only names can outlast its eviction.
    return shape.is_preemptible and not shape.shared_claims
