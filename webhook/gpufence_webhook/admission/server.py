"""The admission endpoints: the paths that are served, and each review's size, turn and deadline."""

import asyncio
import re
from functools import partial

from aiohttp import web

from gpufence.refusals import Malformed
from gpufence_webhook.admission.byte_budget import SMALL_BYTES, ByteBudget, NoRoomError
from gpufence_webhook.admission.handlers import WORKLOAD_KINDS
from gpufence_webhook.admission.responder import Call, Responder
from gpufence_webhook.admission.reviews import (
    Answer,
    Failure,
    MalformedReviewError,
    Review,
    encode_answer,
    parse_head,
    parse_review,
)
from gpufence_webhook.admission.secret_paths import Phase, SecretPaths
from gpufence_webhook.admission.tickets import Tickets, is_ticketed

# An object and its old version, each at the API server's limit of 3 MiB, with room to spare.
MAX_REVIEW_BYTES = 8 * 2**20
_HEAD_BYTES = 4096
_DEFAULT_TIMEOUT_SECONDS = 10
# Anyone may be calling by an exposed path. After this long without their body, that path is replaced.
_STRANGERS_READ_SECONDS = 3
_TOO_LARGE = Malformed(container=None, source="this object", problem="as JSON, its review is over the limit of 8 MiB")
_NO_ROOM = Failure("unavailable", "too many large objects are being reviewed.")


def admission_app(responder: Responder, paths: SecretPaths, tickets: Tickets) -> web.Application:
    app, server = web.Application(), _Server(responder, paths, tickets)
    app.router.add_post("/mutate{secret:.*}", partial(server.serve, phase="mutate"))
    app.router.add_post("/validate{secret:.*}", partial(server.serve, phase="validate"))
    return app


class _Server:
    def __init__(self, responder: Responder, paths: SecretPaths, tickets: Tickets) -> None:
        self._responder = responder
        self._paths = paths
        self._tickets = tickets
        self._budget = ByteBudget()

    async def serve(self, request: web.Request, *, phase: Phase) -> web.Response:
        began, seconds = asyncio.get_running_loop().time(), _stated_seconds(request)
        # Our own answer must get there before the API server gives up.
        call = Call(phase, request.path, turn_by=began + 0.6 * seconds, deadline=began + 0.8 * seconds)
        if not await self._paths.is_served(phase, request.path):
            raise web.HTTPNotFound
        if (size := request.content_length) is None:
            raise web.HTTPLengthRequired
        try:
            if size > SMALL_BYTES:
                head, answer = await self._large_review(request, call, size)
            else:
                head, answer = await self._review(request, call)
            # Only now, since the call that leaves the voucher may need the room that this one had.
            if answer.unless_vouched:
                answer = await self._responder.as_vouched(call, answer)
            return web.Response(body=encode_answer(head, answer), content_type="application/json")
        except MalformedReviewError as error:
            raise web.HTTPBadRequest(text=str(error)) from error
        except (asyncio.CancelledError, ConnectionError, web.HTTPRequestTimeout):
            self._paths.note_given_up(phase)
            raise

    async def _large_review(self, request: web.Request, call: Call, size: int) -> tuple[Review, Answer]:
        start = await _read(request, call, _HEAD_BYTES)
        head = parse_head(start)
        # The API server would ignore an HTTP error, so with padding an author could skip a mutation of their choice.
        guarded = head if head and _must_be_mutated(call, head) else None
        if size > MAX_REVIEW_BYTES:
            if guarded:
                return guarded, self._responder.turn_away(guarded, _TOO_LARGE)
            raise web.HTTPRequestEntityTooLarge(MAX_REVIEW_BYTES, size)
        if call.is_exposed:
            start += await _read(request, call, SMALL_BYTES - _HEAD_BYTES)
            head = parse_head(start)
            # All who cannot prove their namespace take their turns as one.
            head = head if head and await self._tickets.is_in(start, head) else None
        try:
            async with self._budget.room_for(size, namespace=head.namespace if head else "", deadline=call.turn_by):
                return await self._review(request, call, start)
        except NoRoomError as error:
            if guarded:
                return guarded, self._responder.turn_away(guarded, _NO_ROOM)
            raise web.HTTPServiceUnavailable(text=_NO_ROOM.message) from error

    async def _review(self, request: web.Request, call: Call, start: bytes = b"") -> tuple[Review, Answer]:
        """Return the review without its objects, which may be megabytes."""
        review = parse_review(start + await _read(request, call))
        answer = await self._responder.answer(call, review._replace(by_released_path=call.path == f"/{call.phase}"))
        return review._replace(body={}, old_body=None), answer


async def _read(request: web.Request, call: Call, size: int | None = None) -> bytes:
    """A caller that stalls must not keep its room in the budget."""
    try:
        async with asyncio.timeout_at(call.within(_STRANGERS_READ_SECONDS) if call.is_exposed else call.deadline):
            # request.read() would keep the bytes for as long as the connection stays open.
            return await (request.content.readexactly(size) if size else request.content.read())
    except TimeoutError as error:
        raise web.HTTPRequestTimeout from error


def _must_be_mutated(call: Call, review: Review) -> bool:
    """By an exposed path, an error is enough: those webhooks fail closed."""
    return call.phase == "mutate" and not call.is_exposed and (is_ticketed(review) or review.kind in WORKLOAD_KINDS)


def _stated_seconds(request: web.Request) -> int:
    """How long the API server says it will wait."""
    stated = re.fullmatch(r"(\d\d?)s", request.query.get("timeout", ""))
    return int(stated[1]) if stated else _DEFAULT_TIMEOUT_SECONDS
