"""The reads and writes behind a workload's creator. gpufence.admission.users has the rules."""

import asyncio

from gpufence.admission import users
from gpufence.admission.verdict import Verdict
from gpufence.admission.workloads import resource_of, template_of, workload_path
from gpufence.api import names
from gpufence.kube.client import Api
from gpufence.kube.objects import Json, Pod, annotations_of
from gpufence.requests.pods import read_request
from gpufence.settings import Settings
from gpufence_webhook.admission.reviews import Answer, Review
from gpufence_webhook.cache.shared_read import SharedRead

# The policy reads the workload from a cache in the API server, which we cannot ask whether it has caught up.
_POLICY_CACHE_SECONDS = 0.25


class Creators:
    """Finds and records who created a workload."""

    def __init__(self, api: Api, settings: Settings) -> None:
        self._api = api
        self._settings = settings
        # Never cached: the creator may have changed a moment before the pods were made.
        self._read = SharedRead(self._read_record)

    async def workload_of(self, review: Review) -> Json | None:
        """The workload that a controller made this object from. Only its UID, and the annotations that name people."""
        if (owner := users.controlling_workload(review.body, requester=review.username)) is None:
            return None
        found = await self._read(workload_path(review.namespace, resource_of(owner["kind"]), owner["name"]))
        return found if found and found["metadata"]["uid"] == owner["uid"] else None

    async def record_scale(self, review: Review) -> Answer:
        """Make whoever scales a GPU workload up its creator. If this fails, the chart's policy refuses the scale.

        A Scale has no annotations to mutate, so this writes to the workload itself. The API server then finds it
        changed, and runs the scale again.
        """
        before, after = (each.get("spec", {}).get("replicas", 0) for each in (review.old_body or {}, review.body))
        requester = review.username
        is_autoscaler = users.scales_for_others(requester, namespace=review.namespace, settings=self._settings)
        if after <= before or is_autoscaler or review.conflicts:
            return Answer()
        path = workload_path(review.namespace, review.resource, (review.old_body or review.body)["metadata"]["name"])
        if (workload := await self._api.find(path)) is None:
            return Answer()
        creator = annotations_of(workload).get(names.CREATOR_ANNOTATION)
        if creator == requester or (creator is None and not self._may_use_gpus(template_of(workload))):
            return Answer()
        if not review.dry_run:
            record = {"uid": workload["metadata"]["uid"], "annotations": {names.CREATOR_ANNOTATION: requester}}
            await self._api.patch(path, {"metadata": record})
            await asyncio.sleep(_POLICY_CACHE_SECONDS)
        return Answer(Verdict(warnings=(users.takeover_warning(creator or users.UNRECORDED),)))

    def _may_use_gpus(self, template: Pod) -> bool:
        return bool(read_request(template, self._settings).containers or template["spec"].get("resourceClaims"))

    async def _read_record(self, path: str) -> Json | None:
        if (body := await self._api.find(path)) is None:
            return None
        keys = (names.CREATOR_ANNOTATION, names.USER_ANNOTATION)
        annotations = {key: value for key, value in annotations_of(body).items() if key in keys}
        return {"metadata": {"uid": body["metadata"]["uid"], "annotations": annotations}}
