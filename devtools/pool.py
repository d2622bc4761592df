"""Projects and their pods with no cluster: the pure functions, whose every decision takes effect at once.

Each project has one namespace, of its own name.
"""

import itertools
from collections.abc import Container, Mapping

from gpufence.kube.objects import Json
from gpufence.quota.allotment import Member, preempt
from gpufence.quota.charges import ChargeBasis
from gpufence.quota.claim_index import Claim
from gpufence.quota.codec import decode_ledger, encode_ledger
from gpufence.quota.consumer_index import ConsumerIndex
from gpufence.quota.consumers import Consumer, Gang, Membership, Shape, State
from gpufence.quota.dimensions import GPUS, PODS
from gpufence.quota.ledger import Ledger, Reservation, Stamp
from gpufence.quota.policy import Project
from gpufence.quota.preemption import Preemptions
from gpufence.quota.recount import Neighbours, View, recount
from gpufence.quota.usage import Usage
from gpufence.settings import Settings

_SETTINGS = Settings()


class Pool:
    def __init__(self, specs: Mapping[str, Json]) -> None:
        self.now = 1.0
        self.pods: dict[str, Consumer] = {}
        self.projects: dict[str, Project] = {}
        self.ledgers: dict[str, Ledger] = {}
        self._index = ConsumerIndex()
        self._versions = itertools.count(1)
        for name, spec in specs.items():
            self.save_project(name, spec)
        self.serve()

    def save_project(self, name: str, spec: Json) -> None:
        self.projects[name] = Project.from_object({"metadata": {"name": name}, "spec": spec}, now=self.now)

    def delete_project(self, name: str) -> None:
        del self.projects[name], self.ledgers[name]

    def add(
        self,
        name: str,
        project: str,
        gpus: int = 1,
        *,
        user: str = "alice",
        priority: int = 0,
        preemptible: bool = False,
        gang: Gang | None = None,
    ) -> None:
        basis = ChargeBasis(Usage({GPUS: gpus, PODS: 1}), 0, 0, 0, mutated=True)
        shape = Shape(basis, user, priority, has_controller=True, is_preemptible=preemptible)
        membership = Membership(gang, has_succeeded=False) if gang else None
        created = self.now + next(self._versions) / 1e9
        self.put(name, Consumer(name, project, name, shape, State.WAITING, "", None, created, membership))

    def put(self, name: str, pod: Consumer | None) -> None:
        self._index.observe(self.pods.pop(name, None), pod, now=self.now, version=next(self._versions))
        if pod is not None:
            self.pods[name] = pod

    def put_claim(self, claim: Claim) -> None:
        self._index.observe_claim(self._index.claims.get(claim.namespace, claim.name), claim, now=self.now)

    def serve(self) -> list[str]:
        """Return the pods that are released, once nothing more can be."""
        self._index.forget_old(now=self.now)
        waiting = [name for name, pod in self.pods.items() if pod.is_waiting]
        while sum(self._write(name) for name in self.projects):
            pass
        return [name for name in waiting if self.pods[name].is_charged]

    def preempt(self, project: str, *, protected: Container[str] = ()) -> Preemptions:
        """The victims are then on their way out, until `put` ends them."""
        member = Member(self.projects[project], self.ledgers[project])
        chosen = preempt(member, self._view().moment(self.projects), protected=protected)
        for pod in (pod for each in chosen.wanted for victim in each.victims for pod in victim.pods):
            self.put(pod.name, pod._replace(preempted_at=self.now, grace_end=self.now))
        return chosen

    def _view(self) -> View:
        stamp = Stamp("lease", 1, next(self._versions))
        return View(
            consumers=self._index, stamp=stamp, resettable=(), expired=(), missing=(), settings=_SETTINGS, now=self.now
        )

    def _write(self, name: str) -> bool:
        project, before = self.projects[name], self.ledgers.get(name)
        others = [Member(self.projects[other], ledger) for other, ledger in self.ledgers.items() if other != name]
        waiting_in = self._index.preemptible.waiting_in
        borrowers = [each for each in others if each.project.pool == project.pool and each.project.name in waiting_in]
        loans = [(lender.name, loan) for lender, ledger in others for loan in ledger.loans]
        offered = frozenset(uid for each in others for uid in each.ledger.offered)
        neighbours = Neighbours(self.projects, borrowers, loans, offered)
        ledger = recount(
            before, self._view(), project=project, owned=frozenset({name}), others=(), neighbours=neighbours
        )
        if ledger is before:
            return False
        self.ledgers[name] = decode_ledger(encode_ledger(ledger)) or ledger
        for grant in ledger.reservations:
            self._release(grant, lender="")
        for loan in ledger.firm_loans:
            self._release(loan, lender=name)
        return True

    def _release(self, grant: Reservation, *, lender: str) -> None:
        pod = self.pods[grant.name]
        released_at = pod.released_at or self.now + next(self._versions) / 1e9
        shape = pod.shape._replace(lender=lender)
        self.put(pod.name, pod._replace(shape=shape, state=State.ADMITTED, node="node", released_at=released_at))
