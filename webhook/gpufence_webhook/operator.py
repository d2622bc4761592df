"""The webhook's process: a replica, the servers on top of it, and its start and end."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from pathlib import Path
from typing import Any

import kopf
import structlog

from gpufence.https import Certificate, ServerOptions, serve_https
from gpufence.kube.client import Api, connect
from gpufence.kube.informer import Informer
from gpufence.kube.operator import run_operator
from gpufence.observability import serve_probes
from gpufence.settings import Settings
from gpufence_webhook.admission.handlers import Handlers, Parts
from gpufence_webhook.admission.responder import Responder
from gpufence_webhook.admission.secret_paths import SecretPaths
from gpufence_webhook.admission.server import admission_app
from gpufence_webhook.admission.tickets import Tickets
from gpufence_webhook.admission.vouchers import Vouchers
from gpufence_webhook.metrics import CacheCollector
from gpufence_webhook.replica import Replica
from gpufence_webhook.scale_ups.settler import ScaleUpSettler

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
                await _Process(api, options, settings, certificate, tasks).run()
                raise _StoppedError
        except* _StoppedError:
            log.info("stopped")


class _Process:
    def __init__(
        self, api: Api, options: ServerOptions, settings: Settings, certificate: Certificate, tasks: asyncio.TaskGroup
    ) -> None:
        self._api = api
        self._options = options
        self._certificate = certificate
        self._tasks = tasks
        self._replica = Replica(api, settings, tasks, identity=options.identity)
        self._paths = SecretPaths(api, namespace=settings.namespace)
        self._tickets = Tickets(api, self._paths, namespace=settings.namespace)
        self._vouchers = Vouchers(api, namespace=settings.namespace)
        self._settler = ScaleUpSettler(api)
        self._of_admission: list[Informer[Any]] = [*self._paths.informers.values(), self._vouchers.informer]
        self._listening = False
        self._draining = asyncio.Event()

    async def run(self) -> None:
        replica, metrics, options = self._replica, self._replica.metrics, self._options
        metrics.registry.register(CacheCollector(projects=replica.policies.projects, informers=self._informers))
        metrics.accountant.set_function(lambda: replica.election.epoch is not None)
        metrics.certificate_expiry.set_function(lambda: self._certificate.expires_at)
        self._tasks.create_task(replica.run_caches())
        for informer in self._of_admission:
            self._tasks.create_task(informer.run())
        self._tasks.create_task(self._tickets.follow_version())
        self._tasks.create_task(self._settler.run())
        self._tasks.create_task(self._until_draining(replica.stand_for_election()))

        registry, settings = kopf.OperatorRegistry(), kopf.OperatorSettings()
        settings.admission.server = self._serve_admission
        async with serve_probes(
            host=options.host, port=options.metrics_port, registry=metrics.registry, is_ready=self._is_ready
        ):
            await run_operator(self._api, registry, settings, draining=self._draining)

    def _is_ready(self) -> bool:
        return self._listening and not self._draining.is_set()

    def _informers(self) -> dict[str, Informer[Any]]:
        return self._replica.informers | {f"{phase}-webhooks": each for phase, each in self._paths.informers.items()}

    async def _serve_admission(self, _: kopf.WebhookFn) -> AsyncIterator[kopf.WebhookClientConfig]:
        """kopf's own review pipeline goes unused: it copies and diffs the whole pod, at 80 times the cost."""
        replica = self._replica
        await replica.wait_until_synced()
        for informer in self._of_admission:
            await informer.synced.wait()
        parts = Parts(replica.policies, replica.nodes, replica.resource_quotas, replica.writer, self._settler)
        handlers = Handlers(self._api, parts, self._certificate, self._paths)
        responder = Responder(handlers, self._tickets, self._vouchers, replica.policies.settings, replica.metrics)
        app = admission_app(responder, self._paths, self._tickets)
        async with serve_https(app, self._options, self._certificate, draining=self._draining):
            self._listening = True
            self._tasks.create_task(self._until_draining(self._paths.keep_secret()))
            log.info("serving admission", port=self._options.port, mode=replica.policies.settings.mode)
            # The chart owns the webhook configurations, so kopf has no use for the address.
            yield {}
            await asyncio.Event().wait()

    async def _until_draining(self, work: Coroutine[None, None, None]) -> None:
        running = self._tasks.create_task(work)
        await self._draining.wait()
        running.cancel()
