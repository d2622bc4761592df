"""The admission endpoints: who may call, size limit, deadline, failures, metrics and the log line of each refusal."""

import asyncio
import re
import time
from functools import partial

import structlog
from aiohttp import web

from gpufence.bugs import report_bug
from gpufence.errors import UnhealthyError
from gpufence.kube.errors import ApiError
from gpufence.refusals import Malformed
from gpufence_webhook.admission.byte_budget import ByteBudget
from gpufence_webhook.admission.handlers import KINDS, Handlers
from gpufence_webhook.admission.reviews import (
    Answer,
    Failure,
    MalformedReviewError,
    Review,
    encode_answer,
    parse_review,
)
from gpufence_webhook.admission.secret_paths import Phase, SecretPaths, is_exposed
from gpufence_webhook.admission.tickets import has_ticket, with_ticket
from gpufence_webhook.metrics import Metrics

# An object and its old version, each at the API server's limit of 3 MiB, with room to spare.
MAX_REVIEW_BYTES = 8 * 2**20
_DEFAULT_TIMEOUT_SECONDS = 10
_UNREACHABLE = "gpufence could not reach the project's ledger, or the API server, in time."
_BUG = "this is a bug in gpufence, not in your object. Its webhook's log has the traceback."
log = structlog.get_logger()


def admission_app(handlers: Handlers, paths: SecretPaths, metrics: Metrics) -> web.Application:
    app, server = web.Application(), _Server(handlers, paths, metrics)
    app.router.add_post("/mutate{secret:.*}", partial(server.serve, phase="mutate"))
    app.router.add_post("/validate{secret:.*}", partial(server.serve, phase="validate"))
    return app


class _Server:
    def __init__(self, handlers: Handlers, paths: SecretPaths, metrics: Metrics) -> None:
        self._handlers = handlers
        self._paths = paths
        self._metrics = metrics
        self._budget = ByteBudget()

    async def serve(self, request: web.Request, *, phase: Phase) -> web.Response:
        deadline = asyncio.get_running_loop().time() + _budget_seconds(request)
        if not await self._paths.is_served(phase, request.path):
            raise web.HTTPNotFound
        if (size := request.content_length) is None:
            raise web.HTTPLengthRequired
        if size > MAX_REVIEW_BYTES:
            raise web.HTTPRequestEntityTooLarge(MAX_REVIEW_BYTES, size)
        try:
            async with self._budget.room_for(size, deadline=deadline):
                return await self._review(request, phase, deadline)
        except MalformedReviewError as error:
            raise web.HTTPBadRequest(text=str(error)) from error
        except TimeoutError as error:
            raise web.HTTPServiceUnavailable(text="too many large objects are being reviewed") from error
        except (asyncio.CancelledError, ConnectionError):
            self._paths.note_given_up(phase)
            raise

    async def _review(self, request: web.Request, phase: Phase, deadline: float) -> web.Response:
        began = time.perf_counter()
        # request.read() would keep the bytes for as long as the connection stays open.
        review = parse_review(await request.content.read())._replace(by_released_path=request.path == f"/{phase}")
        answer = await self._answer(review, phase, request.path, deadline)
        if phase == "mutate" and not is_exposed(request.path):
            answer = with_ticket(answer, review, path=request.path)
        kind = review.kind if review.kind in KINDS else "other"
        if phase == "validate" or answer.result not in ("admitted", "replied"):
            self._record(review, answer, kind=kind)
        self._metrics.latency.labels(phase, kind).observe(time.perf_counter() - began)
        return web.Response(body=encode_answer(review, answer), content_type="application/json")

    async def _answer(self, review: Review, phase: Phase, path: str, deadline: float) -> Answer:
        try:
            async with asyncio.timeout_at(deadline):
                is_proven = not is_exposed(path) or (phase == "validate" and await has_ticket(review, self._paths))
                handlers = self._handlers if is_proven else self._handlers.ticketless
                return await (handlers.mutate if phase == "mutate" else handlers.validate)(review)
        except MalformedReviewError:
            raise
        except (TimeoutError, ApiError):
            failure = Failure("unavailable", _UNREACHABLE)
        except UnhealthyError as error:
            failure = Failure("unavailable", f"{error}.")
        except Exception as error:
            report_bug("admission", error, kind=review.kind, namespace=review.namespace)
            failure = Failure("error", _BUG)
        return self._handlers.without_verdict(review, failure)

    def _record(self, review: Review, answer: Answer, *, kind: str) -> None:
        reason = answer.verdict.refusals[0].reason if answer.verdict.refusals else ""
        if not review.dry_run:
            self._metrics.decisions.labels(answer.project, kind, answer.result, reason).inc()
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


def _budget_seconds(request: web.Request) -> float:
    """Most of the time that the API server says it will wait, so that our own answer gets there first."""
    stated = re.fullmatch(r"(\d\d?)s", request.query.get("timeout", ""))
    return 0.8 * (int(stated[1]) if stated else _DEFAULT_TIMEOUT_SECONDS)
