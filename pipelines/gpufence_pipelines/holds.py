"""A service in use is held by a Lease with a TTL.

The Leases are in gpufence's own namespace, so that the controller needs no right over anyone else's.
"""

import secrets
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from gpufence.api import names
from gpufence.kube.client import Api
from gpufence.kube.conditions import lease_timestamp, timestamp
from gpufence.kube.errors import ApiError
from gpufence.kube.informer import Informer
from gpufence.kube.objects import Json, labels_of
from gpufence.kube.work_queue import WorkQueue
from gpufence_pipelines.errors import NotFound, ServiceInUse
from gpufence_pipelines.resource import Pipeline

MAX_HOLDS = 256
_SWEEP_SECONDS = 30.0
_PIPELINE_LABEL = f"{names.GROUP}/pipeline-uid"
_SERVICE_LABEL = f"{names.GROUP}/service"


class Hold(NamedTuple):
    """One caller's use of one service."""

    lease: Json

    @property
    def id(self) -> str:
        return str(self.lease["metadata"]["name"])

    @property
    def service(self) -> str:
        return labels_of(self.lease)[_SERVICE_LABEL]

    @property
    def pipeline_uid(self) -> str:
        return labels_of(self.lease)[_PIPELINE_LABEL]

    @property
    def holder(self) -> str:
        return str(self.lease["spec"]["holderIdentity"])

    @property
    def expires_at(self) -> datetime:
        spec = self.lease["spec"]
        return datetime.fromisoformat(spec["renewTime"]) + timedelta(seconds=spec["leaseDurationSeconds"])

    def seconds_left(self, now: float) -> float:
        return self.expires_at.timestamp() - now

    def to_json(self) -> Json:
        return {"id": self.id, "holder": self.holder, "expiresAt": timestamp(self.expires_at)}


class Holds:
    """The Leases of all holds."""

    def __init__(self, api: Api, *, namespace: str) -> None:
        self._api = api
        self._path = f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"
        self._watched: Mapping[str, Hold] = {}
        self.sweeps: WorkQueue[None] = WorkQueue()
        """Has its one key due now and then while there are holds."""

    def watch(self, on_change: Callable[[Hold | None, Hold | None], None]) -> Informer[Hold]:
        def changed(old: Hold | None, new: Hold | None) -> None:
            self.sweeps.add(None, after=_SWEEP_SECONDS)
            on_change(old, new)

        params = {"labelSelector": _PIPELINE_LABEL}
        informer = Informer(self._api, self._path, convert=Hold, on_change=changed, params=params)
        self._watched = informer.records
        return informer

    async def on(self, pipeline: Pipeline) -> list[Hold]:
        return [hold for hold in await self._list(f"{_PIPELINE_LABEL}={pipeline.uid}") if not self._has_expired(hold)]

    async def take(self, pipeline: Pipeline, service: str, *, holder: str, ttl_seconds: int) -> Hold:
        if len(await self.on(pipeline)) >= MAX_HOLDS:
            raise ServiceInUse(f"this pipeline has the most holds that it can have, {MAX_HOLDS}")
        metadata = {
            "name": f"hold-{secrets.token_hex(12)}",
            "labels": {_PIPELINE_LABEL: pipeline.uid, _SERVICE_LABEL: service},
        }
        spec = {"holderIdentity": holder, "leaseDurationSeconds": ttl_seconds, "renewTime": self._timestamp()}
        return Hold(await self._api.request("POST", self._path, {"metadata": metadata, "spec": spec}))

    async def find(self, pipeline: Pipeline, hold_id: str, *, holder: str) -> Hold:
        for hold in await self.on(pipeline):
            if (hold.id, hold.holder) == (hold_id, holder):
                return hold
        raise NotFound("you have no such hold: it has expired, or its service was stopped by force")

    async def renew(self, hold: Hold) -> Hold:
        return Hold(await self._api.patch(f"{self._path}/{hold.id}", {"spec": {"renewTime": self._timestamp()}}))

    async def release(self, holds: Iterable[Hold]) -> None:
        for hold in holds:
            try:
                await self._api.request("DELETE", f"{self._path}/{hold.id}")
            except ApiError as error:
                if error.status != 404:
                    raise

    async def sweep(self, _: None) -> float | None:
        """Delete the Leases that have expired. They have stopped counting already."""
        if any(map(self._has_expired, self._watched.values())):
            # The watch may not have heard of a renewal yet.
            await self.release(filter(self._has_expired, await self._list(_PIPELINE_LABEL)))
        return _SWEEP_SECONDS if self._watched else None

    def _has_expired(self, hold: Hold) -> bool:
        return hold.seconds_left(self._api.clock.now()) <= 0

    def _timestamp(self) -> str:
        return lease_timestamp(datetime.fromtimestamp(self._api.clock.now(), UTC))

    async def _list(self, selector: str) -> list[Hold]:
        return list(map(Hold, await self._api.items(self._path, {"labelSelector": selector})))
