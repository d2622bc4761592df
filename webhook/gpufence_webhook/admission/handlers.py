"""One thin handler per kind of review, over the pure decisions in gpufence.admission.

Mutation gives a pod its grant. Validation sees the pod as it will be stored, judges it again, and only then reserves
its quota. Both judge by the caches, but never refuse by them: a refusal is confirmed with a live read.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from gpufence.admission import claims, policy_edits, users, workloads
from gpufence.admission.decision import Context, Decision, decide, quota_refusal
from gpufence.admission.patch import build_patch, tampering_refusals
from gpufence.admission.quota_view import ANSWER_PREFIX, LINE_QUERY, quota_view_in
from gpufence.admission.verdict import Verdict
from gpufence.api import names
from gpufence.bugs import contained
from gpufence.https import Certificate
from gpufence.kube.client import Api
from gpufence.kube.conditions import lease_timestamp
from gpufence.kube.errors import ApiError
from gpufence.kube.objects import annotations_of, controller_of, gates_of
from gpufence.quota.headroom import InUse
from gpufence.quota.ledger import Ledger, Reservation, in_use
from gpufence.quota.line import is_full
from gpufence.quota.policy import Project, config_of
from gpufence.quota.reserved import reserved_in
from gpufence.quota.reserving import Create
from gpufence.refusals import LineFull
from gpufence.requests.pods import device_variable_problems
from gpufence_webhook.admission.creators import Creators
from gpufence_webhook.admission.line_reader import LineReader
from gpufence_webhook.admission.new_nodes import pending_mark
from gpufence_webhook.admission.reviews import Answer, Failure, MalformedReviewError, Review
from gpufence_webhook.admission.secret_paths import SecretPaths
from gpufence_webhook.cache.nodes import NodeCache
from gpufence_webhook.cache.policies import PolicyCache
from gpufence_webhook.cache.resource_quotas import ResourceQuotaCache
from gpufence_webhook.ledger.writer import LaterFormatError, LedgerWriter, PolicyChangedError

_UID_LENGTH = 36
_LIVE_READ_SECONDS = 3.0
_AUDIT_LEDGER_SECONDS = 1.0
_CACHE_CATCH_UP_SECONDS = 0.05
_WORKLOAD_KINDS = {kind for _, kind in workloads.TEMPLATE_PATHS}
# As the chart's failurePolicy has it. These checks only give early news, or keep a record.
_FAIL_OPEN_KINDS = {"GPUProject", "MPSConfig", "Scale", "Node", *_WORKLOAD_KINDS}
KINDS = {"Pod", "ResourceClaim", "ResourceClaimTemplate", *_FAIL_OPEN_KINDS}
_SCHEDULER = "system:kube-scheduler"


class Parts(NamedTuple):
    """What admission needs of a replica."""

    policies: PolicyCache
    nodes: NodeCache
    resource_quotas: ResourceQuotaCache
    writer: LedgerWriter


class Handlers:
    """Gathers what each kind of review needs, and has it decided."""

    def __init__(self, api: Api, replica: Parts, certificate: Certificate, paths: SecretPaths) -> None:
        self._api = api
        self._policies, self._nodes, self._resource_quotas, self._writer = replica
        self._certificate = certificate
        self._paths = paths
        self._creators = Creators(api, self._policies.settings)
        self._lines = LineReader(api, self._policies)

    async def mutate(self, review: Review) -> Answer:
        if self._is_exempt(review):
            return Answer()
        if review.kind in _WORKLOAD_KINDS:
            return await self._record_creator(review)
        if review.kind == "Node":
            return Answer(patch=await pending_mark(self._api, review, namespace=self._policies.settings.namespace))
        if review.kind != "Pod" or review.operation != "CREATE":
            return Answer()
        user = await self._user_of_pod(review)
        if review.dry_run and names.QUERY_ANNOTATION in annotations_of(review.body):
            return await self._quota_view(review, user)
        context, (grant, verdict) = await self._confirmed(
            review, user, lambda context: decide(review.pod, self._with_nodes(context))
        )
        if verdict.refusals and not context.audit:
            return _answer(verdict, context)
        # In Audit, validation reports the would-be refusals, so that each is counted once.
        # Replicas of 0.1.0 remove no gate, and after a rollback nobody else would.
        context = context._replace(creates_may_fail=not review.by_released_path and self._creates_may_fail(context))
        patch = build_patch(review.pod, grant, context, now=lease_timestamp() if context.waits else "")
        return Answer(Verdict(warnings=verdict.warnings), context.project_name, patch=patch)

    async def validate(self, review: Review) -> Answer:
        if self._is_exempt(review):
            return Answer()
        match review.kind:
            case "Pod" if review.subresource == "ephemeralcontainers":
                return await self._ephemeral_containers(review)
            case "Pod" if review.operation == "CREATE":
                return await self._pod(review)
            case "GPUProject":
                return await self._project(review)
            case "MPSConfig":
                return await self._config(review)
            case "ResourceClaim" | "ResourceClaimTemplate":
                return await self._claim(review)
            case "Scale":
                return Answer(Verdict(warnings=tuple(await self._creators.record_scale(review))))
            case kind if kind in _WORKLOAD_KINDS:
                return await self._workload(review)
        return Answer()

    def without_verdict(self, review: Review, failure: Failure) -> Answer:
        context = Context(review.namespace, None, self._policies.settings)
        with contained("admission"):
            context = self._policies.context(review.namespace)
        fails_open = context.audit or review.kind in _FAIL_OPEN_KINDS
        return Answer(project=context.project_name, failure=failure, fails_open=fails_open)

    def _with_nodes(self, context: Context) -> Context:
        return context._replace(reach_of=self._nodes.reach_of)

    def _creates_may_fail(self, context: Context) -> bool:
        ledger = self._ledger_of(context)
        has_failures = ledger is not None and ledger.has_failing_creates(now=self._api.clock.now())
        return has_failures or self._resource_quotas.any_in(context.namespace)

    def _ledger_of(self, context: Context) -> Ledger | None:
        stored = self._policies.projects.get(context.project_name)
        return stored.ledger if stored else None

    def _in_use(self, context: Context) -> InUse:
        return in_use(self._ledger_of(context), context.project, context.user)

    def _is_exempt(self, review: Review) -> bool:
        return review.namespace in self._policies.settings.exempt

    async def _confirmed(
        self, review: Review, user: str | None, judge: Callable[[Context], Decision], *, live: bool = False
    ) -> tuple[Context, Decision]:
        """The cache may not have heard yet of a project that was applied along with the object."""
        context = self._policies.context(review.namespace)._replace(user=user)
        decision = judge(context)
        if live or decision.verdict.refusals or (decision.grant.containers and context.policy is None):
            context = (await self._live_context(review))._replace(user=user)
            decision = judge(context)
        return context, decision

    async def _live_context(self, review: Review) -> Context:
        with suppress(ApiError, TimeoutError):
            async with asyncio.timeout(_LIVE_READ_SECONDS):
                return await self._policies.live_context(review.namespace)
        return self._policies.context(review.namespace)

    async def _pod(self, review: Review) -> Answer:
        pod, user = review.pod, await self._user_of_pod(review)

        def judge(context: Context) -> Decision:
            grant, verdict = decide(pod, self._with_nodes(context), mutated=not context.audit)
            refusals = verdict.refusals or tuple(tampering_refusals(pod, grant, context))
            return Decision(grant, Verdict(refusals))

        live = False
        while True:
            context, (grant, verdict) = await self._confirmed(review, user, judge, live=live)
            if context.policy is None or not grant.containers or (verdict.refusals and not context.audit):
                return _answer(verdict, context)
            project, is_gated = context.policy.project, names.QUOTA_GATE in gates_of(pod)
            if is_gated and context.waits:
                # The gate holds it, so it needs no reservation.
                return _answer(self._joins_the_line(context), context)
            reservation = Reservation(
                pod["metadata"]["uid"], review.namespace, pod["metadata"]["name"], grant.charge, user or ""
            )
            if not reservation.names_a_pod():
                raise MalformedReviewError("the pod has no valid name and UID")
            controller = (controller_of(pod) or {}).get("uid", "")[:_UID_LENGTH]
            create = Create(reservation, is_gated, controller, dry_run=review.dry_run, audit=context.audit)
            try:
                async with asyncio.timeout(_AUDIT_LEDGER_SECONDS if context.audit else None):
                    excesses = await self._writer.reserve(project, create)
            except PolicyChangedError:
                live = True
                await asyncio.sleep(_CACHE_CATCH_UP_SECONDS)
                continue
            except (TimeoutError, LaterFormatError):
                if not context.audit:
                    raise
                # Audit holds nobody up. The accountant counts the pod when it sees it.
                excesses = []
            if excesses and not verdict.refusals:
                verdict = Verdict((quota_refusal(project, grant, excesses, could_fit=True),))
            return _answer(verdict, context)

    def _joins_the_line(self, context: Context) -> Verdict:
        ledger = self._ledger_of(context)
        if ledger and is_full(ledger.line, context.user or "", max_pods=context.settings.max_waiting_pods):
            return Verdict((LineFull(project=context.project_name, pods=ledger.line.pods),))
        return Verdict()

    async def _ephemeral_containers(self, review: Review) -> Answer:
        known = {each["name"] for each in (review.old_body or {}).get("spec", {}).get("ephemeralContainers") or ()}
        problems = [
            problem
            for container in review.pod["spec"].get("ephemeralContainers") or ()
            if container["name"] not in known
            for problem in device_variable_problems(container)
        ]
        context = await self._live_context(review) if problems else self._policies.context(review.namespace)
        return _answer(Verdict(tuple(replace(problem, project=context.project_name) for problem in problems)), context)

    async def _user_of_pod(self, review: Review) -> str | None:
        workload = await self._creators.workload_of(review)
        return users.user_of_pod(
            review.pod, requester=review.username, workload=workload, settings=self._policies.settings
        )

    async def _record_creator(self, review: Review) -> Answer:
        body, old, requester, settings = review.body, review.old_body, review.username, self._policies.settings
        parent = await self._creators.workload_of(review) if review.kind == "Job" and old is None else None
        patch = users.record_operations(body, old=old, requester=requester, parent=parent, settings=settings)
        warnings = users.record_warnings(body, old=old, requester=requester, settings=settings)
        return Answer(Verdict(warnings=tuple(warnings)), patch=list(patch))

    async def _quota_view(self, review: Review, user: str | None) -> Answer:
        context = (await self._live_context(review))._replace(user=user)
        stored = self._policies.projects.get(context.project_name)
        reserved = reserved_in(stored.ledger, stored.project) if stored else []
        body = stored.body if stored else None
        view = quota_view_in(context, body, in_use=self._in_use(context), reserved=reserved, nodes=self._nodes.known)
        view.reach = self._nodes.reach_of(review.pod)
        if annotations_of(review.body)[names.QUERY_ANNOTATION] == LINE_QUERY:
            view.line = await self._lines.places(context.project_name, review.namespace)
        view.ca_expires_at = self._paths.ca_expires_at
        view.certificate_expires_at = self._certificate.expires_at
        return Answer(reply=ANSWER_PREFIX + view.model_dump_json())

    async def _workload(self, review: Review) -> Answer:
        def judge(context: Context) -> Decision:
            context = self._with_nodes(context)
            return workloads.decide_workload(review.body, context, in_use=self._in_use(context), old=review.old_body)

        user = users.user_of_workload(review.body, workloads.template_of(review.body), self._policies.settings)
        context, decision = await self._confirmed(review, user, judge)
        return _answer(decision.verdict, context)

    async def _claim(self, review: Review) -> Answer:
        if review.username == _SCHEDULER and await self._is_for_metered_pod(review):
            return Answer()
        context = await self._live_context(review)
        return _answer(claims.decide_claim(review.body, context), context)

    async def _is_for_metered_pod(self, review: Review) -> bool:
        for owner in review.body["metadata"].get("ownerReferences") or ():
            if owner["kind"] == "Pod":
                pod = await self._api.find(f"/api/v1/namespaces/{review.namespace}/pods/{owner['name']}")
                return pod is not None and claims.asks_only_for_metered_gpus(pod, self._policies.settings)
        return False

    async def _project(self, review: Review) -> Answer:
        project = Project.from_object(review.body)
        old = Project.from_object(review.old_body) if review.old_body else None
        others = await self._policies.live_projects()
        missing = await self._policies.missing_namespaces(project.spec.namespaces)
        verdict = policy_edits.decide_project(
            project, old=old, others=others, exempt=self._policies.settings.exempt, missing=missing
        )
        return Answer(verdict, project.name)

    async def _config(self, review: Review) -> Answer:
        context = await self._live_context(review)
        verdict = policy_edits.decide_config(
            config_of(review.body),
            old=config_of(review.old_body) if review.old_body else None,
            project=context.project,
            namespace=review.namespace,
        )
        return Answer(verdict, context.project_name)


def _answer(verdict: Verdict, context: Context) -> Answer:
    return Answer(verdict, context.project_name, audit=context.audit)
