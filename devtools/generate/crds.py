"""The chart's CRDs. Specs come from the models that the code validates with; statuses are described here."""

from typing import Any, NamedTuple

import yaml
from pydantic import BaseModel

from gpufence.api import names
from gpufence.api.specs import ConfigSpec, ProjectSpec
from gpufence.kube.objects import Json
from gpufence_pipelines.resource import PipelineSpec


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


def _amounts(description: str) -> Json:
    return _object(
        description,
        gpus=_field("integer", "GPU units."),
        exclusiveGpus=_field("integer", "Whole GPUs."),
        memory=_field("string", "GPU memory."),
        threadPercentage=_field("integer", "Threads, where 100 is one GPU's worth."),
        pods=_field("integer", "GPU pods."),
    )


def _status(conditions: str, **properties: Json) -> Json:
    condition = {
        "type": "object",
        "required": ["type", "status"],
        "properties": {
            **{name: {"type": "string"} for name in ("type", "status", "reason", "message")},
            "lastTransitionTime": {"type": "string", "format": "date-time"},
            "observedGeneration": {"type": "integer"},
        },
    }
    return _object(
        "Written by gpufence.",
        observedGeneration=_field("integer", "The generation of the spec that this status is about."),
        conditions=_field("array", conditions, items=condition),
        **properties,
    )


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
        _status(
            "Ready; and NamespaceConflict, OverQuota or UnknownFields while they hold.",
            mode=_field("string", "The mode in force: Audit if either the project or the chart says so."),
            namespaces=_field("array", "The namespaces that belong to this project.", items={"type": "string"}),
            used=_amounts("The sums over the project's live pods."),
            uncappedPods=_field(
                "integer", "Live GPU pods that lack a limit: older than gpufence or the limit, or from Audit."
            ),
            holds=_field(
                "array",
                "Quota that holdAfterStop keeps for users whose pods have ended. It is not part of used.",
                items=_object(
                    "One user's holds.",
                    user=_field("string", "Whose next pods can use it."),
                    held=_amounts("How much."),
                    until=_field("string", "When the last of it expires.", format="date-time"),
                ),
            ),
            ledger=_field("string", "gpufence's own record of sums and reservations. Its format may change."),
        )
        | _ATOMIC,
        [
            _READY,
            Column("Mode", ".status.mode"),
            Column("Pods", ".status.used.pods", "integer"),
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
        _status(
            "Ready. Its reason is Clamped where a tighter ceiling overrides this config.",
            project=_field("string", "The project of this namespace."),
            mode=_field("string", "The mode in force."),
            defaults=_amounts("The defaults in force."),
            max=_amounts("The ceilings in force."),
            quota=_amounts("The project's quota."),
            used=_amounts("The sums over the project's live pods. Only in a project of up to five namespaces."),
        ),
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
        _status(
            "Ready, while the wanted phase's services are. Otherwise its reason is Preparing, or names the failure.",
            phase=_field("string", "The phase that was reached last."),
            memoryUsed=_field("string", "What the running services take of the budget."),
            observedRequest=_field(
                "string", "The last value of the annotation gpufence.dev/prepare that was acted on."
            ),
            transition=_object(
                "The transition under way, which a restarted controller finishes.",
                phase=_field("string", "The phase that it prepares."),
                service=_field("string", "Or the one service that it ensures."),
                force=_field("boolean", "Whether it may stop held services."),
            ),
            services=_field(
                "array",
                "Each service as it is now.",
                items=_object(
                    "One service.",
                    name=_field("string", "Its name."),
                    state=_field("string", "Missing, Stopped, Starting, WarmingUp, Ready or Stopping."),
                    readyReplicas=_field("integer", "Its ready pods."),
                    memory=_field("string", "What it takes of the budget when it runs."),
                    heldBy=_field("array", "Who is using it.", items={"type": "string"}),
                ),
            ),
        ),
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
    model = kind.spec.model_json_schema()
    spec = _structural(model, model.get("$defs", {}))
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


def _structural(schema: Json, definitions: Json) -> Json:
    """Kubernetes takes no references, titles or null alternatives."""
    schema = dict(schema)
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
