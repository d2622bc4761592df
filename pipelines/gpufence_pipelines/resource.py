"""The spec of a GPUPipeline. The chart's CRD schema is generated from it."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, StringConstraints, WithJsonSchema
from typing_extensions import TypedDict

from gpufence.api import names
from gpufence.api.specs import ListedMib, Model, NamespaceName, Seconds, TotalMib
from gpufence.api.statuses import Conditions, described
from gpufence.api.stored import read_spec
from gpufence.kube.objects import Json, annotations_of
from gpufence.text import quoted

# The policy that checks a writer's right to scale each target has room for this many checks.
MAX_SERVICES = 20
REQUEST_ANNOTATION = f"{names.GROUP}/prepare"
"""Any new value asks for spec.phase to be prepared again. One that ends in "force" forces it."""

Phase = Annotated[
    str,
    BeforeValidator(str),
    WithJsonSchema({"x-kubernetes-int-or-string": True, "pattern": "^[A-Za-z0-9][-_.A-Za-z0-9]{0,62}$"}),
]
_UNIQUE_TARGETS = {
    "rule": "self.all(a, self.exists_one(b, a.target == b.target))",
    "message": "two services cannot have one target",
}


class Target(Model):
    """The workload that runs a service."""

    kind: Literal["Deployment", "StatefulSet"]
    """What to scale."""
    name: Annotated[str, StringConstraints(pattern=r"^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$", max_length=253)]
    """Its name, in the pipeline's namespace."""


class Service(Model):
    """One workload that takes turns with the others."""

    name: NamespaceName
    """What callers know this service as."""
    target: Target
    """The workload that runs it. No other pipeline may have the same."""
    memory: ListedMib = 0
    """What all its replicas take of the budget. By default, what its pods would be granted."""
    priority: int = 0
    """Lower ones are stopped first."""
    phases: Annotated[tuple[Phase, ...], Field(max_length=64)] = ()
    """The phases that need it, by name or number."""
    replicas: Annotated[int, Field(ge=1, le=1000)] = 1
    """How many pods it is started with."""
    start_timeout: Seconds = 120
    """How long its pods may take to become ready. By default 120s."""
    warmup: Seconds = 0
    """How long they must then have been ready."""


class PipelineSpec(Model):
    """GPU services that do not fit together, and take turns by phase and priority."""

    memory_budget: TotalMib
    """The GPU memory that its running services may take together, such as 22Gi."""
    phase: Phase | None = None
    """The wanted phase: a name or a number. Changing it starts a transition."""
    services: Annotated[
        tuple[Service, ...],
        Field(
            min_length=1,
            max_length=MAX_SERVICES,
            json_schema_extra={
                "x-kubernetes-list-type": "map",
                "x-kubernetes-list-map-keys": ["name"],
                "x-kubernetes-validations": [dict(_UNIQUE_TARGETS)],
            },
        ),
    ]
    """What it starts and stops."""

    def needed_by(self, phase: str | None) -> frozenset[str]:
        return frozenset(service.name for service in self.services if phase in service.phases)

    def explain_unknown(self, phase: str) -> str:
        known = sorted({each for service in self.services for each in service.phases})
        return f"no service lists phase {quoted(phase)}. The phases are {', '.join(known) or 'none'}"


@described
class TransitionStatus(TypedDict, total=False):
    """What a transition is for."""

    phase: str
    """The phase that it prepares."""
    service: str
    """Or the one service that it ensures."""
    force: bool
    """Whether it may stop held services."""


@described
class ServiceStatus(TypedDict, total=False):
    """One service."""

    name: str
    """Its name."""
    state: str
    """Missing, Stopped, Starting, WarmingUp, Ready or Stopping."""
    readyReplicas: int
    """Its ready pods."""
    memory: str
    """What it takes of the budget when it runs."""
    heldBy: list[str]
    """Who is using it."""


@described
class PipelineStatus(TypedDict, total=False):
    """Written by gpufence."""

    observedGeneration: int
    """The generation of the spec that this status is about."""
    conditions: Conditions
    """Ready, while the wanted phase's services are. Otherwise its reason is Preparing, or names the failure."""
    phase: str
    """The phase that was reached last."""
    memoryUsed: str
    """What the running services take of the budget."""
    workingAt: str
    """Renewed every 10 s during a transition, which shows that the controller is alive."""
    observedRequest: str
    """The last value of the annotation gpufence.dev/prepare that was acted on."""
    transition: TransitionStatus
    """The transition under way, which a restarted controller finishes."""
    services: list[ServiceStatus]
    """Each service as it is now."""


@dataclass(frozen=True, kw_only=True)
class Pipeline:
    """A stored GPUPipeline."""

    body: Json
    spec: PipelineSpec

    @classmethod
    def from_object(cls, body: Json) -> "Pipeline":
        return cls(body=body, spec=read_spec(PipelineSpec, body)[0])

    @property
    def namespace(self) -> str:
        return str(self.body["metadata"]["namespace"])

    @property
    def uid(self) -> str:
        return str(self.body["metadata"]["uid"])

    @property
    def path(self) -> str:
        return f"{pipelines_path(self.namespace)}/{self.body['metadata']['name']}"

    @property
    def status(self) -> PipelineStatus:
        status: PipelineStatus = self.body.get("status") or {}
        return status

    @property
    def request(self) -> str:
        return annotations_of(self.body).get(REQUEST_ANNOTATION, "")


def pipelines_path(namespace: str | None = None) -> str:
    return f"/apis/{names.API_VERSION}{f'/namespaces/{namespace}' if namespace else ''}/gpupipelines"


def phase_to_json(phase: str) -> str | int:
    """A number stays a number."""
    return (
        int(phase) if phase.isascii() and phase.isdecimal() and len(phase) < 10 and str(int(phase)) == phase else phase
    )
