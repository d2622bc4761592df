"""Carrying out one plan. Each step starts from what the cluster shows, so one that was cut off can be run again."""

import asyncio
import math
import time
from collections.abc import Callable, Collection

from gpufence.kube.conditions import timestamp
from gpufence.kube.objects import Json
from gpufence.quantities import format_duration
from gpufence_pipelines import status
from gpufence_pipelines.cluster import Cluster
from gpufence_pipelines.errors import (
    HealthCheckFailed,
    InsufficientVRAM,
    ServiceStartTimeout,
    TargetNotFound,
    Unavailable,
)
from gpufence_pipelines.observed import Observed
from gpufence_pipelines.planner import Plan, plan
from gpufence_pipelines.resource import Pipeline

HEALTH_TRIES = 3
_POLL_SECONDS = 0.3
_BETWEEN_TRIES_SECONDS = 1.0
_STOP_MARGIN_SECONDS = 60
_RELEASE_SECONDS = 10
_HEARTBEAT_SECONDS = 10


class Transition:
    """Made with its pipeline's lock held."""

    def __init__(self, cluster: Cluster, observed: Observed, *, leads: Callable[[], bool]) -> None:
        self._cluster = cluster
        self._leads = leads
        self._next_heartbeat = -math.inf
        self.observed = observed
        self.shows_progress = not status.failure_of(observed.pipeline)
        """A phase's failure stays in Ready through work on single services, since it is also what gets it retried."""

    @property
    def pipeline(self) -> Pipeline:
        return self.observed.pipeline

    def plan(self, wanted: Collection[str], *, force: bool) -> Plan:
        return plan(self.observed.candidates(wanted), wanted, self.observed.room(wanted), force=force)

    async def carry_out(self, steps: Plan, wanted: Collection[str]) -> None:
        # A workload whose pods were being refused has backed off, and would notice the room only minutes later.
        refused = [name for name in wanted if steps.stop and not self.observed.services[name].pods]
        await self.stop([*steps.stop, *refused])
        if steps.stop:
            await self._wait_for_quota(wanted)
        for name in dict.fromkeys((*steps.start, *refused)):
            await self._scale(name, self.observed.services[name].spec.replicas)
        await self._wait_until_ready(wanted)
        await self._check_health(wanted)

    async def stop(self, names: Collection[str]) -> None:
        services = [self.observed.services[name] for name in names]
        for service in services:
            if service.replicas:
                await self._scale(service.spec.name, 0)
            await self._cluster.holds.release(service.holds)
        graces = (pod["spec"].get("terminationGracePeriodSeconds", 30) for service in services for pod in service.pods)
        deadline = time.monotonic() + max(graces, default=0) + _STOP_MARGIN_SECONDS
        while left := [name for name in names if self.observed.services[name].state not in ("Stopped", "Missing")]:
            if time.monotonic() > deadline:
                raise InsufficientVRAM(f"the pods of {', '.join(left)} did not go away", blocking=left)
            await self._look_again(f"Stopping {', '.join(left)}")

    async def _wait_for_quota(self, wanted: Collection[str]) -> None:
        """The project's status follows a moment behind its pods."""
        deadline = time.monotonic() + _RELEASE_SECONDS
        while True:
            try:
                if more := self.plan(wanted, force=False).stop:
                    raise InsufficientVRAM("something else took the room that was made", blocking=more)
                return
            except InsufficientVRAM:
                if time.monotonic() > deadline:
                    raise
            await self._look_again("Waiting for the project's quota")

    async def _wait_until_ready(self, wanted: Collection[str]) -> None:
        began, restarts = time.monotonic(), {name: self.observed.services[name].restarts for name in wanted}
        waiting = set(wanted)
        while waiting := {name for name in waiting if not self.observed.services[name].is_ready}:
            for name in sorted(waiting):
                service = self.observed.services[name]
                if service.workload is None:
                    raise TargetNotFound(f"service {name}: {service.target} was deleted")
                if service.restarts - restarts[name] >= HEALTH_TRIES:
                    raise HealthCheckFailed(f"service {name} crashed {HEALTH_TRIES} times: {service.why_not_ready()}")
                if time.monotonic() - began > service.spec.start_timeout:
                    limit = format_duration(service.spec.start_timeout)
                    raise ServiceStartTimeout(f"service {name} was not ready within {limit}: {service.why_not_ready()}")
            await self._look_again(f"Starting {', '.join(sorted(waiting))}")

    async def _check_health(self, wanted: Collection[str]) -> None:
        """A service that loses its readiness while warming up begins again, and that costs a try."""
        for tries_left in reversed(range(HEALTH_TRIES)):
            while warming := [name for name in sorted(wanted) if self.observed.services[name].warmup_left]:
                await self._look_again(f"Warming up {', '.join(warming)}")
                if not all(self.observed.services[name].is_ready for name in wanted):
                    break
            if not (
                sick := [
                    self.observed.services[name] for name in sorted(wanted) if not self.observed.services[name].is_ready
                ]
            ):
                return
            if not tries_left:
                raise HealthCheckFailed(
                    f"service {sick[0].spec.name} failed {HEALTH_TRIES} checks: {sick[0].why_not_ready()}"
                )
            await self._look_again(f"Checking {sick[0].spec.name} again", after=_BETWEEN_TRIES_SECONDS)

    async def _scale(self, name: str, replicas: int) -> None:
        if not self._leads():
            raise Unavailable("another controller has taken over")
        await self._cluster.scale(self.pipeline, self.observed.services[name].spec.target, replicas)

    async def _look_again(self, doing: str, *, after: float = _POLL_SECONDS) -> None:
        changes = status.ready_condition(self.pipeline, status.PREPARING, f"{doing}.") if self.shows_progress else {}
        if time.monotonic() > self._next_heartbeat:
            changes["workingAt"], self._next_heartbeat = timestamp(), time.monotonic() + _HEARTBEAT_SECONDS
        await self.report(changes)
        await asyncio.sleep(after)
        self.observed = await self._cluster.observe(self.pipeline)

    async def report(self, changes: Json) -> None:
        await status.write_status(self._cluster.api, self.pipeline, {**status.facts(self.observed), **changes})
