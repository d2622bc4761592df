"""Which project a namespace belongs to: one that lists it beats one that selects it, then the oldest wins."""

from collections.abc import Iterable, Mapping

from gpufence.quota.policy import Project


class Ownership:
    """The rule, for one set of projects."""

    def __init__(self, projects: Iterable[Project], *, exempt: frozenset[str]) -> None:
        self._exempt = exempt
        self._listers: dict[str, list[Project]] = {}
        self._selectors: list[Project] = []
        for project in sorted(projects, key=lambda project: (project.created, project.name)):
            for namespace in dict.fromkeys(project.spec.namespaces):
                self._listers.setdefault(namespace, []).append(project)
            if project.spec.namespace_selector is not None:
                self._selectors.append(project)

    @property
    def listed_namespaces(self) -> Iterable[str]:
        return self._listers.keys()

    def claimants(self, namespace: str, labels: Mapping[str, str] | None) -> list[Project]:
        """The projects that want a namespace, the winner first. `labels` is None if it does not exist."""
        if namespace in self._exempt:
            return []
        listers = self._listers.get(namespace, [])
        if labels is None:
            return listers
        return listers + [
            project
            for project in self._selectors
            if (selector := project.spec.namespace_selector) is not None
            and selector.matches(labels)
            and namespace not in project.spec.namespaces
        ]

    def owner(self, namespace: str, labels: Mapping[str, str] | None) -> Project | None:
        return next(iter(self.claimants(namespace, labels)), None)
