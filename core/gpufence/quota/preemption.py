"""Choosing the pods to evict, so that a project's waiting pods get its quota.

It plays the line forward, as if the pods that are on their way out had gone. A pod that would still not fit takes
loans, youngest first, and then its own project's pods of lower priority. What must stay true:

- Only pods that have agreed to it are evicted, and only after minRuntime.
- No needless eviction. Nobody is evicted unless a pod then fits, and none of its victims could have been spared.
- No half gang. A gang is evicted whole, and an eviction that was begun is finished.
"""

import math
from collections.abc import Container, Iterable, Sequence
from enum import Enum
from functools import reduce
from itertools import accumulate
from typing import NamedTuple

from gpufence.quota.claim_index import ClaimIndex
from gpufence.quota.consumer_index import ConsumerIndex
from gpufence.quota.consumers import Consumer
from gpufence.quota.lanes import Lane
from gpufence.quota.ledger import Ledger
from gpufence.quota.line import NOTHING_FREED, Freed, Line
from gpufence.quota.policy import Project
from gpufence.quota.units import Unit, units_of
from gpufence.quota.usage import NOTHING

FINDING = "PreemptionBlocked"
# For so many waiting pods at a time. The next look goes on from there.
_MAX_PREEMPTORS = 50
# A pod that may borrow first gives the lenders a moment, since a loan costs nobody anything.
_LOAN_SECONDS = 0.5
# A loan that is moving home, or getting a member, is waited for. If that is refused, nothing else tells of it.
_MOVE_SECONDS = 10


class Reason(Enum):
    """Why a pod is preempted."""

    RECLAIMED = "Reclaimed"
    """Its lender has a pod that waits."""
    RECALLED = "Recalled"
    """Its lender has switched to Refuse, under which no pod can wait for a loan to end."""
    PRIORITY = "Priority"


class Victim(NamedTuple):
    """A pod, or a whole gang, that may be evicted."""

    pods: Sequence[Consumer]
    reason: Reason
    freed: Freed
    since: float
    priority: int


class Preemption(NamedTuple):
    """The evictions that make one waiting pod, or gang, fit. Some of them alone would be for nothing."""

    victims: Sequence[Victim]
    preemptor: Consumer | None = None


class Preemptions(NamedTuple):
    """All that there is to do for one project."""

    wanted: Sequence[Preemption] = ()
    blocked: Sequence[Preemption] = ()
    """Those that are wanted too, and would need a pod that is protected."""
    again_at: float = math.inf
    """When the next minRuntime ends, if a pod may be waiting for that, or when to look again at a move home."""


def freed_by(pods: Iterable[Consumer], project: Project, ledger: Ledger, claims: ClaimIndex) -> Freed:
    """For pods that are charged to the project."""
    freed, users = NOTHING, dict(NOTHING_FREED.users)
    for pod in pods:
        charge = pod.shape.basis.charge(project)
        if pod.namespace in ledger.namespaces:
            charge = charge.beyond(claims.joined_claims_of(pod))
            users[pod.shape.user] = users.get(pod.shape.user, NOTHING).plus(charge)
        freed = freed.plus(charge)
    return Freed(freed, users)


def is_giving_back(pod: Consumer, project: Project) -> bool:
    """Whether a pod's quota will soon be free, and not be held for its user."""
    leaves_a_hold = project.spec.hold_after_stop and not pod.shape.lender and pod.preempted_at is None
    return pod.is_leaving and not leaves_a_hold


def unfinished(consumers: ConsumerIndex) -> list[Unit]:
    """Return the pods that were marked as preempted and have not been evicted, each with the rest of its gang."""
    found = []
    for unit in units_of(pod for pod in consumers.preemptible.preempted.values() if pod.grace_end is None):
        marked_at = max(pod.preempted_at or 0 for pod in unit.pods)
        members = consumers.waiting.members_of(*unit.gang) if unit.gang else unit.pods
        found.append(Unit([pod for pod in members if _may_be_evicted(pod) and pod.charged_since <= marked_at]))
    return [unit for unit in found if unit.pods]


def is_whole_gang(unit: Unit, consumers: ConsumerIndex) -> bool:
    """Whether it has lost no member yet, so that sparing it is still of use."""
    members = consumers.waiting.members_of(*unit.gang) if unit.gang else ()
    if any(pod.preempted_at is not None and pod.grace_end is not None for pod in members):
        return False
    memberships = [pod.membership for pod in members if pod.membership]
    succeeded = sum(each.has_succeeded for each in memberships)
    return bool(memberships) and len(unit.pods) + succeeded >= max(each.gang.size for each in memberships)


class Preemptor:
    """Chooses for one project, from the pods that are charged to it."""

    def __init__(
        self,
        project: Project,
        ledger: Ledger,
        consumers: ConsumerIndex,
        charged: Sequence[Consumer],
        *,
        protected: Container[str],
        granted: Container[str],
        now: float,
    ) -> None:
        """These are UIDs: of the pods whose eviction has just been refused, and of those with a grant at home."""
        self._project = project
        self._ledger = ledger
        self._consumers = consumers
        self._protected = protected
        self._granted = granted
        self._on_their_way = ledger.granted.union(loan.uid for loan in ledger.loans)
        self._now = now
        self._leaving = [
            pod
            for pod in charged
            if (is_giving_back(pod, project) and (pod.grace_end is not None or pod.uid not in protected))
            or (pod.shape.lender and pod.uid in granted)
        ]
        gone = {pod.uid for pod in self._leaving}
        staying = units_of(pod for pod in charged if _may_be_evicted(pod) and pod.uid not in gone)
        victims = sorted(filter(None, map(self._as_victim, staying)), key=_order_of_eviction)
        min_runtime = project.spec.lending.min_runtime
        self._ripe = [each for each in victims if each.since + min_runtime <= now]
        self._again_at = min(
            (each.since + min_runtime for each in victims if each.since + min_runtime > now), default=math.inf
        )
        if any(map(self._waits_for_a_grant, units_of(pod for pod in charged if pod.shape.lender))):
            self._again_at = min(self._again_at, now + _MOVE_SECONDS)
        self._choices: dict[tuple[int, bool], tuple[list[Victim], Freed]] = {}

    def choose(self) -> Preemptions:
        if not self._project.waits:
            return self._recall()
        if not self._ripe:
            return Preemptions(again_at=self._again_at)
        line = Line(self._ledger, self._project, self._consumers, now=self._now)
        wanted, blocked = list[Preemption](), list[Preemption]()
        line.assume_freed(freed_by(self._leaving, self._project, self._ledger, self._consumers.claims))
        for lane in line.still_waiting():
            if len(wanted) + len(blocked) >= _MAX_PREEMPTORS or not line.may_grant_more:
                break
            if choice := line.choice_for(lane):
                line.grant(lane, choice)
            elif lane.may_borrow and self._project.pool and (due := lane.head[-1].created + _LOAN_SECONDS) > self._now:
                self._again_at = min(self._again_at, due)
            elif victims := self._fewest_for(lane, line, protected_too=False):
                wanted.append(Preemption(victims, lane.head[0]))
                self._take(victims, line)
                line.grant(lane, line.choice_for(lane) or lane.choices[0])
            elif victims := self._fewest_for(lane, line, protected_too=True):
                blocked.append(Preemption(victims, lane.head[0]))
        return Preemptions(wanted, blocked, self._again_at)

    def _waits_for_a_grant(self, loan: Unit) -> bool:
        """Its own move home, or the release of a member of its gang."""
        members = self._consumers.waiting.members_of(*loan.gang) if loan.gang else loan.pods
        return any(pod.uid in self._granted for pod in members)

    def _recall(self) -> Preemptions:
        loans = [each for each in self._ripe if any(pod.namespace not in self._ledger.namespaces for pod in each.pods)]
        recalls = [Preemption([each._replace(reason=Reason.RECALLED)]) for each in loans]
        return Preemptions(
            [each for each in recalls if not self._is_protected(each.victims[0])],
            [each for each in recalls if self._is_protected(each.victims[0])],
            self._again_at,
        )

    def _as_victim(self, unit: Unit) -> Victim | None:
        is_loan = any(pod.shape.lender for pod in unit.pods)
        members = self._consumers.waiting.members_of(*unit.gang) if unit.gang else unit.pods
        running = [pod for pod in members if pod.is_charged and pod.grace_end is None]
        # A loan can always be taken back, even if a pod that has not agreed has joined its gang since.
        if not is_loan and not all(pod.shape.is_preemptible for pod in running):
            return None
        if any(pod.is_waiting and (pod.uid in self._granted or pod.uid in self._on_their_way) for pod in members):
            return None
        whole = Unit([pod for pod in running if pod.shape.is_preemptible])
        return Victim(
            pods=whole.pods,
            reason=Reason.RECLAIMED if is_loan else Reason.PRIORITY,
            freed=freed_by(unit.pods, self._project, self._ledger, self._consumers.claims),
            since=whole.since,
            priority=max(pod.shape.priority for pod in whole.pods),
        )

    def _fewest_for(self, lane: Lane, line: Line, *, protected_too: bool) -> list[Victim]:
        """Return nothing if no evictions would make the lane's head fit."""
        allowed, all_freed = self._allowed_for(lane.priority, protected_too=protected_too)
        if not lane.pods or not line.would_go(lane, all_freed):
            return []
        # The members that a gang's replacement would join are no victims for it.
        own = Unit(lane.head).gang
        chosen, freed = [], NOTHING_FREED
        for victim in (each for each in allowed if own is None or Unit(each.pods).gang != own):
            chosen.append(victim)
            if line.would_go(lane, freed := freed.plus(victim.freed)):
                return _without_the_needless(chosen, lane, line)
        return []

    def _allowed_for(self, priority: int, *, protected_too: bool) -> tuple[list[Victim], Freed]:
        if (priority, protected_too) not in self._choices:
            allowed = [
                each
                for each in self._ripe
                if (each.reason is Reason.RECLAIMED or each.priority < priority)
                and (protected_too or not self._is_protected(each))
            ]
            self._choices[priority, protected_too] = allowed, _all_freed(allowed)
        return self._choices[priority, protected_too]

    def _is_protected(self, victim: Victim) -> bool:
        return any(pod.uid in self._protected for pod in victim.pods)

    def _take(self, victims: Sequence[Victim], line: Line) -> None:
        line.assume_freed(_all_freed(victims))
        taken = {each.pods[0].uid for each in victims}
        self._ripe = [each for each in self._ripe if each.pods[0].uid not in taken]
        self._choices.clear()


def _without_the_needless(chosen: list[Victim], lane: Lane, line: Line) -> list[Victim]:
    """The last one may be so large that some before it can be spared. The oldest are spared first."""
    needed, before = chosen[-1:], list(accumulate((each.freed for each in chosen), Freed.plus, initial=NOTHING_FREED))
    after = chosen[-1].freed
    for index in reversed(range(len(chosen) - 1)):
        if not line.would_go(lane, before[index].plus(after)):
            needed.insert(0, chosen[index])
            after = after.plus(chosen[index].freed)
    return needed


def _all_freed(victims: Iterable[Victim]) -> Freed:
    return reduce(Freed.plus, (each.freed for each in victims), NOTHING_FREED)


def _order_of_eviction(victim: Victim) -> tuple[bool, int, float, str]:
    is_own = victim.reason is Reason.PRIORITY
    return is_own, victim.priority if is_own else 0, -victim.since, victim.pods[0].name


def _may_be_evicted(pod: Consumer) -> bool:
    return pod.is_charged and pod.shape.is_preemptible and pod.grace_end is None
