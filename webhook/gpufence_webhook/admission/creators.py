"""Finding the creator of the workload that an object comes from. gpufence.admission.users has the rules."""

from gpufence.admission import users
from gpufence.admission.workloads import resource_of, workload_path
from gpufence.api import names
from gpufence.kube.client import Api
from gpufence.kube.objects import Json, annotations_of
from gpufence_webhook.admission.reviews import Review
from gpufence_webhook.cache.shared_read import SharedRead


class Creators:
    """Never cached: the creator may have changed a moment before the pods were made."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._read = SharedRead(self._read_record)

    async def workload_of(self, review: Review) -> Json | None:
        """The workload that a controller made this object from. Only its UID, and the annotations that name people."""
        if (owner := users.controlling_workload(review.body, requester=review.username)) is None:
            return None
        found = await self._read(workload_path(review.namespace, resource_of(owner["kind"]), owner["name"]))
        return found if found and found["metadata"]["uid"] == owner["uid"] else None

    async def _read_record(self, path: str) -> Json | None:
        if (body := await self._api.find(path)) is None:
            return None
        keys = (names.CREATOR_ANNOTATION, names.USER_ANNOTATION)
        annotations = {key: value for key, value in annotations_of(body).items() if key in keys}
        return {"metadata": {"uid": body["metadata"]["uid"], "annotations": annotations}}
