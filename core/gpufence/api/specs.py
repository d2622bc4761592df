"""The specs of GPUProject and MPSConfig. The chart's CRD schemas are generated from these models."""

import re
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints, WithJsonSchema
from pydantic.alias_generators import to_camel

from gpufence import quantities
from gpufence.api.names import Mode
from gpufence.kube.selectors import requirement_holds


def _container_memory(text: str) -> int:
    mib = quantities.parse_memory_mib(text)
    if 0 < mib < quantities.MIN_CONTAINER_MIB:
        raise ValueError(f"{text} is below 512Mi, the least that a container can be given")
    return mib


def _read_with(parse: Callable[[str], int]) -> BeforeValidator:
    return BeforeValidator(lambda value: parse(str(value)))


def _checked(rule: str, message: str, *, integers: bool = True, longest: int = 32) -> WithJsonSchema:
    """Where integers reach the rule too, `25%` and `2048` get our message and not a type error. Inside a list that
    will not do: Kubernetes 1.30 takes no length limit for such a field, and finds the rule too costly."""
    kind = {"x-kubernetes-int-or-string": True} if integers else {"type": "string", "maxLength": longest}
    return WithJsonSchema({**kind, "x-kubernetes-validations": [{"rule": rule, "message": message}]})


def _memory_schema(least: str, *, integers: bool = True) -> WithJsonSchema:
    text = "string(self)" if integers else "self"
    return _checked(
        f"{text} == '0' || ({text}.matches('{quantities.MEMORY_PATTERN}')"
        f" && !quantity({text}).isLessThan(quantity('{least}')))",
        f"write a quantity of at least {least}, such as 2Gi or 2048Mi (not 2GB, 2 Gi, 2gi or a bare 2048)",
        integers=integers,
    )


Count = Annotated[int, Field(ge=0, le=10**9, strict=True)]
TotalMib = Annotated[int, _read_with(quantities.parse_memory_mib), _memory_schema("1Mi")]
ListedMib = Annotated[int, _read_with(quantities.parse_memory_mib), _memory_schema("1Mi", integers=False)]
ContainerMib = Annotated[int, _read_with(_container_memory), _memory_schema("512Mi")]
TotalPercentage = Annotated[
    int,
    _read_with(partial(quantities.parse_percentage, most=None)),
    _checked(
        "type(self) == int && self >= 0 && self < 1000000000",
        "write a whole number with no quotes or % sign, such as 25 or 400",
    ),
]
ContainerPercentage = Annotated[
    int,
    _read_with(quantities.parse_percentage),
    _checked(
        "type(self) == int && self >= 0 && self <= 100",
        "write a whole number up to 100 with no quotes or % sign, such as 25",
    ),
]
Seconds = Annotated[
    int,
    _read_with(quantities.parse_seconds),
    _checked(
        f"self.matches('{quantities.DURATION_PATTERN}')",
        "write a duration in h, m and s, such as 90s, 1h30m or 24h",
        integers=False,
    ),
]
NamespaceName = Annotated[str, StringConstraints(pattern=r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$", max_length=63)]
Action = Literal["Report", "Evict"]
# Stricter than Kubernetes' own date-time, which takes some that no library reads.
_MOMENT_PATTERN = (
    r"^2[0-9]{3}-[0-9]{2}-[0-9]{2}T[0-9]{2}:[0-9]{2}:[0-9]{2}([.][0-9]{1,9})?(Z|[+-][01][0-9]:[0-5][0-9])$"
)
_MOMENT_ADVICE = "write a date and time with its zone, such as 2027-03-01T00:00:00Z"


def _moment(text: str) -> int:
    if not re.fullmatch(_MOMENT_PATTERN, text):
        raise ValueError(_MOMENT_ADVICE)
    return int(datetime.fromisoformat(text).timestamp())


Moment = Annotated[
    int,
    _read_with(_moment),
    _checked(
        f"self.matches('{_MOMENT_PATTERN}') && timestamp(self) > timestamp(0)",
        _MOMENT_ADVICE,
        integers=False,
        longest=40,
    ),
]
"""In seconds since the epoch."""


_LABEL_NAME = "[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_DNS_LABEL = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_LABEL_KEY = f"^({_DNS_LABEL}([.]{_DNS_LABEL})*/)?{_LABEL_NAME}$"
# Kubernetes would refuse a pod that is pinned with any other key.
_LABEL_KEYS_RULE: dict[str, Any] = {
    "rule": f"self.all(key, size(key) <= 253 && key.matches('{_LABEL_KEY}'))",
    "message": "each key must be a node label, such as nvidia.com/gpu.product",
}


def _with_label_keys(selector: dict[str, str]) -> dict[str, str]:
    if not all(len(key) <= 253 and re.fullmatch(_LABEL_KEY, key) for key in selector):
        raise ValueError(_LABEL_KEYS_RULE["message"])
    return selector


def _unstored_default(value: str) -> Any:
    """Keeps a default out of the CRD, and so out of stored projects: 0.1.0 drops one that has a new field."""
    return Field(default_factory=lambda: value)


class Model(BaseModel):
    """A part of a spec, in camel case and with no unknown fields."""

    model_config = ConfigDict(alias_generator=to_camel, extra="forbid", frozen=True, use_attribute_docstrings=True)


class Requirement(Model):
    """One condition on a label."""

    key: str
    """The label's key."""
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"]
    """How the label relates to the values."""
    values: tuple[str, ...] = ()
    """The values, for In and NotIn."""

    def holds(self, labels: Mapping[str, str]) -> bool:
        return requirement_holds(labels, key=self.key, operator=self.operator, values=self.values)


class LabelSelector(Model):
    """A Kubernetes label selector."""

    match_labels: dict[str, str] = {}
    """Labels that a namespace must have."""
    match_expressions: tuple[Requirement, ...] = ()
    """Requirements that a namespace's labels must all meet."""

    def matches(self, labels: Mapping[str, str]) -> bool:
        return self.match_labels.items() <= labels.items() and all(r.holds(labels) for r in self.match_expressions)


class QuotaSpec(Model):
    """A project's limits. Each field is named after its quota dimension."""

    gpus: Annotated[int, Field(gt=0, le=10**9, strict=True)]
    """GPU units: whole GPUs, shares and MIG instances count as one each."""
    exclusive_gpus: Count = 0
    """How many of them may be whole GPUs, whether a pod asks for that or only an unshared node can take it. In a
    project that limits memory or threads, absent or 0 means none. Elsewhere it means no limit."""
    memory: TotalMib = 0
    """GPU memory, such as 64Gi. Absent or 0 sets no limit."""
    thread_percentage: TotalPercentage = 0
    """Thread percentages added up: 100 is one GPU's worth. Absent or 0 sets no limit."""


class Amounts(Model):
    """Memory and threads, for one GPU."""

    memory: ContainerMib = 0
    """GPU memory per GPU, such as 2Gi; at least 512Mi. Absent or 0 sets none."""
    thread_percentage: ContainerPercentage = 0
    """Percentage of each GPU's threads, up to 100. Absent or 0 sets none."""


class Ceilings(Amounts):
    """The most that one container may have."""

    gpus: Count = 0
    """GPU units in one container. Absent or 0 sets no limit."""


class UserQuotaSpec(Model):
    """One user's limits. Each field is named after its quota dimension."""

    gpus: Count = 0
    """GPU units. Absent or 0 sets no limit."""
    pods: Count = 0
    """GPU pods. Absent or 0 sets no limit."""
    memory: TotalMib = 0
    """GPU memory, such as 16Gi. Absent or 0 sets no limit."""
    thread_percentage: TotalPercentage = 0
    """Thread percentages added up. Absent or 0 sets no limit."""


class IdleSpec(Model):
    """When a pod counts as idle, and what happens then."""

    after: Seconds = 0
    """How long a container may hold a GPU without activity, such as 2h. Absent or 0s never finds it idle."""
    action: Action = "Report"
    """Report posts an Event on the pod. Evict also evicts it."""


class QueueSpec(Model):
    """How the line of a project that waits is served."""

    overtake_for: Seconds = 1800
    """How long smaller pods may pass one that is first in its user's line and does not fit. 30m if absent, and 0s lets
    none pass."""
    gang_start_timeout: Seconds = 600
    """How long a released gang may take to be all scheduled. Its pods then get an Event, and preemptible ones are
    evicted. 10m if absent, and 0s waits for ever."""


class LoanLimits(Model):
    """The most that may be on loan at once. Each field is named after its quota dimension."""

    gpus: Count | None = None
    """GPU units. Absent sets no limit, and 0 allows none."""
    exclusive_gpus: Count | None = None
    """Whole GPUs. Absent sets no limit, and 0 allows none."""
    memory: TotalMib | None = None
    """GPU memory, such as 32Gi. Absent sets no limit, and 0 allows none."""
    thread_percentage: TotalPercentage | None = None
    """Thread percentages added up. Absent sets no limit, and 0 allows none."""


class LendingSpec(Model):
    """Which projects lend each other idle quota, and how much."""

    pool: Annotated[str, StringConstraints(max_length=63)] = ""
    """Projects with the same pool lend each other idle quota. It needs whenFull: Wait."""
    lend: LoanLimits = LoanLimits()
    """The most that this project lends."""
    borrow: LoanLimits = LoanLimits()
    """The most that this project borrows."""
    min_runtime: Seconds = 600
    """How long a preemptible pod on this project's quota runs before it may be evicted, be it a borrower's or the
    project's own. 10m if absent."""


class ExtraQuota(Model):
    """An addition to the quota that ends by itself. It raises only the limits that the project has."""

    gpus: Count = 0
    """GPU units."""
    exclusive_gpus: Count = 0
    """Whole GPUs."""
    memory: ListedMib = 0
    """GPU memory, such as 64Gi."""
    thread_percentage: Count = 0
    """Thread percentages added up."""
    until: Moment
    """When it ends, such as 2027-03-01T00:00:00Z. That stops no running pod."""


class ModelQuota(Model):
    """Limits on one GPU model, inside the project's. Each field is named after its quota dimension."""

    gpus: Count | None = None
    """GPU units. Absent sets no limit, and 0 allows none."""
    exclusive_gpus: Count | None = None
    """Whole GPUs. Absent means none if memory or threads are limited here, and otherwise no limit."""
    memory: ListedMib | None = None
    """GPU memory, such as 160Gi. Absent sets no limit."""
    thread_percentage: Count | None = None
    """Thread percentages added up. Absent sets no limit."""


class ModelSpec(Model):
    """One kind of GPU that a project may use."""

    name: Annotated[str, StringConstraints(pattern=f"^{_LABEL_NAME}$", max_length=63)]
    """What pods and commands call it, such as h100."""
    node_selector: Annotated[
        dict[str, Annotated[str, StringConstraints(pattern=f"^({_LABEL_NAME})?$", max_length=63)]],
        Field(min_length=1, max_length=8, json_schema_extra={"x-kubernetes-validations": [_LABEL_KEYS_RULE]}),
        AfterValidator(_with_label_keys),
    ]
    """The labels of its nodes. They are added to each pod that gets this model."""
    quota: ModelQuota = ModelQuota()
    """Limits on the sums over the pods on this model."""


def _with_distinct_names(models: tuple[ModelSpec, ...]) -> tuple[ModelSpec, ...]:
    if len({model.name for model in models}) < len(models):
        raise ValueError("two models have the same name")
    return models


class ProjectSpec(Model):
    """The namespaces of a team, and how much of the cluster's GPUs they may hold."""

    namespaces: tuple[NamespaceName, ...] = ()
    """Namespaces of this project, by name. A namespace has one project: one that lists it beats one that selects
    it, then the oldest wins."""
    namespace_selector: LabelSelector | None = None
    """Further namespaces, by label. An empty selector matches every namespace."""
    quota: QuotaSpec
    """Limits on the sums over the project's live pods."""
    per_container: Ceilings = Ceilings()
    """The most that one container may ask for. Also its grant, where nothing else gives one."""
    per_user: UserQuotaSpec = UserQuotaSpec()
    """Limits on the sums over one user's live pods in this project."""
    when_full: Literal["Refuse", "Wait"] = _unstored_default("Refuse")
    """What happens to a pod that does not fit the free quota. Refuse, if absent, fails its creation. Wait creates it
    behind a scheduling gate, and releases it in its turn."""
    queue: QueueSpec = QueueSpec()
    """How the line is served under whenFull: Wait."""
    lending: LendingSpec = LendingSpec()
    """Loans of idle quota to and from other projects, for preemptible pods."""
    extra_quota: Annotated[tuple[ExtraQuota, ...], Field(max_length=32)] = ()
    """Additions to the quota, each until its own time."""
    models: Annotated[
        tuple[ModelSpec, ...],
        Field(
            max_length=16, json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"]}
        ),
        AfterValidator(_with_distinct_names),
    ] = ()
    """The only GPU models that it may use, in the order in which they are preferred. Absent allows any GPU."""
    allocation: Literal["DevicePlugin", "DRA"] = _unstored_default("DevicePlugin")
    """How pods that ask for nvidia.com/gpu get it. DevicePlugin, if absent, leaves the request as it is. DRA replaces
    it with a claim for NVIDIA's DRA driver, of the granted memory or of whole GPUs."""
    hard_memory_limit: Annotated[bool, Field(strict=True)] = False
    """Whether the driver holds each capped container to its memory. Such pods then go only to nodes that can do it."""
    mode: Mode = "Enforce"
    """Enforce injects limits and refuses pods. Audit admits and counts every pod, and warns instead of refusing."""
    capped_pods_run_on: Literal["Shared", "MPS", "Any"] = "Shared"
    """Where capped pods may run: Shared is any node not known to hand out whole GPUs, preferring MPS; MPS is only
    nodes known to run MPS; Any is every node with a large enough share, and where quota.exclusiveGpus is set, an
    unshared one only for a pod that no other can take."""
    hold_after_stop: Seconds = 0
    """How long an ended pod's quota (not its device) is kept for its user's next pod, such as 10m."""
    on_overuse: Action = "Report"
    """What to do about a pod that uses more than its grant, or a GPU that it was not given."""
    idle: IdleSpec = IdleSpec()
    """What to do about a pod that holds a GPU without using it."""


class ConfigSpec(Model):
    """The MPS defaults and ceilings of one namespace. Its name must be "default"."""

    defaults: Amounts = Amounts()
    """What a GPU container gets when its pod states no amount."""
    max: Ceilings = Ceilings()
    """The most that one container may ask for. It can only tighten the project's perContainer."""
