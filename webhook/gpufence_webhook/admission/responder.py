"""One review's answer: who has sent it, what becomes of a failure, and its metrics and log line."""

import asyncio
import time
from typing import NamedTuple

import structlog

from gpufence.bugs import contained, report_bug
from gpufence.errors import UnhealthyError
from gpufence.kube.errors import ApiError
from gpufence.refusals import Malformed, Refusal
from gpufence.settings import Settings
from gpufence_webhook.admission import ticketless
from gpufence_webhook.admission.handlers import KINDS, Handlers
from gpufence_webhook.admission.reviews import Answer, Failure, MalformedReviewError, Review
from gpufence_webhook.admission.secret_paths import Phase, is_exposed
from gpufence_webhook.admission.tickets import Tickets
from gpufence_webhook.admission.vouchers import Vouchers
from gpufence_webhook.metrics import Metrics

_VOUCHER_SECONDS = 5
_UNREACHABLE = "gpufence could not reach the project's ledger, or the API server, in time."
_BUG = "this is a bug in gpufence, not in your object. Its webhook's log has the traceback."
log = structlog.get_logger()


class Call(NamedTuple):
    """One request, and by when it must have had its turn and its answer."""

    phase: Phase
    path: str
    turn_by: float
    deadline: float

    @property
    def is_exposed(self) -> bool:
        return is_exposed(self.path)

    def within(self, seconds: float) -> float:
        return min(self.deadline, asyncio.get_running_loop().time() + seconds)


class Responder:
    """Only a review that is proven to come from the API server gets to the handlers, the log or a labelled metric."""

    def __init__(
        self, handlers: Handlers, tickets: Tickets, vouchers: Vouchers, settings: Settings, metrics: Metrics
    ) -> None:
        self._handlers = handlers
        self._tickets = tickets
        self._vouchers = vouchers
        self._settings = settings
        self._metrics = metrics

    async def answer(self, call: Call, review: Review) -> Answer:
        began = time.perf_counter()
        if (answer := await self._proven_answer(call, review)) is None:
            return self._unproven_answer(call, review)
        if call.phase == "mutate":
            answer = self._tickets.issue(answer, review, path=call.path)
        elif not call.is_exposed:
            with contained("admission", kind=review.kind, namespace=review.namespace):
                await self._leave_voucher(review, answer)
        self._metrics.latency.labels(call.phase, _kind_of(review)).observe(time.perf_counter() - began)
        if call.phase == "validate" or answer.result not in ("admitted", "replied"):
            self._record(review, answer)
        return answer

    async def as_vouched(self, call: Call, refusal: Answer) -> Answer:
        is_admitted = await self._vouchers.verdict_on(refusal.unless_vouched, deadline=call.within(_VOUCHER_SECONDS))
        if is_admitted is None:
            self._metrics.unproven.inc()
            return ticketless.try_again(self._settings)
        return Answer() if is_admitted else refusal

    def turn_away(self, review: Review, cause: Refusal | Failure) -> Answer:
        """For an object that must be mutated, and that has not been read."""
        answer = self._handlers.without_verdict(review, cause, must_be_mutated=True)
        self._record(review, answer)
        return answer

    async def _proven_answer(self, call: Call, review: Review) -> Answer | None:
        """None if anyone could have sent the review."""
        is_proven = not call.is_exposed
        try:
            async with asyncio.timeout_at(call.deadline):
                if call.is_exposed:
                    ticket = await self._tickets.signed_ticket(review) if call.phase == "validate" else None
                    is_proven = ticket is not None
                    if ticket is None or not await self._tickets.spend(ticket, review):
                        return None
                return await (self._handlers.mutate if call.phase == "mutate" else self._handlers.validate)(review)
        except MalformedReviewError:
            raise
        except (TimeoutError, ApiError):
            failure = Failure("unavailable", _UNREACHABLE)
        except UnhealthyError as error:
            failure = Failure("unavailable", f"{error}.")
        except Exception as error:
            if is_proven:
                report_bug("admission", error, kind=review.kind, namespace=review.namespace)
            failure = Failure("error", _BUG)
        return self._handlers.without_verdict(review, failure) if is_proven else None

    def _unproven_answer(self, call: Call, review: Review) -> Answer:
        try:
            answer = (ticketless.mutate if call.phase == "mutate" else ticketless.validate)(review, self._settings)
        except Exception:
            # Anyone can send what trips us. A real bug also shows in the call by the secret path.
            answer = ticketless.try_again(self._settings)
        if answer.failure:
            self._metrics.unproven.inc()
        return answer

    async def _leave_voucher(self, review: Review, answer: Answer) -> None:
        if (answer.is_allowed or not answer.failure) and ticketless.needs_voucher(review, self._settings):
            await self._vouchers.leave(review, is_admitted=answer.is_allowed)

    def _record(self, review: Review, answer: Answer) -> None:
        reason = answer.verdict.refusals[0].reason if answer.verdict.refusals else ""
        if not review.dry_run:
            self._metrics.decisions.labels(answer.project, _kind_of(review), answer.result, reason).inc()
        if answer.result != "admitted":
            # Such a message repeats what the author wrote, which may be the value of a variable.
            quotes_the_pod = any(isinstance(refusal, Malformed) for refusal in answer.verdict.refusals)
            log.info(
                answer.result,
                kind=review.kind,
                namespace=review.namespace,
                name=review.object_name,
                user=review.username,
                project=answer.project,
                reason=reason,
                dry_run=review.dry_run,
                message=None if quotes_the_pod else answer.message,
            )


def _kind_of(review: Review) -> str:
    return review.kind if review.kind in KINDS else "other"
