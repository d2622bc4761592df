"""The names and lists that the chart's CEL and rules must repeat, as Helm templates."""

import json
import re

from gpufence.admission import edits, unmetered
from gpufence.admission.workloads import TEMPLATE_PATHS, resource_of
from gpufence.api import names
from gpufence.requests.pods import NO_DEVICES
from gpufence_pipelines.resource import REQUEST_ANNOTATION


def _cel_list(items: tuple[str, ...]) -> str:
    return "[" + ", ".join(f"'{item}'" for item in items) + "]"


def _amounts_or(*others: str) -> str:
    """A pattern for the annotations that state an amount, and these others."""
    whole = [f"{key}$" for key in (*names.REQUEST_ANNOTATIONS, *others)]
    # A backslash would need escaping again in CEL.
    return re.sub("[.]", "[.]", f"^({'|'.join([*whole, *names.CONTAINER_PREFIXES])})")


def _workload_rules() -> str:
    rules = []
    for group in dict.fromkeys(group for group, _ in TEMPLATE_PATHS):
        rule = {
            "apiGroups": [group],
            "apiVersions": ["v1"],
            "resources": [resource_of(kind) for its_group, kind in TEMPLATE_PATHS if its_group == group],
            "operations": ["CREATE", "UPDATE"],
            "scope": "Namespaced",
        }
        rules.append(f"- {json.dumps(rule)}")
    return "\n".join(rules)


def template() -> str:
    constants = {
        "keyPrefix": f"{names.GROUP}/",
        "projectLabel": names.PROJECT_LABEL,
        "sharingLabel": names.SHARING_LABEL,
        "pauseLabel": names.PAUSE_LABEL,
        "otherSchedulersAnnotations": _cel_list(unmetered.KAI_ANNOTATIONS),
        "otherSchedulersResources": _cel_list(unmetered.HAMI_RESOURCES),
        "meteringLabel": names.METERING_LABEL,
        "podUidAnnotation": names.POD_UID_ANNOTATION,
        "templatePrefix": names.TEMPLATE_PREFIX,
        "quotaGate": names.QUOTA_GATE,
        "releasedAtAnnotation": names.RELEASED_AT_ANNOTATION,
        "preemptedAtAnnotation": names.PREEMPTED_AT_ANNOTATION,
        "lenderLabel": names.LENDER_LABEL,
        "modelLabel": names.MODEL_LABEL,
        "userAnnotation": names.USER_ANNOTATION,
        "ticketLabel": names.TICKET_LABEL,
        "creatorAnnotation": names.CREATOR_ANNOTATION,
        "scaleUpAnnotation": names.SCALE_UP_ANNOTATION,
        "soleCreatorAnnotation": names.SOLE_CREATOR_ANNOTATION,
        "prepareAnnotation": REQUEST_ANNOTATION,
        "immutableAnnotations": _amounts_or(*names.RECORD_ANNOTATIONS, *names.LINE_ANNOTATIONS),
        "amountAnnotations": _amounts_or(),
        "restartAnnotation": edits.RESTART_ANNOTATION,
        "placementFields": _cel_list(edits.PLACEMENT),
        "healthCondition": names.HEALTH_CONDITION,
        "devicesVariable": names.DEVICES_VARIABLE,
        "noDevices": _cel_list(NO_DEVICES),
        "gpuClasses": _cel_list(names.GPU_CLASSES),
        "workloadResources": _workload_rules(),
    }
    parts = ["{{/* Written by `make generate` from devtools/generate/constants.py. */}}"]
    parts += (f'{{{{- define "gpufence.{name}" -}}}}\n{text}\n{{{{- end -}}}}' for name, text in constants.items())
    return "\n\n".join(parts) + "\n"
