"""Patching one pod, and no later one of its name: above all, to remove a scheduling gate."""

import re
from collections.abc import Mapping
from contextlib import suppress

from gpufence.kube.client import Api
from gpufence.kube.errors import ApiError
from gpufence.kube.objects import Json, gates_of
from gpufence.kube.pods import PodReference

_OTHER_UID = re.compile("metadata.uid: |Precondition failed: UID")
_REFUSED_WITH_A_500 = re.compile("failed calling webhook|request is too large|message larger than max")


def is_refused(error: ApiError) -> bool:
    """Whether a patch has certainly not been made, and trying it again at once would not help."""
    return error.status in (400, 403, 413, 422) or bool(_REFUSED_WITH_A_500.search(str(error)))


async def remove_gate(api: Api, pod: PodReference, gate: str, *, annotations: Mapping[str, str] | None = None) -> bool:
    """Return False if the pod is gone. It does no harm to do this twice, or beside the owners of other gates."""
    return await patch_pod(api, pod, {"annotations": annotations} if annotations else {}, _without(gate)) is not None


async def remove_gate_with(
    api: Api, pod: PodReference, gate: str, *, metadata: Json, selector: Mapping[str, str]
) -> bool:
    """For changes that must come with the release or not at all. Return False if the pod or its gate is gone."""
    body = await api.find(pod.path)
    if body is None or body["metadata"]["uid"] != pod.uid or gate not in gates_of(body):
        return False
    version = {"resourceVersion": body["metadata"]["resourceVersion"]}
    spec = _without(gate) | ({"nodeSelector": selector} if selector else {})
    patched = await patch_pod(api, pod, metadata | version, spec)
    if patched and selector and _has_applied_selector(body):
        # A nodeSelector has one owner. Were that us, applying the manifest again would be a conflict.
        others = [each for each in patched["metadata"]["managedFields"] if not _owns_selector(each)]
        with suppress(ApiError):
            await patch_pod(api, pod, {"managedFields": others})
    return patched is not None


def _has_applied_selector(pod: Json) -> bool:
    managers = pod["metadata"].get("managedFields", ())
    return any(each["operation"] == "Apply" and _owns_selector(each) for each in managers)


def _owns_selector(manager: Json) -> bool:
    return "f:nodeSelector" in manager.get("fieldsV1", {}).get("f:spec", {})


async def patch_pod(api: Api, pod: PodReference, metadata: Json, spec: Json | None = None) -> Json | None:
    """Return the pod, or None if it is gone. A UID cannot change, so the patch fails on a later pod of its name."""
    patch = {"metadata": {"uid": pod.uid, **metadata}} | ({"spec": spec} if spec else {})
    try:
        return await api.patch(pod.path, patch, strategic=True)
    except ApiError as error:
        if error.status == 404 or (error.status in (409, 422) and _OTHER_UID.search(str(error))):
            return None
        raise


def _without(gate: str) -> Json:
    return {"schedulingGates": [{"name": gate, "$patch": "delete"}]}
