"""Which model a pod wants or has, and what it needs of a node."""

import orjson

from gpufence.api import names
from gpufence.kube.objects import Json, Pod, annotations_of, labels_of
from gpufence.kube.selectors import REQUIRED, required_terms
from gpufence.quota.dimensions import GPUS
from gpufence.quota.models import NodeNeeds
from gpufence.requests.grants import Grant, effective_request
from gpufence.requests.templates import Template, templates_named_by

# The accountant keeps them for each waiting pod.
MAX_CONSTRAINT_BYTES = 8 * 2**10


def wanted_model(pod: Pod) -> str:
    return annotations_of(pod).get(names.MODEL_ANNOTATION, "")[:64]


def pinned_model(pod: Pod) -> str:
    return labels_of(pod).get(names.MODEL_LABEL) or ""


def needs_of(pod: Pod, grant: Grant) -> NodeNeeds:
    """The pod's affinity counts with whatever gpufence has added to it."""
    spec = pod.get("spec") or {}
    constraints: Json = {key: spec.get(key) for key in ("nodeName", "nodeSelector", "tolerations") if spec.get(key)}
    if terms := required_terms(spec):
        constraints["affinity"] = {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}}
    text = orjson.dumps(constraints, default=str)

    units = {name: usage[GPUS] for name, usage in effective_request(grant.containers, exclusive=False).items()}
    sizes = [each.memory_mib or (each.request.memory_mib or (0,))[0] for each in grant.containers]
    if claims := [use for use in grant.claims if use.gpus]:
        units[names.GPU_CLASS] = sum(use.exclusive_gpus for use in claims)
        sizes += (use.memory_mib // use.gpus for use in claims)
        sizes += (template.memory_mib for name in templates_named_by(pod) if (template := Template.named(name)))
    return NodeNeeds(
        constraints=text if len(text) <= MAX_CONSTRAINT_BYTES else None,
        units=tuple(sorted(units.items())),
        memory_mib=max(sizes, default=0),
        names_a_claim=any(use.kind != "own" for use in claims),
    )
