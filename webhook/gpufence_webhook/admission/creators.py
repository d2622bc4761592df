"""A workload's record of its creator: giving it in mutation, and finding it for a pod.

gpufence.admission.users and scale_ups have the rules.
"""

from collections.abc import Mapping

from gpufence.admission import scale_ups, users
from gpufence.admission.patch import annotation_operations
from gpufence.admission.scale_ups import ScaleUp
from gpufence.admission.verdict import Verdict
from gpufence.admission.workloads import group_and_kind, resource_of, workload_path
from gpufence.api import names
from gpufence.kube.client import Api
from gpufence.kube.objects import Json, controller_of
from gpufence.refusals import Malformed
from gpufence_webhook.admission.reviews import Answer, Review, answer_with
from gpufence_webhook.admission.takeovers import Takeovers
from gpufence_webhook.cache.policies import PolicyCache
from gpufence_webhook.cache.shared_read import SharedRead
from gpufence_webhook.scale_ups.settler import ScaleUpSettler

# The review of an edit holds a workload twice, and must be within the limit in server.py.
_MAX_WORKLOAD_BYTES = 3 * 2**20
# Even one at the limit can be restarted or scaled down, which adds to its managedFields.
_SMALL_EDIT_BYTES = 16 * 2**10
_TOO_LARGE_TO_EDIT = Malformed(container=None, source="this workload", problem="as JSON, it is over the limit of 3 MiB")


class Creators:
    """Never cached: the creator may have changed a moment before the pods were made."""

    def __init__(self, api: Api, policies: PolicyCache, takeovers: Takeovers, settler: ScaleUpSettler) -> None:
        self._api = api
        self._policies = policies
        self._takeovers = takeovers
        self._settler = settler
        self._read = SharedRead(self._read_record)

    async def workload_of(self, review: Review) -> Json | None:
        """The workload that a controller made this object from. Only its UID, and the annotations that name people."""
        if (owner := users.controlling_workload(review.body, requester=review.username)) is None:
            return None
        found = await self._read(workload_path(review.namespace, resource_of(owner["kind"]), owner["name"]))
        return found if found and found["metadata"]["uid"] == owner["uid"] else None

    async def mutate(self, review: Review) -> Answer:
        body, old, requester, settings = review.body, review.old_body, review.username, self._policies.settings
        patch = annotation_operations(body, await self._records(review))
        warnings = users.record_warnings(body, old=old, requester=requester, settings=settings)
        size, old_size = review.object_sizes
        # A controller's copy has a little more, and nobody to tell.
        is_too_large = (
            size > max(_MAX_WORKLOAD_BYTES, old_size + _SMALL_EDIT_BYTES) and requester not in users.CONTROLLERS
        )
        verdict = Verdict((_TOO_LARGE_TO_EDIT,) if is_too_large else (), tuple(warnings))
        answer = answer_with(verdict, self._policies.context(review.namespace))
        return answer._replace(patch=list(patch)) if answer.is_allowed else answer

    async def _records(self, review: Review) -> Mapping[str, str | None]:
        body, old, requester = review.body, review.old_body, review.username
        if requester in users.CONTROLLERS:
            # A Deployment's annotations reach its newest ReplicaSet by themselves. A CronJob's do not reach its Jobs.
            parent = await self.workload_of(review) if review.kind == "Job" and old is None else None
            return {**users.record_of(parent or {}), **scale_ups.records_after_a_controller(body, old=old)}
        await self._takeovers.settle_before(review)
        records = scale_ups.records_after_edit(body, old=old, requester=requester, settings=self._policies.settings)
        return records | await self._takeovers.record_of_edit(review)

    async def _read_record(self, path: str) -> Json | None:
        if (body := await self._find(path)) is None:
            return None
        person = None
        if (deployment := await self._deployment_of(body)) is not None:
            if users.creator_of(body) != users.creator_of(deployment):
                # A scale-up may have been settled between the two reads.
                body = await self._find(path) or body
            person = scale_ups.new_creator_under(deployment, body)
        person = person or scale_ups.new_creator(body)
        annotations = {names.CREATOR_ANNOTATION: person} if person else users.record_of(body)
        return {"metadata": {"uid": body["metadata"]["uid"], "annotations": annotations}}

    async def _deployment_of(self, workload: Json) -> Json | None:
        owner = controller_of(workload)
        if workload["kind"] != "ReplicaSet" or owner is None or group_and_kind(owner) != ("apps", "Deployment"):
            return None
        found = await self._find(workload_path(workload["metadata"]["namespace"], "deployments", owner["name"]))
        return found if found and found["metadata"]["uid"] == owner["uid"] else None

    async def _find(self, path: str) -> Json | None:
        workload: Json | None = await self._api.find(path)
        if workload is not None and ScaleUp.on(workload):
            self._settler.look_at(workload)
        return workload
