"""The Lease holder's job: watch the pods, and say when each project's ledger needs writing."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

import structlog

from gpufence.bugs import contained
from gpufence.kube.client import Api
from gpufence.kube.errors import ApiError
from gpufence.kube.lease import Election, Epoch
from gpufence.quota.expiry import READS_APART_SECONDS, Expiry
from gpufence.quota.ledger import Ledger, Reservation, Stamp
from gpufence.quota.recount import BehindError, View, recount
from gpufence_webhook.cache.nodes import NodeCache
from gpufence_webhook.cache.pods import LivePods
from gpufence_webhook.cache.policies import PolicyCache, StoredProject

# A new pod only turns a reservation into use, so it can wait for the next admission's write to carry it.
# This stays well below the time that a refusal waits.
_UNHURRIED_SECONDS = 0.1
_WRITERS = 4
_RELIST_PAUSE_SECONDS = 0.5
log = structlog.get_logger()


class Accountant:
    """Lives for one term."""

    def __init__(
        self,
        api: Api,
        policies: PolicyCache,
        nodes: NodeCache,
        election: Election,
        epoch: Epoch,
        flush: Callable[[str], Awaitable[None]],
    ) -> None:
        self._api = api
        self._policies = policies
        self._election = election
        self._epoch = epoch
        self._flush = flush
        self._nodes = nodes
        self._expiry = Expiry()
        self._resettable: set[Stamp] = set()
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._due: asyncio.Queue[str] = asyncio.Queue()
        self._queued: set[str] = set()
        self._awaiting_handover: set[str] = set()
        self._behind = asyncio.Event()
        self.pods = LivePods(api, policies.settings, nodes, self._pod_changed)
        self.counting = asyncio.Event()

    async def run(self) -> None:
        try:
            with self._policies.subscription(self._project_changed):
                await self._policies.relist()
                await self._nodes.informer.synced.wait()
                async with asyncio.TaskGroup() as group:
                    group.create_task(self._follow_pods(group))
                    group.create_task(self._expire())
                    for _ in range(_WRITERS):
                        group.create_task(self._write_due())
        finally:
            for timer in self._timers.values():
                timer.cancel()

    def recount(self, stored: StoredProject) -> Ledger | None:
        """None when this replica is in no position to say."""
        name = stored.project.name
        if not self.counting.is_set():
            return None
        if not self._election.leads(self._epoch):
            self.schedule(name, delay=1.0)
            return None
        if timer := self._timers.pop(name, None):
            timer.cancel()
        owned = self._policies.assignments.namespaces_of(name)
        view = View(
            consumers=self.pods.consumers,
            stamp=Stamp(*self._epoch, self.pods.informer.version),
            resettable=self._resettable,
            expired=self._expiry.expired,
            now=self._api.clock.now(),
        )
        try:
            ledger = recount(
                stored.ledger,
                view,
                project=stored.project,
                owned=owned - self._policies.namespaces_in_later_ledgers(),
                others=self._policies.ledgers(besides=name),
            )
        except BehindError:
            self._behind.set()
            return None
        if ledger.namespaces != owned:
            self._awaiting_handover.add(name)
        return ledger

    def schedule(self, project: str, *, delay: float = _UNHURRIED_SECONDS) -> None:
        if not delay:
            self._make_due(project)
        elif project not in self._timers:
            self._timers[project] = asyncio.get_running_loop().call_later(delay, self._make_due, project)

    def _make_due(self, project: str) -> None:
        if timer := self._timers.pop(project, None):
            timer.cancel()
        if project not in self._queued:
            self._queued.add(project)
            self._due.put_nowait(project)

    def _project_changed(self, project: str, *, policy_changed: bool) -> None:
        self.schedule(project, delay=0 if policy_changed else _UNHURRIED_SECONDS)
        while self._awaiting_handover:
            self.schedule(self._awaiting_handover.pop(), delay=0)

    def _pod_changed(self, namespace: str, *, frees_quota: bool) -> None:
        if self.counting.is_set() and (owner := self._policies.assignments.owner_of(namespace)):
            self.schedule(owner, delay=0 if frees_quota else _UNHURRIED_SECONDS)

    async def _write_due(self) -> None:
        while True:
            project = await self._due.get()
            self._queued.discard(project)
            await self._flush(project)

    async def _follow_pods(self, group: asyncio.TaskGroup) -> None:
        while True:
            # In this order: read the ledgers, learn that we still lead, and only then begin the list.
            stamps = {ledger.stamp for ledger in self._policies.ledgers()}
            with suppress(ApiError):
                if await self._election.holds(self._epoch):
                    if not self.counting.is_set():
                        group.create_task(self.pods.run())
                    await self.pods.informer.relist()
                    self._resettable = stamps
                    self._behind.clear()
                    self.counting.set()
                    log.info("pods counted", gpu_pods=len(self.pods.informer.records))
                    for project in self._policies.projects:
                        self._make_due(project)
                    await self._behind.wait()
            await asyncio.sleep(_RELIST_PAUSE_SECONDS)

    async def _expire(self) -> None:
        await self.counting.wait()
        while True:
            await asyncio.sleep(READS_APART_SECONDS)
            with contained("ledger"):
                await self._expire_once()

    async def _expire_once(self) -> None:
        self.pods.consumers.forget_old(now=self._api.clock.now())
        ledgers = {name: stored.ledger for name, stored in self._policies.projects.items() if stored.ledger}
        reservations = [each for ledger in ledgers.values() for each in ledger.reservations]
        for reservation in self._expiry.overdue(reservations, now=time.monotonic()):
            with contained("ledger"), suppress(ApiError):
                await self._look_for(reservation)
        for name, ledger in ledgers.items():
            if ledger.holds or any(reservation.uid in self._expiry.expired for reservation in ledger.reservations):
                self._make_due(name)

    async def _look_for(self, reservation: Reservation) -> None:
        pod = await self._api.find(f"/api/v1/namespaces/{reservation.namespace}/pods/{reservation.name}")
        if pod is None or pod["metadata"]["uid"] != reservation.uid:
            self._expiry.note_absent(reservation, now=time.monotonic())
