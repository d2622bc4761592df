"""The projects' lines and gangs, for someone who may list pods in every namespace."""

from collections import defaultdict
from typing import NamedTuple

from gpufence.admission.line_view import Place, places_in
from gpufence.api import names
from gpufence.kube.client import Api
from gpufence.quota.consumers import Consumer
from gpufence.quota.gangs import muster
from gpufence_cli.cluster_state import ClusterState


class Lines(NamedTuple):
    """The GPU pods by project, with those that have ended, which count towards their gangs."""

    state: ClusterState
    pods: dict[str, list[Consumer]]

    def places(self, project: str) -> list[Place]:
        ledger = self.state.ledger_of(project)
        pods = self.pods.get(project, [])
        if ledger is None or not any(pod.is_waiting for pod in pods):
            return []
        state = self.state
        return list(places_in(ledger, state.projects[project], pods, now=state.read_at, find_models=state.find_models))

    def in_late_gangs(self) -> list[Consumer]:
        """Return the released members of gangs that have not all found a node in time."""
        late = []
        for name, project in self.state.projects.items():
            gangs: defaultdict[tuple[str, str], list[Consumer]] = defaultdict(list)
            for pod in self.pods.get(name, ()) if project.waits else ():
                if pod.membership:
                    gangs[pod.namespace, pod.membership.gang.name].append(pod)
            for gang in map(muster, gangs.values()):
                deadline = gang.start_deadline(project.spec.queue.gang_start_timeout)
                if deadline is not None and deadline <= self.state.read_at:
                    late += gang.running
        return late


async def read_lines(api: Api, state: ClusterState, path: str = "/api/v1/pods") -> Lines:
    pods: defaultdict[str, list[Consumer]] = defaultdict(list)
    async for body in api.each(path, {"labelSelector": names.PROJECT_LABEL}):
        if pod := state.as_counted(body):
            pods[state.context(pod.namespace).project_name].append(pod)
    return Lines(state, pods)
