"""Turns the record of a scale-up into creators once it is carried out, and removes it.

Pods go by the record meanwhile, so nothing depends on how soon this happens. It runs in whichever replica meets a
record: in the scale itself, or in a pod of the workload. So one that a crash has left behind is found again.
"""

import asyncio
import time

from gpufence.admission import scale_ups
from gpufence.admission.scale_ups import ScaleUp
from gpufence.api import names
from gpufence.kube.client import Api
from gpufence.kube.controller import Controller
from gpufence.kube.objects import Json
from gpufence_webhook.scale_ups.workloads import path_of, replica_sets_of, write_records

# The API server gives up on a write after 34 s.
_PATIENCE_SECONDS = 40
# Of the 5 s that the webhook has for a workload.
_WAIT_SECONDS = 2
_SOONEST_SECONDS, _LATEST_SECONDS = 0.02, 2


class ScaleUpSettler:
    """Its keys are the paths of workloads."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._controller = Controller("scale_ups", self._settle, workers=4)

    async def run(self) -> None:
        await self._controller.run()

    def look_at(self, workload: Json, *, after: float = 0) -> None:
        self._controller.queue.add(path_of(workload), after=after + _SOONEST_SECONDS)

    def is_settling(self, workload: Json) -> bool:
        """Whether it has the record of a scale that was carried out just now."""
        scale_up = ScaleUp.on(workload)
        return scale_up is not None and scale_up.is_carried_out(workload) and self._age_of(scale_up) < _PATIENCE_SECONDS

    async def read_once_settled(self, path: str) -> Json | None:
        """For the next change, whose pods must not be mixed up with those of a scale-up. It waits only so long."""
        deadline = time.monotonic() + _WAIT_SECONDS
        while True:
            workload: Json | None = await self._api.find(path)
            scale_up = ScaleUp.on(workload) if workload else None
            if not workload or not scale_up or not scale_up.is_carried_out(workload) or time.monotonic() > deadline:
                return workload
            self.look_at(workload)
            await asyncio.sleep(_WAIT_SECONDS / 20)

    def _age_of(self, scale_up: ScaleUp) -> float:
        return abs(self._api.clock.now() - scale_up.milliseconds / 1000)

    async def _settle(self, path: str) -> float | None:
        workload = await self._api.find(path)
        if workload is None or (scale_up := ScaleUp.on(workload)) is None:
            return None
        if takeover := scale_ups.takeover_records(workload):
            await write_records(self._api, workload, takeover)
            return _SOONEST_SECONDS

        is_deployment = workload["kind"] == "Deployment"
        is_sized = not is_deployment or scale_ups.is_observed(workload)
        age = self._age_of(scale_up)
        if age < _PATIENCE_SECONDS and not (is_sized and scale_up.is_carried_out(workload)):
            return min(_SOONEST_SECONDS + age / 4, _LATEST_SECONDS)
        if not is_sized:
            # Kubernetes is behind. The pods that it makes in the end will bring us back.
            return None

        if is_deployment:
            async for replica_set in replica_sets_of(self._api, workload):
                if person := scale_ups.new_creator_under(workload, replica_set):
                    await write_records(self._api, replica_set, {names.CREATOR_ANNOTATION: person})
        await write_records(self._api, workload, {names.SCALE_UP_ANNOTATION: None})
        return None
