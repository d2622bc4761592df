"""The Lease holder's job: watch the pods, and say when each project's ledger needs writing."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import structlog

from gpufence.kube.client import Api
from gpufence.kube.errors import ApiError
from gpufence.kube.lease import Election, Epoch
from gpufence.kube.reflector import Reflector
from gpufence_webhook.ledger.census import Census, PodRecord, pod_record
from gpufence_webhook.ledger.expiry import READS_APART_SECONDS, Expiry
from gpufence_webhook.ledger.recount import BehindError, View, recount
from gpufence_webhook.ledger.state import Ledger, Stamp
from gpufence_webhook.policies import PolicyCache, StoredProject

# A new pod only turns a reservation into use, so it can wait for the next admission's write to carry it.
# This stays well below the time that a refusal waits.
_UNHURRIED_SECONDS = 0.1
_WRITERS = 4
_RELIST_PAUSE_SECONDS = 0.5
log = structlog.get_logger()


class Accountant:
    """Lives for one term."""

    def __init__(
        self, api: Api, policies: PolicyCache, election: Election, epoch: Epoch, flush: Callable[[str], Awaitable[None]]
    ) -> None:
        self._api = api
        self._policies = policies
        self._election = election
        self._epoch = epoch
        self._flush = flush
        self._census = Census()
        self._expiry = Expiry()
        self._resettable: set[Stamp] = set()
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._due: asyncio.Queue[str] = asyncio.Queue()
        self._queued: set[str] = set()
        self._awaiting_handover: set[str] = set()
        self._behind = asyncio.Event()
        convert = partial(pod_record, settings=policies.settings)
        self.pods = Reflector(api, "/api/v1/pods", convert=convert, on_change=self._pod_changed)
        self.counting = asyncio.Event()

    async def run(self) -> None:
        try:
            with self._policies.subscription(self._project_changed):
                await self._policies.relist()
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
            census=self._census,
            stamp=Stamp(*self._epoch, self.pods.version),
            resettable=self._resettable,
            expired=self._expiry.expired,
            now=time.time(),
        )
        try:
            ledger = recount(
                stored.ledger,
                view,
                project=stored.project,
                owned=owned,
                others=self._policies.ledgers(besides=name),
                limits_of=self._policies.limits_of,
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

    def _pod_changed(self, old: PodRecord | None, new: PodRecord | None) -> None:
        self._census.observe(old, new, now=time.time(), version=self.pods.version if self.counting.is_set() else 0)
        pod = old or new
        if self.counting.is_set() and pod and (owner := self._policies.assignments.owner_of(pod.namespace)):
            self.schedule(owner, delay=_UNHURRIED_SECONDS if old is None else 0)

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
                    await self.pods.relist()
                    self._resettable = stamps
                    self._behind.clear()
                    self.counting.set()
                    log.info("pods counted", gpu_pods=len(self.pods.records), mark=self.pods.version)
                    for project in self._policies.projects:
                        self._make_due(project)
                    await self._behind.wait()
            await asyncio.sleep(_RELIST_PAUSE_SECONDS)

    async def _expire(self) -> None:
        await self.counting.wait()
        while True:
            await asyncio.sleep(READS_APART_SECONDS)
            self._census.forget_old(now=time.time())
            for name, stored in self._policies.projects.items():
                if stored.ledger and stored.ledger.holds:
                    self._make_due(name)
            open_by_project = {
                name: stored.ledger.reservations for name, stored in self._policies.projects.items() if stored.ledger
            }
            reservations = [each for listed in open_by_project.values() for each in listed]
            with suppress(ApiError):
                for reservation in self._expiry.overdue(reservations, now=time.monotonic()):
                    pod = await self._api.find(f"/api/v1/namespaces/{reservation.namespace}/pods/{reservation.name}")
                    if pod is None or pod["metadata"]["uid"] != reservation.uid:
                        self._expiry.note_absent(reservation, now=time.monotonic())
            for name, listed in open_by_project.items():
                if any(reservation.uid in self._expiry.expired for reservation in listed):
                    self._make_due(name)
