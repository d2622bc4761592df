"""Projects, and the limits in force in one namespace."""

import math
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from gpufence.api.specs import ConfigSpec, ExtraQuota, Model, ProjectSpec
from gpufence.api.stored import read_spec
from gpufence.kube.objects import Json
from gpufence.quota.dimensions import DIMENSIONS, EXCLUSIVE_GPUS, MEMORY, THREADS, Dimension
from gpufence.quota.models import GpuModel
from gpufence.quota.usage import Usage, total


@dataclass(frozen=True, kw_only=True)
class Project:
    """A GPUProject, with the limits that follow from its spec."""

    name: str
    spec: ProjectSpec
    uid: str = ""
    generation: int = 0
    created: str = ""
    ignored_fields: tuple[str, ...] = ()
    """Those of a later release."""
    extras: tuple[ExtraQuota, ...] = ()
    """The extraQuota that was in force when this was read."""

    @classmethod
    def from_object(cls, body: Json, *, now: float | None = None) -> "Project":
        metadata = body["metadata"]
        spec, ignored_fields = read_spec(ProjectSpec, body)
        if "spec.namespaceSelector" in ignored_fields:
            # Letting go of a namespace would release its waiting pods.
            kept = (body.get("status") or {}).get("namespaces") or ()
            spec = spec.model_copy(update={"namespaces": tuple(dict.fromkeys((*spec.namespaces, *kept)))})
        now = time.time() if now is None else now
        return cls(
            extras=tuple(extra for extra in spec.extra_quota if extra.until > now),
            name=metadata["name"],
            spec=spec,
            ignored_fields=ignored_fields,
            uid=metadata.get("uid", ""),
            generation=metadata.get("generation", 0),
            # One that is not stored yet would be the youngest.
            created=metadata.get("creationTimestamp") or "9999",
        )

    @cached_property
    def quota(self) -> Mapping[Dimension, int]:
        """The limits on the project's sums. A dimension that is absent has none, and 0 allows nothing."""
        limits = limits_in(self.spec.quota)
        sections = (self.spec.quota, self.spec.per_container, self.spec.per_user)
        # An exclusive pod escapes memory and thread limits, so a project that has any must grant it explicitly.
        if any(section.memory or section.thread_percentage for section in sections):
            limits.setdefault(EXCLUSIVE_GPUS, 0)
        extra = total(Usage(limits_in(each)) for each in self.extras)
        quota = {dimension: limits[dimension] + extra[dimension] for dimension in DIMENSIONS if dimension in limits}
        for model in self.spec.models:
            own = _stated_in(model.quota)
            if MEMORY in own or THREADS in own:
                own.setdefault(EXCLUSIVE_GPUS, 0)
            quota |= {Dimension(dimension.resource, model.name): limit for dimension, limit in own.items()}
        return quota

    @cached_property
    def limited(self) -> frozenset[Dimension]:
        """The resources that have any limit: the project's, a model's or each user's."""
        return frozenset(dimension.on_any_model for dimension in (*self.quota, *self.user_quota))

    @cached_property
    def models(self) -> tuple[GpuModel, ...]:
        return tuple(GpuModel(each.name, frozenset(each.node_selector.items())) for each in self.spec.models)

    def has_quota_on(self, model: GpuModel) -> bool:
        return any(dimension.model == model.name for dimension in self.quota)

    def could_hold(self, charge: Usage, model: GpuModel) -> bool:
        """By that model's own quota, if nothing else ran."""
        return charge.on_model(model.name).is_within(self.quota)

    @property
    def models_for_loans(self) -> tuple[GpuModel, ...]:
        """From a lender that lists none. It could not count a model's quota, so those that have one are left out."""
        return tuple(model for model in self.models if not self.has_quota_on(model))

    @property
    def valid_until(self) -> float:
        """When some of its quota ends, and it must be read again."""
        return min((extra.until for extra in self.extras), default=math.inf)

    @property
    def pool(self) -> str:
        """Empty if it neither lends nor borrows."""
        return self.spec.lending.pool if self.waits and self.spec.mode != "Audit" else ""

    @cached_property
    def most_lent(self) -> Mapping[Dimension, int]:
        return _stated_in(self.spec.lending.lend)

    @cached_property
    def most_borrowed(self) -> Mapping[Dimension, int]:
        return _stated_in(self.spec.lending.borrow)

    @cached_property
    def user_quota(self) -> Mapping[Dimension, int]:
        """The same for each of its users."""
        return limits_in(self.spec.per_user)

    @property
    def waits(self) -> bool:
        return self.spec.when_full == "Wait"

    @property
    def uses_dra(self) -> bool:
        return self.spec.allocation == "DRA"

    @cached_property
    def forbids_whole_gpus(self) -> bool:
        return self.quota.get(EXCLUSIVE_GPUS) == 0

    def forbids_whole_gpus_on(self, model: GpuModel | None) -> bool:
        on_model = self.quota.get(Dimension(EXCLUSIVE_GPUS.resource, model.name)) if model else None
        return self.forbids_whole_gpus or on_model == 0

    @cached_property
    def puts_shares_on_whole_gpus(self) -> bool:
        """Whether its admin has chosen that a capped pod counts as a share even on a GPU of its own."""
        return self.spec.capped_pods_run_on == "Any" and self.forbids_whole_gpus

    @cached_property
    def limits_whole_gpus(self) -> bool:
        return EXCLUSIVE_GPUS in self.limited and not self.puts_shares_on_whole_gpus


def limits_in(section: Model) -> dict[Dimension, int]:
    """In a quota, 0 sets no limit."""
    return {dimension: amount for dimension, amount in _stated_in(section).items() if amount}


def _stated_in(section: Model) -> dict[Dimension, int]:
    stated = section.model_dump(by_alias=True, exclude_none=True)
    return {dimension: stated[dimension.resource] for dimension in DIMENSIONS if dimension.resource in stated}


def lenders_of(project: Project, projects: Iterable[Project]) -> tuple[Project, ...]:
    """Return the others in its pool."""
    if not project.pool:
        return ()
    return tuple(each for each in projects if each.pool == project.pool and each.name != project.name)


class Limits(NamedTuple):
    """Ceilings and (already clamped) defaults for one container. 0 is none."""

    max_gpus: int = 0
    max_memory_mib: int = 0
    max_threads: int = 0
    default_memory_mib: int = 0
    default_threads: int = 0


NO_LIMITS = Limits()
_NO_CONFIG = ConfigSpec()


class Policy(NamedTuple):
    """All that applies in one namespace."""

    project: Project
    limits: Limits


def config_of(body: Json | None) -> ConfigSpec:
    """A stored MPSConfig's spec. Having none is the same as having an empty one."""
    return read_spec(ConfigSpec, body or {})[0]


def tighter(*amounts: int) -> int:
    return min((amount for amount in amounts if amount), default=0)


def policy_for(project: Project, config: ConfigSpec | None) -> Policy:
    config = config or _NO_CONFIG
    ceilings = project.spec.per_container
    memory = tighter(ceilings.memory, config.max.memory)
    threads = tighter(ceilings.thread_percentage, config.max.thread_percentage)
    limits = Limits(
        max_gpus=tighter(ceilings.gpus, config.max.gpus),
        max_memory_mib=memory,
        max_threads=threads,
        default_memory_mib=tighter(config.defaults.memory, memory),
        default_threads=tighter(config.defaults.thread_percentage, threads),
    )
    return Policy(project, limits)
