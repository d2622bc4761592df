"""Reaching the cluster from a command."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from pydantic import ValidationError

from gpufence.api import names
from gpufence.errors import UnhealthyError
from gpufence.kube.client import Api, connect
from gpufence.kube.errors import ApiError
from gpufence.kube.objects import Pod, annotations_of
from gpufence.kube.pods import LIVE_PODS
from gpufence.settings import Settings, load_settings
from gpufence_cli.options import Target

Result = TypeVar("Result")

VIEWER_HINT = "Ask a platform admin for the ClusterRole gpufence-viewer, or try `gpufence available -n NAMESPACE`."


def on_cluster(target: Target, work: Callable[[Api], Awaitable[Result]]) -> Result:
    async def connected() -> Result:
        async with connect(kubeconfig=target.kubeconfig, context=target.context) as api:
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


async def may_create_pods(api: Api, namespace: str) -> bool:
    asked = {"spec": {"resourceAttributes": {"namespace": namespace, "verb": "create", "resource": "pods"}}}
    review = await api.request("POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", asked)
    return bool(review["status"]["allowed"])


async def live_pods(api: Api, path: str, *, keep: Callable[[Pod], object]) -> list[Pod]:
    """The others are dropped as they arrive, since anyone can make their pods large."""
    return [pod async for pod in api.each(path, LIVE_PODS) if keep(pod)]


async def installed_settings(api: Api) -> Settings:
    """The chart's values. Its defaults, for someone without the viewer role."""
    role = await if_allowed(api.find(names.VIEWER_ROLE_PATH))
    try:
        return Settings.model_validate_json(annotations_of(role or {})[names.SETTINGS_ANNOTATION])
    except (KeyError, ValidationError):
        return load_settings()
