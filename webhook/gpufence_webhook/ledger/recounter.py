"""Counting a project afresh from the caches, for one term of the Lease."""

import time

from gpufence.kube.clock import ServerClock
from gpufence.kube.lease import Election, Epoch
from gpufence.kube.work_queue import WorkQueue
from gpufence.quota.expiry import Expiry
from gpufence.quota.ledger import Ledger, Stamp
from gpufence.quota.pace import Pace
from gpufence.quota.recount import BehindError, View, recount
from gpufence_webhook.cache.pods import PodCache
from gpufence_webhook.cache.policies import PolicyCache, StoredProject


class Recounter:
    """The Lease holder's view of the pods. The accountant keeps it current, and the writer reads it."""

    def __init__(
        self, clock: ServerClock, policies: PolicyCache, pods: PodCache, election: Election, epoch: Epoch, pace: Pace
    ) -> None:
        self._clock = clock
        self._policies = policies
        self._pods = pods
        self._election = election
        self._epoch = epoch
        self._resettable: set[Stamp] | None = None
        self.expiry = Expiry(pace)
        self.counted_at: dict[str, float] = {}
        """When each project was last counted."""
        self.seconds_to_count: dict[str, float] = {}
        """Of processor time, so that a busy node does not make a short line look long."""
        self.needs_relist = True
        self.relists: WorkQueue[None] = WorkQueue()
        """Gets its one key when a ledger turns out to know more than this view."""

    def note_relisted(self, stamps: set[Stamp]) -> None:
        """`stamps` must have been read before the list began."""
        self._resettable, self.needs_relist = stamps, False

    def recount(self, stored: StoredProject) -> Ledger | None:
        """Return None when this replica is in no position to say."""
        if self._resettable is None or not self._election.leads(self._epoch):
            return None
        name, began = stored.project.name, time.thread_time()
        view = View(
            consumers=self._pods.consumers,
            stamp=Stamp(*self._epoch, self._pods.informer.version, self._pods.claims.version),
            resettable=self._resettable,
            expired=self.expiry.expired,
            missing=self.expiry.missing,
            settings=self._policies.settings,
            now=self._clock.now(),
        )
        owned = self._policies.assignments.namespaces_of(name) - self._policies.namespaces_in_later_ledgers()
        try:
            others = self._policies.ledgers(besides=name)
            ledger = recount(stored.ledger, view, project=stored.project, owned=owned, others=others)
        except BehindError:
            self.needs_relist = True
            self.relists.add(None)
            return None
        self.counted_at[name] = time.monotonic()
        self.seconds_to_count[name] = time.thread_time() - began
        return ledger
