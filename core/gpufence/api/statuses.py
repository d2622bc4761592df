"""The statuses of GPUProject and MPSConfig. The chart's CRD schemas are generated from these types."""

from typing import Annotated, Any

from pydantic import ConfigDict, WithJsonSchema, with_config
from typing_extensions import TypedDict

from gpufence.kube.objects import Body

AMOUNTS_SCHEMA = {"x-gpufence-amounts": True}
"""The generator puts a field for each quota dimension in its place."""

Amounts = Annotated[dict[str, Any], WithJsonSchema(AMOUNTS_SCHEMA)]
Timestamp = Annotated[str, WithJsonSchema({"type": "string", "format": "date-time"})]
_CONDITION_SCHEMA = {
    "type": "object",
    "required": ["type", "status"],
    "properties": {
        **{name: {"type": "string"} for name in ("type", "status", "reason", "message")},
        "lastTransitionTime": {"type": "string", "format": "date-time"},
        "observedGeneration": {"type": "integer"},
    },
}
Conditions = list[Annotated[dict[str, Any], WithJsonSchema(_CONDITION_SCHEMA)]]
described = with_config(ConfigDict(use_attribute_docstrings=True))
"""Makes each field's docstring its description in the schema."""


@described
class HoldStatus(TypedDict, total=False):
    """One user's holds."""

    user: str
    """Whose next pods can use it."""
    held: Amounts
    """How much."""
    until: Timestamp
    """When the last of it expires."""


@described
class ModelStatus(TypedDict, total=False):
    """The use of one of the project's models."""

    name: str
    """As in the spec."""
    used: Amounts
    """The part of the project's used that is on this model."""
    lent: Amounts
    """The same of lent."""


@described
class ProjectStatus(TypedDict, total=False):
    """Written by gpufence."""

    observedGeneration: int
    """The generation of the spec that this status is about."""
    conditions: Conditions
    """Ready; and NamespaceConflict, OverQuota, PreemptionBlocked, CannotAllocate or UnknownFields while they hold."""
    mode: str
    """The mode in force: Audit if either the project or the chart says so."""
    namespaces: list[str]
    """The namespaces that belong to this project."""
    used: Amounts
    """The sums over the project's live pods and claims, but for those on borrowed quota."""
    lent: Amounts
    """What other projects' pods hold of this project's quota. It is not part of used."""
    borrowed: Amounts
    """What this project's pods hold of other projects' quotas. It is not part of used."""
    models: list[ModelStatus]
    """The same by GPU model, if the project lists any."""
    uncappedPods: int
    """Live GPU pods that lack a limit: older than gpufence or the limit, or from Audit."""
    waitingPods: int
    """Pods that wait for quota. They are not part of used."""
    holds: list[HoldStatus]
    """Quota that holdAfterStop keeps for users whose pods have ended. It is not part of used."""
    ledger: str
    """gpufence's own record of sums and reservations. Its format may change."""


@described
class ConfigStatus(TypedDict, total=False):
    """Written by gpufence."""

    observedGeneration: int
    """The generation of the spec that this status is about."""
    conditions: Conditions
    """Ready. Its reason is Clamped where a tighter ceiling overrides this config."""
    project: str
    """The project of this namespace."""
    mode: str
    """The mode in force."""
    defaults: Amounts
    """The defaults in force."""
    max: Amounts
    """The ceilings in force."""
    quota: Amounts
    """The project's quota."""
    used: Amounts
    """The sums over the project's live pods. Only in a project of up to five namespaces."""


def project_status_of(project: Body | None) -> ProjectStatus:
    status: ProjectStatus = (project or {}).get("status") or {}
    return status
