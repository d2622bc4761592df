"""Electing one replica with a Lease.

The Lease gives no mutual exclusion: a holder that is frozen or cut off can be deposed without knowing it. So whatever
it writes must be fenced by its Epoch, as the ledger's stamps are, or be checked with `leads` just before. Expiry is
timed on each replica's own monotonic clock, so no two clocks need agree.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import NamedTuple

import structlog

from gpufence.bugs import contained
from gpufence.kube.client import Api
from gpufence.kube.conditions import lease_timestamp
from gpufence.kube.errors import ApiError
from gpufence.kube.objects import Json

LEASE_SECONDS = 10
_RENEW_SECONDS = 2.0
_STANDBY_POLL_SECONDS = 2.0
_REQUEST_SECONDS = 3.0
log = structlog.get_logger()


class Epoch(NamedTuple):
    """One holder's time with the Lease. `term` rises at each change of hands."""

    lease_uid: str
    term: int


async def _contained(work: Coroutine[None, None, None]) -> None:
    with contained("controller"):
        await work


class Election:
    """One replica's part in choosing a leader."""

    def __init__(self, api: Api, *, namespace: str, name: str, identity: str) -> None:
        self._api = api
        self._collection = f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"
        self._name = name
        self._identity = identity
        self._seen_version = ""
        self._seen_at = 0.0
        self._renewed_at = 0.0
        self._written: Json | None = None
        self.lease_uid = ""
        self.epoch: Epoch | None = None
        """Set while this replica believes that it leads."""
        self.settled = asyncio.Event()
        """Set once the first attempt has shown who leads."""

    async def run(self, lead: Callable[[Epoch], Coroutine[None, None, None]]) -> None:
        """Run `lead` whenever this replica holds the Lease. On cancellation, hand the Lease over at once."""
        try:
            while True:
                await self._attempt()
                if (epoch := self.epoch) is None:
                    await asyncio.sleep(_STANDBY_POLL_SECONDS)
                    continue
                log.info("leading", lease=self._name, term=epoch.term)
                async with asyncio.TaskGroup() as group:
                    leading = group.create_task(_contained(lead(epoch)))
                    while self.epoch == epoch and not leading.done():
                        await asyncio.sleep(_RENEW_SECONDS)
                        await self._attempt()
                    leading.cancel()
                if self.epoch == epoch:
                    # The work has failed. It begins afresh in a new term, here or on another replica.
                    await self._release()
                log.info("no longer leading", lease=self._name, term=epoch.term)
        finally:
            await self._release()

    def leads(self, epoch: Epoch) -> bool:
        """Without a request. False also straight after a long pause of the process."""
        return self.epoch == epoch and time.monotonic() - self._renewed_at < LEASE_SECONDS

    async def holds(self, epoch: Epoch) -> bool:
        """By a live read."""
        lease = await self._read()
        return lease is not None and self._epoch_if_ours(lease) == epoch

    async def _attempt(self) -> None:
        try:
            if await self._renew():
                return
            lease = await self._read() or await self._api.request(
                "POST", self._collection, {"metadata": {"name": self._name}}, seconds=_REQUEST_SECONDS
            )
            self.lease_uid = lease["metadata"]["uid"]
            if self._epoch_if_ours(lease) != self.epoch:
                self.epoch = None
            if self.epoch is not None or self._is_free(lease):
                await self._claim(lease)
            self.settled.set()
        except ApiError as error:
            if error.status == 409 and self.lease_uid:
                self.settled.set()  # Another replica was first.
            if error.status in (403, 404):
                log.warning("cannot use the Lease", lease=self._name, error=str(error))
            if time.monotonic() - self._renewed_at > LEASE_SECONDS - _REQUEST_SECONDS:
                self.epoch = None

    async def _renew(self) -> bool:
        """Without reading first. False if the Lease has changed since we wrote it, or is not ours."""
        written, self._written = self._written, None
        if written is None or self.epoch is None:
            return False
        try:
            await self._claim(written)
        except ApiError as error:
            if error.status in (404, 409):
                return False
            raise
        return True

    def _is_free(self, lease: Json) -> bool:
        # Expiry is timed on our own clock, from when we last saw a change, so that clock skew cannot matter.
        if lease["metadata"]["resourceVersion"] != self._seen_version:
            self._seen_version, self._seen_at = lease["metadata"]["resourceVersion"], time.monotonic()
        holder = lease.get("spec", {}).get("holderIdentity")
        return not holder or holder == self._identity or time.monotonic() - self._seen_at > LEASE_SECONDS

    async def _claim(self, lease: Json) -> None:
        now = lease_timestamp()
        spec = {**lease.get("spec", {}), "renewTime": now, "leaseDurationSeconds": LEASE_SECONDS}
        if self.epoch is None:
            term = spec.get("leaseTransitions", 0) + 1
            spec |= {"holderIdentity": self._identity, "acquireTime": now, "leaseTransitions": term}
        started = time.monotonic()
        self._written = await self._write({**lease, "spec": spec})
        self.lease_uid, self.epoch = self._written["metadata"]["uid"], self._epoch_if_ours(self._written)
        self._renewed_at = started

    async def _release(self) -> None:
        epoch, self.epoch = self.epoch, None
        with suppress(ApiError):
            if epoch is not None and (lease := await self._read()) and self._epoch_if_ours(lease) == epoch:
                await self._write({**lease, "spec": {**lease["spec"], "holderIdentity": ""}})

    def _epoch_if_ours(self, lease: Json) -> Epoch | None:
        spec = lease.get("spec", {})
        if spec.get("holderIdentity") != self._identity:
            return None
        return Epoch(lease["metadata"]["uid"], spec.get("leaseTransitions", 0))

    async def _read(self) -> Json | None:
        try:
            return await self._api.request("GET", f"{self._collection}/{self._name}", seconds=_REQUEST_SECONDS)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def _write(self, lease: Json) -> Json:
        return await self._api.request("PUT", f"{self._collection}/{self._name}", lease, seconds=_REQUEST_SECONDS)
