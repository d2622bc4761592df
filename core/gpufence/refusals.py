"""Every reason for which gpufence refuses an object, as data.

Code that refuses says only what is wrong. gpufence.admission.sentences has the words for each class here.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from gpufence.quota.dimensions import EXCLUSIVE_GPUS, Dimension
from gpufence.quota.headroom import Excess

# Of refusals, and of warnings. A pod can have any number of faults, and the API server drops warnings beyond 4 KiB.
MAX_MESSAGES = 10


@dataclass(frozen=True, kw_only=True)
class Refusal:
    """One thing that is wrong with an object."""

    project: str = ""

    @property
    def reason(self) -> str:
        """One of a few fixed words, for metrics and logs."""
        return type(self).__name__


@dataclass(frozen=True, kw_only=True)
class Malformed(Refusal):
    """A value that cannot be read."""

    container: str | None
    source: str
    problem: str
    """From the parser, which quotes the value."""


@dataclass(frozen=True, kw_only=True)
class IndirectLimit(Refusal):
    """A limit variable whose value is known only on the node."""

    container: str
    variable: str
    annotation: str


@dataclass(frozen=True, kw_only=True)
class UnknownContainer(Refusal):
    """An annotation for a container that the pod does not have."""

    annotation: str
    containers: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class DeviceVariable(Refusal):
    """A container that would get GPUs without asking for any."""

    container: str


@dataclass(frozen=True, kw_only=True)
class NoProject(Refusal):
    """A GPU pod in a namespace that no project has."""

    namespace: str
    container: str
    """Or the name of a claim."""
    kind: str = "container"


@dataclass(frozen=True, kw_only=True)
class OverCeiling(Refusal):
    """A container that asks for more than any one may."""

    container: str
    dimension: Dimension
    asked: int
    ceiling: int
    project_ceiling: int
    """0 if it has none. Where `ceiling` is another, that is the MPSConfig's."""
    source: str = ""
    """Where the pod states the amount."""
    sized_resource: str = ""
    """Or the resource whose name does."""


@dataclass(frozen=True, kw_only=True)
class AmountRequired(Refusal):
    """A container that leaves open an amount which a quota limits."""

    container: str
    dimension: Dimension


class WhyWhole(NamedTuple):
    """Why a pod can get nothing but whole GPUs. With neither field, no node that shares its GPUs can take it."""

    node: str = ""
    """The unshared node that it names."""
    selector: str = ""
    """Or its field that allows only unshared nodes."""


@dataclass(frozen=True, kw_only=True)
class ExclusiveNotAllowed(Refusal):
    """A pod that would hold whole GPUs in a project that allows none."""

    container: str
    gpus: int
    why_whole: WhyWhole | None
    """None if the pod asks for them itself."""


@dataclass(frozen=True, kw_only=True)
class ExclusiveDeclined(Refusal):
    """A pod that says it is not exclusive, and names a node where it would be."""

    why_whole: WhyWhole


@dataclass(frozen=True, kw_only=True)
class SeveralUnits(Refusal):
    """A container with several units, bound for a device plugin that would fail it."""

    names_its_node: bool


@dataclass(frozen=True, kw_only=True)
class QuotaExceeded(Refusal):
    """A pod that does not fit its project's quota, or its user's."""

    namespace: str
    excesses: tuple[Excess, ...]
    could_fit: bool
    """Once other pods have ended."""
    containers: tuple[str, ...]
    gpus: int
    sized_resource: str

    @property
    def reason(self) -> str:
        return "UserQuotaExceeded" if self.excesses[0].room.user else "QuotaExceeded"


@dataclass(frozen=True, kw_only=True)
class LineFull(Refusal):
    """A pod that would wait in a line which is as long as it may be."""

    namespace: str
    pods: int


@dataclass(frozen=True, kw_only=True)
class GangWithoutName(Refusal):
    """A pod with a gang size, and nothing that says who the other members are."""


@dataclass(frozen=True, kw_only=True)
class NotMutated(Refusal):
    """A pod that reaches validation without what mutation gives it. With no paths or variables, it missed mutation."""

    paths: tuple[str, ...]
    variables: tuple[tuple[str, str], ...]
    """Each with its container."""


@dataclass(frozen=True, kw_only=True)
class UnmeteredClaim(Refusal):
    """A DRA claim for GPUs that no quota can count."""

    kind: str
    device_class: str
    cause: str


@dataclass(frozen=True, kw_only=True)
class ClaimOverCeiling(Refusal):
    """A claim that asks for more than any one container may."""

    claim: str
    dimension: Dimension
    asked: int
    ceiling: int

    @property
    def reason(self) -> str:
        return "ExclusiveNotAllowed" if self.dimension == EXCLUSIVE_GPUS else "OverCeiling"


@dataclass(frozen=True, kw_only=True)
class ClaimOverQuota(Refusal):
    """A claim that does not fit its project's quota, or its user's."""

    namespace: str
    claim: str
    excesses: tuple[Excess, ...]
    could_fit: bool
    could_be_lent: bool = False

    @property
    def reason(self) -> str:
        return "UserQuotaExceeded" if self.excesses[0].room.user else "QuotaExceeded"


@dataclass(frozen=True, kw_only=True)
class NoHardLimit(Refusal):
    """A pod that could not be given its project's hard limit: for the node that it names, or a claim that it does."""

    node: str = ""
    claim: str = ""


@dataclass(frozen=True, kw_only=True)
class NoModel(Refusal):
    """A pod that can be given none of its project's models."""

    models: tuple[str, ...]
    cause: Literal["unknown", "selector", "node", "claim", "unpinned", "length"]
    subject: str = ""
    """The model, node or claim that it names."""


@dataclass(frozen=True, kw_only=True)
class CannotAllocate(Refusal):
    """A pod whose GPUs cannot be made into claims."""

    lack: str
    cure: str


@dataclass(frozen=True, kw_only=True)
class NamespaceTaken(Refusal):
    """A GPUProject that lists a namespace which another lists already."""

    namespace: str
    owner: str


@dataclass(frozen=True, kw_only=True)
class ConfigOverCeiling(Refusal):
    """An amount in an MPSConfig that is above its project's ceiling. Without a project, above its own max."""

    section: str
    dimension: Dimension
    amount: int
    ceiling: int

    @property
    def reason(self) -> str:
        return "OverCeiling"
