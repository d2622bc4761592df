"""Installation-wide settings. The chart passes its values as GPUFENCE_* variables, and has the same defaults."""

import re
from functools import cached_property
from typing import Literal

from pydantic import field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from gpufence import names

Mode = Literal["Enforce", "Audit"]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="GPUFENCE_", frozen=True)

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

    def unit_mib(self, resource: str) -> int | None:
        """The size of one unit of a GPU resource: 0 if its name does not say, None if it is not a GPU."""
        if resource in self.shareable_resources:
            return 0
        for pattern in self.sized_resources:
            if match := pattern.fullmatch(resource):
                return int(match[1]) * 1024
        return None
