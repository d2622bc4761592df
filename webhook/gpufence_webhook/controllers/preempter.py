"""Evicting the pods that gpufence.quota.preemption chooses.

A waiting pod's victims go together or not at all, in four steps. The budgets and a dry run are asked first. Each pod
gets an Event. Each is marked, which keeps its room for the pod that waits, and lets any leader finish. Only then are
they evicted. A mark that is refused is kept in memory, so that no borrower can keep a loan by refusing it. An eviction
that is refused is never forced: the pod is left out of the choice for a while.
"""

import asyncio
import math
import time
from collections.abc import Callable, Collection, Sequence
from datetime import UTC, datetime
from functools import reduce

import structlog
from cachetools import TTLCache

from gpufence.api import names
from gpufence.kube.budgets import is_gone, protected_among, why_refused
from gpufence.kube.client import Api
from gpufence.kube.conditions import lease_timestamp
from gpufence.kube.controller import Controller
from gpufence.kube.errors import ApiError
from gpufence.kube.events import post_event
from gpufence.kube.eviction import evict
from gpufence.kube.gates import is_refused, patch_pod
from gpufence.quota.consumers import Consumer
from gpufence.quota.preemption import FINDING, Preemption, Reason, is_whole_gang, unfinished
from gpufence.quota.units import Unit
from gpufence.quota.usage import NOTHING, Usage
from gpufence_webhook.cache.policies import PolicyCache, StoredProject
from gpufence_webhook.controllers.accountant import Accountant
from gpufence_webhook.controllers.protected_pods import FIRST_SECONDS, protected_pods
from gpufence_webhook.metrics import Metrics

_PAUSE_SECONDS = 0.1
# As long as the API server keeps one by default.
_EVENT_SECONDS = 3600
# The API server's clock, which minRuntime is on, can be set forward.
_MAX_WAIT_SECONDS = 30

log = structlog.get_logger()


class Preempter:
    """Two controllers: one whose keys are the names of projects, and one that finishes what was begun."""

    def __init__(
        self, api: Api, policies: PolicyCache, accountant: Accountant, metrics: Metrics, *, leads: Callable[[], bool]
    ) -> None:
        self._api = api
        self._policies = policies
        self._accountant = accountant
        self._pods = accountant.pods
        self._metrics = metrics
        self._leads = leads
        self._controller = Controller("preemption", self._reconcile, workers=4, pause_seconds=_PAUSE_SECONDS)
        self._finisher = Controller("unfinished preemptions", self._finish, max_backoff_seconds=FIRST_SECONDS)
        self._protected = protected_pods()
        self._kept_its_mark = protected_pods()
        self._told: TTLCache[tuple[str, str], bool] = TTLCache(math.inf, _EVENT_SECONDS, timer=time.monotonic)
        self._in_hand: set[str] = set()
        self._past_sparing: set[str] = set()
        """The UIDs of victims whose gang has lost a member, which the watch may not show yet, or any more."""
        self._held_up: set[str] = set()
        """The UIDs of marked pods whose eviction was refused. No choice may count on their room between two tries."""
        self._findings: dict[str, list[tuple[str, ...]]] = {}

    async def run(self) -> None:
        for project in self._policies.projects:
            self._project_changed(project, policy_changed=False)
        self._finisher.queue.add(None)
        try:
            with (
                self._policies.subscription(self._project_changed),
                self._pods.informer.subscription(self._pod_changed),
            ):
                async with asyncio.TaskGroup() as group:
                    group.create_task(self._finisher.run())
                    await self._controller.run()
        finally:
            self._metrics.set_findings("preemption", ())

    def _project_changed(self, project: str, *, policy_changed: bool) -> None:
        if project in self._findings or self._may_preempt(self._policies.projects.get(project)):
            self._controller.queue.add(project)

    def _pod_changed(self, old: Consumer | None, new: Consumer | None) -> None:
        # One waiting pod can take another's place with no change to the ledger.
        if new and new.is_waiting and (project := self._policies.assignments.owner_of(new.namespace)):
            self._project_changed(project, policy_changed=False)

    def _may_preempt(self, stored: StoredProject | None) -> bool:
        if stored is None or (ledger := stored.ledger) is None:
            return False
        if ledger.lent != NOTHING:
            return bool(ledger.line.pods) or not stored.project.waits
        own = self._pods.consumers.preemptible.admitted_in(ledger.namespaces) if ledger.line.pods else ()
        return any(pod.shape.is_preemptible for pod in own)

    async def _reconcile(self, project: str) -> float | None:
        stored = self._policies.projects.get(project)
        if stored is None or not self._may_preempt(stored):
            await self._report(project, ())
            return None
        protected = self._held_up.union(self._protected)
        if (chosen := self._accountant.recounter.preemptions(stored, protected=protected)) is None:
            return 1
        if chosen.wanted:
            await self._preempt(chosen.wanted, project)
            return 0
        await self._report(project, chosen.blocked)
        again = FIRST_SECONDS if chosen.blocked else math.inf
        again = min(again, max(0, chosen.again_at - self._api.clock.now()))
        return None if again == math.inf else min(again, _MAX_WAIT_SECONDS)

    async def _preempt(self, wanted: Sequence[Preemption], project: str) -> None:
        """Stops at the first refusal, which changes the choice for all that follow."""
        for preemption in wanted:
            reasons = {pod: victim.reason for victim in preemption.victims for pod in victim.pods}
            if protected := await protected_among(self._api, [pod.reference for pod in reasons]):
                larger = self._larger_than(reasons)
                self._protected.update({uid: why for uid, why in protected.items() if uid not in larger})
                return
            if not self._leads() or not self._still_waits(preemption.preemptor):
                return
            self._in_hand.update(pod.uid for pod in reasons)
            try:
                if not await self._mark_and_evict(reasons, preemption, project):
                    return
            finally:
                self._in_hand.difference_update(pod.uid for pod in reasons)
                self._finisher.queue.add(None, after=1)

    def _larger_than(self, chosen: Collection[Consumer]) -> set[str]:
        """Return the UIDs of pods that are worth another try, since a budget may allow the fewer evictions."""
        largest = reduce(Usage.largest, (pod.shape.basis.stated for pod in chosen))
        neighbours = self._pods.consumers.preemptible.admitted_in({pod.namespace for pod in chosen})
        return {pod.uid for pod in neighbours if pod.shape.basis.stated.beyond(largest) != NOTHING}

    def _still_waits(self, pod: Consumer | None) -> bool:
        latest = self._pods.consumers.get(pod.namespace, pod.name) if pod else None
        return pod is None or (latest is not None and latest.uid == pod.uid and latest.is_waiting)

    async def _mark_and_evict(self, reasons: dict[Consumer, Reason], preemption: Preemption, project: str) -> bool:
        now = self._api.clock.now()
        for pod, reason in reasons.items():
            message = _why_preempted(reason, project, preemption.preemptor)
            await self._tell(pod, reason="GPUPreempted", message=message)
        is_stored = {pod: await self._mark(pod, now) for pod in reasons}
        evicted, spared = set[Consumer](), list[Consumer]()
        # Another leader can finish only while a pod is left whose mark is stored.
        for pod in sorted(reasons, key=is_stored.__getitem__):
            if pod in spared:
                continue
            fellows = next(victim.pods for victim in preemption.victims if pod in victim.pods)
            if await self._evict(pod, along_with=fellows):
                evicted.add(pod)
                self._metrics.preemptions.labels(project, reasons[pod].value).inc()
            elif pod.uid in self._protected and not spared:
                # The rest would be for nothing, so only a gang that has lost a member is finished.
                spared = [
                    each for victim in preemption.victims if evicted.isdisjoint(victim.pods) for each in victim.pods
                ]
                await self._spare(spared)
        return len(evicted) == len(reasons)

    async def _finish(self, _: None) -> float | None:
        for uids in (self._past_sparing, self._held_up):
            uids.intersection_update(self._pods.consumers.preemptible.preempted)
        await self._remove_stale_marks()
        units = unfinished(self._pods.consumers)
        for unit in units:
            if any(pod.uid in self._in_hand for pod in unit.pods):
                continue
            if await self._is_better_spared(unit):
                await self._spare(unit.pods)
                continue
            for pod in unit.pods:
                if pod.uid not in self._protected:
                    await self._evict(pod, along_with=unit.pods)
        return FIRST_SECONDS if units or self._pods.spared_but_marked() else None

    async def _remove_stale_marks(self) -> None:
        """The next leader would evict these pods."""
        for pod in self._pods.spared_but_marked():
            # It may have been chosen again meanwhile.
            is_due = pod.uid not in self._kept_its_mark and pod in self._pods.spared_but_marked()
            if is_due and pod.uid not in self._in_hand and not await self._mark(pod, None):
                self._kept_its_mark[pod.uid] = "refused"

    async def _is_better_spared(self, unit: Unit) -> bool:
        """A whole gang that cannot be evicted whole. Whoever marked it may have meant to spare it, and failed."""
        if not is_whole_gang(unit, self._pods.consumers) or any(pod.uid in self._past_sparing for pod in unit.pods):
            return False
        self._protected.update(await protected_among(self._api, [pod.reference for pod in unit.pods]))
        return any(pod.uid in self._protected for pod in unit.pods)

    async def _mark(self, pod: Consumer, at: float | None) -> bool:
        """Return whether it is stored. Without its mark, a victim's room would go to a hold or to its replacement."""
        is_stored, stamp = True, None if at is None else lease_timestamp(datetime.fromtimestamp(at, UTC))
        try:
            await patch_pod(self._api, pod.reference, {"annotations": {names.PREEMPTED_AT_ANNOTATION: stamp}})
        except ApiError as error:
            # A mark is worth another try, since another leader may need it. Sparing a pod cannot wait.
            if stamp and not is_refused(error):
                raise
            log.warning("cannot mark a pod", namespace=pod.namespace, name=pod.name, status=error.status)
            is_stored = False
        self._pods.note_preempted(pod, at=at)
        return is_stored

    async def _spare(self, pods: Collection[Consumer]) -> None:
        for pod in pods:
            await self._mark(pod, None)

    async def _evict(self, pod: Consumer, *, along_with: Collection[Consumer]) -> bool:
        if not self._leads():
            return False
        try:
            await evict(self._api, pod.reference)
        except ApiError as error:
            if is_gone(error):
                return True
            if not error.status:
                raise
            self._protected[pod.uid] = why_refused(pod.reference, error)
            self._held_up.add(pod.uid)
            # The rest of a gang may have gone, and so it is tried again. A pod by itself is spared.
            if pod.membership is None:
                await self._mark(pod, None)
            return False
        self._held_up.discard(pod.uid)
        self._past_sparing.update(each.uid for each in along_with)
        log.info("preempted", namespace=pod.namespace, name=pod.name)
        return True

    async def _tell(self, pod: Consumer, *, reason: str, message: str) -> None:
        if (pod.uid, reason) in self._told:
            return
        try:
            await post_event(self._api, pod.reference, reason=reason, message=message, identity=reason)
        except ApiError as error:
            # A namespace that takes no Events, by its ResourceQuota or as it is deleted, must not keep a loan by that.
            if error.status != 403:
                raise
        self._told[pod.uid, reason] = True

    async def _report(self, project: str, blocked: Sequence[Preemption]) -> None:
        if not blocked and project not in self._findings:
            return
        waiting = [each.preemptor for each in blocked if each.preemptor]
        self._findings[project] = [(project, pod.namespace, pod.name, "", FINDING) for pod in waiting]
        messages = self._accountant.recounter.blocked
        if blocked:
            messages[project] = self._why_blocked(blocked[0])
        else:
            del self._findings[project]
            messages.pop(project, None)
        self._metrics.set_findings("preemption", (row for rows in self._findings.values() for row in rows))
        self._accountant.schedule(project, urgent=False)
        for each in blocked:
            if each.preemptor:
                await self._tell(each.preemptor, reason=f"GPU{FINDING}", message=self._why_blocked(each))

    def _why_blocked(self, blocked: Preemption) -> str:
        causes = (self._protected.get(pod.uid) for victim in blocked.victims for pod in victim.pods)
        return f"Preemptible pods keep quota that is needed: {next(filter(None, causes), 'an eviction is refused')}."


def _why_preempted(reason: Reason, project: str, preemptor: Consumer | None) -> str:
    if reason is Reason.PRIORITY and preemptor:
        cause = f"pod {preemptor.namespace}/{preemptor.name} of a higher priority needs its GPU quota"
    elif reason is Reason.RECALLED:
        cause = f'project "{project}", whose GPU quota it has borrowed, no longer lends any'
    else:
        cause = f'project "{project}" needs the GPU quota that it has lent'
    return f"This pod is preemptible, and is evicted: {cause}."
