"""Reading the workload that a controller says an object comes from."""

import time

from gpufence.admission.users import controlling_workload
from gpufence.kube.client import Api
from gpufence.names import Json
from gpufence_webhook.reviews import Review
from gpufence_webhook.shared_read import SharedRead

# Long enough for one read to serve both phases of admission, and a burst of one workload's pods.
_KEEP_SECONDS = 2.0


class Owners:
    def __init__(self, api: Api) -> None:
        self._read = SharedRead(api.find)
        self._recent: dict[str, Json] = {}
        self._cleared_at = 0.0

    async def of(self, review: Review) -> Json | None:
        """Only its metadata."""
        if (owner := controlling_workload(review.body, requester=review.username)) is None:
            return None
        if time.monotonic() - self._cleared_at > _KEEP_SECONDS:
            self._recent, self._cleared_at = {}, time.monotonic()
        if owner["uid"] not in self._recent:
            root = f"/{'apis' if '/' in owner['apiVersion'] else 'api'}/{owner['apiVersion']}"
            body = await self._read(f"{root}/namespaces/{review.namespace}/{owner['kind'].lower()}s/{owner['name']}")
            if body is None or body["metadata"]["uid"] != owner["uid"]:
                return None
            self._recent[owner["uid"]] = {"metadata": {"annotations": body["metadata"].get("annotations")}}
        return self._recent[owner["uid"]]
