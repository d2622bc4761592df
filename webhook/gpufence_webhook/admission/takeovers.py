"""Recording who has scaled a workload up, where mutating their request cannot. gpufence.admission.users has the rules.

A Scale has no annotations, so its record is written to the workload. The API server then finds that changed, and runs
the scale again.

In a rollout, Kubernetes spreads a Deployment's new pods over all its ReplicaSets, but copies the record only to the
newest. Pods cannot go by the Deployment's record instead, since a Deployment adopts anyone's ReplicaSet. So a person's
scale-up leaves an Event in our own namespace, and an old ReplicaSet that grows just after it passes to that person.
"""

import asyncio
import hashlib

from gpufence.admission import edits, users
from gpufence.admission.verdict import Verdict
from gpufence.admission.workloads import template_of, workload_path
from gpufence.api import names
from gpufence.kube.client import Api
from gpufence.kube.objects import Json, annotations_of
from gpufence.requests.pods import read_request
from gpufence.settings import Settings
from gpufence_webhook.admission.own_events import create_own_event, has_own_event
from gpufence_webhook.admission.reviews import Answer, Review

# The policy reads the workload from a cache in the API server, which we cannot ask whether it has caught up.
_POLICY_CACHE_SECONDS = 0.25


class Takeovers:
    """For scales by people, and not by autoscalers."""

    def __init__(self, api: Api, settings: Settings) -> None:
        self._api = api
        self._settings = settings

    async def record_scale(self, review: Review) -> Answer:
        """If the workload's record cannot be written, the chart's policy refuses the scale."""
        before, after = (each.get("spec", {}).get("replicas", 0) for each in (review.old_body or {}, review.body))
        if after <= before or self._is_by_an_autoscaler(review) or review.conflicts:
            return Answer()
        path = workload_path(review.namespace, review.resource, (review.old_body or review.body)["metadata"]["name"])
        if (workload := await self._api.find(path)) is None:
            return Answer()
        creator, requester = _creator_of(workload), review.username
        if creator is None and not self._may_use_gpus(workload):
            return Answer()
        if creator != requester and not review.dry_run:
            record = {"uid": workload["metadata"]["uid"], "annotations": {names.CREATOR_ANNOTATION: requester}}
            await self._api.patch(path, {"metadata": record})
            await asyncio.sleep(_POLICY_CACHE_SECONDS)
        await self._note_scale_up(workload, review)
        warnings = () if creator == requester else (users.takeover_warning(creator or users.UNRECORDED),)
        return Answer(Verdict(warnings=warnings))

    async def record_edit(self, review: Review) -> None:
        """For one that is admitted. Should it fail later, the note matches no creator."""
        if review.old_body and not self._is_by_an_autoscaler(review) and edits.adds_pods(review.old_body, review.body):
            await self._note_scale_up(review.body, review)

    async def takes_over(self, deployment: Json, replica_set: Json) -> bool:
        """For a ReplicaSet that its Deployment is scaling up."""
        if (creator := _creator_of(deployment)) is None or creator == _creator_of(replica_set):
            return False
        for minute in (self._minute(), self._minute() - 1):
            if await has_own_event(self._api, self._settings.namespace, name=_note_name(deployment, creator, minute)):
                return True
        return False

    async def _note_scale_up(self, workload: Json, review: Review) -> None:
        if workload["kind"] == "Deployment" and not review.dry_run:
            await create_own_event(
                self._api,
                self._settings.namespace,
                name=_note_name(workload, review.username, self._minute()),
                reason="DeploymentScaledUp",
                message=f"A person has scaled up a GPU Deployment in {review.namespace}, and answers for its new pods.",
            )

    def _minute(self) -> int:
        return int(self._api.clock.now() // 60)

    def _is_by_an_autoscaler(self, review: Review) -> bool:
        return users.scales_for_others(review.username, namespace=review.namespace, settings=self._settings)

    def _may_use_gpus(self, workload: Json) -> bool:
        template = template_of(workload)
        return bool(read_request(template, self._settings).containers or template["spec"].get("resourceClaims"))


def _creator_of(workload: Json) -> str | None:
    return annotations_of(workload).get(names.CREATOR_ANNOTATION)


def _note_name(deployment: Json, person: str, minute: int) -> str:
    digest = hashlib.sha256(f"{deployment['metadata']['uid']}/{person}".encode()).hexdigest()
    return f"gpufence.scale-up.{digest[:32]}.{minute}"
