"""Projects, and the limits in force in one namespace."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from gpufence.api.names import Json
from gpufence.api.specs import ConfigSpec, ProjectSpec
from gpufence.api.stored import read_spec
from gpufence.quota.usage import NOTHING, Excess, Quota, Usage


@dataclass(frozen=True, kw_only=True)
class Project:
    name: str
    spec: ProjectSpec
    uid: str = ""
    generation: int = 0
    created: str = ""
    ignored_fields: tuple[str, ...] = ()
    """Those of a later release."""

    @classmethod
    def from_object(cls, body: Json) -> "Project":
        metadata = body["metadata"]
        spec, ignored_fields = read_spec(ProjectSpec, body)
        return cls(
            name=metadata["name"],
            spec=spec,
            ignored_fields=ignored_fields,
            uid=metadata.get("uid", ""),
            generation=metadata.get("generation", 0),
            # One that is not stored yet would be the youngest.
            created=metadata.get("creationTimestamp") or "9999",
        )

    @cached_property
    def quota(self) -> Quota:
        quota = self.spec.quota
        sections = (quota, self.spec.per_container, self.spec.per_user)
        # An exclusive pod escapes memory and thread limits, so a project that has any must grant it explicitly.
        limits_amounts = any(section.memory or section.thread_percentage for section in sections)
        return Quota(
            gpus=quota.gpus,
            exclusive_gpus=quota.exclusive_gpus or (0 if limits_amounts else None),
            memory_mib=quota.memory or None,
            threads=quota.thread_percentage or None,
        )

    @cached_property
    def puts_shares_on_whole_gpus(self) -> bool:
        """Whether its admin has chosen that a capped pod counts as a share even on a GPU of its own."""
        return self.spec.capped_pods_run_on == "Any" and self.quota.exclusive_gpus == 0

    @cached_property
    def limits_whole_gpus(self) -> bool:
        return self.quota.exclusive_gpus is not None and not self.puts_shares_on_whole_gpus

    @cached_property
    def user_quota(self) -> Quota:
        limits = self.spec.per_user
        return Quota(
            gpus=limits.gpus or None,
            memory_mib=limits.memory or None,
            threads=limits.thread_percentage or None,
            pods=limits.pods or None,
        )

    def excess(
        self, *, asked: Usage, user: str | None, used: Usage = NOTHING, used_by_user: Usage = NOTHING
    ) -> list[Excess]:
        """Over the user's own limits, or else over the project's."""
        return self.user_excess(user, asked=asked, used=used_by_user) or self.quota.excess(asked=asked, used=used)

    def user_excess(self, user: str | None, *, asked: Usage, used: Usage) -> list[Excess]:
        return [each._replace(user=user) for each in self.user_quota.excess(asked=asked, used=used)] if user else []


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
