"""The admission endpoints: size limit, deadline, metrics and the log line of each refusal."""

import asyncio
import re
import time
import traceback
from collections.abc import Awaitable, Callable
from functools import partial

import structlog
from aiohttp import web

from gpufence.kube.errors import ApiError
from gpufence_webhook.handlers import KINDS, Handlers
from gpufence_webhook.metrics import Metrics
from gpufence_webhook.reviews import Answer, MalformedReviewError, Review, encode_answer, parse_review

# An object and its old version, each at the API server's limit of 3 MiB, with room to spare.
MOST_REVIEW_BYTES = 8 * 2**20
_DEFAULT_TIMEOUT_SECONDS = 10
log = structlog.get_logger()


def admission_app(handlers: Handlers, metrics: Metrics) -> web.Application:
    app = web.Application(client_max_size=MOST_REVIEW_BYTES)
    app.router.add_post("/mutate", partial(_serve, phase="mutate", handle=handlers.mutate, metrics=metrics))
    app.router.add_post("/validate", partial(_serve, phase="validate", handle=handlers.validate, metrics=metrics))
    return app


async def _serve(
    request: web.Request, *, phase: str, handle: Callable[[Review], Awaitable[Answer]], metrics: Metrics
) -> web.Response:
    began = time.perf_counter()
    if (request.content_length or 0) > MOST_REVIEW_BYTES:
        raise web.HTTPRequestEntityTooLarge(MOST_REVIEW_BYTES, request.content_length or 0)
    try:
        review = parse_review(await request.read())
    except MalformedReviewError as error:
        raise web.HTTPBadRequest(text=str(error)) from error

    try:
        async with asyncio.timeout(_budget_seconds(request)):
            answer = await handle(review)
    except (TimeoutError, ApiError):
        answer = Answer(
            unavailable="gpufence could not reach this project's quota ledger in time. Nothing was created: try again."
        )
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        # Only the place is logged: the error's own text could quote the pod.
        place = traceback.extract_tb(error.__traceback__)[-1]
        log.warning("unreadable object", error=type(error).__name__, at=f"{place.filename}:{place.lineno}")
        raise web.HTTPBadRequest(text=f"the review's object is not a valid {review.kind}") from error

    kind = review.kind if review.kind in KINDS else "other"
    if phase == "validate" or answer.result not in ("admitted", "replied"):
        _record(review, answer, kind=kind, metrics=metrics)
    metrics.latency.labels(phase, kind).observe(time.perf_counter() - began)
    return web.Response(body=encode_answer(review, answer), content_type="application/json")


def _budget_seconds(request: web.Request) -> float:
    """Most of the time that the API server says it will wait, so that our own answer gets there first."""
    stated = re.fullmatch(r"(\d\d?)s", request.query.get("timeout", ""))
    return 0.8 * (int(stated[1]) if stated else _DEFAULT_TIMEOUT_SECONDS)


def _record(review: Review, answer: Answer, *, kind: str, metrics: Metrics) -> None:
    reason = answer.verdict.refusals[0].reason if answer.verdict.refusals else ""
    if not review.dry_run:
        metrics.decisions.labels(answer.project, kind, answer.result, reason).inc()
    if answer.result != "admitted":
        # Such a message repeats what the author wrote, which may be the value of a variable.
        quotes_the_pod = any(refusal.reason == "Malformed" for refusal in answer.verdict.refusals)
        log.info(
            answer.result,
            kind=review.kind,
            namespace=review.namespace,
            name=review.object_name,
            user=review.username,
            project=answer.project,
            reason=reason,
            dry_run=review.dry_run,
            message=None if quotes_the_pod else answer.message or answer.unavailable,
        )
