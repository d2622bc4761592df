"""What the cluster has of NVIDIA's DRA driver, and the claim templates that gpufence keeps."""

from typing import Any

from gpufence.admission.dra import DraSupport, is_gpu, is_shareable_gpu
from gpufence.api import names
from gpufence.kube.client import Api
from gpufence.kube.errors import ApiError
from gpufence.kube.informer import Informer
from gpufence.kube.objects import Json
from gpufence.requests.templates import Template


class DraCache:
    """All three informers are empty on a cluster without the API."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self.classes: Informer[bool] = Informer(
            api,
            f"{names.DRA_PATH}/deviceclasses",
            convert=bool,
            params={"fieldSelector": f"metadata.name={names.GPU_CLASS}"},
            optional=True,
        )
        self.slices: Informer[bool] = Informer(
            api,
            f"{names.DRA_PATH}/resourceslices",
            convert=_is_shareable,
            on_change=self._slice_changed,
            params={"fieldSelector": f"spec.driver={names.DRA_DRIVER}"},
            optional=True,
        )
        self.templates: Informer[tuple[str, str, str]] = Informer(
            api,
            f"{names.DRA_PATH}/resourceclaimtemplates",
            convert=lambda body: (body["metadata"]["namespace"], body["metadata"]["name"], body["metadata"]["uid"]),
            params={"labelSelector": names.TEMPLATE_LABEL},
            optional=True,
        )
        self._shareable_slices = 0

    @property
    def informers(self) -> dict[str, Informer[Any]]:
        return {"deviceclasses": self.classes, "resourceslices": self.slices, "resourceclaimtemplates": self.templates}

    @property
    def support(self) -> DraSupport:
        return DraSupport(
            has_api=self.classes.is_served,
            has_class=bool(self.classes.records),
            has_gpus=bool(self.slices.records),
            has_shareable_gpus=self._shareable_slices > 0,
        )

    async def ensure_template(self, namespace: str, name: str) -> None:
        if f"{namespace}/{name}" in self.templates.records or (template := Template.named(name)) is None:
            return
        try:
            path = f"{names.DRA_PATH}/namespaces/{namespace}/resourceclaimtemplates"
            await self._api.request("POST", path, template.body())
        except ApiError as error:
            if error.status != 409:
                raise

    def _slice_changed(self, old: bool | None, new: bool | None) -> None:
        self._shareable_slices += bool(new) - bool(old)


def _is_shareable(resource_slice: Json) -> bool | None:
    """None for a slice without GPUs."""
    devices = resource_slice["spec"].get("devices") or ()
    return any(map(is_shareable_gpu, devices)) if any(map(is_gpu, devices)) else None
