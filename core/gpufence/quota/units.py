"""Running pods in the groups in which they are evicted or moved: a whole gang, or one pod."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpufence.quota.consumers import Consumer


class Unit(NamedTuple):
    """One pod, or members of one gang."""

    pods: Sequence[Consumer]

    @property
    def since(self) -> float:
        """A gang is as old as its oldest member, so that replacing one does not start its minRuntime again."""
        return min(pod.charged_since for pod in self.pods)

    @property
    def gang(self) -> tuple[str, str] | None:
        first = self.pods[0]
        return (first.namespace, first.membership.gang.name) if first.membership else None


def units_of(pods: Iterable[Consumer]) -> list[Unit]:
    groups: dict[object, list[Consumer]] = {}
    for pod in pods:
        groups.setdefault((pod.namespace, pod.membership.gang.name) if pod.membership else pod.uid, []).append(pod)
    return [Unit(members) for members in groups.values()]
