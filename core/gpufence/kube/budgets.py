"""Telling beforehand which evictions would be refused.

Some pods are worth evicting only together, and the Eviction API takes one at a time. A dry run alone cannot tell,
since it leaves a budget as it is: one that allows a single disruption lets each of four pods pass.
"""

from collections.abc import Sequence

from gpufence.kube.client import Api
from gpufence.kube.conditions import is_ready
from gpufence.kube.errors import ApiError
from gpufence.kube.eviction import evict
from gpufence.kube.objects import Json
from gpufence.kube.pods import PodReference
from gpufence.kube.selectors import as_query


def budgets_path(namespace: str) -> str:
    return f"/apis/policy/v1/namespaces/{namespace}/poddisruptionbudgets"


async def protected_among(api: Api, pods: Sequence[PodReference]) -> dict[str, str]:
    """Return nothing if all can be evicted. Otherwise the UIDs of pods that cannot, these and others, each with why."""
    protected: dict[str, str] = {}
    for namespace in dict.fromkeys(pod.namespace for pod in pods):
        async for budget in api.each(budgets_path(namespace)):
            protected |= await _beyond_budget(api, budget, pods)
    for pod in () if protected else pods:
        try:
            await evict(api, pod, dry_run=True)
        except ApiError as error:
            if not error.status:
                raise
            if not is_gone(error):
                protected[pod.uid] = why_refused(pod, error)
    return protected


def is_gone(error: ApiError) -> bool:
    return error.status == 404 or (error.status == 409 and "UID" in str(error))


def why_refused(pod: PodReference, error: ApiError) -> str:
    cause = "its disruption budget" if error.status == 429 else f"the API server ({error.status})"
    return f"the eviction of a pod in namespace {pod.namespace} is refused by {cause}"


async def _beyond_budget(api: Api, budget: Json, pods: Sequence[PodReference]) -> dict[str, str]:
    namespace, name = budget["metadata"]["namespace"], budget["metadata"]["name"]
    if (selector := budget["spec"].get("selector")) is None:
        return {}
    listed = api.each(f"/api/v1/namespaces/{namespace}/pods", {"labelSelector": as_query(selector)})
    # Only these use up the budget.
    healthy = {pod["metadata"]["uid"] async for pod in listed if is_ready(pod)}
    wanted, allowed = [pod.uid for pod in pods if pod.uid in healthy], budget["status"]["disruptionsAllowed"]
    if len(wanted) <= allowed:
        return {}
    why = f"the disruption budget {namespace}/{name} allows {allowed} of the {len(wanted)} evictions that it needs"
    return dict.fromkeys(healthy.difference(wanted[:allowed]), why)
