"""The steps that pods and claims share on their way to the ledger."""

import asyncio
from contextlib import suppress

from gpufence.admission.decision import Context
from gpufence.kube.errors import ApiError
from gpufence.quota.headroom import Excess
from gpufence.quota.reserving import Create
from gpufence_webhook.admission.reviews import MalformedReviewError, Review
from gpufence_webhook.cache.policies import PolicyCache
from gpufence_webhook.ledger.writer import LaterFormatError, LedgerWriter, PolicyChangedError

_LIVE_READ_SECONDS = 3.0
_AUDIT_LEDGER_SECONDS = 1.0
_CACHE_CATCH_UP_SECONDS = 0.05


class Reservations:
    """Reserves quota, and reads afresh the policy that it is judged by."""

    def __init__(self, policies: PolicyCache, writer: LedgerWriter) -> None:
        self._policies = policies
        self._writer = writer

    async def live_context(self, review: Review) -> Context:
        with suppress(ApiError, TimeoutError):
            async with asyncio.timeout(_LIVE_READ_SECONDS):
                return await self._policies.live_context(review.namespace)
        return self._policies.context(review.namespace)

    async def reserve(self, context: Context, create: Create) -> list[Excess] | None:
        """Return what does not fit. None if the policy has changed, and the object must be judged again."""
        if context.project is None or not create.reservation.names_a_pod():
            raise MalformedReviewError("the object has no valid name and UID")
        try:
            async with asyncio.timeout(_AUDIT_LEDGER_SECONDS if context.audit else None):
                return await self._writer.reserve(context.project, create)
        except PolicyChangedError:
            await asyncio.sleep(_CACHE_CATCH_UP_SECONDS)
            return None
        except (TimeoutError, LaterFormatError):
            if not context.audit:
                raise
            # Audit holds nobody up. The accountant counts the object when it sees it.
            return []
