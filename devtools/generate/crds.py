"""The chart's CRDs, from the types that the code itself reads and writes."""

from typing import Any, NamedTuple

import yaml
from pydantic import BaseModel, TypeAdapter

from gpufence.api import names
from gpufence.api.specs import ConfigSpec, ProjectSpec
from gpufence.api.statuses import AMOUNTS_SCHEMA, ConfigStatus, ProjectStatus
from gpufence.kube.objects import Json
from gpufence.quota.dimensions import RESOURCES
from gpufence_pipelines.resource import PipelineSpec, PipelineStatus


class Column(NamedTuple):
    name: str
    path: str
    type: str = "string"
    wide: bool = False


class Kind(NamedTuple):
    name: str
    short_name: str
    scope: str
    spec: type[BaseModel]
    status: Json
    columns: list[Column]
    rules: tuple[Json, ...] = ()
    switch: str = ".Values.crds.enabled"

    @property
    def plural(self) -> str:
        return f"{self.name.lower()}s"


def _field(kind: str, description: str, **more: Any) -> Json:
    return {"type": kind, "description": description, **more}


def _object(description: str, **properties: Json) -> Json:
    return _field("object", description, properties=properties)


def _schema_of(shape: type) -> Json:
    schema = TypeAdapter[Any](shape).json_schema()
    return _structural(schema, schema.get("$defs", {}))


def _amounts() -> Json:
    fields = {
        name: _field("string" if each.is_memory else "integer", each.description) for name, each in RESOURCES.items()
    }
    return {"type": "object", "properties": fields}


def _structural(schema: Json, definitions: Json) -> Json:
    """Kubernetes takes no references, titles or null alternatives."""
    schema = dict(schema)
    if AMOUNTS_SCHEMA.items() <= schema.items():
        return _amounts() | {"description": schema["description"]}
    if options := schema.pop("anyOf", None):
        schema = next(option for option in options if option.get("type") != "null") | schema
    if reference := schema.pop("$ref", None):
        schema = definitions[reference.rpartition("/")[2]] | schema
    schema = {key: value for key, value in schema.items() if key not in ("title", "$defs")}
    # Any other default would be written into every stored object.
    if "enum" not in schema:
        schema.pop("default", None)
    if "exclusiveMinimum" in schema:
        schema["minimum"] = schema.pop("exclusiveMinimum") + 1
    if "description" in schema:
        schema["description"] = " ".join(schema["description"].split())
    if schema.get("additionalProperties") is False:
        del schema["additionalProperties"]
    for key in ("items", "additionalProperties"):
        if key in schema:
            schema[key] = _structural(schema[key], definitions)
    if "properties" in schema:
        schema["properties"] = {name: _structural(each, definitions) for name, each in schema["properties"].items()}
    return schema


# A project's status is written at every admission. As one value, it spares the API server tracking each field's owner.
_ATOMIC = {"x-kubernetes-map-type": "atomic"}
_READY = Column("Ready", '.status.conditions[?(@.type=="Ready")].status')
_AGE = Column("Age", ".metadata.creationTimestamp", "date")

KINDS = [
    Kind(
        "GPUProject",
        "gpuproj",
        "Cluster",
        ProjectSpec,
        _schema_of(ProjectStatus) | _ATOMIC,
        [
            _READY,
            Column("Mode", ".status.mode"),
            Column("Pods", ".status.used.pods", "integer"),
            Column("Waiting", ".status.waitingPods", "integer"),
            Column("GPUs", ".status.used.gpus", "integer"),
            Column("GPU-Quota", ".spec.quota.gpus", "integer"),
            Column("Memory", ".status.used.memory"),
            Column("Memory-Quota", ".spec.quota.memory"),
            Column("Threads", ".status.used.threadPercentage", "integer", wide=True),
            Column("Thread-Quota", ".spec.quota.threadPercentage", wide=True),
            Column("Uncapped", ".status.uncappedPods", "integer", wide=True),
            _AGE,
        ],
    ),
    Kind(
        "MPSConfig",
        "mps",
        "Namespaced",
        ConfigSpec,
        _schema_of(ConfigStatus),
        [
            _READY,
            Column("Project", ".status.project"),
            Column("Memory", ".status.defaults.memory"),
            Column("Threads", ".status.defaults.threadPercentage", "integer"),
            Column("Max-Memory", ".status.max.memory"),
            Column("Max-Threads", ".status.max.threadPercentage", "integer"),
            _AGE,
        ],
        (
            {
                "rule": f"self.metadata.name == '{names.CONFIG_NAME}'",
                "message": 'a namespace has one MPSConfig, and it must be named "default"',
            },
        ),
    ),
    Kind(
        "GPUPipeline",
        "gpupipe",
        "Namespaced",
        PipelineSpec,
        _schema_of(PipelineStatus),
        [
            _READY,
            Column("Wanted", ".spec.phase"),
            Column("Phase", ".status.phase"),
            Column("Used", ".status.memoryUsed"),
            Column("Budget", ".spec.memoryBudget"),
            Column("Reason", '.status.conditions[?(@.type=="Ready")].reason'),
            _AGE,
        ],
        switch="and .Values.crds.enabled .Values.pipelines.enabled",
    ),
]


def template(kind: Kind) -> str:
    spec = _schema_of(kind.spec)
    schema = _object(spec["description"], spec=spec, status=kind.status)
    schema["properties"] = {
        "apiVersion": _field("string", "The version of this schema."),
        "kind": _field("string", "The kind of this object."),
        # A project's name goes into a pod label.
        "metadata": {"type": "object", "properties": {"name": {"type": "string", "maxLength": 63}}},
        **schema["properties"],
    }
    if spec.get("required"):
        schema["required"] = ["spec"]
    if kind.rules:
        schema["x-kubernetes-validations"] = list(kind.rules)
    columns = [
        {"name": column.name, "type": column.type, "jsonPath": column.path} | ({"priority": 1} if column.wide else {})
        for column in kind.columns
    ]
    version = {
        "name": names.VERSION,
        "served": True,
        "storage": True,
        "subresources": {"status": {}},
        "additionalPrinterColumns": columns,
        "schema": {"openAPIV3Schema": schema},
    }
    crd_names = {
        "kind": kind.name,
        "plural": kind.plural,
        "singular": kind.name.lower(),
        "shortNames": [kind.short_name],
        "categories": ["gpufence"],
    }
    body = {"spec": {"group": names.GROUP, "scope": kind.scope, "names": crd_names, "versions": [version]}}
    return f"""\
{{{{- /* Written by `make generate` from devtools/generate/crds.py. */ -}}}}
{{{{- if {kind.switch} -}}}}
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: {kind.plural}.{names.GROUP}
  labels:
    {{{{- include "gpufence.labels" (list . "crds") | nindent 4 }}}}
  annotations:
    helm.sh/resource-policy: keep
{yaml.dump(body, Dumper=_WithoutAliases, sort_keys=False, width=110)}{{{{- end }}}}
"""


class _WithoutAliases(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True
