"""Projects that list GPU models."""

from gpufence.api import names

PRODUCT = "nvidia.com/gpu.product"


def model(name, **quota):
    return {"name": name, "nodeSelector": {PRODUCT: name.upper()}} | ({"quota": quota} if quota else {})


def wants(name):
    return {"annotations": {names.MODEL_ANNOTATION: name}}


def model_of(pod):
    """Checks that the pod is also pinned to it."""
    name = pod["metadata"]["labels"][names.MODEL_LABEL]
    assert pod["spec"]["nodeSelector"][PRODUCT] == name.upper()
    return name


def used_by_model(team):
    return {each["name"]: each["used"]["gpus"] for each in team.status().get("models", ())}
