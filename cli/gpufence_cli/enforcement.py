"""Someone who may read projects is answered from them, which says nothing of whether they are being enforced."""

import asyncio
from contextlib import suppress

from gpufence.kube.client import Api
from gpufence.kube.errors import ApiError
from gpufence_cli.cluster import may_create_pods
from gpufence_cli.cluster_state import ask_webhook
from gpufence_cli.failures import complain

# The API server would wait several times as long for a webhook that hangs.
_PATIENCE_SECONDS = 3


async def warn_unless_enforced(api: Api, namespace: str) -> None:
    with suppress(ApiError, TimeoutError):
        async with asyncio.timeout(_PATIENCE_SECONDS):
            if not await may_create_pods(api, namespace) or await ask_webhook(api, namespace):
                return
    complain(
        f"the webhook does not answer for namespace {namespace}, so admission may be down or switched off. "
        "This is what it would say. `gpufence doctor` tells more.",
        prefix="warning",
    )
