"""One transition at a time for each pipeline, whether a caller or its spec asks for it."""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager, suppress
from weakref import WeakValueDictionary

import structlog

from gpufence.kube.objects import Json
from gpufence.text import quoted
from gpufence_pipelines import errors, status
from gpufence_pipelines.cluster import Cluster
from gpufence_pipelines.holds import Hold
from gpufence_pipelines.resource import Pipeline, phase_to_json
from gpufence_pipelines.transition import Transition

# Planning costs little and stops nothing, so these are tried again without being asked.
_RETRIED = ("InsufficientVRAM", "TargetNotFound", "InvalidService", "Unavailable")
log = structlog.get_logger()


class Reconciler:
    """Lives for one term of the controller's Lease."""

    def __init__(self, cluster: Cluster, *, leads: Callable[[], bool]) -> None:
        self._cluster = cluster
        self._leads = leads
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    @asynccontextmanager
    async def turn(self, known: Pipeline, *, wait_seconds: float | None) -> AsyncIterator[Transition]:
        lock = self._locks.setdefault(known.path, asyncio.Lock())
        try:
            async with asyncio.timeout(wait_seconds):
                await lock.acquire()
        except TimeoutError:
            raise errors.LockTimeout(f"another transition was still under way after {wait_seconds:g} s") from None
        try:
            pipeline = await self._cluster.pipeline(known.namespace, known.body["metadata"]["name"])
            yield Transition(self._cluster, await self._cluster.observe(pipeline), leads=self._leads)
        finally:
            lock.release()

    async def prepare(self, turn: Transition, phase: str, *, force: bool) -> None:
        """A phase that cannot fit changes nothing, the spec included."""
        pipeline, wanted = turn.pipeline, _needed_by(turn.pipeline, phase)
        await self._cluster.check_ownership(pipeline)
        turn.plan(wanted, force=force)
        if pipeline.spec.phase != phase:
            # The version keeps an edit made just now from counting as carried out.
            patch = {
                "metadata": {"resourceVersion": pipeline.body["metadata"]["resourceVersion"]},
                "spec": {"phase": phase_to_json(phase)},
            }
            turn.observed = await self._cluster.observe(
                Pipeline.from_object(await self._cluster.api.patch(pipeline.path, patch))
            )
        await self._reach_phase(turn, force=force)

    async def ensure(self, turn: Transition, service: str, *, force: bool) -> None:
        _check_service(turn.pipeline, service)
        try:
            await self._run(turn, [service], {"service": service, "force": force})
        except errors.PipelineError:
            await self._settle(turn)
            raise
        await self._settle(turn)

    async def hold(self, turn: Transition, service: str, *, force: bool, holder: str, ttl_seconds: int) -> Hold:
        """In the same turn, so that nothing can stop the service in between."""
        await self.ensure(turn, service, force=force)
        return await self._cluster.holds.take(turn.pipeline, service, holder=holder, ttl_seconds=ttl_seconds)

    async def stop(self, turn: Transition, service: str, *, force: bool) -> None:
        _check_service(turn.pipeline, service)
        await self._cluster.check_ownership(turn.pipeline)
        if (holds := turn.observed.services[service].holds) and not force:
            raise errors.ServiceInUse(f"service {service} is held by {holds[0].holder}", blocking=[service])
        await turn.stop([service])
        await self._settle(turn)

    async def follow_spec(self, turn: Transition) -> None:
        """Finish what was cut off, begin what the spec newly asks for, or only bring the status up to date."""
        pipeline, unfinished = turn.pipeline, turn.pipeline.status.get("transition") or {}
        requested = pipeline.request != pipeline.status.get("observedRequest", "")
        edited = pipeline.body["metadata"]["generation"] != pipeline.status.get("observedGeneration")
        retry = status.failure_of(pipeline) in _RETRIED
        with suppress(errors.PipelineError):
            if unfinished.get("service") in turn.observed.services:
                await self.ensure(turn, unfinished["service"], force=unfinished["force"])
            elif unfinished or requested or edited or retry:
                resumed_by_force = unfinished.get("force") and unfinished.get("phase") == pipeline.spec.phase
                await self._reach_phase(
                    turn, force=bool(resumed_by_force) or (requested and pipeline.request.endswith("force"))
                )
            else:
                await self._settle(turn)

    async def _reach_phase(self, turn: Transition, *, force: bool) -> None:
        pipeline, phase = turn.pipeline, turn.pipeline.spec.phase
        turn.shows_progress = True
        done = {
            "observedGeneration": pipeline.body["metadata"]["generation"],
            "observedRequest": pipeline.request,
            "transition": None,
        }
        try:
            if phase is not None:
                await self._run(turn, _needed_by(pipeline, phase), {"phase": phase, "force": force})
        except errors.PipelineError as error:
            await turn.report(done | status.ready_condition(pipeline, error.name, str(error)))
            raise
        await turn.report(done | status.resting_condition(turn.observed))

    async def _run(self, turn: Transition, wanted: Collection[str], record: Json) -> None:
        await self._cluster.check_ownership(turn.pipeline)
        steps = turn.plan(wanted, force=record["force"])
        if steps.stop or steps.start:
            # Written first, so that a controller that starts after this one can finish the job.
            await turn.report({"transition": {"phase": None, "service": None} | record})
            log.info("transition", pipeline=turn.pipeline.path, stop=steps.stop, start=steps.start, **record)
        await turn.carry_out(steps, wanted)

    async def _settle(self, turn: Transition) -> None:
        """A named failure stays in the status until its phase is ready after all."""
        pipeline, resting = turn.pipeline, status.resting_condition(turn.observed)
        unseen = pipeline.body["metadata"]["generation"] != pipeline.status.get("observedGeneration")
        known_phase = pipeline.spec.phase is None or pipeline.spec.needed_by(pipeline.spec.phase)
        keep = unseen or not known_phase or (status.failure_of(pipeline) and "phase" not in resting)
        await turn.report({"transition": None} | ({} if keep else resting))


def _needed_by(pipeline: Pipeline, phase: str) -> frozenset[str]:
    if not (wanted := pipeline.spec.needed_by(phase)):
        raise errors.NotFound(pipeline.spec.explain_unknown(phase))
    return wanted


def _check_service(pipeline: Pipeline, service: str) -> None:
    if service not in (known := [each.name for each in pipeline.spec.services]):
        raise errors.NotFound(f"there is no service {quoted(service)}. The services are {', '.join(known)}")
