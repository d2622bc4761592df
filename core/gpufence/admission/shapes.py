"""The fields that a decision reads, checked as the API server would check them before any webhook is called."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError

from gpufence.documents import Document, FieldPath
from gpufence.kube.objects import Body, Pod, annotations_of, containers_of
from gpufence.quantities import QuantityError, parse_count
from gpufence.settings import Settings

Texts = dict[str, str | None] | None
Count = Annotated[int, Field(ge=0)] | None


class _Shape(BaseModel):
    model_config = ConfigDict(strict=True)


class _Metadata(_Shape):
    annotations: Texts = None
    labels: Texts = None
    ownerReferences: list[dict[str, Any]] | None = None


class _Variable(_Shape):
    name: str
    value: str | None = None


class _Resources(_Shape):
    limits: dict[str, Any] | None = None
    requests: dict[str, Any] | None = None
    claims: list[dict[str, str]] | None = None


class _Mount(_Shape):
    mountPath: str = ""


class _Toleration(_Shape):
    key: str | None = None
    operator: str | None = None
    value: str | None = None
    effect: str | None = None


class _Container(_Shape):
    name: str = ""
    env: list[_Variable] | None = None
    resources: _Resources | None = None
    volumeMounts: list[_Mount] | None = None


class _Requirement(_Shape):
    key: str
    operator: str
    values: list[str] | None = None


class _Term(_Shape):
    matchExpressions: list[_Requirement] | None = None
    matchFields: list[_Requirement] | None = None


class _NodeSelector(_Shape):
    nodeSelectorTerms: list[_Term] | None = None


class _NodeAffinity(_Shape):
    requiredDuringSchedulingIgnoredDuringExecution: _NodeSelector | None = None
    preferredDuringSchedulingIgnoredDuringExecution: list[Any] | None = None


class _Affinity(_Shape):
    nodeAffinity: _NodeAffinity | None = None
    podAffinity: dict[str, list[Any] | None] | None = None


class _PodClaim(_Shape):
    name: str = ""
    resourceClaimTemplateName: str | None = None


class _PodSpec(_Shape):
    containers: list[_Container]
    initContainers: list[_Container] | None = None
    nodeName: str | None = None
    nodeSelector: Texts = None
    tolerations: list[_Toleration] | None = None
    affinity: _Affinity | None = None
    resourceClaims: list[_PodClaim] | None = None


class _RollingUpdate(_Shape):
    model_config = ConfigDict(strict=False, coerce_numbers_to_str=True)
    maxSurge: Annotated[str, StringConstraints(pattern=r"^[0-9]{1,9}%?$")] | None = None


class _Strategy(_Shape):
    rollingUpdate: _RollingUpdate | None = None


class _FailureRule(_Shape):
    onPodConditions: list[dict[str, Any]] | None = None


class _FailurePolicy(_Shape):
    rules: list[_FailureRule] | None = None


class _WorkloadSpec(_Shape):
    replicas: Count = None
    parallelism: Count = None
    completions: Count = None
    backoffLimit: Count = None
    podFailurePolicy: _FailurePolicy | None = None
    strategy: _Strategy | None = None
    updateStrategy: _Strategy | None = None
    template: dict[str, Any] | None = None
    jobTemplate: "Workload | None" = None


class Workload(_Shape):
    """The fields of a built-in workload that gpufence reads, besides its template."""

    metadata: _Metadata | None = None
    spec: _WorkloadSpec


class _ClaimDevice(_Shape):
    deviceClassName: str | None = None
    count: Count = None
    selectors: list[dict[str, dict[str, str]]] | None = None
    capacity: dict[str, dict[str, Any] | None] | None = None


class _ClaimRequest(_ClaimDevice):
    exactly: _ClaimDevice | None = None
    firstAvailable: list[_ClaimDevice] | None = None


class _ClaimConfig(_Shape):
    opaque: dict[str, Any] | None = None


class _ClaimDevices(_Shape):
    requests: list[_ClaimRequest] | None = None
    config: list[_ClaimConfig] | None = None


class _ClaimSpec(_Shape):
    devices: _ClaimDevices | None = None
    spec: "_ClaimSpec | None" = None


class Claim(_Shape):
    """The fields of a ResourceClaim or its template that gpufence reads."""

    metadata: _Metadata = _Metadata()
    spec: _ClaimSpec


def is_well_formed(pod: Pod) -> bool:
    """For a template inside a custom resource, which the API server may not have checked at all."""
    try:
        _Metadata.model_validate(pod.get("metadata") or {})
        _PodSpec.model_validate(pod["spec"])
    except ValidationError:
        return False
    return None not in annotations_of(pod).values()


def check_pod(document: Document, pod: Pod, *, path: FieldPath, spec_path: FieldPath, settings: Settings) -> None:
    """A custom resource may hold a pod's spec under any name, hence the two paths."""
    document.validate(_Metadata, pod.get("metadata") or {}, (*path, "metadata"))
    if pod.get("spec") is None:
        raise document.error(spec_path, "required")
    document.validate(_PodSpec, pod["spec"], spec_path)
    for texts in ((pod.get("metadata") or {}).get("annotations") or {}, pod["spec"].get("nodeSelector") or {}):
        texts.update({key: "" for key, value in texts.items() if value is None})
    for field, index, container in containers_of(pod):
        check_counts(document, container.get("resources") or {}, (*spec_path, field, index, "resources"), settings)


def check_counts(document: Document, resources: Body, path: FieldPath, settings: Settings) -> None:
    counts: dict[str, int] = {}
    for section in ("limits", "requests"):
        for resource, text in (resources.get(section) or {}).items():
            if settings.unit_mib(resource) is None:
                continue
            try:
                count = parse_count("" if text is None else str(text))
            except QuantityError as error:
                raise document.error((*path, section, resource), str(error)) from error
            if counts.setdefault(resource, count) != count:
                message = f"{count} differs from the limit of {counts[resource]}, and Kubernetes needs the two equal"
                raise document.error((*path, section, resource), message)
