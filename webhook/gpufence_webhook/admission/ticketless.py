"""The reviews that come by an exposed path without a ticket.

The caller may be anyone, so these answers reserve nothing, and tell nothing of a project.
"""

from gpufence.admission.decision import Context, decide
from gpufence.admission.verdict import Verdict
from gpufence.refusals import NotMutated
from gpufence.requests.pods import device_variable_problems
from gpufence_webhook.admission.claim_handlers import ClaimHandlers
from gpufence_webhook.admission.reserving import Reservations
from gpufence_webhook.admission.reviews import Answer, Failure, Review, answer_with

_MUTATION_FAILED = Failure("unavailable", "the API server's call to gpufence failed.")


class TicketlessHandlers:
    """For objects that missed mutation, and for subresources, which can carry no ticket."""

    def __init__(self, reservations: Reservations, claims: ClaimHandlers) -> None:
        self._reservations = reservations
        self._claims = claims

    async def mutate(self, review: Review) -> Answer:
        """The API server only calls this when its call on the secret path has failed."""
        return _try_again(await self._reservations.live_context(review))

    async def validate(self, review: Review) -> Answer:
        context = await self._reservations.live_context(review)
        if review.subresource == "ephemeralcontainers":
            return answer_with(_ephemeral_verdict(review), context)
        if context.audit:
            return answer_with(Verdict(), context)
        if review.subresource == "status":
            is_reserved = await self._claims.is_reserved(review, context)
            return answer_with(Verdict(), context) if is_reserved else _try_again(context)
        # A later webhook has given it a GPU.
        if review.kind == "Pod" and context.policy is None and context.settings.unassigned_namespaces == "Allow":
            return answer_with(Verdict(decide(review.pod, context, mutated=True).verdict.refusals), context)
        return answer_with(Verdict((NotMutated(paths=(), variables=()),)), context)


def _try_again(context: Context) -> Answer:
    return Answer(project=context.project_name, failure=_MUTATION_FAILED, fails_open=context.audit)


def _ephemeral_verdict(review: Review) -> Verdict:
    known = {each["name"] for each in (review.old_body or {}).get("spec", {}).get("ephemeralContainers") or ()}
    added = (each for each in review.pod["spec"].get("ephemeralContainers") or () if each["name"] not in known)
    return Verdict(tuple(problem for container in added for problem in device_variable_problems(container)))
