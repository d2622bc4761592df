"""The consumers that matter to loans and preemption, kept apart so that a project without any pays nothing for them."""

from collections import Counter, defaultdict
from collections.abc import Collection, Container, Iterator

from gpufence.quota.consumers import Consumer, Shape


class PreemptibleIndex:
    """The admitted pods that are preemptible or on their way out, and where preemptible pods wait."""

    def __init__(self) -> None:
        self._by_namespace: defaultdict[str, dict[str, Consumer]] = defaultdict(dict)
        self._by_lender: defaultdict[str, dict[str, Consumer]] = defaultdict(dict)
        self._lent: defaultdict[str, Counter[tuple[str, Shape]]] = defaultdict(Counter)
        self.waiting_in: Counter[str] = Counter()
        """By namespace."""
        self.preempted: dict[str, Consumer] = {}
        """By UID, until they have ended."""

    def observe(self, old: Consumer | None, new: Consumer | None) -> None:
        if old is not None:
            self._remove(old)
        if new is not None:
            self._add(new)

    def lent_by(self, project: str) -> Counter[tuple[str, Shape]]:
        """Return how many pods of each namespace and shape name a project as their lender."""
        return self._lent.get(project, Counter())

    @property
    def has_loans(self) -> bool:
        return bool(self._lent)

    def has_loans_in(self, namespaces: Container[str]) -> bool:
        return any(namespace in namespaces for shapes in self._lent.values() for namespace, _ in shapes)

    def admitted_in(self, namespaces: Collection[str]) -> Iterator[Consumer]:
        for namespace in sorted(self._by_namespace.keys() & namespaces):
            yield from self._by_namespace[namespace].values()

    def charged_to(self, project: str, namespaces: Collection[str], *, lenders: Container[str]) -> Iterator[Consumer]:
        """Yield the project's own, and its borrowers'. A pod whose lender is not among `lenders` counts at home."""
        for pod in self.admitted_in(namespaces):
            if not is_borrowed(pod.shape, home=project, lenders=lenders):
                yield pod
        yield from (pod for pod in self._by_lender.get(project, {}).values() if pod.namespace not in namespaces)

    def _add(self, pod: Consumer) -> None:
        if pod.is_waiting and pod.shape.is_preemptible:
            self.waiting_in[pod.namespace] += 1
        if not _is_kept(pod):
            return
        self._by_namespace[pod.namespace][pod.uid] = pod
        if pod.preempted_at is not None:
            self.preempted[pod.uid] = pod
        if lender := pod.shape.lender:
            self._by_lender[lender][pod.uid] = pod
            self._lent[lender][pod.namespace, pod.shape] += 1

    def _remove(self, pod: Consumer) -> None:
        if pod.is_waiting and pod.shape.is_preemptible:
            self.waiting_in[pod.namespace] -= 1
            if not self.waiting_in[pod.namespace]:
                del self.waiting_in[pod.namespace]
        if not _is_kept(pod):
            return
        del self._by_namespace[pod.namespace][pod.uid]
        if not self._by_namespace[pod.namespace]:
            del self._by_namespace[pod.namespace]
        self.preempted.pop(pod.uid, None)
        if lender := pod.shape.lender:
            del self._by_lender[lender][pod.uid]
            self._lent[lender] -= Counter([(pod.namespace, pod.shape)])
            if not self._by_lender[lender]:
                del self._by_lender[lender], self._lent[lender]


def is_borrowed(shape: Shape, *, home: str, lenders: Container[str]) -> bool:
    return bool(shape.lender) and shape.lender != home and shape.lender in lenders


def _is_kept(pod: Consumer) -> bool:
    return pod.is_charged and (pod.shape.is_preemptible or pod.is_leaving)
