"""The reviews that come by an exposed path without a ticket.

The caller may be anyone. So these answers reserve nothing, and depend on no project's limits or use.
"""

from gpufence.admission.decision import Context
from gpufence.admission.patch import annotation_operations, key_operations
from gpufence.admission.verdict import Verdict
from gpufence.api import names
from gpufence.kube.objects import Pod, annotations_of, labels_of
from gpufence.refusals import NotMutated
from gpufence.requests.pods import device_variable_problems, read_request
from gpufence.settings import Settings
from gpufence_webhook.admission.claim_handlers import ClaimHandlers
from gpufence_webhook.admission.reserving import Reservations
from gpufence_webhook.admission.reviews import Answer, Failure, Review, answer_with

_MUTATION_FAILED = Failure(
    "unavailable",
    "the API server's call to gpufence failed, or another webhook removed its ticket "
    f"({names.TICKET_ANNOTATION}, or metadata.selfLink).",
)
# Those that mutation takes from a pod without GPUs or claims.
_RECORDS = {
    *(names.PROJECT_LABEL, names.LENDER_LABEL, names.MODEL_LABEL, names.USER_ANNOTATION, names.CLAIMS_ANNOTATION),
    *(names.RELEASED_AT_ANNOTATION, names.PREEMPTED_AT_ANNOTATION),
}


def _needs_no_ticket(pod: Pod, settings: Settings) -> bool:
    """Whether nothing about a pod depends on its project, or on what mutation did."""
    if _has_records(pod):
        return False
    request = read_request(pod, settings)
    return not request.containers and not request.problems


class TicketlessHandlers:
    """For objects that missed mutation, and for subresources, which can carry no ticket."""

    def __init__(self, settings: Settings, reservations: Reservations, claims: ClaimHandlers) -> None:
        self._settings = settings
        self._reservations = reservations
        self._claims = claims

    async def mutate(self, review: Review) -> Answer:
        """Called before mutation for an object that brings a ticket, and after it for one that has got none."""
        if removal := list(key_operations("/metadata/labels", labels_of(review.body), names.TICKET_LABEL, None)):
            return Answer(patch=[*removal, *annotation_operations(review.body, {names.TICKET_ANNOTATION: None})])
        if review.kind == "Pod" and _needs_no_ticket(review.pod, self._settings):
            return Answer()
        return self._try_again(await self._reservations.live_context(review))

    async def validate(self, review: Review) -> Answer:
        if review.kind == "Pod" and not review.subresource and _needs_no_ticket(review.pod, self._settings):
            return Answer()
        context = await self._reservations.live_context(review)
        if review.subresource == "ephemeralcontainers":
            return answer_with(_ephemeral_verdict(review), context)
        if review.subresource == "status":
            is_paid = review.dry_run or context.audit or await self._claims.is_reserved(review, context)
            return answer_with(Verdict(), context) if is_paid else self._try_again(context)
        # Its ticket has expired on the way, or a later webhook has removed it.
        if review.kind != "Pod" or _has_records(review.pod):
            return self._try_again(context)
        return answer_with(self._late_verdict(review.pod, context), context)

    def _late_verdict(self, pod: Pod, context: Context) -> Verdict:
        """For a pod that only a later webhook has made our concern."""
        problems = read_request(pod, self._settings).problems
        if problems or (context.policy is None and self._settings.unassigned_namespaces == "Allow"):
            return Verdict(problems)
        return Verdict((NotMutated(paths=(), variables=()),))

    def _try_again(self, context: Context) -> Answer:
        # Not for a project in Audit: an author can make mutation fail, and would keep records of their own making.
        return Answer(project=context.project_name, failure=_MUTATION_FAILED, fails_open=self._settings.mode == "Audit")


def _has_records(pod: Pod) -> bool:
    return not _RECORDS.isdisjoint([*labels_of(pod), *annotations_of(pod)])


def _ephemeral_verdict(review: Review) -> Verdict:
    known = {each["name"] for each in (review.old_body or {}).get("spec", {}).get("ephemeralContainers") or ()}
    added = (each for each in review.pod["spec"].get("ephemeralContainers") or () if each["name"] not in known)
    return Verdict(tuple(problem for container in added for problem in device_variable_problems(container)))
