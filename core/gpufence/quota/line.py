"""The waiting line: who goes next, and what the others wait for.

The line is never stored. It follows from the gated pods and the ledger, so a new leader, or a command, finds the same
one. It goes by gang replacements, then priority, then the user with the smallest share of the project, then age.
Four things must stay true:

- No idle quota. Whatever fits goes, also past something that does not fit.
- No starvation. Once a pod has been first in its user's line for overtakeFor, its quota is set aside from smaller pods
  of no higher priority. That is not done where it cannot help: against perUser, or against pods that never end.
- No half gang. A gang's head is granted in one piece.
- No loop. Room that pods are being evicted for is kept from those further back, such as their own replacements.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import NamedTuple

from gpufence.quota.consumer_index import ConsumerIndex
from gpufence.quota.consumers import Consumer
from gpufence.quota.headroom import Excess, Headroom, InUse, excesses, headroom
from gpufence.quota.lanes import Cause, Choice, Lane, LaneSorter, Obstacle
from gpufence.quota.ledger import Batch, Ledger, LineSummary, Reservation
from gpufence.quota.model_choice import ModelChooser
from gpufence.quota.policy import Project
from gpufence.quota.ranking import by_rank, first_in, heaps_by_user
from gpufence.quota.usage import NOTHING, Usage, total

# These two keep a ledger small. The next write goes on where one has stopped.
MAX_OPEN_GRANTS = 500
_MAX_CLOCKS = 500
_MAX_SET_ASIDE = 8
# A pod keeps its clock while a more urgent one of its user's is first.
_CLOCKS_PER_USER = 3


class Freed(NamedTuple):
    """What some pods will give back when they have ended."""

    project: Usage = NOTHING
    users: Mapping[str, Usage] = {}

    def plus(self, other: "Freed") -> "Freed":
        users = {user: self.users.get(user, NOTHING).plus(more) for user, more in other.users.items()}
        return Freed(self.project.plus(other.project), {**self.users, **users})


NOTHING_FREED = Freed()


class Line:
    """One project's line at one moment. Granting changes it, and so does in_order."""

    def __init__(self, ledger: Ledger, project: Project, consumers: ConsumerIndex, *, now: float) -> None:
        self._ledger = ledger
        self._project = project
        self._now = now
        self._batch = Batch(ledger, project)
        self._endless = consumers.tally(ledger.namespaces, project).endless
        self._kept = NOTHING
        """For vacancies, and for pods that others are being evicted for."""
        self._freed = NOTHING_FREED
        self._granted_elsewhere: dict[str, Usage] = {}
        self._kept_of_users: dict[str, Usage] = {}
        """Of the users' own limits, for pods that others are being evicted for."""
        self._rooms: dict[str, list[Headroom]] = {}
        self._empty_rooms: dict[str, list[Headroom]] = {}
        self.models = ModelChooser(project, consumers.find_models, ledger.pins)
        sorter = LaneSorter(consumers, project, self.models, ledger)
        self._lanes = list(sorter.lanes(ledger.namespaces, now=now))
        for lane in self._lanes:
            if lane.obstacle is None:
                self._rule_out_what_never_fits(lane)
        eligible, since = (
            [lane for lane in self._lanes if lane.obstacle is None and lane.pods],
            dict(ledger.line.first_since),
        )
        self._user_lines = heaps_by_user(eligible)
        self._clocks: defaultdict[str, dict[Lane, float]] = defaultdict(dict)
        """By user: the lanes whose head has been first in that user's line, and since when."""
        for lane in eligible:
            if lane.pods[0].uid in since:
                self._clocks[lane.user][lane] = since[lane.pods[0].uid]
        self._overdue: dict[Lane, tuple[int, float, tuple[float, str]]] = {}
        """Those whose clock has run out, each with its seniority."""
        self._senior: list[tuple[Lane, Usage]] | None = None
        for user in self._user_lines:
            self._update_clocks(user)

    def serve(self, *, audit: bool, leaving: Freed = NOTHING_FREED) -> None:
        """Grant each pod that may go now. In Audit they all may. `leaving` is given while pods are being preempted."""
        lanes = (lane for lane in self._lanes if audit or lane.obstacle is None)
        for lane in by_rank(lanes, self._share_of):
            if not self.may_grant_more:
                break
            # Serving only takes room away, so a lane that cannot go now is done with.
            choice = Choice(None, lane.charge) if audit else self.choice_for(lane)
            if choice and not audit and leaving != NOTHING_FREED and self.would_go(lane, leaving) != choice:
                # The model that is free now may have been freed for a pod further back.
                choice = None
            if choice:
                self.grant(lane, choice)
            elif leaving != NOTHING_FREED:
                leaving = self._keep_room_for(lane, leaving)

    def result(self, *, max_pods: int) -> Ledger:
        """Return the ledger with this line's grants."""
        return replace(self._batch.result(), line=self._summary(max_pods))

    @property
    def may_grant_more(self) -> bool:
        return len(self._batch) - len(self._ledger.missing) < MAX_OPEN_GRANTS

    def still_waiting(self, *, for_a_loan: bool = False) -> Iterator[Lane]:
        """Yield the lanes that only lack room, in their order. One comes again if the caller has served it."""
        causes = (None, Cause.TOO_LARGE, Cause.NO_MODEL) if for_a_loan else (None,)
        lanes = (lane for lane in self._lanes if (lane.obstacle and lane.obstacle.cause) in causes)
        return by_rank((lane for lane in lanes if lane.has_next or not lane.pods), self._share_of)

    def fits_its_users(self, lane: Lane) -> bool:
        """Whether perUser allows a lane's head, whoever's quota it would run on."""
        return not any(excess.room.user for excess in _excesses(lane, lane.charge, self._rooms_of))

    def has_room_for(self, charge: Usage, *, priority: int) -> bool:
        """For a pod that is not in this line, and comes after all that are."""
        return self.obstacle(Lane(pods=(), user="", charge=charge, priority=priority)) is None

    def choice_for(self, lane: Lane) -> Choice | None:
        """Return the first way in which a lane's head can go now."""
        choices = () if lane.obstacle else lane.choices
        if len(choices) > 1 and lane.head and (admitted := self._ledger.admitted_on.get(lane.head[0].uid)):
            # Under Refuse, the room on an earlier model may be that of a pod which is not stored yet.
            choices = sorted(choices, key=lambda choice: choice.charge != admitted)
        return next((choice for choice in choices if self._obstacle_to(lane, choice.charge) is None), None)

    def would_go(self, lane: Lane, freed: Freed) -> Choice | None:
        before = self._freed
        self.assume_freed(freed)
        choice = self.choice_for(lane)
        self._freed = before
        self._rooms.clear()
        return choice

    def assume_freed(self, freed: Freed) -> None:
        """Only for looking ahead. A grant that rests on this must never be stored."""
        self._freed = self._freed.plus(freed)
        self._rooms.clear()

    def keep(self, charge: Usage) -> None:
        self._kept = self._kept.plus(charge)
        self._rooms.clear()

    def reserve(self, reservation: Reservation) -> None:
        self._batch.add(reservation)
        self._rooms.clear()

    def note_loan(self, lane: Lane) -> None:
        """A lane's head goes on another project's quota. It still counts against its users' limits."""
        for user, charge in lane.users.items():
            self._granted_elsewhere[user] = self._granted_elsewhere.get(user, NOTHING).plus(charge)
        self._move_on(lane)

    def obstacles(self) -> Iterator[tuple[Lane, Obstacle]]:
        """Yield each lane that has pods, with what they wait for."""
        for lane in self._lanes:
            if lane.pods:
                yield lane, self.obstacle(lane) or Obstacle(Cause.TURN)

    def in_order(self) -> Iterator[tuple[Consumer, Lane, Obstacle]]:
        """Yield the pods as they would go if none ended and all fitted, and after them those that cannot go yet."""
        obstacles, ahead = dict(self.obstacles()), dict[str, Usage]()

        def share_of(user: str) -> float:
            return self._share_of(user, more=ahead.get(user, NOTHING))

        for lane in by_rank((lane for lane in obstacles if lane.obstacle is None), share_of):
            pods = lane.pods if lane.gang else lane.head
            yield from ((pod, lane, obstacles[lane]) for pod in pods)
            ahead[lane.user] = ahead.get(lane.user, NOTHING).plus(lane.charge)
            lane.served += len(pods)
        for lane in sorted((lane for lane in obstacles if lane.obstacle), key=lambda lane: lane.age):
            yield from ((pod, lane, obstacles[lane]) for pod in lane.pods)

    def grant(self, lane: Lane, choice: Choice) -> None:
        if not lane.pods:
            self.keep(lane.charge)
            return
        for pod in lane.head:
            charge = pod.shape.basis.pinned_to(choice.model).charge(self._project)
            # With all its shared claims: whatever pays for one now may end before this pod is counted.
            reserved = charge.plus(total(claim.charge for claim in pod.shape.shared_claims))
            self._batch.add(Reservation(pod.uid, pod.namespace, pod.name, reserved, pod.shape.user, pin=choice.model))
            if pod.shape.is_endless:
                self._endless = self._endless.plus(charge)
        self._move_on(lane)

    def _keep_room_for(self, lane: Lane, leaving: Freed) -> Freed:
        """Keep what is free of the room that a lane's pods will have. Return what they leave of `leaving`."""
        for _ in range(1 if lane.gang else len(lane.pods) - lane.served):
            if not (choice := self.would_go(lane, leaving)):
                break
            users = dict(leaving.users)
            for user, charge in lane.users.items():
                coming = users.get(user, NOTHING)
                self._kept_of_users[user] = self._kept_of_users.get(user, NOTHING).plus(charge.beyond(coming))
                users[user] = coming.beyond(charge)
            self.keep(choice.charge.beyond(leaving.project))
            leaving = Freed(leaving.project.beyond(choice.charge), users)
        return leaving

    def _move_on(self, lane: Lane) -> None:
        self._rooms.clear()
        lane.served += lane.at_once
        self._clocks[lane.user].pop(lane, None)
        self._overdue.pop(lane, None)
        self._update_clocks(lane.user)

    def obstacle(self, lane: Lane) -> Obstacle | None:
        if lane.obstacle:
            return lane.obstacle
        obstacles = []
        for choice in lane.choices:
            if (obstacle := self._obstacle_to(lane, choice.charge)) is None:
                return None
            obstacles.append(obstacle)
        if Obstacle(Cause.TURN) in obstacles:
            return Obstacle(Cause.TURN)
        return Obstacle(obstacles[0].cause, _merged(each.excesses for each in obstacles))

    def _rule_out_what_never_fits(self, lane: Lane) -> None:
        found = [_excesses(lane, choice.charge, self._empty_rooms_of) for choice in lane.choices]
        if all(found):
            lane.obstacle = Obstacle(Cause.TOO_LARGE, _merged(found))
        elif any(found):
            lane.on_models = [choice for choice, too_much in zip(lane.choices, found, strict=True) if not too_much]

    def _obstacle_to(self, lane: Lane, charge: Usage) -> Obstacle | None:
        if found := _excesses(lane, charge, self._rooms_of):
            return Obstacle(Cause.USER_QUOTA if found[0].room.user else Cause.QUOTA, found)
        if any(self._must_wait_for(first, wanted, lane, charge) for first, wanted in self._most_senior()):
            return Obstacle(Cause.TURN)
        return None

    def _must_wait_for(self, first: Lane, wanted: Usage, lane: Lane, asked: Usage) -> bool:
        """Whether a lane that fits would take room that is set aside for an overdue one."""
        # A replacement's gang holds quota, which `first` may be waiting for.
        if first is lane or lane.replaces or lane.priority > first.priority:
            return False
        if lane in self._overdue and self._overdue[lane] < self._overdue[first]:
            return False
        rooms = [room for room in self._rooms_of(lane.user) if not room.user]
        if all(asked[room.dimension] >= wanted[room.dimension] for room in rooms):
            return False
        return any(
            asked[room.dimension] and asked[room.dimension] + wanted[room.dimension] > room.free for room in rooms
        )

    def _most_senior(self) -> list[tuple[Lane, Usage]]:
        """Return the overdue lanes, with what is set aside for each. The others' turn comes when these have gone."""
        if self._senior is None:
            beside_endless = headroom(self._project, None, InUse(self._endless))
            in_order = sorted(self._overdue, key=self._overdue.__getitem__)
            self._senior = []
            for lane in in_order:
                helped = (each.charge for each in lane.choices if not excesses(beside_endless, each.charge))
                self._senior += ((lane, charge) for charge in islice(helped, 1))
                if len(self._senior) == _MAX_SET_ASIDE:
                    break
        return self._senior

    def _update_clocks(self, user: str) -> None:
        clocks = self._clocks[user]
        if (first := first_in(self._user_lines.get(user, []))) and len(clocks) < _CLOCKS_PER_USER:
            clocks.setdefault(first, self._now)
        for lane, since in clocks.items():
            self._overdue.pop(lane, None)
            has_waited = self._now - since >= self._project.spec.queue.overtake_for
            if has_waited and self.fits_its_users(lane):
                self._overdue[lane] = -lane.priority, since, lane.age
        self._senior = None

    def _share_of(self, user: str, *, more: Usage = NOTHING) -> float:
        """Return the largest fraction that a user holds of any of the project's limits."""
        held = self._batch.held_by(user).plus(self._granted_elsewhere.get(user, NOTHING)).plus(more)
        return max(held[dimension] / limit for dimension, limit in self._project.quota.items() if limit)

    def _rooms_of(self, user: str) -> list[Headroom]:
        if user not in self._rooms:
            in_use = self._batch.in_use(user)
            own = total(
                (in_use.user, self._granted_elsewhere.get(user, NOTHING), self._kept_of_users.get(user, NOTHING))
            )
            in_use = in_use._replace(
                project=in_use.project.plus(self._kept).beyond(self._freed.project),
                user=own.beyond(self._freed.users.get(user, NOTHING)),
            )
            self._rooms[user] = headroom(self._project, user, in_use)
        return self._rooms[user]

    def _empty_rooms_of(self, user: str) -> list[Headroom]:
        if user not in self._empty_rooms:
            self._empty_rooms[user] = headroom(self._project, user, InUse())
        return self._empty_rooms[user]

    def _summary(self, max_pods: int) -> LineSummary:
        not_joined = Obstacle(Cause.OTHER_GATE)
        lanes = [lane for lane in self._lanes if lane.served < len(lane.pods) and lane.obstacle != not_joined]
        counts: Counter[str] = Counter()
        for lane in lanes:
            counts[lane.user] += len(lane.pods) - lane.served
        clocks = ((since, lane.head[0].uid) for each in self._clocks.values() for lane, since in each.items())
        return LineSummary(
            pods=counts.total(),
            oldest=min((lane.age[0] for lane in lanes), default=0),
            first_since=tuple((uid, since) for since, uid in heapq.nsmallest(_MAX_CLOCKS, clocks)),
            crowding=crowding_users(counts, max_pods),
            promised=NOTHING if self._project.waits else total(map(self._promised_to, lanes)),
        )

    def _promised_to(self, lane: Lane) -> Usage:
        obstacle = self.obstacle(lane)
        if obstacle and obstacle.cause not in (Cause.QUOTA, Cause.TURN):
            return NOTHING
        return lane.choices[0].charge.times((len(lane.pods) - lane.served) // lane.at_once)


def crowding_users(counts: Counter[str], max_pods: int) -> tuple[str, ...]:
    """Return who may add nothing more. One user's full line must not lock the others out."""
    if not max_pods <= counts.total() < 2 * max_pods:
        return ()
    return tuple(sorted(user for user, count in counts.items() if count >= max_pods / 100))


def is_full(line: LineSummary, user: str, *, max_pods: int) -> bool:
    return line.pods >= 2 * max_pods or user in line.crowding


def _merged(found: Iterable[Sequence[Excess]]) -> list[Excess]:
    return list(dict.fromkeys(chain(*found)))


def _excesses(lane: Lane, charge: Usage, rooms_of: Callable[[str], list[Headroom]]) -> list[Excess]:
    if lane.by_user is None:
        return excesses(rooms_of(lane.user), charge)
    own = (excesses((room for room in rooms_of(user) if room.user), each) for user, each in lane.by_user.items())
    # As nobody's, so that no member's hold is taken for the others.
    return next(filter(None, own), None) or excesses(rooms_of(""), charge)
