"""What stands in for a ticket where an object can carry none: an ephemeral container, or a pod that had no GPU yet when
mutation was due.

Such a request is judged by a webhook that has a secret path, and therefore fails open. It leaves its verdict as a
voucher, and the webhook that fails closed only waits for that. The two calls may reach different replicas, so a voucher
is an Event in our own namespace, which all replicas watch.
"""

import asyncio
import hashlib
import math
import secrets
import time
from contextlib import suppress
from typing import NamedTuple

import orjson
import structlog
from cachetools import TTLCache

from gpufence.kube.client import Api
from gpufence.kube.errors import ApiError
from gpufence.kube.informer import Informer
from gpufence.kube.objects import Json, created_at
from gpufence_webhook.admission.own_events import create_own_event
from gpufence_webhook.admission.reviews import Review

_REASON = "ReviewJudged"
_PREFIX = "gpufence.voucher."
_ADMITTED, _REFUSED = "admitted", "refused"
# Longer than a webhook is given to answer.
_VALID_SECONDS = 15
# What is left of the API server's patience after a verdict that came at its deadline.
_WRITE_SECONDS = 1.5
log = structlog.get_logger()


class _Voucher(NamedTuple):
    key: str
    is_admitted: bool


class Vouchers:
    """Those of the last few seconds, from any replica."""

    def __init__(self, api: Api, *, namespace: str) -> None:
        self._api = api
        self._namespace = namespace
        self._admitted: TTLCache[str, bool] = TTLCache(math.inf, _VALID_SECONDS, timer=time.monotonic)
        self._news = asyncio.Event()
        self.informer = Informer(
            api,
            f"/api/v1/namespaces/{namespace}/events",
            convert=self._recent_voucher,
            on_change=lambda _, new: self._note(new),
            params={"fieldSelector": f"reason={_REASON}"},
        )

    async def leave(self, review: Review, *, is_admitted: bool) -> None:
        voucher, verdict = _Voucher(key_of(review), is_admitted), _ADMITTED if is_admitted else _REFUSED
        self._note(voucher)
        name = f"{_PREFIX}{voucher.key}.{verdict}.{secrets.token_hex(4)}"
        message = f"A write to a pod in {review.namespace} was {verdict}. This tells the other replicas."
        try:
            async with asyncio.timeout(_WRITE_SECONDS):
                await create_own_event(self._api, self._namespace, name=name, reason=_REASON, message=message)
        except (ApiError, TimeoutError) as error:
            log.warning("cannot leave a voucher", error=repr(error))

    async def verdict_on(self, key: str, *, deadline: float) -> bool | None:
        """Whether a review was admitted. None if no voucher has come in time."""
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                while key not in self._admitted:
                    await self._news.wait()
        return self._admitted.get(key)

    def _recent_voucher(self, event: Json) -> _Voucher | None:
        key, _, rest = event["metadata"]["name"].removeprefix(_PREFIX).partition(".")
        is_recent = self._api.clock.now() - created_at(event) < _VALID_SECONDS
        return _Voucher(key, rest.startswith(_ADMITTED)) if is_recent else None

    def _note(self, voucher: _Voucher | None) -> None:
        if voucher is not None:
            self._admitted[voucher.key] = voucher.is_admitted
            self._news.set()
            self._news = asyncio.Event()


def key_of(review: Review) -> str:
    """The same in each call for one write."""
    subject = (review.subresource, review.namespace, review.user_info, review.body)
    return hashlib.sha256(orjson.dumps(subject, option=orjson.OPT_SORT_KEYS)).hexdigest()[:32]
