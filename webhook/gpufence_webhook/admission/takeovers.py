"""Recording who has scaled a workload up, where mutation cannot: on a workload behind a Scale, and on a Deployment's
ReplicaSets. gpufence.admission.users has the rules."""

import asyncio

from gpufence.admission import edits, users
from gpufence.admission.verdict import Verdict
from gpufence.admission.workloads import template_of, workload_path
from gpufence.api import names
from gpufence.kube.client import Api
from gpufence.kube.objects import Json, annotations_of, controller_of
from gpufence.kube.selectors import as_query
from gpufence.requests.pods import read_request
from gpufence.settings import Settings
from gpufence_webhook.admission.reviews import Answer, Review

# The policy and the Deployment controller read from caches, which we cannot ask whether they have caught up.
_CACHE_SECONDS = 0.25


class Takeovers:
    """After a write to the workload under review, the API server finds it changed, and runs the request again."""

    def __init__(self, api: Api, settings: Settings) -> None:
        self._api = api
        self._settings = settings

    async def record_scale(self, review: Review) -> Answer:
        """If the workload's record cannot be written, the chart's policy refuses the scale."""
        before, after = (each.get("spec", {}).get("replicas", 0) for each in (review.old_body or {}, review.body))
        if after <= before or self._is_by_an_autoscaler(review) or review.conflicts:
            return Answer()
        name = (review.old_body or review.body)["metadata"]["name"]
        workload = await self._api.find(workload_path(review.namespace, review.resource, name))
        if workload is None or not self._concerns_us(workload):
            return Answer()
        creator = _creator_of(workload)
        if not review.dry_run:
            await self._take_over(workload, review)
            await self._record_on(await self._others_replica_sets(workload, review), review)
        warnings = () if creator == review.username else (users.takeover_warning(creator or users.UNRECORDED),)
        return Answer(Verdict(warnings=warnings))

    async def record_edit(self, review: Review) -> None:
        """For one that has been through mutation, and is admitted."""
        new, old = review.body, review.old_body
        if old is None or review.dry_run or self._is_by_an_autoscaler(review) or not edits.adds_pods(old, new):
            return
        if (replica_sets := await self._others_replica_sets(new, review)) and template_of(old) != template_of(new):
            # Otherwise Kubernetes would copy the old creator back, onto the one that is the newest until this edit.
            await self._take_over(old, review)
        await self._record_on(replica_sets, review)

    async def _others_replica_sets(self, workload: Json, review: Review) -> dict[str, str]:
        """Return the UIDs, by name, of those that a Deployment may add pods to, and that are not the requester's.

        In a rollout, Kubernetes spreads new pods over all of them, but copies the record only to the newest. A pod
        cannot go by the Deployment's record instead, since a Deployment adopts anyone's ReplicaSet.
        """
        if workload["kind"] != "Deployment":
            return {}
        spec, path = workload["spec"], f"/apis/apps/v1/namespaces/{review.namespace}/replicasets"
        return {
            each["metadata"]["name"]: each["metadata"]["uid"]
            async for each in self._api.each(path, {"labelSelector": as_query(spec["selector"])})
            if (owner := controller_of(each))
            and owner["uid"] == workload["metadata"]["uid"]
            and (each["spec"].get("replicas") or spec.get("paused"))
            and _creator_of(each) != review.username
            and self._concerns_us(each | {"apiVersion": "apps/v1", "kind": "ReplicaSet"})
        }

    async def _take_over(self, workload: Json, review: Review) -> None:
        if _creator_of(workload) != review.username:
            await self._record(review.resource, workload["metadata"]["name"], workload["metadata"]["uid"], review)
            await asyncio.sleep(_CACHE_SECONDS)

    async def _record_on(self, replica_sets: dict[str, str], review: Review) -> None:
        for name, uid in replica_sets.items():
            await self._record("replicasets", name, uid, review)

    async def _record(self, resource: str, name: str, uid: str, review: Review) -> None:
        record = {"uid": uid, "annotations": {names.CREATOR_ANNOTATION: review.username}}
        await self._api.patch(workload_path(review.namespace, resource, name), {"metadata": record})

    def _is_by_an_autoscaler(self, review: Review) -> bool:
        return users.scales_for_others(review.username, namespace=review.namespace, settings=self._settings)

    def _concerns_us(self, workload: Json) -> bool:
        if _creator_of(workload) is not None:
            return True
        template = template_of(workload)
        return bool(read_request(template, self._settings).containers or template["spec"].get("resourceClaims"))


def _creator_of(workload: Json) -> str | None:
    return annotations_of(workload).get(names.CREATOR_ANNOTATION)
