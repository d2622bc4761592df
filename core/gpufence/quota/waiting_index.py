"""The waiting consumers, kept so that serving a line costs as much as it has kinds of pod, and not pods."""

import bisect
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from gpufence.quota.consumers import Consumer, Shape

# A StatefulSet, for one, creates a replacement only when the old pod is gone, and by then its quota is free.
VACANCY_SECONDS = 3
# A Job backs off for 10 s after a failure, and for 20 s after the next. The rest of the gang is idle anyway.
GANG_VACANCY_SECONDS = 30


class Vacancy(NamedTuple):
    """The place in line of a pod that a controller is about to create, in place of one that has ended."""

    namespace: str
    shape: Shape
    until: float
    gang: str | None


def age_order(pod: Consumer) -> tuple[float, str]:
    return pod.created, pod.name


class WaitingIndex:
    """By namespace: the waiting pods that are in no gang, and all the members of each gang."""

    def __init__(self) -> None:
        self._alike: defaultdict[str, dict[tuple[Shape, bool], list[Consumer]]] = defaultdict(dict)
        self._members: dict[tuple[str, str], dict[str, Consumer]] = {}
        self._waiting_members: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._vacancies: list[Vacancy] = []

    @property
    def namespaces(self) -> set[str]:
        """Those in which any pod waits."""
        return self._alike.keys() | self._waiting_members.keys()

    @property
    def gangs(self) -> Collection[tuple[str, str]]:
        """Each by its namespace and name."""
        return self._members.keys()

    def alike_in(self, namespace: str) -> Iterable[Sequence[Consumer]]:
        """Return lists of pods that differ only in age, oldest first."""
        return self._alike.get(namespace, {}).values()

    def members_of(self, namespace: str, gang: str) -> Collection[Consumer]:
        return self._members.get((namespace, gang), {}).values()

    def gangs_waiting_in(self, namespace: str) -> Iterator[Collection[Consumer]]:
        return (self.members_of(namespace, gang) for gang in self._waiting_members.get(namespace, ()))

    def pods_in(self, namespace: str) -> list[Consumer]:
        groups = (*self.alike_in(namespace), *self.gangs_waiting_in(namespace))
        return [pod for group in groups for pod in group if pod.is_waiting]

    def vacancies_in(self, namespaces: Collection[str], *, now: float) -> list[Vacancy]:
        return [each for each in self._vacancies if each.until > now and each.namespace in namespaces]

    def note_ended(self, pod: Consumer, *, now: float) -> None:
        if not pod.shape.has_controller:
            return
        if pod.membership:
            until = now + GANG_VACANCY_SECONDS
            self._vacancies.append(Vacancy(pod.namespace, pod.shape, until, pod.membership.gang.name))
        elif pod.shape.is_endless:
            self._vacancies.append(Vacancy(pod.namespace, pod.shape, now + VACANCY_SECONDS, None))

    def forget_old(self, *, now: float) -> None:
        self._vacancies = [each for each in self._vacancies if each.until > now]

    def observe(self, old: Consumer | None, new: Consumer | None) -> None:
        if old and old.membership:
            self._remove_member(old, old.membership.gang.name)
        elif old and old.is_waiting:
            self._remove_single(old)
        if new and new.membership:
            self._members.setdefault((new.namespace, new.membership.gang.name), {})[new.name] = new
            if new.is_waiting:
                self._waiting_members[new.namespace][new.membership.gang.name] += 1
        elif new and new.is_waiting:
            alike = self._alike[new.namespace].setdefault((new.shape, new.behind_other_gate), [])
            bisect.insort(alike, new, key=age_order)

    def _remove_single(self, pod: Consumer) -> None:
        kinds, kind = self._alike[pod.namespace], (pod.shape, pod.behind_other_gate)
        del kinds[kind][bisect.bisect_left(kinds[kind], age_order(pod), key=age_order)]
        if not kinds[kind]:
            del kinds[kind]
        if not kinds:
            del self._alike[pod.namespace]

    def _remove_member(self, pod: Consumer, gang: str) -> None:
        del self._members[pod.namespace, gang][pod.name]
        if not self._members[pod.namespace, gang]:
            del self._members[pod.namespace, gang]
        if pod.is_waiting:
            counts = self._waiting_members[pod.namespace]
            counts[gang] -= 1
            if not counts[gang]:
                del counts[gang]
            if not counts:
                del self._waiting_members[pod.namespace]
