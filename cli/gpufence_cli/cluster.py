"""Reaching the cluster from a command."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from pydantic import ValidationError

from gpufence import names
from gpufence.admission.asks import annotations_of
from gpufence.errors import UnhealthyError
from gpufence.kube.client import Api, connect
from gpufence.kube.errors import ApiError
from gpufence.settings import Settings, load_settings
from gpufence_cli.options import Target

Result = TypeVar("Result")

# A command keeps all that it lists, so small pages would only slow it.
_PAGE_SIZE = 2000
VIEWER_HINT = "Ask a platform admin for the ClusterRole gpufence-viewer, or try `gpufence available`."


def on_cluster(target: Target, work: Callable[[Api], Awaitable[Result]]) -> Result:
    async def connected() -> Result:
        async with connect(kubeconfig=target.kubeconfig, context=target.context) as api:
            api.page_size = _PAGE_SIZE
            api.namespace = target.namespace or api.namespace
            return await work(api)

    return asyncio.run(connected())


async def if_allowed(request: Awaitable[Result]) -> Result | None:
    try:
        return await request
    except ApiError as error:
        if error.status == 403:
            return None
        raise


async def require(request: Awaitable[Result], what: str) -> Result:
    if (result := await if_allowed(request)) is None:
        raise UnhealthyError(f"you may not list {what}. {VIEWER_HINT}")
    return result


async def installed_settings(api: Api) -> Settings:
    """The chart's values. Its defaults, for someone who may not read the webhook configuration."""
    webhooks = await if_allowed(api.find(names.WEBHOOKS_PATH))
    try:
        return Settings.model_validate_json(annotations_of(webhooks or {})[names.SETTINGS_ANNOTATION])
    except (KeyError, ValidationError):
        return load_settings()
