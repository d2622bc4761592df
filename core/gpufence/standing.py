"""What one user may do in one namespace, in a form that can be handed to someone who may read none of its sources.

Whoever may create pods in a namespace can ask the webhook for it: a dry run of a pod with the query annotation is
refused, with the answer as its message.
"""

from collections.abc import Iterable, Sequence

from pydantic import BaseModel

from gpufence import names
from gpufence.admission.decision import Context
from gpufence.admission.fleet import KnownNode
from gpufence.names import Json
from gpufence.policy import Limits, Policy, Project
from gpufence.settings import Settings
from gpufence.usage import NOTHING, Reserved, Usage, total

ANSWER_PREFIX = "gpufence standing: "
_NODE_LABELS = (names.HEALTH_LABEL, names.SHARING_LABEL, names.SHARE_MEMORY_LABEL)
_OTHER_TEAMS_BUSINESS = ("namespaces", "namespaceSelector")


class Standing(BaseModel):
    namespace: str
    user: str | None
    settings: Settings
    project: str | None = None
    spec: Json = {}
    limits: Limits = Limits()
    used: Usage = NOTHING
    """With what is held for other users."""
    used_by_user: Usage = NOTHING
    holds: list[Json] = []
    reserved: list[Reserved] = []
    """Part of `used`."""
    nodes: list[KnownNode] | None = None
    """One of each kind, without names."""
    certificate_expires_at: float | None = None
    ca_expires_at: float | None = None

    def context(self) -> Context:
        if self.project is None:
            return Context(self.namespace, None, self.settings, user=self.user)
        project = Project.from_object({"metadata": {"name": self.project}, "spec": self.spec})
        return Context(self.namespace, Policy(project, self.limits), self.settings, user=self.user)


def standing_in(
    context: Context, project: Json | None, *, used: Usage, used_by_user: Usage, reserved: Sequence[Reserved]
) -> Standing:
    return Standing(
        namespace=context.namespace,
        user=context.user,
        settings=context.settings,
        project=context.project_name if project else None,
        spec={key: value for key, value in (project or {}).get("spec", {}).items() if key not in _OTHER_TEAMS_BUSINESS},
        limits=context.limits,
        used=used,
        used_by_user=used_by_user,
        holds=(project or {}).get("status", {}).get("holds", []),
        reserved=_named_only_in(context.namespace, reserved),
        nodes=None if context.nodes is None else _kinds_of(context.nodes),
    )


def query_pod(namespace: str) -> Json:
    metadata = {"name": "gpufence-query", "namespace": namespace, "annotations": {names.QUERY_ANNOTATION: "standing"}}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": metadata,
        "spec": {"containers": [{"name": "none", "image": "none"}]},
    }


def _named_only_in(namespace: str, reserved: Sequence[Reserved]) -> list[Reserved]:
    own = [each for each in reserved if each.namespace == namespace]
    elsewhere = total(each.amounts for each in reserved if each.namespace != namespace)
    return own if elsewhere == NOTHING else [*own, Reserved(elsewhere)]


def _kinds_of(nodes: Iterable[KnownNode]) -> list[KnownNode]:
    plain = (
        node._replace(name="", labels={k: node.labels[k] for k in _NODE_LABELS if k in node.labels}) for node in nodes
    )
    return list({repr(node): node for node in plain}.values())
