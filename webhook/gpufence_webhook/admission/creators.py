"""The reads and writes behind a workload's creator. gpufence.admission.users has the rules."""

from gpufence.admission import users
from gpufence.admission.decision import Context
from gpufence.admission.verdict import Verdict
from gpufence.admission.workloads import resource_of, template_of, workload_path
from gpufence.api import names
from gpufence.kube.client import Api
from gpufence.kube.errors import ApiError
from gpufence.kube.objects import Json, Pod, annotations_of
from gpufence.requests.pods import read_request
from gpufence.settings import Settings
from gpufence_webhook.admission.reviews import Answer, Failure, Review
from gpufence_webhook.cache.shared_read import SharedRead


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

    async def record_scale(self, review: Review, context: Context) -> Answer:
        """Make whoever scales a GPU workload up its creator.

        A Scale has no annotations to mutate, so this writes to the workload itself. The API server then finds it
        changed, and runs the scale again.
        """
        before, after = (each.get("spec", {}).get("replicas", 0) for each in (review.old_body or {}, review.body))
        requester, metadata = review.username, review.body["metadata"]
        if after <= before or users.scales_for_others(requester, namespace=review.namespace, settings=self._settings):
            return Answer()
        path = workload_path(review.namespace, review.resource, metadata["name"])
        workload = await self._api.find(path)
        if workload is None or not self._may_use_gpus(template_of(workload)):
            return Answer()
        if (creator := annotations_of(workload).get(names.CREATOR_ANNOTATION, users.UNRECORDED)) == requester:
            return Answer()
        if not review.dry_run:
            record = {"uid": workload["metadata"]["uid"], "annotations": {names.CREATOR_ANNOTATION: requester}}
            try:
                await self._api.patch(path, {"metadata": record})
            except ApiError as error:
                # An editor can cause this, with annotations that leave no room for their name.
                failure = Failure("unavailable", f"gpufence could not record who scales this GPU workload: {error}.")
                fails_open = context.audit or context.policy is None or creator == users.UNRECORDED
                return Answer(project=context.project_name, failure=failure, fails_open=fails_open)
        return Answer(Verdict(warnings=(users.takeover_warning(creator),)))

    def _may_use_gpus(self, template: Pod) -> bool:
        return bool(read_request(template, self._settings).containers or template["spec"].get("resourceClaims"))

    async def _read_record(self, path: str) -> Json | None:
        if (body := await self._api.find(path)) is None:
            return None
        keys = (names.CREATOR_ANNOTATION, names.USER_ANNOTATION)
        annotations = {key: value for key, value in annotations_of(body).items() if key in keys}
        return {"metadata": {"uid": body["metadata"]["uid"], "annotations": annotations}}
