"""Removing a scheduling gate from a pod."""

import re
from collections.abc import Mapping

from gpufence.kube.client import Api
from gpufence.kube.errors import ApiError
from gpufence.kube.pods import PodReference

_OTHER_UID = re.compile("metadata.uid: |Precondition failed: UID")


async def remove_gate(api: Api, pod: PodReference, gate: str, *, annotations: Mapping[str, str] | None = None) -> bool:
    """Return False if the pod is gone. It does no harm to do this twice, or beside the owners of other gates."""
    # A UID cannot change, so the patch fails on a later pod of the same name.
    metadata = {"uid": pod.uid, "annotations": annotations} if annotations else {"uid": pod.uid}
    patch = {"metadata": metadata, "spec": {"schedulingGates": [{"name": gate, "$patch": "delete"}]}}
    try:
        await api.patch(pod.path, patch, strategic=True)
    except ApiError as error:
        if error.status == 404 or (error.status in (409, 422) and _OTHER_UID.search(str(error))):
            return False
        raise
    return True
