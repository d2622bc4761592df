"""The chart's values schema. Unknown keys are errors, so that a misspelt value is never silently ignored."""

import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StringConstraints
from pydantic.alias_generators import to_camel
from pydantic.json_schema import GenerateJsonSchema

from gpufence.api.specs import NamespaceName

Anything = dict[str, Any]
Texts = dict[str, str]
Port = Annotated[int, Field(ge=1024, le=65535)]
Seconds = Annotated[float, Field(ge=0.1, le=60)]
Name = Annotated[str, StringConstraints(min_length=1)]
DenyOrAllow = Literal["Deny", "Allow"]


class _Section(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, extra="forbid")


class Switch(_Section):
    enabled: bool


class Image(_Section):
    # Without a tag, which has a value of its own.
    repository: Annotated[str, StringConstraints(pattern="^(.*/)?[^/:@]+$")]
    tag: str
    digest: Annotated[str, StringConstraints(pattern="^(sha256:[0-9a-f]{64})?$")]
    pull_policy: Literal["Always", "IfNotPresent", "Never"]
    pull_secrets: list[Name]


class Tls(_Section):
    mode: Literal["helm", "certManager", "existingSecret"]
    issuer_ref: Texts
    secret_name: str
    ca_bundle: str


class _Pods(_Section):
    metrics_port: Port
    resources: Anything
    priority_class_name: str
    node_selector: Texts
    tolerations: list[Anything]
    pod_annotations: Texts


class Server(_Pods):
    port: Port
    affinity: Anything


class NetworkPolicy(_Section):
    api_server_cidrs: list[Annotated[str, StringConstraints(pattern="^[0-9a-fA-F:.]+/[0-9]+$")]]


class Pipelines(Server, Switch):
    pass


class Webhook(Server):
    replicas: Annotated[int, Field(ge=0)]
    timeout_seconds: Annotated[int, Field(ge=2, le=30)]
    host_network: bool
    network_policy: NetworkPolicy


class Agent(_Pods, Switch):
    interval_seconds: Seconds
    nvml_timeout_seconds: Seconds
    stale_after_seconds: Annotated[int, Field(ge=180, le=86400)]
    idle_watts: Annotated[float, Field(ge=0, le=5000)]
    runtime_class_name: str
    nri: bool
    driver_root: Annotated[str, StringConstraints(pattern="^(/.*)?$")]
    privileged: bool
    mig_monitoring: bool
    kubelet_root: Annotated[str, StringConstraints(pattern="^/")]
    simulate: Anything
    gpu_node_labels: Texts


class DevicePlugin(_Section):
    vendor: Literal["NVIDIA", "GKE"]
    several_units_on: list[Literal["mps", "time-slicing"]]


class Watchdog(_Section):
    grace_seconds: Annotated[int, Field(ge=1, le=86400)]
    evictions_per_minute: Annotated[int, Field(ge=0, le=1000)]


class PodMonitor(Switch):
    interval: Annotated[str, StringConstraints(pattern="^[0-9]+[sm]$")]


class MetricsPolicy(Switch):
    namespaces: list[NamespaceName]


class Monitoring(_Section):
    network_policy: MetricsPolicy
    pod_monitor: PodMonitor
    rules: Switch
    dashboard: Switch
    labels: Texts


class Values(_Section):
    image: Image
    mode: Literal["Enforce", "Audit"]
    unassigned_namespaces: DenyOrAllow
    unmetered_claims: DenyOrAllow
    exempt_namespaces: list[NamespaceName]
    shareable_resources: list[Name]
    sized_resources: list[Annotated[str, StringConstraints(pattern=r"\([^?]")]]
    device_plugin: DevicePlugin
    trusted_creators: list[Name]
    max_waiting_pods: Annotated[int, Field(ge=1, le=10**6)]
    custom_workload_groups: list[Annotated[str, StringConstraints(pattern=r"^[-a-z0-9]+([.][-a-z0-9]+)+$")]]
    watchdog: Watchdog
    recovery: Switch
    monitoring: Monitoring
    crds: Switch
    tls: Tls
    webhook: Webhook
    agent: Agent
    pipelines: Pipelines
    cleanup: Switch
    # Helm adds these when the chart is a dependency of another.
    global_: Anything = Field({}, alias="global")
    enabled: bool = True


class _Plain(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def schema() -> str:
    document = Values.model_json_schema(schema_generator=_Plain, ref_template="#/definitions/{model}")
    document["definitions"] = document.pop("$defs")
    return json.dumps({"$schema": "http://json-schema.org/draft-07/schema#", **document}, indent=2) + "\n"
