"""The reviews of claims, and the reads behind a pod's record of its own.

A claim is paid for in one of three ways, and its mutation says which: by the pod that it was made for; while it is in
use, in a project that waits or for a pod that did not record it; or from its creation. Whatever a user swaps in
between, no claim gets a device without passing the ledger: the last chance is the write that allocates it, or adds
a pod to it. No ticket in that write would reach validation, so it is judged in mutation.
"""

import asyncio
import math
from contextlib import suppress

from gpufence.admission import claims
from gpufence.admission.decision import Context
from gpufence.admission.restores import lenient_verdict
from gpufence.admission.updates import metadata_operations
from gpufence.admission.users import user_of_pod
from gpufence.admission.verdict import Verdict
from gpufence.api import names
from gpufence.kube.client import Api
from gpufence.kube.errors import ApiError
from gpufence.kube.objects import OBJECT_NAME, Json, Pod, annotations_of, labels_of
from gpufence.kube.pods import grace_end_of, has_ended
from gpufence.quantities import QuantityError
from gpufence.quota.ledger import CLAIM_PREFIX, Reservation
from gpufence.quota.reserving import Create
from gpufence.refusals import Malformed, NoModel
from gpufence.requests.claims import claim_record
from gpufence.requests.pod_claims import MAX_RECORDED, ClaimUse
from gpufence.requests.preemption import lender_of
from gpufence.requests.templates import Template, templates_named_by
from gpufence_webhook.admission.reserving import Reservations
from gpufence_webhook.admission.reviews import Answer, Review, answer_with
from gpufence_webhook.cache.policies import PolicyCache

# The latest to get a claim. If these are all past their grace period, a new pod reserves the claim's quota afresh.
_MAX_CONSUMERS_READ = 8
_HAS_ENDED = Malformed(container=None, source="reservedFor", problem="the pod that would get this claim has ended")


class ClaimHandlers:
    """For ResourceClaims and their templates."""

    def __init__(self, api: Api, policies: PolicyCache, reservations: Reservations) -> None:
        self._api = api
        self._policies = policies
        self._reservations = reservations

    async def uses_of(self, pod: Pod, namespace: str) -> tuple[ClaimUse, ...]:
        entries = pod["spec"].get("resourceClaims") or []
        if not entries or not self._policies.dra.support.has_api:
            return ()
        uses = await asyncio.gather(*(self._use_of(entry, namespace) for entry in entries[:MAX_RECORDED]))
        return (*filter(None, uses), *map(_unknown, entries[MAX_RECORDED : MAX_RECORDED + 1]))

    async def make_templates(self, pod: Pod, namespace: str) -> None:
        # Should this fail, the Lease holder makes them.
        with suppress(ApiError):
            for name in templates_named_by(pod):
                await self._policies.dra.ensure_template(namespace, name)

    async def mutate(self, review: Review) -> Answer:
        if review.is_allocation:
            return await self._allocation(review)
        if review.old_body is not None:
            return Answer(patch=list(metadata_operations(review.body, review.old_body)))
        if not self._policies.dra.support.has_api:
            return Answer()
        context = self._policies.context(review.namespace)
        owner = await self._owner_of(review) if review.username in claims.MAKERS else None
        with suppress(QuantityError):
            patch = claims.mark_operations(review.body, context, requester=review.username, owner=owner)
            return Answer(project=context.project_name, patch=list(patch))
        return Answer()

    async def judge(self, review: Review) -> Answer:
        claim, user = review.body, annotations_of(review.body).get(names.USER_ANNOTATION)
        if not review.subresource and review.username not in claims.MAKERS:
            # As mutation did. Whoever has a ticket of their own could send us any annotation.
            user = user_of_pod(review.pod, requester=review.username, workload=None, settings=self._policies.settings)
        # Without a user, a template is not held to anyone's own limits.
        user = user if review.kind == "ResourceClaim" else None
        is_paid_later = review.kind != "ResourceClaim" or (
            names.METERING_LABEL in labels_of(claim) and not review.subresource
        )
        live = False
        while True:
            context = await self._context(review, user, live=live)
            request, verdict = claims.decide_claim(claim, context)
            if request and not verdict.refusals and (unpinned := await self._for_an_unpinned_pod(review, context)):
                verdict = unpinned
            if not live and verdict.refusals:
                live = True
                continue
            if review.kind == "ResourceClaimTemplate":
                verdict = lenient_verdict(claim, verdict)
            if request is None or context.project is None or is_paid_later or (verdict.refusals and not context.audit):
                return answer_with(verdict, context)
            metadata = claim["metadata"]
            name = CLAIM_PREFIX + metadata["name"]
            reservation = Reservation(metadata["uid"], review.namespace, name, request.charge, user or "")
            found = await self._reservations.reserve(
                context, Create(reservation, dry_run=review.dry_run, audit=context.audit)
            )
            if found is None:
                live = True
                continue
            if found and not verdict.refusals:
                verdict = Verdict((claims.claim_over_quota(claim, context, found, could_fit=True),))
            return answer_with(verdict, context)

    async def _allocation(self, review: Review) -> Answer:
        if review.conflicts:
            return Answer()
        stored = review.old_body or review.body
        added = (each for each in _consumers_of(review.body) if each not in _consumers_of(review.old_body or {}))
        pods = [pod for each in added if (pod := await self._pod(review.namespace, each))]
        # Kubernetes adds such a pod and removes it again for as long as another keeps the claim.
        if pods and all(map(has_ended, pods)):
            return answer_with(Verdict((_HAS_ENDED,)), self._policies.context(review.namespace))
        if any(claims.is_recorded_by(pod, stored) for pod in pods) or await self._stays_charged(review.old_body or {}):
            return Answer()
        # Only after mutation does the API server keep the write to the status.
        return await self.judge(review._replace(body=stored | {"status": review.body.get("status")}))

    async def _for_an_unpinned_pod(self, review: Review, context: Context) -> Verdict | None:
        """Its template was swapped after the pod was admitted, or that was while we were down."""
        if context.project is None or not context.project.models or review.kind != "ResourceClaim":
            return None
        owner = await self._owner_of(review)
        if owner is None or names.PROJECT_LABEL in labels_of(owner):
            return None
        allowed = tuple(model.name for model in context.project.models)
        return Verdict((NoModel(project=context.project_name, models=allowed, cause="unpinned"),))

    async def _context(self, review: Review, user: str | None, *, live: bool) -> Context:
        context = await self._reservations.live_context(review) if live else self._policies.context(review.namespace)
        return context._replace(user=user)

    async def _use_of(self, entry: Json, namespace: str) -> ClaimUse | None:
        """None for another driver's."""
        template = entry.get("resourceClaimTemplateName")
        if template and (ours := Template.named(template)):
            return ours.use(_name_of(entry))
        resource, name = (
            "resourceclaimtemplates" if template else "resourceclaims",
            template or entry.get("resourceClaimName"),
        )
        # The API server has not validated the pod yet, and the name goes into a path.
        if not name or not OBJECT_NAME.fullmatch(name):
            return _unknown(entry)
        try:
            source = await self._api.get(f"{names.DRA_PATH}/namespaces/{namespace}/{resource}/{name}")
            is_metered = names.METERING_LABEL in labels_of(source)
            is_in_use = is_metered and await self._is_in_use(source, until=self._api.clock.now())
            return claims.use_of(_name_of(entry), source, is_in_use=is_in_use)
        except ApiError as error:
            # Where an unknown claim is refused, the pod's author must not be told that this one is missing.
            project = self._policies.context(namespace).project
            if error.status != 404 and project and (project.models or project.spec.hard_memory_limit):
                raise
        except QuantityError:
            pass
        return _unknown(entry)

    async def _is_in_use(self, claim: Json, *, until: float) -> bool:
        """On its own project's quota, by a pod whose grace period, if it has begun, lasts that long."""
        for consumer in reversed(_consumers_of(claim)[-_MAX_CONSUMERS_READ:]):
            pod = await self._pod(claim["metadata"]["namespace"], consumer)
            if pod is None or has_ended(pod) or (grace_end_of(pod) or math.inf) < until:
                continue
            # A loan pays only for the claims that were made for its pod.
            if not (lender_of(pod) and consumer["uid"] == annotations_of(claim).get(names.POD_UID_ANNOTATION)):
                return True
        return False

    async def _owner_of(self, review: Review) -> Pod | None:
        owners = (each for each in review.body["metadata"].get("ownerReferences") or () if each["kind"] == "Pod")
        return await self._pod(review.namespace, owner) if (owner := next(owners, None)) else None

    async def _stays_charged(self, claim: Json) -> bool:
        if _consumers_of(claim):
            return await self._is_in_use(claim, until=math.inf)
        # After a failed bind, the scheduler leaves it its devices.
        return bool(claim and (record := claim_record(claim)) and record.is_charged)

    async def _pod(self, namespace: str, reference: Json) -> Pod | None:
        if not OBJECT_NAME.fullmatch(reference["name"]):
            return None
        pod: Pod | None = await self._api.find(f"/api/v1/namespaces/{namespace}/pods/{reference['name']}")
        return pod if pod is not None and pod["metadata"]["uid"] == reference["uid"] else None


def _consumers_of(claim: Json) -> list[Json]:
    return [each for each in (claim.get("status") or {}).get("reservedFor") or () if each["resource"] == "pods"]


def _name_of(entry: Json) -> str:
    return str(entry.get("name"))[:63]


def _unknown(entry: Json) -> ClaimUse:
    return ClaimUse(name=_name_of(entry), kind="unknown")
