"""Installation-wide settings. The chart passes its values as GPUFENCE_* variables, and has the same defaults."""

import re
from functools import cached_property
from typing import Literal

from pydantic import ValidationError, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict, SettingsError

from gpufence.api import names
from gpufence.api.names import Mode
from gpufence.errors import InputError
from gpufence.quantities import MAX_CONTAINER_MIB


class Settings(BaseSettings):
    """The chart's values that the processes need."""

    model_config = SettingsConfigDict(env_prefix="GPUFENCE_", frozen=True, extra="ignore")

    namespace: str = names.DEFAULT_NAMESPACE
    mode: Mode = "Enforce"
    unassigned_namespaces: Literal["Deny", "Allow"] = "Deny"
    unmetered_claims: Literal["Deny", "Allow"] = "Deny"
    exempt_namespaces: tuple[str, ...] = (
        "gpu-operator",
        "gpu-operator-resources",
        "nvidia-gpu-operator",
        "nvidia-device-plugin",
    )
    shareable_resources: tuple[str, ...] = ("nvidia.com/gpu", "nvidia.com/gpu.shared")
    sized_resources: tuple[re.Pattern[str], ...] = (
        re.compile(r"nvidia[.]com/mig-(?:[0-9]+c[.])?[0-9]+g[.]([0-9]+)gb.*"),
    )
    device_plugin: Literal["NVIDIA", "GKE"] = "NVIDIA"
    several_units_on: tuple[Literal["mps", "time-slicing"], ...] = ("time-slicing",)
    stale_after_seconds: int = 300
    trusted_creators: tuple[str, ...] = ()
    max_waiting_pods: int = 20_000
    recovery: bool = False
    eviction_grace_seconds: int = 60
    evictions_per_minute: int = 3

    @field_validator("sized_resources")
    @classmethod
    def _captures_the_size(cls, patterns: tuple[re.Pattern[str], ...]) -> tuple[re.Pattern[str], ...]:
        for pattern in patterns:
            if pattern.groups != 1:
                raise ValueError(f"{pattern.pattern} needs exactly one group, around the size in Gi")
        return patterns

    @cached_property
    def exempt(self) -> frozenset[str]:
        return frozenset({"kube-system", self.namespace, *self.exempt_namespaces})

    def mode_of(self, project_mode: Mode) -> Mode:
        """Audit on the chart wins over a project's own mode."""
        return "Audit" if self.mode == "Audit" else project_mode

    def unit_mib(self, resource: str) -> int | None:
        """The size of one unit of a GPU resource: 0 if its name does not say, None if it is not a GPU."""
        if resource in self.shareable_resources:
            return 0
        for pattern in self.sized_resources:
            if match := pattern.fullmatch(resource):
                return min(int(match[1]) * 1024, MAX_CONTAINER_MIB)
        return None


def load_settings(namespace: str | None = None) -> Settings:
    try:
        return Settings(namespace=namespace) if namespace else Settings()
    except ValidationError as error:
        problems = (f"GPUFENCE_{str(each['loc'][0]).upper()}: {each['msg']}" for each in error.errors())
        raise InputError("\n".join(problems)) from error
    except SettingsError as error:
        raise InputError(f'{error}: write a list as JSON, such as ["a", "b"]') from error
