"""One replica's caches, ledger writer and controllers, wired together. A new controller is started in `_lead`."""

import asyncio
from functools import partial
from typing import Any

from gpufence.api import names
from gpufence.kube.client import Api
from gpufence.kube.eviction import Evictor
from gpufence.kube.informer import Informer
from gpufence.kube.lease import Election, Epoch
from gpufence.settings import Settings
from gpufence_webhook.cache.nodes import NodeCache
from gpufence_webhook.cache.policies import PolicyCache
from gpufence_webhook.cache.resource_quotas import ResourceQuotaCache
from gpufence_webhook.controllers.accountant import Accountant
from gpufence_webhook.controllers.claim_templates import ClaimTemplates
from gpufence_webhook.controllers.config_status import ConfigStatuses
from gpufence_webhook.controllers.explainer import Explainer
from gpufence_webhook.controllers.gang_starts import GangStarts
from gpufence_webhook.controllers.node_health import NodeHealth
from gpufence_webhook.controllers.preempter import Preempter
from gpufence_webhook.controllers.releaser import Releaser
from gpufence_webhook.controllers.stranded_pods import StrandedPods
from gpufence_webhook.controllers.watchdog import Watchdog
from gpufence_webhook.ledger.writer import LedgerWriter
from gpufence_webhook.metrics import Metrics


class Replica:
    """All of the webhook that needs only the API server. Admission is served on top of it."""

    def __init__(self, api: Api, settings: Settings, tasks: asyncio.TaskGroup, *, identity: str) -> None:
        self._api = api
        self._settings = settings
        self._accountant: Accountant | None = None
        self.metrics = Metrics()
        self.policies = PolicyCache(api, settings)
        self.nodes = NodeCache(api, settings)
        self.resource_quotas = ResourceQuotaCache(api)
        self._shared_informers: dict[str, Informer[Any]] = {
            **self.policies.informers,
            "nodes": self.nodes.informer,
            "resourcequotas": self.resource_quotas.informer,
        }
        self.election = Election(api, namespace=settings.namespace, name=names.LEASE_NAME, identity=identity)
        self.writer = LedgerWriter(api, self.policies, self.election, self.metrics, tasks)

    @property
    def informers(self) -> dict[str, Informer[Any]]:
        if self._accountant is None:
            return self._shared_informers
        return self._shared_informers | {
            "pods": self._accountant.pods.informer,
            "resourceclaims": self._accountant.pods.claims,
        }

    async def run_caches(self) -> None:
        with self.policies.subscription(self.writer.project_changed):
            async with asyncio.TaskGroup() as group:
                for informer in self._shared_informers.values():
                    group.create_task(informer.run())
                group.create_task(self.policies.extra_quota.run())

    async def stand_for_election(self) -> None:
        """Run the controllers whenever this replica holds the Lease. Cancelling this hands the Lease over."""
        await self.election.run(self._lead)

    async def wait_until_synced(self) -> None:
        for informer in self._shared_informers.values():
            await informer.synced.wait()
        await self.election.settled.wait()

    async def _lead(self, epoch: Epoch) -> None:
        api, policies, nodes = self._api, self.policies, self.nodes
        leads = partial(self.election.leads, epoch)
        evictor = Evictor(api, per_minute=self._settings.evictions_per_minute, leads=leads)
        accountant = self._accountant = Accountant(api, policies, nodes, self.writer, self.election, epoch)
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(accountant.run())
                # Admission waits for the count, so nothing else competes with it.
                await accountant.counting.wait()
                group.create_task(Releaser(api, policies, accountant, self.metrics, leads=leads).run())
                group.create_task(Preempter(api, policies, accountant, self.metrics, leads=leads).run())
                group.create_task(Explainer(api, policies, accountant.pods).run())
                group.create_task(GangStarts(api, policies, accountant.pods, self.metrics, leads=leads).run())
                group.create_task(ClaimTemplates(api, policies.dra, accountant.pods.informer).run())
                group.create_task(ConfigStatuses(api, policies).run())
                group.create_task(NodeHealth(api, nodes, self._settings).run())
                group.create_task(Watchdog(api, policies, nodes, evictor, self.metrics).run())
                group.create_task(StrandedPods(api, policies, nodes, accountant.pods.informer).run())
        finally:
            self._accountant = None
