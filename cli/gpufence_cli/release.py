"""`gpufence release`: letting every waiting pod go, when no webhook will."""

import asyncio
import time

from gpufence.api import names
from gpufence.errors import UnhealthyError
from gpufence.kube.client import Api
from gpufence.kube.errors import ApiError
from gpufence.kube.gates import remove_gate
from gpufence.kube.objects import gates_of
from gpufence.kube.pods import PodReference

_GUARD_PATH = f"{names.ADMISSION_PATH}/validatingadmissionpolicybindings/{names.GATE_POLICY}"
_AT_ONCE = 16
# An API server goes on applying a deleted policy for a moment.
_GUARD_SECONDS = 15


async def switch_off_and_release(api: Api) -> int:
    if await api.find(_GUARD_PATH) is not None:
        if await api.find(f"{names.VALIDATING_WEBHOOKS_PATH}/{names.WEBHOOKS_NAME}") is not None:
            raise UnhealthyError(
                "admission is on, and this would start pods beyond their quota. To empty one project's line, raise "
                "its quota. In an emergency, first run: kubectl delete "
                f"mutatingwebhookconfiguration,validatingwebhookconfiguration {names.WEBHOOKS_NAME}"
            )
        await api.request("DELETE", _GUARD_PATH)
    return await release_all(api)


async def release_all(api: Api) -> int:
    """Return how many pods were released. One that cannot be does not keep the others waiting."""
    waiting = [
        PodReference(pod["metadata"]["namespace"], pod["metadata"]["name"], pod["metadata"]["uid"])
        async for pod in api.each("/api/v1/pods", {"fieldSelector": "spec.nodeName="})
        if names.QUOTA_GATE in gates_of(pod)
    ]
    pending, failures, deadline = iter(waiting), [], time.monotonic() + _GUARD_SECONDS

    async def work() -> None:
        for pod in pending:
            try:
                await _release(api, pod, retry_until=deadline)
            except ApiError as error:
                failures.append(f"{pod.namespace}/{pod.name}: {error}")

    await asyncio.gather(*(work() for _ in range(_AT_ONCE)))
    if failures:
        raise UnhealthyError(
            f"{len(failures)} of {len(waiting)} pods could not be released. The first is {failures[0]}"
        )
    return len(waiting)


async def _release(api: Api, pod: PodReference, *, retry_until: float) -> None:
    while True:
        try:
            await remove_gate(api, pod, names.QUOTA_GATE)
            return
        except ApiError as error:
            if names.GATE_POLICY not in str(error) or time.monotonic() > retry_until:
                raise
        await asyncio.sleep(0.2)
