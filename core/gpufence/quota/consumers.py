"""What holds quota, or waits for it: a small record of each. gpufence.quota.claim_index has the claims."""

import hashlib
from collections.abc import Mapping, Set
from enum import Enum
from functools import lru_cache
from typing import NamedTuple

from gpufence.kube.pods import PodReference, is_stuck
from gpufence.quota.charges import ChargeBasis, NodeShare
from gpufence.quota.models import NO_LABELS, Labels, NodeNeeds
from gpufence.quota.usage import Usage

_MAX_NAME_LENGTH = 200


class State(Enum):
    """Where a consumer is in its life. Only an admitted one is charged."""

    WAITING = "Waiting"
    """Our gate holds it. A reservation for it is a grant, which stands until it is seen in another state."""
    ADMITTED = "Admitted"
    ENDED = "Ended"


class SharedClaim(NamedTuple):
    """A claim that a pod names, and that is charged only while it is in use."""

    uid: str
    charge: Usage
    pod_uid: str
    """The pod that it was made for, if any."""


class Shape(NamedTuple):
    """What a consumer is charged, and to whom. Most have the same as many others."""

    basis: ChargeBasis
    user: str
    priority: int = 0
    is_endless: bool = False
    """It restarts for ever, so waiting for it to end is no use."""
    has_controller: bool = False
    owns_claims: bool = False
    """Its charge includes claims that are made for it."""
    shared_claims: tuple[SharedClaim, ...] = ()
    templates: tuple[str, ...] = ()
    """The claim templates of gpufence's own that it needs."""
    is_preemptible: bool = False
    lender: str = ""
    """The project whose quota it runs on, if that is not its own."""
    wanted_model: str = ""
    needs: NodeNeeds | None = None
    """These two only while it waits."""


class Gang(NamedTuple):
    """Pods of one namespace that start together, or not at all."""

    name: str
    size: int


class Membership(NamedTuple):
    """One pod's part in a gang."""

    gang: Gang
    has_succeeded: bool


class Consumer(NamedTuple):
    """One pod that holds quota, or has held or wants it."""

    uid: str
    namespace: str
    name: str
    shape: Shape
    state: State
    node: str
    grace_end: float | None
    """Set once it is being deleted."""
    created: float = 0
    membership: Membership | None = None
    behind_other_gate: bool = False
    message: str = ""
    """What it says of why it waits."""
    released_at: float | None = None
    """Only of a gang's member, or a preemptible pod."""
    preempted_at: float | None = None
    node_selector: Labels = NO_LABELS
    """Only once it has been released."""
    is_stuck: bool = False
    """It counts as ended, though no kubelet has said so."""

    @property
    def reference(self) -> PodReference:
        return PodReference(self.namespace, self.name, self.uid)

    @property
    def is_waiting(self) -> bool:
        return self.state is State.WAITING

    @property
    def is_charged(self) -> bool:
        return self.state is State.ADMITTED

    @property
    def is_leaving(self) -> bool:
        return self.grace_end is not None or self.preempted_at is not None

    @property
    def charged_since(self) -> float:
        return self.released_at or self.created

    def as_of(
        self,
        now: float,
        *,
        node: NodeShare | None,
        node_ready: bool,
        node_labels: Mapping[str, str] = {},
        model_keys: Set[str] = frozenset(),
    ) -> "Consumer":
        """Return it as it is counted, given the time and its node. `model_keys` are the labels that models go by."""
        basis = self.shape.basis.on_node(node)
        if model_keys:
            labels = {**node_labels, **dict(self.node_selector)}
            basis = basis._replace(node_labels=frozenset((key, labels[key]) for key in model_keys if key in labels))
        shape = interned(self.shape._replace(basis=basis))
        if self.state is not State.ENDED and is_stuck(self.grace_end, node_ready=node_ready, now=now):
            return self._replace(shape=shape, state=State.ENDED, is_stuck=True)
        return self if shape == self.shape else self._replace(shape=shape)


@lru_cache(maxsize=4096)
def interned(shape: Shape) -> Shape:
    """Return one object for equal shapes, which keeps ten thousand records small."""
    return shape


def bounded_name(user: str) -> str:
    """A name can come from an annotation of any length, and goes into a ledger that must fit in etcd."""
    if len(user) <= _MAX_NAME_LENGTH:
        return user
    return f"{user[: _MAX_NAME_LENGTH - 17]}~{hashlib.sha256(user.encode()).hexdigest()[:16]}"
