"""A workload's record of its creator: giving it in mutation, and finding it for a pod.

gpufence.admission.users has the rules.
"""

from gpufence.admission import edits, users
from gpufence.admission.verdict import Verdict
from gpufence.admission.workloads import resource_of, workload_path
from gpufence.kube.client import Api
from gpufence.kube.objects import Json
from gpufence.refusals import Malformed
from gpufence_webhook.admission.reviews import Answer, Review, answer_with
from gpufence_webhook.admission.takeovers import Takeovers
from gpufence_webhook.cache.policies import PolicyCache
from gpufence_webhook.cache.shared_read import SharedRead

# The review of an edit holds a workload twice, and must be within the limit in server.py.
_MAX_WORKLOAD_BYTES = 3 * 2**20
# Even one at the limit can be restarted or scaled down, which adds to its managedFields.
_SMALL_EDIT_BYTES = 16 * 2**10
_TOO_LARGE_TO_EDIT = Malformed(container=None, source="this workload", problem="as JSON, it is over the limit of 3 MiB")


class Creators:
    """Never cached: the creator may have changed a moment before the pods were made."""

    def __init__(self, api: Api, policies: PolicyCache, takeovers: Takeovers) -> None:
        self._api = api
        self._policies = policies
        self._takeovers = takeovers
        self._read = SharedRead(self._read_record)

    async def workload_of(self, review: Review) -> Json | None:
        """The workload that a controller made this object from. Only its UID, and the annotations that name people."""
        if (owner := users.controlling_workload(review.body, requester=review.username)) is None:
            return None
        found = await self._read(workload_path(review.namespace, resource_of(owner["kind"]), owner["name"]))
        return found if found and found["metadata"]["uid"] == owner["uid"] else None

    async def mutate(self, review: Review) -> Answer:
        body, old, requester, settings = review.body, review.old_body, review.username, self._policies.settings
        parent = await self._inherits_from(review)
        patch = users.record_operations(body, old=old, requester=requester, parent=parent, settings=settings)
        warnings = users.record_warnings(body, old=old, requester=requester, settings=settings)
        size, old_size = review.object_sizes
        # A controller's copy has a little more, and nobody to tell.
        is_too_large = (
            size > max(_MAX_WORKLOAD_BYTES, old_size + _SMALL_EDIT_BYTES) and requester not in users.CONTROLLERS
        )
        verdict = Verdict((_TOO_LARGE_TO_EDIT,) if is_too_large else (), tuple(warnings))
        answer = answer_with(verdict, self._policies.context(review.namespace))
        return answer._replace(patch=list(patch)) if answer.is_allowed else answer

    async def _inherits_from(self, review: Review) -> Json | None:
        """The workload whose record this one takes, where Kubernetes does not copy that itself."""
        body, old = review.body, review.old_body
        if review.kind == "Job" and old is None:
            return await self.workload_of(review)
        if review.kind == "ReplicaSet" and old is not None and edits.adds_pods(old, body):
            deployment = await self.workload_of(review)
            return deployment if deployment and await self._takeovers.takes_over(deployment, old) else None
        return None

    async def _read_record(self, path: str) -> Json | None:
        if (body := await self._api.find(path)) is None:
            return None
        return {"metadata": {"uid": body["metadata"]["uid"], "annotations": users.record_of(body)}}
