"""What one user may do in one namespace, in a form that can be handed to someone who may read none of its sources.

Whoever may create pods in a namespace can ask the webhook for it: a dry run of a pod with the query annotation is
refused, with the answer as its message.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from pydantic import BaseModel

from gpufence.admission.decision import Context
from gpufence.admission.dra import DraSupport
from gpufence.admission.fleet import KnownNode, Reach
from gpufence.admission.line_view import Place
from gpufence.api import names
from gpufence.api.statuses import HoldStatus, project_status_of
from gpufence.kube.objects import Json
from gpufence.quota.codec import EncodedUsage
from gpufence.quota.headroom import InUse
from gpufence.quota.ledger import Ledger
from gpufence.quota.models import GpuModel
from gpufence.quota.policy import Limits, Policy, Project
from gpufence.quota.reserved import Reserved
from gpufence.quota.usage import NOTHING, Usage, total
from gpufence.settings import Settings

# Commands of earlier releases look for these very words.
ANSWER_PREFIX = "gpufence standing: "
STANDING_QUERY = "standing"
LINE_QUERY = "line"
_OTHER_TEAMS_BUSINESS = ("namespaces", "namespaceSelector")


class NodeKind(NamedTuple):
    """A KnownNode as anyone may see it: without its name, its taints, or labels that are not about GPUs."""

    name: str
    labels: Mapping[str, str]
    units: Mapping[str, int]
    free: Mapping[str, int]


class Loan(NamedTuple):
    """All that one project's pods hold of another's quota."""

    lender: str
    borrower: str
    amounts: EncodedUsage


def loans_of(project: str, ledgers: Iterable[tuple[str, Ledger | None]]) -> list[Loan]:
    """Return those that a project has given or taken."""
    return sorted(
        Loan(lender, borrower, amounts)
        for borrower, ledger in ledgers
        for lender, amounts in (ledger.borrowed.items() if ledger else ())
        if project in (lender, borrower)
    )


class QuotaView(BaseModel):
    """One user's limits in one namespace, and what is in use against them."""

    namespace: str
    user: str | None
    settings: Settings
    project: str | None = None
    spec: Json = {}
    limits: Limits = Limits()
    used: EncodedUsage = NOTHING
    """With what is held for other users."""
    used_by_user: EncodedUsage = NOTHING
    holds: list[HoldStatus] = []
    reserved: list[Reserved] = []
    """Part of `used`."""
    lent: EncodedUsage = NOTHING
    """Likewise."""
    promised: EncodedUsage = NOTHING
    """Likewise."""
    loans: list[Loan] = []
    dra: DraSupport | None = None
    waiting_pods: int = 0
    line: list[Place] | None = None
    """The first of this namespace's waiting pods, if the query asked for them."""
    nodes: list[NodeKind] | None = None
    reach: Reach | None = None
    """That of the query's own pod."""
    certificate_expires_at: float | None = None
    ca_expires_at: float | None = None

    @property
    def known_nodes(self) -> list[KnownNode]:
        return [KnownNode(*kind) for kind in self.nodes or ()]

    @property
    def in_use(self) -> InUse:
        return InUse(
            project=self.used,
            user=self.used_by_user,
            lent=self.lent,
            promised=self.promised,
            held=total(Usage.from_json(hold["held"]) for hold in self.holds if hold["user"] != self.user),
            reserved=total(each.amounts for each in self.reserved if not each.is_loan),
            reserved_by_user=total(each.amounts for each in self.reserved if each.user == self.user),
        )

    def context(self) -> Context:
        if self.project is None:
            return Context(self.namespace, None, self.settings, user=self.user, dra=self.dra)
        project = Project.from_object({"metadata": {"name": self.project}, "spec": self.spec})
        return Context(self.namespace, Policy(project, self.limits), self.settings, user=self.user, dra=self.dra)


def quota_view_in(
    context: Context,
    project: Json | None,
    *,
    in_use: InUse,
    reserved: Sequence[Reserved],
    nodes: Iterable[KnownNode] | None,
) -> QuotaView:
    return QuotaView(
        namespace=context.namespace,
        user=context.user,
        settings=context.settings,
        project=context.project_name if project else None,
        spec={key: value for key, value in (project or {}).get("spec", {}).items() if key not in _OTHER_TEAMS_BUSINESS},
        limits=context.limits,
        dra=context.dra,
        used=in_use.project,
        used_by_user=in_use.user,
        lent=in_use.lent,
        promised=in_use.promised,
        holds=project_status_of(project).get("holds", []),
        waiting_pods=project_status_of(project).get("waitingPods", 0),
        reserved=_named_only_in(context.namespace, reserved),
        nodes=None if nodes is None else _kinds_of(nodes, context.project.models if context.project else ()),
    )


def query_pod(namespace: str, constraints: Json | None = None, *, query: str = STANDING_QUERY) -> Json:
    """With another pod's constraints, the answer also tells which kinds of node that pod could use."""
    metadata = {"name": "gpufence-query", "namespace": namespace, "annotations": {names.QUERY_ANNOTATION: query}}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": metadata,
        "spec": {"containers": [{"name": "none", "image": "none"}], **(constraints or {})},
    }


def _named_only_in(namespace: str, reserved: Sequence[Reserved]) -> list[Reserved]:
    own = [each for each in reserved if each.namespace == namespace]
    for is_loan in (False, True):
        elsewhere = total(each.amounts for each in reserved if each.namespace != namespace and each.is_loan == is_loan)
        if elsewhere != NOTHING:
            own.append(Reserved(elsewhere, is_loan=is_loan))
    return own


def _kinds_of(nodes: Iterable[KnownNode], models: Sequence[GpuModel]) -> list[NodeKind]:
    kinds = []
    for node in nodes:
        of_models = (pair for model in models if model.matches(node.labels) for pair in sorted(model.selector))
        kinds.append(NodeKind("", {**node.kind().labels, **dict(of_models)}, node.units, node.free))
    return list({repr(kind): kind for kind in kinds}.values())
