"""Which project has which namespace, kept up to date without going through all of them at every change."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from gpufence.quota.ownership import Ownership
from gpufence.quota.policy import Project


class Assignments:
    """The result of Ownership for every namespace."""

    def __init__(self, exempt: frozenset[str]) -> None:
        self._exempt = exempt
        self._ownership = Ownership((), exempt=exempt)
        self._claimants: dict[str, list[str]] = {}
        self._claimed: defaultdict[str, set[str]] = defaultdict(set)
        self._owned: dict[str, frozenset[str]] = {}

    def owner_of(self, namespace: str) -> str | None:
        return next(iter(self._claimants.get(namespace, ())), None)

    def namespaces_of(self, project: str) -> frozenset[str]:
        return self._owned.get(project, frozenset())

    def lost_by(self, project: str) -> dict[str, str]:
        lost = self._claimed.get(project, set()) - self.namespaces_of(project)
        return {namespace: self._claimants[namespace][0] for namespace in lost}

    def update(
        self,
        *,
        projects: Mapping[str, Project],
        labels: Mapping[str, Mapping[str, str]],
        changed_projects: Iterable[str],
        changed_namespaces: Iterable[str],
    ) -> set[str]:
        """Returns the projects whose claims were touched."""
        touched, namespaces = set(changed_projects), set(changed_namespaces)
        if touched:
            self._ownership = Ownership(projects.values(), exempt=self._exempt)
            changed = Ownership((projects[name] for name in touched if name in projects), exempt=self._exempt)
            namespaces.update(changed.listed_namespaces, *(self._claimed.get(name, ()) for name in touched))
            namespaces.update([name for name in labels.keys() - namespaces if changed.claimants(name, labels[name])])

        for namespace in namespaces:
            before = self._claimants.pop(namespace, [])
            after = [project.name for project in self._ownership.claimants(namespace, labels.get(namespace))]
            if after:
                self._claimants[namespace] = after
            if after != before:
                touched.update(before, after)
                for name in before:
                    self._claimed[name].discard(namespace)
                for name in after:
                    self._claimed[name].add(namespace)

        for name in touched:
            self._owned[name] = frozenset(each for each in self._claimed[name] if self.owner_of(each) == name)
            if not self._claimed[name]:
                del self._claimed[name], self._owned[name]
        return touched
