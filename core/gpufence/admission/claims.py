"""Judging DRA claims, which reach NVIDIA GPUs without any resource count that could be metered."""

from gpufence.admission.decision import Context
from gpufence.admission.verdict import Verdict
from gpufence.kube.objects import Json, Pod, containers_of
from gpufence.refusals import UnmeteredClaim
from gpufence.requests.pods import read_request
from gpufence.settings import Settings

CLAIM_KINDS = (("resource.k8s.io", "ResourceClaim"), ("resource.k8s.io", "ResourceClaimTemplate"))
GPU_CLASSES = ("gpu.nvidia.com", "mig.nvidia.com")
_CLASS_AS_RESOURCE = {f"deviceclass.resource.kubernetes.io/{name}" for name in GPU_CLASSES}


def decide_claim(claim: Json, context: Context) -> Verdict:
    classes = [name for name in _device_classes(claim) if name in GPU_CLASSES]
    if not classes or context.settings.unmetered_claims == "Allow":
        return Verdict()
    return Verdict((UnmeteredClaim(project=context.project_name, kind=claim["kind"], device_class=classes[0]),))


def asks_only_for_metered_gpus(pod: Pod, settings: Settings) -> bool:
    """Whether a claim that the scheduler makes for this pod's extended resources has been charged."""
    by_class = any(
        _CLASS_AS_RESOURCE.intersection((container.get("resources") or {}).get("limits") or ())
        for _, _, container in containers_of(pod)
    )
    return bool(read_request(pod, settings).containers) and not by_class


def _device_classes(claim: Json) -> list[str | None]:
    spec = claim.get("spec") or {}
    spec = spec.get("spec") or spec
    # The class is named in a different place in each version of the API.
    classes = [spec.get("resourceClassName")]
    for request in (spec.get("devices") or {}).get("requests") or ():
        options = (request, request.get("exactly") or {}, *(request.get("firstAvailable") or ()))
        classes.extend(option.get("deviceClassName") for option in options)
    return classes
