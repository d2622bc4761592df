"""The reviews that come by an exposed path without a ticket.

The caller may be anyone. So nothing here knows of any project: an answer follows from the review, the chart's settings,
and whether a webhook with a secret path has just admitted the same write (see vouchers.py).
"""

from gpufence.admission.patch import annotation_operations, key_operations
from gpufence.admission.verdict import Verdict
from gpufence.api import names
from gpufence.kube.objects import Pod, annotations_of, labels_of
from gpufence.refusals import NotMutated, Refusal
from gpufence.requests.pods import device_variable_problems, read_request
from gpufence.settings import Settings
from gpufence_webhook.admission.reviews import Answer, Failure, Review
from gpufence_webhook.admission.vouchers import key_of

_CALL_FAILED = Failure(
    "unavailable",
    "the API server's call to gpufence failed, or another webhook removed its ticket "
    f"({names.TICKET_ANNOTATION}, or metadata.selfLink).",
)
# Those that mutation takes from a pod without GPUs or claims.
_RECORDS = {
    *(names.PROJECT_LABEL, names.LENDER_LABEL, names.MODEL_LABEL, names.USER_ANNOTATION, names.CLAIMS_ANNOTATION),
    *(names.RELEASED_AT_ANNOTATION, names.PREEMPTED_AT_ANNOTATION),
}


def mutate(review: Review, settings: Settings) -> Answer:
    """Called before mutation for an object that brings a ticket, and after it for one that has got none."""
    removal = list(key_operations("/metadata/labels", labels_of(review.body), names.TICKET_LABEL, None))
    if removal and review.operation == "CREATE":
        return Answer(patch=[*removal, *annotation_operations(review.body, {names.TICKET_ANNOTATION: None})])
    return Answer() if review.kind == "Pod" and _needs_no_ticket(review.pod, settings) else try_again(settings)


def validate(review: Review, settings: Settings) -> Answer:
    if review.kind == "Pod" and not review.subresource and _needs_no_ticket(review.pod, settings):
        return Answer()
    if not can_be_vouched_for(review):
        # Its ticket has expired on the way, or a later webhook has removed it.
        return try_again(settings)
    if not needs_voucher(review, settings):
        return Answer()
    return Answer(Verdict(refusals_of(review, settings)), unless_vouched=key_of(review))


def try_again(settings: Settings) -> Answer:
    # Not for a project in Audit: an author can make mutation fail, and would keep records of their own making.
    return Answer(failure=_CALL_FAILED, fails_open=settings.mode == "Audit")


def can_be_vouched_for(review: Review) -> bool:
    """An ephemeral container, or a pod that only a later webhook has made our concern."""
    if review.subresource:
        return review.subresource == "ephemeralcontainers"
    is_new_pod = review.kind == "Pod" and review.operation == "CREATE" and not review.is_custom_workload
    return is_new_pod and names.TICKET_LABEL not in labels_of(review.body) and not _has_records(review.pod)


def needs_voucher(review: Review, settings: Settings) -> bool:
    # A dry run may leave none, and stores nothing.
    is_enforced = not review.dry_run and settings.mode != "Audit"
    return is_enforced and can_be_vouched_for(review) and bool(refusals_of(review, settings))


def refusals_of(review: Review, settings: Settings) -> tuple[Refusal, ...]:
    """Of one that can be vouched for, wherever it is enforced."""
    if review.subresource:
        known = {each["name"] for each in (review.old_body or {}).get("spec", {}).get("ephemeralContainers") or ()}
        added = (each for each in review.pod["spec"].get("ephemeralContainers") or () if each["name"] not in known)
        return tuple(problem for container in added for problem in device_variable_problems(container))
    request = read_request(review.pod, settings)
    return request.problems or ((NotMutated(paths=(), variables=()),) if request.containers else ())


def _needs_no_ticket(pod: Pod, settings: Settings) -> bool:
    """Whether nothing about a pod depends on its project, or on what mutation did."""
    if _has_records(pod):
        return False
    request = read_request(pod, settings)
    return not request.containers and not request.problems


def _has_records(pod: Pod) -> bool:
    return not _RECORDS.isdisjoint([*labels_of(pod), *annotations_of(pod)])
