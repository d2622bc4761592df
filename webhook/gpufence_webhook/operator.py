"""Wiring one webhook replica together, and its start and end."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from functools import partial
from pathlib import Path
from typing import Any

import kopf
import structlog

from gpufence.https import Certificate, ServerOptions, serve_https
from gpufence.kube.client import Api, connect
from gpufence.kube.informer import Informer
from gpufence.kube.lease import Election, Epoch
from gpufence.kube.operator import run_operator
from gpufence.observability import serve_probes
from gpufence.settings import Settings
from gpufence_webhook.admission.handlers import Handlers
from gpufence_webhook.admission.secret_paths import SecretPaths
from gpufence_webhook.admission.server import admission_app
from gpufence_webhook.cache.nodes import NodeCache
from gpufence_webhook.cache.policies import PolicyCache
from gpufence_webhook.controllers.accountant import Accountant
from gpufence_webhook.controllers.config_status import ConfigStatuses
from gpufence_webhook.controllers.watchdog import Watchdog
from gpufence_webhook.ledger.writer import LedgerWriter
from gpufence_webhook.metrics import CacheCollector, Metrics

LEASE_NAME = "gpufence-accountant"
log = structlog.get_logger()


class _StoppedError(Exception):
    """Ends the task group, and with it every background task."""


async def run_webhook(
    options: ServerOptions, settings: Settings, *, kubeconfig: Path | None = None, context: str | None = None
) -> None:
    certificate = Certificate(options.tls_cert, options.tls_key)
    async with connect(kubeconfig=kubeconfig, context=context) as api:
        try:
            async with asyncio.TaskGroup() as tasks:
                await _Replica(api, options, settings, certificate, tasks).run()
                raise _StoppedError
        except* _StoppedError:
            log.info("stopped")


class _Replica:
    def __init__(
        self, api: Api, options: ServerOptions, settings: Settings, certificate: Certificate, tasks: asyncio.TaskGroup
    ) -> None:
        self._api = api
        self._options = options
        self._certificate = certificate
        self._tasks = tasks
        self._metrics = Metrics()
        self._policies = PolicyCache(api, settings)
        self._nodes = NodeCache(api, settings)
        self._paths = SecretPaths(api, namespace=settings.namespace)
        self._election = Election(api, namespace=settings.namespace, name=LEASE_NAME, identity=options.identity)
        self._ledgers = LedgerWriter(api, self._policies, self._election, self._metrics, tasks)
        self._listening = False
        self._draining = asyncio.Event()

    async def run(self) -> None:
        metrics, options = self._metrics, self._options
        metrics.registry.register(CacheCollector(projects=self._policies.projects, informers=self._informers))
        metrics.accountant.set_function(lambda: self._election.epoch is not None)
        metrics.certificate_expiry.set_function(lambda: self._certificate.expires_at)
        for informer in self._informers().values():
            self._tasks.create_task(informer.run())
        self._tasks.create_task(self._until_draining(self._election.run(self._lead)))

        registry, settings = kopf.OperatorRegistry(), kopf.OperatorSettings()
        settings.admission.server = self._serve_admission

        with self._policies.subscription(self._ledgers.project_changed):
            async with serve_probes(
                host=options.host, port=options.metrics_port, registry=metrics.registry, is_ready=self._is_ready
            ):
                await run_operator(self._api, registry, settings, draining=self._draining)

    def _is_ready(self) -> bool:
        return self._listening and not self._draining.is_set()

    def _informers(self) -> dict[str, Informer[Any]]:
        accountant = self._ledgers.accountant
        return (
            self._policies.informers
            | {"nodes": self._nodes.informer}
            | {f"{phase}-webhooks": informer for phase, informer in self._paths.informers.items()}
            | ({"pods": accountant.pods.informer} if accountant else {})
        )

    async def _serve_admission(self, _: kopf.WebhookFn) -> AsyncIterator[kopf.WebhookClientConfig]:
        """kopf's own review pipeline goes unused: it copies and diffs the whole pod, at 80 times the cost."""
        for informer in (*self._policies.informers.values(), self._nodes.informer, *self._paths.informers.values()):
            await informer.synced.wait()
        await self._election.settled.wait()
        handlers = Handlers(self._api, self._policies, self._ledgers, self._nodes, self._certificate, self._paths)
        app = admission_app(handlers, self._paths, self._metrics)
        async with serve_https(app, self._options, self._certificate, draining=self._draining):
            self._listening = True
            self._tasks.create_task(self._until_draining(self._paths.keep_secret()))
            log.info("serving admission", port=self._options.port, mode=self._policies.settings.mode)
            # The chart owns the webhook configurations, so kopf has no use for the address.
            yield {}
            await asyncio.Event().wait()

    async def _until_draining(self, work: Coroutine[None, None, None]) -> None:
        running = self._tasks.create_task(work)
        await self._draining.wait()
        running.cancel()

    async def _lead(self, epoch: Epoch) -> None:
        accountant = Accountant(self._api, self._policies, self._nodes, self._election, epoch, self._ledgers.flush)
        self._ledgers.accountant = accountant
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(accountant.run())
                await accountant.counting.wait()
                group.create_task(ConfigStatuses(self._api, self._policies).run())
                group.create_task(self._nodes.mark_stale_nodes())
                leads = partial(self._election.leads, epoch)
                group.create_task(Watchdog(self._api, self._policies, self._nodes, self._metrics, leads=leads).run())
        finally:
            self._ledgers.accountant = None
