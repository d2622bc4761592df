"""Writing ledgers: each project's waiting requests, and the accountant's news, go in one compare-and-swap.

Every replica admits pods, and they agree on nothing but the object in etcd. So no answer may leave before the write
that it rests on has succeeded, and a write that loses a race is planned again from the start. Requests that arrive
during one write share the next, which is what keeps a burst fast.

This is not a controller: callers wait for its answers, and it runs on every replica.
"""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import structlog

from gpufence.api import names
from gpufence.api.statuses import ProjectStatus, project_status_of
from gpufence.bugs import report_bug
from gpufence.errors import UnhealthyError
from gpufence.kube.client import Api
from gpufence.kube.errors import ApiError
from gpufence.kube.lease import Election
from gpufence.kube.objects import Json
from gpufence.quota.codec import encode_ledger
from gpufence.quota.headroom import Excess
from gpufence.quota.ledger import Ledger
from gpufence.quota.pace import Pace
from gpufence.quota.policy import Project
from gpufence.quota.reserving import MAX_RELEASE_WAIT_SECONDS, RELEASE_WAIT_SECONDS, Create, Reserver
from gpufence_webhook.cache.policies import PolicyCache, StoredProject
from gpufence_webhook.ledger.recounter import Recounter
from gpufence_webhook.ledger.status import project_status
from gpufence_webhook.metrics import Metrics

_RECHECK_SECONDS = 0.25
_REQUEST_SECONDS = 5.0
log = structlog.get_logger()


class PolicyChangedError(Exception):
    """The pod was judged under a project that the cache does not, or does no longer, give its namespace."""


class LaterFormatError(UnhealthyError):
    """The project's ledger must not be written by this release."""

    def __init__(self, project: str) -> None:
        super().__init__(
            f'the ledger of project "{project}" was written by a later release of gpufence. If an upgrade is not '
            "under way, ask a platform admin to run gpufence doctor"
        )


@dataclass(kw_only=True, eq=False)
class _Request:
    project: Project
    create: Create
    arrived_at: float
    answer: asyncio.Future[list[Excess]]
    first_blocked_by: frozenset[str] | None = None
    release_wait: float = RELEASE_WAIT_SECONDS

    @property
    def refuse_after(self) -> float:
        return self.arrived_at + self.release_wait


@dataclass(kw_only=True)
class _Queue:
    requests: list[_Request] = field(default_factory=list)
    flushes: list[asyncio.Future[None]] = field(default_factory=list)
    wake: asyncio.Event = field(default_factory=asyncio.Event)


class LedgerWriter:
    """One replica's writes to all ledgers, with a task for each project that has any waiting."""

    def __init__(
        self, api: Api, policies: PolicyCache, election: Election, metrics: Metrics, tasks: asyncio.TaskGroup
    ) -> None:
        self._api = api
        self._policies = policies
        self._election = election
        self._metrics = metrics
        self._tasks = tasks
        self._queues: dict[str, _Queue] = {}
        self._recounter: Recounter | None = None
        self.pace = Pace()

    @contextmanager
    def recounting_with(self, recounter: Recounter) -> Iterator[None]:
        """On the Lease holder, every write also brings the sum up to date."""
        self._recounter = recounter
        try:
            yield
        finally:
            self._recounter = None

    async def reserve(self, project: Project, create: Create) -> list[Excess]:
        """What does not fit; if nothing, the reservation is stored. In Audit it is stored either way.

        This waits for as long as the ledger cannot be used, so the caller sets the deadline.
        """
        answer = asyncio.get_running_loop().create_future()
        request = _Request(project=project, create=create, arrived_at=time.monotonic(), answer=answer)
        self._queue(project.name).requests.append(request)
        return await request.answer

    async def flush(self, project: str) -> None:
        """Make one attempt at writing a recount. Raises whatever made it fail."""
        done = asyncio.get_running_loop().create_future()
        self._queue(project).flushes.append(done)
        await done

    def project_changed(self, project: str, *, policy_changed: bool) -> None:
        if queue := self._queues.get(project):
            queue.wake.set()

    def _queue(self, project: str) -> _Queue:
        if project not in self._queues:
            self._queues[project] = _Queue()
            self._tasks.create_task(self._serve(project, self._queues[project]))
        self._queues[project].wake.set()
        return self._queues[project]

    async def _serve(self, project: str, queue: _Queue) -> None:
        while queue.requests or queue.flushes:
            queue.wake.clear()
            flushes, queue.flushes = queue.flushes, []
            began = time.monotonic()
            failure = await self._failure_of_attempt(project, list(queue.requests))
            for flush in flushes:
                if flush.done():
                    continue
                if failure is None:
                    flush.set_result(None)
                else:
                    flush.set_exception(failure)
            queue.requests = [request for request in queue.requests if not request.answer.done()]
            if queue.requests and not queue.wake.is_set():
                refusals = (request.refuse_after for request in queue.requests if request.refuse_after > began)
                with suppress(TimeoutError):
                    async with asyncio.timeout(min(refusals, default=began + _RECHECK_SECONDS) - time.monotonic()):
                        await queue.wake.wait()
        del self._queues[project]

    async def _failure_of_attempt(self, project: str, requests: list[_Request]) -> Exception | None:
        try:
            await self._attempt(project, requests)
        except ApiError as error:
            return error
        except Exception as error:
            # Whatever is wrong with one project must not end admission for all the others.
            if requests:
                report_bug("ledger", error, project=project)
            await asyncio.sleep(_RECHECK_SECONDS)
            return error
        return None

    async def _attempt(self, project: str, requests: list[_Request]) -> None:
        try:
            now = time.monotonic()
            for request in requests:
                request.release_wait = self.pace.stretched(
                    RELEASE_WAIT_SECONDS, at_most=MAX_RELEASE_WAIT_SECONDS, now=now
                )
            # A refusal rests on a read made after the wait for a release, never on the cache alone.
            if any(request.refuse_after <= now for request in requests):
                await self._request("GET", project)
            stored = self._policies.projects.get(project)
            status, answers = self._plan(stored, requests, confirmed_at=now)
            if stored is not None and status != project_status_of(stored.body):
                # The API server would only parse the spec to ignore it.
                body = {key: stored.body[key] for key in ("apiVersion", "kind", "metadata")} | {"status": status}
                await self._request("PUT", f"{project}/status", body)
        except ApiError as error:
            await self._recover(project, requests, error)
            raise
        finally:
            if self._recounter:
                self._recounter.note_written(project)
        for request, excesses in answers.items():
            if not request.answer.done():
                request.answer.set_result(excesses)

    async def _request(self, method: str, subpath: str, body: Json | None = None) -> None:
        began = time.monotonic()
        try:
            path = f"{names.PROJECTS_PATH}/{subpath}"
            self._policies.offer(await self._api.request(method, path, body, seconds=_REQUEST_SECONDS))
        finally:
            self.pace.note_request(began=began, now=time.monotonic())

    def _plan(
        self, stored: StoredProject | None, requests: list[_Request], *, confirmed_at: float
    ) -> tuple[ProjectStatus, dict[_Request, list[Excess]]]:
        """The status to write, and the answers that hold once it is written."""
        requests = [request for request in requests if self._still_applies(request, stored)]
        if stored is None:
            return {}, {}
        status = project_status_of(stored.body)
        if stored.has_later_ledger:
            for request in requests:
                request.answer.set_exception(LaterFormatError(stored.project.name))
            return status, {}
        counted = self._recounter.recount(stored) if self._recounter else None
        ledger = counted or stored.ledger
        if ledger is None:
            return status, {}
        answers: dict[_Request, list[Excess]] = {}
        assignments = self._policies.assignments
        namespaces = assignments.namespaces_of(stored.project.name)
        if requests and ledger.is_current(stored.project, namespaces=namespaces, lease_uid=self._election.lease_uid):
            ledger, answers = _judge(ledger, stored.project, requests, confirmed_at=confirmed_at)
        if self._recounter and counted is not None:
            lost = assignments.lost_by(stored.project.name)
            settings, dra = self._policies.settings, self._policies.dra.support
            blocked = self._recounter.blocked.get(stored.project.name)
            return project_status(stored, ledger, lost=lost, blocked=blocked, settings=settings, dra=dra), answers
        if ledger is not stored.ledger:
            status = status | {"ledger": encode_ledger(ledger)}
        return status, answers

    def _still_applies(self, request: _Request, stored: StoredProject | None) -> bool:
        if request.answer.done():
            return False
        owner = self._policies.assignments.owner_of(request.create.reservation.namespace)
        if stored is None or owner != stored.project.name or not stored.is_revision_of(request.project):
            request.answer.set_exception(PolicyChangedError())
            return False
        return True

    async def _recover(self, project: str, requests: list[_Request], error: ApiError) -> None:
        if error.status == 409:
            self._metrics.ledger_conflicts.inc()
            with suppress(ApiError):
                await self._request("GET", project)
        elif error.status == 404:
            for request in requests:
                self._still_applies(request, None)
        elif requests:
            log.warning("cannot write the ledger", project=project, status=error.status, error=str(error))
            await asyncio.sleep(_RECHECK_SECONDS)


def _judge(
    ledger: Ledger, project: Project, requests: list[_Request], *, confirmed_at: float
) -> tuple[Ledger, dict[_Request, list[Excess]]]:
    reserver, answers = Reserver(ledger, project), {}
    for request in requests:
        found = reserver.judge(
            request.create,
            waited=confirmed_at - request.arrived_at,
            release_wait=request.release_wait,
            first_blocked_by=request.first_blocked_by or frozenset(),
        )
        if found is not None:
            answers[request] = found
        elif request.first_blocked_by is None:
            request.first_blocked_by = reserver.provisional_uids
    return reserver.result(), answers
