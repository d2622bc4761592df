"""Recording a person's scale-up. gpufence.admission.scale_ups says why, and what follows from the record.

An edit takes its record along. That of a Scale is written to the workload: the API server then finds that changed, and
runs the scale again. Where a record is needed and missing, the chart's policies refuse the scale-up.
"""

import asyncio

from gpufence.admission import edits, scale_ups, users
from gpufence.admission.scale_ups import ScaleUp, key_of, revision_of, size_of
from gpufence.admission.verdict import Verdict
from gpufence.admission.workloads import template_of, workload_path
from gpufence.api import names
from gpufence.kube.client import Api
from gpufence.kube.errors import ApiError
from gpufence.kube.objects import Json
from gpufence.refusals import Malformed, Refusal
from gpufence.requests.pods import read_request
from gpufence.text import quoted
from gpufence_webhook.admission.reviews import Answer, Review
from gpufence_webhook.cache.policies import PolicyCache
from gpufence_webhook.scale_ups.settler import ScaleUpSettler
from gpufence_webhook.scale_ups.workloads import path_of, replica_sets_of, write_records

# The policy reads the workload from a cache in the API server, which we cannot ask whether it has caught up.
_POLICY_CACHE_SECONDS = 0.25
# Right after another scale, the workload is written often: by the settler, and for its status.
_ATTEMPTS = 8
# Should an edit take longer, its pods or the next scale find its record.
_EDIT_STORED_SECONDS = 1


class Takeovers:
    """Only a person's scale-up is recorded. Any other scale must not be mistaken for one that is."""

    def __init__(self, api: Api, settler: ScaleUpSettler, policies: PolicyCache) -> None:
        self._api = api
        self._settler = settler
        self._policies = policies
        self._settings = policies.settings

    async def record_scale(self, review: Review) -> Answer:
        if review.conflicts:
            return Answer()
        for _ in range(_ATTEMPTS - 1):
            try:
                return await self._record_scale(review)
            except ApiError as error:
                if error.status != 409:
                    raise
        return await self._record_scale(review)

    async def settle_before(self, edit: Review) -> None:
        """Keeps an edit apart from someone else's scale-up. The API server runs it again once that is settled."""
        old = edit.old_body
        if old is None or edit.dry_run or old["spec"] == edit.body["spec"]:
            return
        if (scale_up := ScaleUp.on(old)) and scale_up.person != edit.username:
            await self._settler.read_once_settled(path_of(old))

    async def record_of_edit(self, review: Review) -> dict[str, str | None]:
        """Empty unless the edit needs one. Every other kind has its creator from the edit itself."""
        old, person = review.old_body, review.username
        if review.kind != "Deployment" or old is None or not edits.adds_pods(old, review.body):
            return {}
        if not self._needs_record(review, old):
            return {}
        if not review.dry_run:
            self._settler.look_at(old, after=_EDIT_STORED_SECONDS)
        return {names.SCALE_UP_ANNOTATION: (await self._scale_up(old, person, size_of(review.body))).text}

    async def adoption_refusals(self, review: Review) -> tuple[Refusal, ...]:
        """To pass such a ReplicaSet on instead would let anyone leave their work for a colleague's next Deployment."""
        if review.kind != "Deployment" or review.old_body is not None or self._is_by_an_autoscaler(review):
            return ()
        async for orphan in replica_sets_of(self._api, review.body, orphans=True):
            if scale_ups.grows_as_a_colleagues(review.body, orphan):
                problem = (
                    f"it would adopt and enlarge a colleague's ReplicaSet, {quoted(orphan['metadata']['name'])}. First "
                    f"delete that, or set its annotation {names.CREATOR_ANNOTATION} to your name"
                )
                return (Malformed(container=None, source="this Deployment", problem=problem),)
        return ()

    async def _record_scale(self, review: Review) -> Answer:
        old, person = review.old_body or review.body, review.username
        path = workload_path(review.namespace, review.resource, old["metadata"]["name"])
        workload = await (self._api.find(path) if review.dry_run else self._settler.read_once_settled(path))
        if workload is None:
            return Answer()
        records, warnings = scale_ups.records_before_a_change(workload), []
        # The record of a scale that may yet fail must not replace one that Kubernetes has still to act on.
        can_be_recorded = review.dry_run or not self._settler.is_settling(workload)
        if size_of(review.body) > size_of(old) and can_be_recorded and self._needs_record(review, workload):
            records = await self._records_of_scale(workload, person, size_of(review.body))
            if (creator := scale_ups.new_creator(workload) or users.creator_of(workload)) != person:
                warnings.append(users.takeover_warning(creator or users.UNRECORDED))
        if records and not review.dry_run:
            self._settler.look_at(workload, after=_POLICY_CACHE_SECONDS)
            await write_records(self._api, workload, records)
            await asyncio.sleep(_POLICY_CACHE_SECONDS)
        return Answer(Verdict(warnings=tuple(warnings)))

    async def _records_of_scale(self, workload: Json, person: str, replicas: int) -> dict[str, str | None]:
        """Empty if the workload has the right one, as it does when the API server runs the scale again."""
        stored, wanted = ScaleUp.on(workload), await self._scale_up(workload, person, replicas)
        if stored and stored == wanted._replace(milliseconds=stored.milliseconds):
            return {}
        return scale_ups.takeover_records(workload) | {names.SCALE_UP_ANNOTATION: wanted.text}

    async def _scale_up(self, workload: Json, person: str, replicas: int) -> ScaleUp:
        sizes = {key_of(workload): size_of(workload)}
        if workload["kind"] == "Deployment":
            try:
                sizes |= await self._sizes_of_those_in_use(workload)
            except ApiError:
                # The policies know no project's mode, and would refuse a scale-up without a record.
                if not self._policies.context(workload["metadata"]["namespace"]).audit:
                    raise
        if (earlier := ScaleUp.on(workload)) and earlier.person == person:
            sizes |= {key: min(size, sizes[key]) for key, size in earlier.sizes.items() if key in sizes}
        return ScaleUp(replicas, int(self._api.clock.now() * 1000), workload["metadata"]["uid"], sizes, person)

    async def _sizes_of_those_in_use(self, deployment: Json) -> dict[str, int]:
        """The ReplicaSets that may grow: those with pods, the newest, and if it is paused without pods, the latest."""
        found = [
            (each["metadata"]["creationTimestamp"], key_of(each), size_of(each), revision_of(each))
            async for each in replica_sets_of(self._api, deployment)
        ]
        sizes = {key: size for _, key, size, revision in found if size or revision == revision_of(deployment)}
        if deployment["spec"].get("paused") and found and not any(sizes.values()):
            sizes[max(found)[1]] = 0
        return sizes

    def _needs_record(self, review: Review, workload: Json) -> bool:
        if self._is_by_an_autoscaler(review) or scale_ups.is_wholly_theirs(workload, review.username):
            return False
        return users.creator_of(workload) is not None or self._may_use_gpus(workload)

    def _is_by_an_autoscaler(self, review: Review) -> bool:
        return users.scales_for_others(review.username, namespace=review.namespace, settings=self._settings)

    def _may_use_gpus(self, workload: Json) -> bool:
        template = template_of(workload)
        return bool(read_request(template, self._settings).containers or template["spec"].get("resourceClaims"))
