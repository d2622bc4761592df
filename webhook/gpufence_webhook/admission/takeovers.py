"""Recording who has scaled a workload up, where mutating their request cannot. gpufence.admission.users has the rules.

A Scale has no annotations, so its record is written to the workload. The API server then finds that changed, and runs
the scale again.

In a rollout, Kubernetes spreads a Deployment's new pods over all its ReplicaSets, but copies the record only to the
newest. Pods cannot go by the Deployment's record instead, since a Deployment adopts anyone's ReplicaSet. So a person's
scale-up leaves an Event in our own namespace for each ReplicaSet in use, which passes to that person when it grows.
To write to those at once would leave them taken over by an edit that then fails.
"""

import asyncio
import hashlib
from typing import NamedTuple

import orjson
import structlog

from gpufence.admission import edits, users
from gpufence.admission.verdict import Verdict
from gpufence.admission.workloads import template_of, workload_path
from gpufence.api import names
from gpufence.kube.client import Api
from gpufence.kube.errors import ApiError
from gpufence.kube.objects import Json, controller_of
from gpufence.kube.selectors import as_query
from gpufence.requests.pods import read_request
from gpufence.settings import Settings
from gpufence_webhook.admission.own_events import create_own_event, has_own_event
from gpufence_webhook.admission.reviews import Answer, Review

# The policy reads the workload from a cache in the API server, which we cannot ask whether it has caught up.
_POLICY_CACHE_SECONDS = 0.25
_REASON = "DeploymentScaledUp"
_NOT_NOTED = "gpufence could not record this scale-up in full: in a rollout, old ReplicaSets keep their creator."
log = structlog.get_logger()


class _ReplicaSet(NamedTuple):
    created: str
    has_pods: bool
    event_name: str
    """Empty if it is the person's own."""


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
        creator, requester = users.creator_of(workload), review.username
        if creator is None and not self._may_use_gpus(workload):
            return Answer()
        if creator != requester and not review.dry_run:
            record = {"uid": workload["metadata"]["uid"], "annotations": {names.CREATOR_ANNOTATION: requester}}
            await self._api.patch(path, {"metadata": record})
            await asyncio.sleep(_POLICY_CACHE_SECONDS)
        takeover = () if creator == requester else (users.takeover_warning(creator or users.UNRECORDED),)
        return Answer(Verdict(warnings=(*takeover, *await self._note_scale_up(workload, review))))

    async def record_edit(self, review: Review) -> tuple[str, ...]:
        """For one that is admitted. Returns warnings. Should it fail later, its Events match no creator."""
        if review.old_body and not self._is_by_an_autoscaler(review) and edits.adds_pods(review.old_body, review.body):
            return await self._note_scale_up(review.body, review)
        return ()

    async def takes_over(self, deployment: Json, replica_set: Json) -> bool:
        """For a stored ReplicaSet that its Deployment is scaling up."""
        if (creator := users.creator_of(deployment)) is None or creator == users.creator_of(replica_set):
            return False
        return await has_own_event(self._api, self._settings.namespace, name=_event_name(replica_set, creator))

    async def _note_scale_up(self, workload: Json, review: Review) -> tuple[str, ...]:
        if workload["kind"] != "Deployment" or review.dry_run:
            return ()
        message = f"A person has scaled up a GPU Deployment in {review.namespace}, and answers for its new pods."
        try:
            for name in await self._events_for(workload, review.username):
                await create_own_event(self._api, self._settings.namespace, name=name, reason=_REASON, message=message)
        except ApiError as error:
            log.warning("cannot note a scale-up", namespace=review.namespace, error=repr(error))
            return (_NOT_NOTED,)
        return ()

    async def _events_for(self, deployment: Json, person: str) -> list[str]:
        """One for each ReplicaSet that may grow, and that is someone else's."""
        metadata, spec = deployment["metadata"], deployment["spec"]
        path = f"/apis/apps/v1/namespaces/{metadata['namespace']}/replicasets"
        found = [
            _ReplicaSet(
                each["metadata"]["creationTimestamp"],
                bool(each["spec"].get("replicas")),
                _event_name(each, person) if users.creator_of(each) != person else "",
            )
            async for each in self._api.each(path, {"labelSelector": as_query(spec["selector"])})
            if (owner := controller_of(each)) and owner["uid"] == metadata["uid"]
        ]
        # Where none has pods, a paused Deployment scales its latest one.
        growing = [each for each in found if each.has_pods] or (sorted(found)[-1:] if spec.get("paused") else [])
        return [each.event_name for each in growing if each.event_name]

    def _is_by_an_autoscaler(self, review: Review) -> bool:
        return users.scales_for_others(review.username, namespace=review.namespace, settings=self._settings)

    def _may_use_gpus(self, workload: Json) -> bool:
        template = template_of(workload)
        return bool(read_request(template, self._settings).containers or template["spec"].get("resourceClaims"))


def _event_name(replica_set: Json, person: str) -> str:
    """It covers the template, so that work which is put there afterwards passes to nobody."""
    subject = orjson.dumps(
        (replica_set["metadata"]["uid"], replica_set["spec"]["template"], person), option=orjson.OPT_SORT_KEYS
    )
    return f"gpufence.scale-up.{hashlib.sha256(subject).hexdigest()[:32]}"
