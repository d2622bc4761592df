"""The GPU claims, and which of them are charged. Each is charged once, however many pods use it.

Most claims are made from a template for one pod. That pod was charged for it when it was admitted, so the claim itself
is not, unless it outlives the pod. A claim that is made by itself is charged from its creation, or in a project that
waits, while it is in use. Pods and claims come by two watches, and either may be late. So each pod carries a record of
the claims that only their use charges, and those count even if the claim has not been seen.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from typing import NamedTuple

from gpufence.quota.consumers import Consumer, Shape, SharedClaim
from gpufence.quota.usage import NOTHING, Usage

_IsLoan = Callable[[Shape], bool]


def _has_lender(shape: Shape) -> bool:
    return bool(shape.lender)


class Claim(NamedTuple):
    """A ResourceClaim for GPUs."""

    uid: str
    namespace: str
    name: str
    charge: Usage
    user: str
    pod_uid: str
    """The pod that was charged for it, if any."""
    is_charged: bool
    """Whatever pods there are, but for that one."""
    kept_by: frozenset[str] = frozenset()
    """The UIDs of the pods that use it, if it would end with them."""


class ClaimIndex:
    """By namespace."""

    def __init__(self) -> None:
        self._claims: dict[tuple[str, str], Claim] = {}
        self._charged: defaultdict[str, dict[str, Claim]] = defaultdict(dict)
        self._sharers: defaultdict[str, dict[str, Consumer]] = defaultdict(dict)
        self._owners: dict[str, Shape] = {}
        self._terminating_pods: set[str] = set()
        self._stuck_pods: set[str] = set()
        self._were_stuck: dict[str, set[str]] = {}
        """By claim: its stuck pods that have ended since. Kubernetes takes a moment more to free it."""
        self._joined: dict[str, dict[str, Usage]] = {}
        """What joined_claims_of has worked out since the last change, by namespace."""

    def get(self, namespace: str, name: str) -> Claim | None:
        return self._claims.get((namespace, name))

    def observe(self, old: Claim | None, new: Claim | None) -> None:
        self._joined.clear()
        if old is not None:
            del self._claims[old.namespace, old.name]
            self._charged[old.namespace].pop(old.uid, None)
            if new is None or new.uid != old.uid or not new.is_charged:
                self._were_stuck.pop(old.uid, None)
            elif new.kept_by and old.uid in self._were_stuck:
                self._were_stuck[old.uid] &= new.kept_by
        if new is not None:
            self._claims[new.namespace, new.name] = new
            if new.is_charged:
                self._charged[new.namespace][new.uid] = new

    def observe_pod(self, old: Consumer | None, new: Consumer | None) -> None:
        self._joined.clear()
        if old is not None:
            self._owners.pop(old.uid, None)
            self._sharers.get(old.namespace, {}).pop(old.uid, None)
        self._observe_stranding(old, new)
        if new is not None and new.is_charged:
            if new.shape.owns_claims:
                self._owners[new.uid] = new.shape
            if new.shape.shared_claims:
                self._sharers[new.namespace][new.uid] = new

    def charged_in(self, namespace: str, is_loan: _IsLoan = _has_lender) -> dict[str, tuple[Usage, str]]:
        """Return each charge that comes on top of the pods' own, with its user, by the claim's UID."""
        charges: dict[str, tuple[Usage, str]] = {}
        if namespace not in self._charged and namespace not in self._sharers:
            return charges
        # A claim that only its use charges is the user's of its oldest pod.
        for pod in sorted(self._sharers.get(namespace, {}).values(), key=lambda pod: pod.created, reverse=True):
            for shared in pod.shape.shared_claims:
                if not self._owner_pays(shared.pod_uid, is_loan):
                    charges[shared.uid] = shared.charge, pod.shape.user
        for claim in self._charged.get(namespace, {}).values():
            if self.is_charged_by_itself(claim, is_loan):
                charges.setdefault(claim.uid, (claim.charge, claim.user))
        return charges

    def joined_claims_of(self, pod: Consumer) -> Usage:
        """The part of a pod's charge that other pods pay for at home while it is on a loan, or once it has ended."""
        if not pod.shape.owns_claims:
            return NOTHING
        if pod.namespace not in self._joined:
            by_pod = self._joined[pod.namespace] = {}
            for _, charge, pod_uid in self._kept_by_others(pod.namespace):
                by_pod[pod_uid] = by_pod.get(pod_uid, NOTHING).plus(charge)
        return self._joined[pod.namespace].get(pod.uid, NOTHING)

    def is_charged_by_itself(self, claim: Claim, is_loan: _IsLoan = _has_lender) -> bool:
        """For one whose `is_charged` is true."""
        return not self._owner_pays(claim.pod_uid, is_loan) and not self.is_stranded(claim)

    def is_paid_for(self, claim: SharedClaim, charged: Container[str]) -> bool:
        """`charged` is from charged_in."""
        return claim.uid in charged or self._owner_pays(claim.pod_uid, _has_lender)

    def is_stranded(self, claim: Claim) -> bool:
        """Kubernetes frees no claim of a pod that is stuck Terminating. A pod that joins it needs its quota afresh."""
        return self._is_left_to(self._stuck_pods, claim)

    def stays_charged(self, claim: Claim) -> bool:
        """Whether it is charged, and not about to be stranded."""
        return claim.is_charged and not self._is_left_to(self._terminating_pods, claim)

    def _kept_by_others(self, namespace: str) -> Iterable[SharedClaim]:
        """The claims that a pod uses which they were not made for, and which is not on its way out."""
        staying = (pod for pod in self._sharers.get(namespace, {}).values() if pod.uid not in self._terminating_pods)
        kept = {each.uid: each for pod in staying for each in pod.shape.shared_claims}
        for claim in self._charged.get(namespace, {}).values():
            if self.stays_charged(claim._replace(kept_by=claim.kept_by - {claim.pod_uid})):
                kept.setdefault(claim.uid, SharedClaim(claim.uid, claim.charge, claim.pod_uid))
        return kept.values()

    def _owner_pays(self, pod_uid: str, is_loan: _IsLoan) -> bool:
        """A loan can end before the other pods in its claim do, so those pay for it themselves."""
        return pod_uid in self._owners and not is_loan(self._owners[pod_uid])

    def _is_left_to(self, pods: set[str], claim: Claim) -> bool:
        were_stuck = self._were_stuck.get(claim.uid, set())
        return bool(claim.kept_by or were_stuck) and claim.kept_by - were_stuck <= pods

    def _observe_stranding(self, old: Consumer | None, new: Consumer | None) -> None:
        if old is not None:
            self._terminating_pods.discard(old.uid)
        if new is not None and (new.is_stuck or (new.is_charged and new.grace_end is not None)):
            self._terminating_pods.add(new.uid)
        if old is not None and old.is_stuck:
            self._stuck_pods.remove(old.uid)
            if new is None or new.uid != old.uid or not (new.is_stuck or new.is_charged):
                for claim in self._charged.get(old.namespace, {}).values():
                    if old.uid in claim.kept_by:
                        self._were_stuck.setdefault(claim.uid, set()).add(old.uid)
        if new is not None and new.is_stuck:
            self._stuck_pods.add(new.uid)
