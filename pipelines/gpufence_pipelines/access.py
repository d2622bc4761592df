"""Who is calling, and whether they could have done this themselves."""

import asyncio

from gpufence.api import names
from gpufence.kube.client import Api
from gpufence.kube.objects import Json
from gpufence_pipelines.errors import Forbidden, Unauthorized
from gpufence_pipelines.resource import Pipeline

AUDIENCE = "gpufence"
"""A token for this audience is of no use against the API server itself."""


async def authenticate(api: Api, authorization: str) -> Json:
    scheme, _, token = authorization.partition(" ")
    if scheme.lower() != "bearer" or not token.strip() or not token.isascii():
        raise Unauthorized("send a Kubernetes token, as Authorization: Bearer TOKEN")
    for audiences in ([], [AUDIENCE]):
        asked = {"spec": {"token": token.strip(), "audiences": audiences}}
        status = (await api.request("POST", "/apis/authentication.k8s.io/v1/tokenreviews", asked))["status"]
        if status.get("authenticated"):
            return dict(status["user"])
    raise Unauthorized("the cluster does not accept this token")


async def authorize_pipeline(api: Api, user: Json, verb: str, *, namespace: str, name: str) -> None:
    await _authorize(api, user, verb=verb, group=names.GROUP, resource="gpupipelines", namespace=namespace, name=name)


async def authorize_scaling(api: Api, user: Json, pipeline: Pipeline) -> None:
    """Of every target, since any of them may be stopped to make room."""
    shared = {"verb": "patch", "group": "apps", "subresource": "scale", "namespace": pipeline.namespace}
    targets = (service.target for service in pipeline.spec.services)
    await asyncio.gather(
        *(_authorize(api, user, resource=f"{each.kind.lower()}s", name=each.name, **shared) for each in targets)
    )


async def _authorize(api: Api, user: Json, **attributes: str) -> None:
    spec = {"user": user["username"], "resourceAttributes": attributes}
    spec |= {key: user[key] for key in ("uid", "groups", "extra") if key in user}
    review = await api.request("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", {"spec": spec})
    if not review["status"]["allowed"]:
        what = "/".join(filter(None, (attributes["resource"], attributes.get("subresource"))))
        where = f"{attributes['name']} in namespace {attributes['namespace']}"
        raise Forbidden(f"{user['username']} may not {attributes['verb']} {what} {where}")
