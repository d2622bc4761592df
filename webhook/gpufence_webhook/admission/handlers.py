"""One thin handler per kind of review, over the pure decisions in gpufence.admission.

Mutation gives a pod its grant. Validation sees the pod as it will be stored, judges it again, and only then reserves
its quota. Both judge by the caches, but never refuse by them: a refusal is confirmed with a live read.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, cast

from gpufence.admission import policy_edits, updates, users, workloads
from gpufence.admission.decision import Context, Decision, decide, quota_refusal
from gpufence.admission.loans import budget_warnings
from gpufence.admission.patch import build_patch, tampering_refusals
from gpufence.admission.pod_groups import custom_resource_warnings
from gpufence.admission.quota_view import ANSWER_PREFIX, LINE_QUERY, loans_of, quota_view_in
from gpufence.admission.restores import lenient_verdict
from gpufence.admission.verdict import Verdict
from gpufence.api import names
from gpufence.bugs import contained
from gpufence.https import Certificate
from gpufence.kube.budgets import budgets_path
from gpufence.kube.client import Api
from gpufence.kube.conditions import lease_timestamp
from gpufence.kube.errors import ApiError
from gpufence.kube.objects import Pod, annotations_of, controller_of, gates_of
from gpufence.quota.headroom import InUse
from gpufence.quota.ledger import Ledger, Reservation, in_use
from gpufence.quota.line import is_full
from gpufence.quota.models import label_keys_of
from gpufence.quota.policy import Project, config_of
from gpufence.quota.reserved import reserved_in
from gpufence.quota.reserving import Create
from gpufence.refusals import LineFull, NotMutated, Refusal
from gpufence.requests.preemption import is_preemptible
from gpufence_webhook.admission import ticketless
from gpufence_webhook.admission.claim_handlers import ClaimHandlers
from gpufence_webhook.admission.creators import Creators
from gpufence_webhook.admission.line_reader import LineReader
from gpufence_webhook.admission.new_nodes import pending_mark
from gpufence_webhook.admission.reserving import Reservations
from gpufence_webhook.admission.reviews import Answer, Failure, Review, answer_with
from gpufence_webhook.admission.secret_paths import SecretPaths
from gpufence_webhook.admission.takeovers import Takeovers
from gpufence_webhook.cache.nodes import NodeCache
from gpufence_webhook.cache.policies import PolicyCache
from gpufence_webhook.cache.resource_quotas import ResourceQuotaCache
from gpufence_webhook.cache.shared_read import SharedRead
from gpufence_webhook.ledger.writer import LaterFormatError, LedgerWriter
from gpufence_webhook.scale_ups.settler import ScaleUpSettler

_UID_LENGTH = 36
WORKLOAD_KINDS = {kind for _, kind in workloads.TEMPLATE_PATHS}
# As the chart's failurePolicy has it. These checks only give early news, or keep a record.
_FAIL_OPEN_KINDS = {"GPUProject", "MPSConfig", "Scale", "Node", *WORKLOAD_KINDS}
KINDS = {"Pod", "ResourceClaim", "ResourceClaimTemplate", *_FAIL_OPEN_KINDS}


class Parts(NamedTuple):
    """What admission needs of a replica."""

    policies: PolicyCache
    nodes: NodeCache
    resource_quotas: ResourceQuotaCache
    writer: LedgerWriter
    settler: ScaleUpSettler


class Handlers:
    """Gathers what each kind of review needs, and has it decided."""

    def __init__(self, api: Api, replica: Parts, certificate: Certificate, paths: SecretPaths) -> None:
        self._api = api
        self._policies, self._nodes, self._resource_quotas, writer, settler = replica
        self._certificate = certificate
        self._paths = paths
        self._takeovers = Takeovers(api, settler, self._policies)
        self._creators = Creators(api, self._policies, self._takeovers, settler)
        self._reservations = Reservations(self._policies, writer)
        self._claims = ClaimHandlers(api, self._policies, self._reservations)
        self._budgets = SharedRead(api.items)
        self._lines = LineReader(api, self._policies, self._nodes.find_models)

    async def mutate(self, review: Review) -> Answer:
        if self._is_exempt(review):
            return Answer()
        if review.kind in WORKLOAD_KINDS:
            return await self._creators.mutate(review)
        if review.kind == "Scale":
            return await self._takeovers.record_scale(review)
        if review.kind == "ResourceClaim":
            return await self._claims.mutate(review)
        if review.kind == "Node":
            return Answer(patch=await pending_mark(self._api, review, namespace=self._policies.settings.namespace))
        if review.kind != "Pod":
            return Answer()
        if review.old_body is not None:
            return self._pod_update(review.pod, cast(Pod, review.old_body))
        user = await self._user_of_pod(review)
        if review.dry_run and names.QUERY_ANNOTATION in annotations_of(review.body):
            return await self._quota_view(review, user)
        uses = await self._claims.uses_of(review.pod, review.namespace)
        context, (grant, verdict) = await self._confirmed(
            review, user, lambda context: decide(review.pod, self._with_nodes(context)._replace(claims=uses))
        )
        if verdict.refusals and not context.audit:
            return answer_with(verdict, context)
        # In Audit, validation reports the would-be refusals, so that each is counted once.
        # Replicas of 0.1.0 remove no gate, and after a rollback nobody else would.
        context = context._replace(creates_may_fail=not review.by_released_path and self._creates_may_fail(context))
        patch = build_patch(review.pod, grant, context, now=lease_timestamp() if context.waits else "")
        ticketed = bool(grant.uses_gpus or grant.claims or verdict.refusals)
        return Answer(Verdict(warnings=verdict.warnings), context.project_name, patch=patch, needs_ticket=ticketed)

    async def validate(self, review: Review) -> Answer:
        if self._is_exempt(review):
            return Answer()
        if review.is_custom_workload:
            return self._custom_workload(review)
        # A replica of 0.1.0 gives no ticket.
        if ticketless.can_be_vouched_for(review) and (review.subresource or not review.by_released_path):
            return await self._without_ticket(review)
        match review.kind:
            case "Pod" if review.operation == "CREATE":
                answer = await self._pod(review)
                if answer.result == "admitted" and not review.dry_run:
                    await self._claims.make_templates(review.pod, review.namespace)
                return await self._with_budget_warnings(answer, review, review.pod)
            case "GPUProject":
                return await self._project(review)
            case "MPSConfig":
                return await self._config(review)
            case "ResourceClaim" | "ResourceClaimTemplate" if review.operation == "CREATE":
                return await self._claims.judge(review)
            case kind if kind in WORKLOAD_KINDS:
                answer = await self._workload(review)
                return await self._with_budget_warnings(answer, review, workloads.template_of(review.body))
        return Answer()

    def without_verdict(self, review: Review, cause: Refusal | Failure, *, must_be_mutated: bool = False) -> Answer:
        """For a review that could not be judged. With `must_be_mutated`, only Audit lets it through."""
        context = Context(review.namespace, None, self._policies.settings)
        with contained("admission"):
            context = self._policies.context(review.namespace)
        if not isinstance(cause, Failure):
            return answer_with(Verdict((cause,)), context)
        is_optional = not must_be_mutated and (review.kind in _FAIL_OPEN_KINDS or review.is_custom_workload)
        return Answer(project=context.project_name, failure=cause, fails_open=context.audit or is_optional)

    async def _without_ticket(self, review: Review) -> Answer:
        settings = self._policies.settings
        if not (refusals := ticketless.refusals_of(review, settings)):
            return Answer()
        context = await self._reservations.live_context(review)
        needs_no_project = context.policy is None and settings.unassigned_namespaces == "Allow"
        return answer_with(
            Verdict(() if needs_no_project and isinstance(refusals[0], NotMutated) else refusals), context
        )

    def _pod_update(self, pod: Pod, old: Pod) -> Answer:
        keys = label_keys_of(model for stored in self._policies.projects.values() for model in stored.project.models)
        return Answer(patch=list(updates.pod_operations(pod, old, self._policies.settings, model_keys=keys)))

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
        if live or decision.verdict.refusals or (decision.grant.uses_gpus and context.policy is None):
            context = (await self._reservations.live_context(review))._replace(user=user)
            decision = judge(context)
        return context, decision

    async def _pod(self, review: Review) -> Answer:
        pod, user = review.pod, await self._user_of_pod(review)

        def judge(context: Context) -> Decision:
            context = self._with_nodes(context)
            grant, verdict = decide(pod, context, mutated=not context.audit)
            refusals = verdict.refusals or tuple(tampering_refusals(pod, grant, context))
            return Decision(grant, Verdict(refusals))

        live = False
        while True:
            context, (grant, verdict) = await self._confirmed(review, user, judge, live=live)
            if context.policy is None or not grant.uses_gpus or (verdict.refusals and not context.audit):
                return answer_with(verdict, context)
            is_gated = names.QUOTA_GATE in gates_of(pod)
            if is_gated and context.waits:
                # The gate holds it, so it needs no reservation.
                return answer_with(self._joins_the_line(context), context)
            # Behind the gate, it is the line that pays for the claims which the pod names.
            charge, *others = grant.charges if is_gated else [grant.charges[0].plus(grant.unallocated_claims)]
            metadata, controller = pod["metadata"], (controller_of(pod) or {}).get("uid", "")[:_UID_LENGTH]
            reservation = Reservation(metadata["uid"], review.namespace, metadata["name"], charge, user or "")
            create = Create(
                reservation,
                is_gated,
                controller,
                dry_run=review.dry_run,
                audit=context.audit,
                other_charges=tuple(others),
            )
            if (excesses := await self._reservations.reserve(context, create)) is None:
                live = True
                continue
            if excesses and not verdict.refusals:
                verdict = Verdict((quota_refusal(context, grant, excesses, could_fit=True),))
            return answer_with(verdict, context)

    def _joins_the_line(self, context: Context) -> Verdict:
        if (stored := self._policies.projects.get(context.project_name)) and stored.has_later_ledger:
            raise LaterFormatError(context.project_name)
        ledger = self._ledger_of(context)
        if ledger and is_full(ledger.line, context.user or "", max_pods=context.settings.max_waiting_pods):
            return Verdict(
                (LineFull(project=context.project_name, namespace=context.namespace, pods=ledger.line.pods),)
            )
        return Verdict()

    async def _user_of_pod(self, review: Review) -> str | None:
        workload = await self._creators.workload_of(review)
        return users.user_of_pod(
            review.pod, requester=review.username, workload=workload, settings=self._policies.settings
        )

    async def _quota_view(self, review: Review, user: str | None) -> Answer:
        context = (await self._reservations.live_context(review))._replace(user=user)
        stored = self._policies.projects.get(context.project_name)
        reserved = reserved_in(stored.ledger, stored.project) if stored else []
        body = stored.body if stored else None
        view = quota_view_in(context, body, in_use=self._in_use(context), reserved=reserved, nodes=self._nodes.known)
        view.reach = self._nodes.reach_of(review.pod)
        if annotations_of(review.body)[names.QUERY_ANNOTATION] == LINE_QUERY:
            view.loans = loans_of(
                context.project_name, ((name, each.ledger) for name, each in self._policies.projects.items())
            )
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
        verdict = decision.verdict
        if not verdict.refusals:
            with suppress(ApiError):
                verdict = verdict._replace(refusals=await self._takeovers.adoption_refusals(review))
        return answer_with(lenient_verdict(review.body, verdict), context)

    async def _with_budget_warnings(self, answer: Answer, review: Review, pod: Pod) -> Answer:
        """Nobody would read those of a controller's pods, or again at each edit of a workload."""
        was_told = review.old_body is not None and is_preemptible(workloads.template_of(review.old_body))
        if not is_preemptible(pod) or was_told or review.username in users.CONTROLLERS or answer.result != "admitted":
            return answer
        with suppress(ApiError):
            found = budget_warnings(pod, await self._budgets(budgets_path(review.namespace)))
            return answer.with_warnings(found)
        return answer

    def _custom_workload(self, review: Review) -> Answer:
        context = self._with_nodes(self._policies.context(review.namespace))
        known = set(custom_resource_warnings(review.old_body or {}, context))
        warnings = dict.fromkeys(each for each in custom_resource_warnings(review.body, context) if each not in known)
        return answer_with(Verdict(warnings=tuple(warnings)), context)

    async def _project(self, review: Review) -> Answer:
        project = Project.from_object(review.body)
        old = Project.from_object(review.old_body) if review.old_body else None
        others = await self._policies.live_projects()
        missing = await self._policies.missing_namespaces(project.spec.namespaces)
        verdict = policy_edits.decide_project(
            project,
            old=old,
            others=others,
            exempt=self._policies.settings.exempt,
            missing=missing,
            nodes=list(self._nodes.known),
        )
        return Answer(verdict, project.name)

    async def _config(self, review: Review) -> Answer:
        context = await self._reservations.live_context(review)
        verdict = policy_edits.decide_config(
            config_of(review.body),
            old=config_of(review.old_body) if review.old_body else None,
            project=context.project,
            namespace=review.namespace,
        )
        return Answer(verdict, context.project_name)
