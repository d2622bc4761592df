"""The admission endpoints: who may call, size limit, deadline, failures, metrics and the log line of each refusal."""

import asyncio
import re
import time
from functools import partial
from typing import NamedTuple

import structlog
from aiohttp import web

from gpufence.bugs import report_bug
from gpufence.errors import UnhealthyError
from gpufence.kube.errors import ApiError
from gpufence.refusals import Malformed
from gpufence_webhook.admission.byte_budget import SMALL_BYTES, ByteBudget, NoRoomError
from gpufence_webhook.admission.handlers import KINDS, WORKLOAD_KINDS, Handlers
from gpufence_webhook.admission.reviews import (
    Answer,
    Failure,
    MalformedReviewError,
    Review,
    encode_answer,
    parse_head,
    parse_review,
)
from gpufence_webhook.admission.secret_paths import Phase, SecretPaths, is_exposed
from gpufence_webhook.admission.tickets import Tickets, is_ticketed
from gpufence_webhook.metrics import Metrics

# An object and its old version, each at the API server's limit of 3 MiB, with room to spare.
MAX_REVIEW_BYTES = 8 * 2**20
_HEAD_BYTES = 4096
_DEFAULT_TIMEOUT_SECONDS = 10
# Anyone may be calling by an exposed path. After this long without their body, that path is replaced.
_STRANGERS_READ_SECONDS = 3
_TOO_LARGE = Malformed(container=None, source="this object", problem="as JSON, its review is over the limit of 8 MiB")
_NO_ROOM = Failure("unavailable", "too many large objects are being reviewed.")
_UNREACHABLE = "gpufence could not reach the project's ledger, or the API server, in time."
_BUG = "this is a bug in gpufence, not in your object. Its webhook's log has the traceback."
log = structlog.get_logger()


def admission_app(handlers: Handlers, paths: SecretPaths, tickets: Tickets, metrics: Metrics) -> web.Application:
    app, server = web.Application(), _Server(handlers, paths, tickets, metrics)
    app.router.add_post("/mutate{secret:.*}", partial(server.serve, phase="mutate"))
    app.router.add_post("/validate{secret:.*}", partial(server.serve, phase="validate"))
    return app


class _Call(NamedTuple):
    """One request, and by when it must have had its turn and its answer."""

    request: web.Request
    phase: Phase
    turn_by: float
    deadline: float

    async def read(self, size: int | None = None) -> bytes:
        """A caller that stalls must not keep its room in the budget."""
        # request.read() would keep the bytes for as long as the connection stays open.
        body, deadline = self.request.content, self.deadline
        if is_exposed(self.request.path):
            deadline = min(deadline, asyncio.get_running_loop().time() + _STRANGERS_READ_SECONDS)
        try:
            async with asyncio.timeout_at(deadline):
                return await (body.readexactly(size) if size else body.read())
        except TimeoutError as error:
            raise web.HTTPRequestTimeout from error


class _Server:
    def __init__(self, handlers: Handlers, paths: SecretPaths, tickets: Tickets, metrics: Metrics) -> None:
        self._handlers = handlers
        self._paths = paths
        self._tickets = tickets
        self._metrics = metrics
        self._budget = ByteBudget()

    async def serve(self, request: web.Request, *, phase: Phase) -> web.Response:
        began, seconds = asyncio.get_running_loop().time(), _stated_seconds(request)
        # Our own answer must get there before the API server gives up.
        call = _Call(request, phase, turn_by=began + 0.6 * seconds, deadline=began + 0.8 * seconds)
        if not await self._paths.is_served(phase, request.path):
            raise web.HTTPNotFound
        if (size := request.content_length) is None:
            raise web.HTTPLengthRequired
        try:
            if size > SMALL_BYTES:
                return await self._large_review(call, size)
            return await self._review(call, await call.read())
        except MalformedReviewError as error:
            raise web.HTTPBadRequest(text=str(error)) from error
        except (asyncio.CancelledError, ConnectionError, web.HTTPRequestTimeout):
            self._paths.note_given_up(phase)
            raise

    async def _large_review(self, call: _Call, size: int) -> web.Response:
        start = await call.read(_HEAD_BYTES)
        head = parse_head(start)
        # The API server would ignore an HTTP error, so with padding an author could skip a mutation of their choice.
        guarded = head if head and call.phase == "mutate" and _must_be_mutated(head, call.request.path) else None
        if size > MAX_REVIEW_BYTES:
            if guarded:
                return self._respond(call, guarded, self._handlers.refusing(guarded, _TOO_LARGE))
            raise web.HTTPRequestEntityTooLarge(MAX_REVIEW_BYTES, size)
        try:
            async with self._budget.room_for(size, namespace=head.namespace if head else "", deadline=call.turn_by):
                return await self._review(call, start + await call.read())
        except NoRoomError as error:
            if guarded:
                return self._respond(call, guarded, self._handlers.refusing(guarded, _NO_ROOM))
            raise web.HTTPServiceUnavailable(text=_NO_ROOM.message) from error

    async def _review(self, call: _Call, payload: bytes) -> web.Response:
        began, path = time.perf_counter(), call.request.path
        review = parse_review(payload)._replace(by_released_path=path == f"/{call.phase}")
        # It may be megabytes, and the answer can take seconds.
        del payload
        answer = await self._answer(review, call.phase, path, call.deadline)
        if call.phase == "mutate" and not is_exposed(path):
            answer = self._tickets.issue(answer, review, path=path)
        self._metrics.latency.labels(call.phase, _kind_of(review)).observe(time.perf_counter() - began)
        return self._respond(call, review, answer)

    def _respond(self, call: _Call, review: Review, answer: Answer) -> web.Response:
        if call.phase == "validate" or answer.result not in ("admitted", "replied"):
            self._record(review, answer)
        return web.Response(body=encode_answer(review, answer), content_type="application/json")

    async def _answer(self, review: Review, phase: Phase, path: str, deadline: float) -> Answer:
        is_proven = not is_exposed(path)
        try:
            async with asyncio.timeout_at(deadline):
                is_proven = is_proven or (phase == "validate" and await self._tickets.redeem(review))
                handlers = self._handlers if is_proven else self._handlers.ticketless
                answer = await (handlers.mutate if phase == "mutate" else handlers.validate)(review)
                return answer._replace(verified=is_proven)
        except MalformedReviewError:
            raise
        except (TimeoutError, ApiError):
            failure = Failure("unavailable", _UNREACHABLE)
        except UnhealthyError as error:
            failure = Failure("unavailable", f"{error}.")
        except Exception as error:
            report_bug("admission", error, kind=review.kind, namespace=review.namespace)
            failure = Failure("error", _BUG)
        return self._handlers.without_verdict(review, failure)._replace(verified=is_proven)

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
                verified=answer.verified,
                message=None if quotes_the_pod else answer.message,
            )


def _must_be_mutated(review: Review, path: str) -> bool:
    """By an exposed path, an error is enough: those webhooks fail closed."""
    return not is_exposed(path) and (is_ticketed(review) or review.kind in WORKLOAD_KINDS)


def _kind_of(review: Review) -> str:
    return review.kind if review.kind in KINDS else "other"


def _stated_seconds(request: web.Request) -> int:
    """How long the API server says it will wait."""
    stated = re.fullmatch(r"(\d\d?)s", request.query.get("timeout", ""))
    return int(stated[1]) if stated else _DEFAULT_TIMEOUT_SECONDS
