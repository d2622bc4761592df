"""Keeping pods off a new node until its agent has said how it shares its GPUs.

Placement admits a node that has none of our labels, or no autoscaler would add one. But pods that wait for that node
would land the moment that it offers GPUs, whatever they are. So the very write that offers them also marks the node as
pending. Any earlier, and an autoscaler would give up on it and add another. The agent replaces the mark.
"""

from gpufence.admission.patch import key_operations
from gpufence.api import names
from gpufence.kube.client import Api
from gpufence.kube.objects import Json, labels_of
from gpufence_webhook.admission.reviews import Review

_AGENTS = "app.kubernetes.io/name=gpufence,app.kubernetes.io/component=agent"


async def pending_mark(api: Api, review: Review, *, namespace: str) -> list[Json]:
    """Return the patch for a Node that begins to offer GPUs. It is empty if no agent is coming."""
    labels = labels_of(review.body)
    if names.SHARING_LABEL in labels:
        return []
    query = {"labelSelector": _AGENTS, "fieldSelector": f"spec.nodeName={review.object_name}"}
    if not await api.items(f"/api/v1/namespaces/{namespace}/pods", query):
        return []
    return list(key_operations("/metadata/labels", labels, names.SHARING_LABEL, names.SHARING_PENDING))
