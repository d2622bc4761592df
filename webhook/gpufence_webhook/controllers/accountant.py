"""The Lease holder's main job: keeping each project's sum equal to its pods.

The accountant writes nothing itself. It keeps a view of the pods that is fit to count from, and says when a project is
due for a write. Three controllers do that:

- usage, by project: has the writer store a recount, with the grants that it allows. At once if that frees quota, and
  otherwise ten times a second at most.
- pod list: lists the pods afresh at the start of a term, and whenever a ledger knows more than the view does.
- expiry: looks for the pods of reservations, and lets holds run out.
"""

import asyncio
import math
import time
from contextlib import suppress

import structlog

from gpufence.api import names
from gpufence.kube.client import Api
from gpufence.kube.controller import Controller
from gpufence.kube.errors import ApiError
from gpufence.kube.lease import Election, Epoch
from gpufence.quota.expiry import READS_APART_SECONDS
from gpufence.quota.ledger import Reservation
from gpufence.requests.claims import claim_record
from gpufence_webhook.cache.nodes import NodeCache, NodeState, is_another_kind
from gpufence_webhook.cache.pods import PodCache
from gpufence_webhook.cache.policies import PolicyCache
from gpufence_webhook.ledger.recounter import Recounter
from gpufence_webhook.ledger.writer import LedgerWriter

# A new pod only turns a reservation into use, so it can wait for the next admission's write to carry it.
# This stays well below the time that a refusal waits.
_UNHURRIED_SECONDS = 0.1
_SLOW_COUNT_SECONDS = 0.02
_RELIST_PAUSE_SECONDS = 0.5
_FIRST_LOOK_PAUSE_SECONDS = 0.5
_RETRY_SECONDS = 1.0
log = structlog.get_logger()


class Accountant:
    """Lives for one term of the Lease."""

    def __init__(
        self, api: Api, policies: PolicyCache, nodes: NodeCache, writer: LedgerWriter, election: Election, epoch: Epoch
    ) -> None:
        self._api = api
        self._policies = policies
        self._nodes = nodes
        self._writer = writer
        self._election = election
        self._epoch = epoch
        self.pods = PodCache(api, policies.settings, nodes, self._pod_changed)
        self.counting = asyncio.Event()
        """Set once the pods have been listed."""
        self.recounter = Recounter(api.clock, policies, self.pods, election, epoch, writer.pace)
        self._urgent: set[str] = set()
        self._awaiting_handover: set[str] = set()
        self._usage = Controller(
            "usage", self._write, workers=4, max_backoff_seconds=_RETRY_SECONDS, component="ledger"
        )
        self._expiry = Controller("expiry", self._expire, component="ledger")
        self._relists = Controller(
            "pod list",
            self._relist,
            queue=self.recounter.relists,
            pause_seconds=_RELIST_PAUSE_SECONDS,
            max_backoff_seconds=_RETRY_SECONDS,
            component="ledger",
        )

    async def run(self) -> None:
        with (
            self._policies.subscription(self._project_changed),
            self._policies.dra.classes.subscription(self._driver_changed),
            self._policies.dra.slices.subscription(self._driver_changed),
            self._nodes.informer.subscription(self._node_changed),
            self._writer.recounting_with(self.recounter),
        ):
            await self._policies.relist()
            await self._nodes.informer.synced.wait()
            self._relists.queue.add(None)
            async with asyncio.TaskGroup() as group:
                group.create_task(self.pods.run())
                group.create_task(self._relists.run())
                await self.counting.wait()
                group.create_task(self._usage.run())
                group.create_task(self._expiry.run())

    def schedule(self, project: str, *, urgent: bool) -> None:
        if urgent:
            self._urgent.add(project)
        self._usage.queue.add(project, after=0 if urgent else _UNHURRIED_SECONDS)

    def _project_changed(self, project: str, *, policy_changed: bool) -> None:
        self.schedule(project, urgent=policy_changed)
        self._schedule_its_neighbours(project, policy_changed=policy_changed)
        self._schedule_next_steps_of_offers(project)
        while self._awaiting_handover:
            self.schedule(self._awaiting_handover.pop(), urgent=True)
        self._expiry.queue.add(None, after=_FIRST_LOOK_PAUSE_SECONDS)

    def _schedule_its_neighbours(self, project: str, *, policy_changed: bool) -> None:
        """Its pool may now lend or borrow. And a loan counts at home for as long as its lender does not exist."""
        preemptible, projects = self.pods.consumers.preemptible, self._policies.projects
        pool = projects[project].project.pool if project in projects and preemptible.waiting_in else ""
        if not pool and not (policy_changed and preemptible.has_loans):
            return
        for name, stored in projects.items():
            borrows = policy_changed and preemptible.has_loans_in(self._policies.assignments.namespaces_of(name))
            if name != project and (borrows or (pool and stored.project.pool == pool)):
                self.schedule(name, urgent=False)

    def _schedule_next_steps_of_offers(self, project: str) -> None:
        """A pod waits while its borrower accepts an offer, and then its lender makes that firm."""
        projects = self._policies.projects
        if project not in projects or (ledger := projects[project].ledger) is None:
            return
        for loan in ledger.loans:
            if loan.uid in ledger.offered and (borrower := self._policies.assignments.owner_of(loan.namespace)):
                self.schedule(borrower, urgent=True)
        for lender, stored in projects.items() if ledger.borrowing else ():
            if stored.ledger and not stored.ledger.offered.isdisjoint(ledger.borrowing):
                self.schedule(lender, urgent=True)

    def _driver_changed(self, old: object, new: object) -> None:
        """A project's status says what its allocation lacks."""
        for name, stored in self._policies.projects.items():
            if stored.project.uses_dra:
                self.schedule(name, urgent=False)

    def _node_changed(self, old: NodeState | None, new: NodeState | None) -> None:
        """Waiting pods may have other models to choose from now."""
        if self._policies.model_keys and self.pods.consumers.waiting.namespaces and is_another_kind(old, new):
            for name, stored in self._policies.projects.items():
                if stored.project.models or stored.project.pool:
                    self.schedule(name, urgent=False)

    def _pod_changed(self, namespace: str, *, frees_quota: bool, is_waiting: bool, lender: str = "") -> None:
        if not self.counting.is_set():
            return
        if lender:
            self.schedule(lender, urgent=frees_quota)
        if owner := self._policies.assignments.owner_of(namespace):
            self.schedule(owner, urgent=frees_quota)
            if is_waiting:
                # It may fit. The first of a burst goes at once, and the others share the next write.
                self._usage.queue.add(owner)
        self._expiry.queue.add(None, after=READS_APART_SECONDS)

    async def _write(self, project: str) -> float | None:
        counted_at = self.recounter.counted_at.get(project, -math.inf)
        # Unless it is urgent, admission's own writes may be carrying the news.
        is_urgent = project in self._urgent
        pause = 0 if is_urgent else _UNHURRIED_SECONDS
        # A line with thousands of kinds of pod takes a while to serve, and must leave time for the other projects.
        if (seconds := self.recounter.seconds_to_count.get(project, 0)) > _SLOW_COUNT_SECONDS:
            pause = max(pause, 3 * seconds)
        if (wait := counted_at + pause - time.monotonic()) > 0:
            return wait
        self._urgent.discard(project)
        if (stored := self._policies.projects.get(project)) is None:
            self.recounter.forget(project)
            return None
        if stored.ledger is None or stored.ledger.namespaces != self._policies.assignments.namespaces_of(project):
            # Another ledger may have to let go of a namespace first, which will show as a change of its project.
            self._awaiting_handover.add(project)
        began = self._api.clock.now()
        try:
            await self._writer.flush(project)
        except ApiError as error:
            if error.status != 409:
                # The others took the loans of that write into account.
                self._schedule_its_neighbours(project, policy_changed=False)
                raise
            # The writer has read the winner's version, and a refusal may be waiting for this.
            self.schedule(project, urgent=is_urgent)
            return None
        if not self._election.leads(self._epoch):
            return _RETRY_SECONDS
        latest = self._policies.projects.get(project)
        if latest and latest.ledger and (latest.ledger.borrowing or latest.ledger.offered):
            # The write of such a loan may have failed, or the other project have gone, or left the pool.
            return _RETRY_SECONDS
        # Quota that is kept for a vacancy comes free with no news of any pod.
        now, namespaces = self._api.clock.now(), self._policies.assignments.namespaces_of(project)
        vacancies = self.pods.consumers.waiting.vacancies_in(namespaces, now=began) if stored.project.waits else []
        return min((max(0, each.until - now) for each in vacancies), default=None)

    async def _relist(self, _: None) -> float | None:
        if not self.recounter.needs_relist:
            return None
        # In this order: read the ledgers, learn that we still lead, and only then begin the list.
        stamps = {ledger.stamp for ledger in self._policies.ledgers()}
        if not await self._election.holds(self._epoch):
            return _RELIST_PAUSE_SECONDS
        await self.pods.relist()
        self.recounter.note_relisted(stamps)
        self.counting.set()
        log.info("pods counted", gpu_pods=len(self.pods.informer.records))
        for project in self._policies.projects:
            self.schedule(project, urgent=True)
        self._expiry.queue.add(None, after=READS_APART_SECONDS)
        return None

    async def _expire(self, _: None) -> float | None:
        """One key for all projects, since a reservation keeps its age when its namespace moves."""
        self.pods.consumers.forget_old(now=self._api.clock.now())
        expiry = self.recounter.expiry
        ledgers = {name: stored.ledger for name, stored in self._policies.projects.items() if stored.ledger}
        reservations = [each for ledger in ledgers.values() for each in ledger.all_reservations]
        overdue = expiry.overdue(reservations, now=time.monotonic())
        for reservation in reservations:
            # One that cannot be looked for must not keep the others.
            with suppress(ApiError):
                if expiry.needs_first_look(reservation, now=time.monotonic()):
                    expiry.note_first_look(reservation, is_absent=await self._is_absent(reservation))
        for reservation in overdue:
            with suppress(ApiError):
                if await self._is_absent(reservation):
                    expiry.note_absent(reservation, now=time.monotonic())
        for name, ledger in ledgers.items():
            if ledger.holds or expiry.has_news_for(ledger):
                self.schedule(name, urgent=True)
        if any(map(expiry.awaits_first_look, reservations)):
            return _FIRST_LOOK_PAUSE_SECONDS
        return READS_APART_SECONDS if reservations or any(ledger.holds for ledger in ledgers.values()) else None

    async def _is_absent(self, reservation: Reservation) -> bool:
        if self.pods.consumers.waiting_for(reservation):
            return False
        if name := reservation.claim_name:
            body = await self._api.find(f"{names.DRA_PATH}/namespaces/{reservation.namespace}/resourceclaims/{name}")
            claim = claim_record(body) if body else None
            # For a claim that is charged only while in use, it is that use which was to be stored.
            return claim is None or claim.uid != reservation.uid or not self.pods.consumers.claims.stays_charged(claim)
        pod = await self._api.find(f"/api/v1/namespaces/{reservation.namespace}/pods/{reservation.name}")
        return pod is None or pod["metadata"]["uid"] != reservation.uid
