"""Removing our gate: from the pods that have a stored grant, and from those that no quota concerns any more.
A grant for a pod that runs on a loan moves it home.

This decides nothing about the line. A grant is in the ledger before it gets here, and is never revoked, so it is safe
for a deposed leader to finish one that its successor is finishing too. A loan can lapse (see refused_patches.py), and
is therefore left to the leader.
"""

import asyncio
from collections.abc import Callable
from datetime import UTC, datetime
from typing import NamedTuple

from gpufence.api import names
from gpufence.kube.client import Api
from gpufence.kube.conditions import lease_timestamp
from gpufence.kube.controller import Controller
from gpufence.kube.errors import ApiError
from gpufence.kube.events import post_event
from gpufence.kube.gates import is_refused, patch_pod, remove_gate, remove_gate_with
from gpufence.kube.pods import PodReference
from gpufence.quota.consumers import Consumer
from gpufence.quota.models import GpuModel
from gpufence_webhook.cache.policies import PolicyCache
from gpufence_webhook.controllers.abandonment import Abandonment
from gpufence_webhook.controllers.accountant import Accountant
from gpufence_webhook.metrics import Metrics

_WORKERS = 16
_HANDOVER_SECONDS = 1
_CONFLICT = "the object has been modified"


class _Grant(NamedTuple):
    project: str
    """The pod's own."""
    lender: str
    model: GpuModel | None


def _labels_for(grant: _Grant) -> dict[str, str | None]:
    return {names.LENDER_LABEL: grant.lender or None} | ({names.MODEL_LABEL: grant.model.name} if grant.model else {})


class Releaser:
    """A controller whose keys are pods."""

    def __init__(
        self, api: Api, policies: PolicyCache, accountant: Accountant, metrics: Metrics, *, leads: Callable[[], bool]
    ) -> None:
        self._api = api
        self._policies = policies
        self._accountant = accountant
        self._pods = accountant.pods
        self._refused = accountant.recounter.refused
        self._metrics = metrics
        self._leads = leads
        self._releases = Controller("release", self._release, workers=_WORKERS, max_backoff_seconds=10)
        self._abandonment = Abandonment(api, policies, self._pods, release=self._releases.queue.add)
        self._released: set[str] = set()
        """The UIDs of pods whose gate is gone, until the watch says so too."""

    async def run(self) -> None:
        for project in self._policies.projects:
            self._project_changed(project, policy_changed=False)
        with self._policies.subscription(self._project_changed), self._pods.informer.subscription(self._pod_changed):
            async with asyncio.TaskGroup() as group:
                group.create_task(self._abandonment.run())
                await self._releases.run()

    def _project_changed(self, project: str, *, policy_changed: bool) -> None:
        stored = self._policies.projects.get(project)
        consumers = self._pods.consumers
        for grant in (*stored.ledger.reservations, *stored.ledger.firm_loans) if stored and stored.ledger else ():
            if (
                pod := consumers.waiting_for(grant) or consumers.borrowing_for(grant)
            ) and pod.uid not in self._released:
                self._releases.queue.add(pod.reference)

    def _pod_changed(self, old: Consumer | None, new: Consumer | None) -> None:
        if old and not (new and new.uid == old.uid and new.is_waiting):
            self._released.discard(old.uid)
        if old and not (new and (new.uid, new.state, new.shape.lender) == (old.uid, old.state, old.shape.lender)):
            self._refused.forget(old.uid)
        if new and (new.is_waiting or new.shape.lender) and self._grant_for(new):
            self._releases.queue.add(new.reference)

    async def _release(self, reference: PodReference) -> float | None:
        pod = self._pods.consumers.get(reference.namespace, reference.name)
        if pod is None or pod.uid != reference.uid or pod.uid in self._released:
            return None
        grant = self._grant_for(pod)
        if grant and grant.lender and self._refused.is_lapsing(pod.uid):
            # This may be a new loan already, of which nothing will tell again.
            return _HANDOVER_SECONDS
        if grant and grant.lender and not self._accountant.recounter.may_rely_on(grant.lender):
            return _HANDOVER_SECONDS
        try:
            await self._carry_out(pod, grant)
        except ApiError as error:
            if is_refused(error):
                self._note_refusal(pod, grant)
            else:
                self._refused.forget(pod.uid)
            raise
        return None

    def _note_refusal(self, pod: Consumer, grant: _Grant | None) -> None:
        self._refused.note_refusal(pod.uid)
        if pod.uid in self._refused.stuck and pod.is_waiting and grant and self._needs_its_quota(grant.lender):
            self._refused.let_lapse(pod.uid, lender=grant.lender)
            self._accountant.schedule(grant.lender, urgent=True)

    def _needs_its_quota(self, lender: str) -> bool:
        """Or may. If not, the loan is simply made again."""
        stored = self._policies.projects.get(lender)
        return bool(stored and stored.ledger and (stored.ledger.line.pods or not stored.project.waits))

    async def _carry_out(self, pod: Consumer, grant: _Grant | None) -> None:
        if pod.is_waiting:
            if grant or (self._abandonment.is_confirmed(pod.namespace) and self._leads()):
                await self._let_go(pod, grant)
        elif grant and not grant.lender and pod.is_charged and pod.shape.lender:
            await patch_pod(self._api, pod.reference, {"labels": _labels_for(grant)})

    async def _let_go(self, pod: Consumer, grant: _Grant | None) -> None:
        now = self._api.clock.now()
        try:
            was_there = await self._remove_gate(pod, grant, now=now)
        except ApiError as error:
            # A conflict is no refusal, when the patch named the pod's version.
            if is_refused(error) or (error.status == 409 and _CONFLICT not in str(error)):
                message = f"This pod has its GPU quota, but the removal of its gate was refused: {str(error)[:500]}"
                await post_event(self._api, pod.reference, reason="GPUNotReleased", message=message, identity="release")
            raise
        if was_there and grant:
            self._metrics.wait_seconds.labels(grant.project).observe(max(0, now - pod.created))
            if grant.lender:
                self._metrics.loans.labels(grant.project, grant.lender).inc()
        latest = self._pods.consumers.get(pod.namespace, pod.name)
        if was_there and latest and latest.uid == pod.uid and latest.is_waiting:
            self._released.add(pod.uid)

    async def _remove_gate(self, pod: Consumer, grant: _Grant | None, *, now: float) -> bool:
        if pod.membership or pod.shape.is_preemptible:
            stamp = {names.RELEASED_AT_ANNOTATION: lease_timestamp(datetime.fromtimestamp(now, UTC))}
            try:
                return await self._patch_gate(pod, grant, stamp)
            except ApiError as error:
                # Its author may have left no room for the stamp.
                if error.status != 422 or "metadata.annotations" not in str(error):
                    raise
            self._pods.note_released(pod, at=now)
        return await self._patch_gate(pod, grant, None)

    async def _patch_gate(self, pod: Consumer, grant: _Grant | None, stamp: dict[str, str] | None) -> bool:
        if grant is None or not (grant.lender or grant.model):
            return await remove_gate(self._api, pod.reference, names.QUOTA_GATE, annotations=stamp)
        # Were it released by another grant meanwhile, this one would have retired, and the label would overdraw it.
        metadata = {"annotations": stamp or {}, "labels": _labels_for(grant)}
        selector = dict(grant.model.selector) if grant.model else {}
        return await remove_gate_with(self._api, pod.reference, names.QUOTA_GATE, metadata=metadata, selector=selector)

    def _grant_for(self, pod: Consumer) -> _Grant | None:
        """Its own project's, or else a loan."""
        owner = self._policies.assignments.owner_of(pod.namespace) or ""
        home = self._policies.projects.get(owner)
        for grant in home.ledger.reservations if home and home.ledger else ():
            if grant.uid == pod.uid:
                return _Grant(owner, "", grant.pin)
        for name, stored in self._policies.projects.items() if pod.shape.is_preemptible else ():
            for loan in stored.ledger.firm_loans if stored.ledger else ():
                if loan.uid == pod.uid:
                    return _Grant(owner, name, loan.pin)
        orphaned = self._policies.orphaned_loans() if pod.is_waiting else ()
        return next((_Grant(owner, name, loan.pin) for name, loan in orphaned if loan.uid == pod.uid), None)
