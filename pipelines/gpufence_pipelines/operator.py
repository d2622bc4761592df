"""Wiring the controller together: watches report the pipelines, and the Lease holder acts on them."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import kopf
from prometheus_client import CollectorRegistry

from gpufence.https import Certificate, ServerOptions, serve_https
from gpufence.kube.client import Api, connect
from gpufence.kube.controller import Controller
from gpufence.kube.lease import Election, Epoch
from gpufence.kube.operator import run_operator
from gpufence.observability import serve_probes
from gpufence.settings import Settings
from gpufence_pipelines.cluster import Cluster
from gpufence_pipelines.errors import LockTimeout, NotFound, Unavailable
from gpufence_pipelines.following import Following, seconds_until_next_look
from gpufence_pipelines.reconciler import Reconciler
from gpufence_pipelines.resource import Pipeline
from gpufence_pipelines.server import Result, Work, pipeline_app

LEASE_NAME = "gpufence-pipelines"
_PAUSE_SECONDS = 0.2
# A transition keeps its worker for minutes, and mostly waits.
_WORKERS = 1000


async def run_controller(
    options: ServerOptions, settings: Settings, *, kubeconfig: Path | None = None, context: str | None = None
) -> None:
    certificate = Certificate(options.tls_cert, options.tls_key)
    async with connect(kubeconfig=kubeconfig, context=context) as api:
        await _Process(api, options, settings).run(certificate)


class _Process:
    def __init__(self, api: Api, options: ServerOptions, settings: Settings) -> None:
        self._api = api
        self._options = options
        self._cluster = Cluster(api, settings)
        self._election = Election(api, namespace=settings.namespace, name=LEASE_NAME, identity=options.identity)
        self._reconciler: Reconciler | None = None
        self._leading = asyncio.Event()
        self._draining = asyncio.Event()
        self._following = Following(api, self._cluster)
        self._term_tasks: set[asyncio.Task[Any]] = set()

    async def run(self, certificate: Certificate) -> None:
        options, registry, informers = self._options, kopf.OperatorRegistry(), self._following.informers

        def is_ready() -> bool:
            return all(each.synced.is_set() for each in informers) and not self._draining.is_set()

        async with (
            asyncio.TaskGroup() as tasks,
            serve_https(pipeline_app(self._cluster, self._in_turn), options, certificate, draining=self._draining),
            serve_probes(host=options.host, port=options.metrics_port, registry=CollectorRegistry(), is_ready=is_ready),
        ):
            watches = [tasks.create_task(each.run()) for each in informers]
            tasks.create_task(self._stand_for_election())
            await run_operator(self._api, registry, kopf.OperatorSettings(), draining=self._draining)
            for watch in watches:
                watch.cancel()

    async def _stand_for_election(self) -> None:
        async def stand() -> None:
            for informer in self._following.informers:
                await informer.synced.wait()
            await self._election.run(self._lead)

        async with asyncio.TaskGroup() as group:
            candidacy = group.create_task(stand())
            await self._draining.wait()
            candidacy.cancel()

    async def _lead(self, epoch: Epoch) -> None:
        self._reconciler = Reconciler(self._cluster, leads=partial(self._election.leads, epoch))
        following, holds, follow = self._following, self._cluster.holds, partial(self._follow, self._reconciler)
        pipelines = Controller(
            "pipelines", follow, queue=following.queue, workers=_WORKERS, pause_seconds=_PAUSE_SECONDS
        )
        for path in following.pipelines:
            following.queue.add(path)
        holds.sweeps.add(None)
        self._leading.set()
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(pipelines.run())
                group.create_task(Controller("expired holds", holds.sweep, queue=holds.sweeps).run())
        finally:
            self._reconciler = None
            self._leading.clear()
            for task in self._term_tasks:
                task.cancel()

    def _spawn(self, work: Coroutine[None, None, Result]) -> asyncio.Task[Result]:
        task = asyncio.create_task(work)
        self._term_tasks.add(task)
        task.add_done_callback(self._term_tasks.discard)
        return task

    async def _follow(self, reconciler: Reconciler, path: str) -> float | None:
        if (pipeline := self._following.pipelines.get(path)) is None:
            return None
        try:
            async with reconciler.turn(pipeline, wait_seconds=None) as turn:
                await reconciler.follow_spec(turn)
                return seconds_until_next_look(turn.observed, now=self._api.clock.now())
        except NotFound:
            # The informer is about to say so.
            return None

    async def _in_turn(self, pipeline: Pipeline, work: Work[Result], *, wait_seconds: float) -> Result:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._leading.wait(), 0 if self._draining.is_set() else wait_seconds)
        if (reconciler := self._reconciler) is None:
            raise (
                Unavailable("the controller is stopping")
                if self._draining.is_set()
                else LockTimeout("another controller still holds the Lease")
            )
        begun = False

        async def run() -> Result:
            nonlocal begun
            async with reconciler.turn(pipeline, wait_seconds=wait_seconds) as turn:
                begun = True
                return await work(reconciler, turn)

        task = self._spawn(run())
        # Nobody may be left to hear of its failure.
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        try:
            await asyncio.wait([task])
        finally:
            # A caller that gave up while waiting for its turn must not have a phase prepared long afterwards.
            if not begun:
                task.cancel()
        if task.cancelled():
            raise Unavailable("the controller is stopping. Its successor will finish the transition")
        return task.result()
