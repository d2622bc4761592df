"""What a check is. Each is pure, and yields one line per problem."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from gpufence.admission.decision import Context, Decision, decide
from gpufence.admission.fleet import KnownNode
from gpufence.admission.stranded import as_created_again
from gpufence.api import names
from gpufence.kube.objects import Container, Pod, annotations_of, containers_of
from gpufence.quota.claim_index import Claim
from gpufence.requests.pods import read_request
from gpufence_cli.cluster_state import ClusterState

Status = Literal["ok", "warning", "failed", "skipped"]


class Outcome(NamedTuple):
    """The result of one check."""

    check: str
    status: Status
    details: list[str]
    fix: str = ""


@dataclass(frozen=True)
class Facts:
    """All that the checks look at."""

    state: ClusterState
    pods: list[Pod]
    """The live ones outside exempt namespaces that ask for a GPU, or would be refused."""
    claims: list[Claim]

    @cached_property
    def nodes(self) -> list[KnownNode]:
        return self.state.nodes or []

    @cached_property
    def mps_nodes(self) -> set[str]:
        return {node.name for node in self.nodes if node.labels.get(names.SHARING_LABEL) == "mps"}

    @cached_property
    def verdicts(self) -> list[tuple[Pod, Context, Decision]]:
        """On each pod, if its controller were to create it again."""
        judged = []
        for pod in map(as_created_again, self.pods):
            user = annotations_of(pod).get(names.USER_ANNOTATION)
            context = self.state.context(pod["metadata"]["namespace"])._replace(user=user)
            judged.append((pod, context, decide(pod, context)))
        return judged

    def gpu_containers_on_mps(self) -> Iterator[tuple[Pod, Container]]:
        for pod in self.pods:
            if pod["spec"].get("nodeName") in self.mps_nodes:
                asking = {each.name for each in read_request(pod, self.state.settings).containers}
                yield from ((pod, each) for _, _, each in containers_of(pod) if each["name"] in asking)


class Check(NamedTuple):
    """One thing that can be wrong, how much that matters, and its cure."""

    title: str
    problems: Callable[[Facts], Iterator[str]]
    severity: Status
    fix: str

    def run(self, facts: Facts) -> Outcome:
        return outcome_of(self.title, list(self.problems(facts)), self.severity, self.fix)


def outcome_of(title: str, problems: list[str], severity: Status, fix: str) -> Outcome:
    return Outcome(title, severity, problems, fix) if problems else Outcome(title, "ok", [])
