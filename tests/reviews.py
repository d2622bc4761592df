"""Calling the webhook's port directly, as the API server would, or a stranger."""

import json
import ssl
from urllib.parse import urlsplit

import urllib3

from gpufence.api import names
from tests.builders import pod

CONFIGURATIONS = {
    phase: f"/apis/admissionregistration.k8s.io/v1/{kind}webhookconfigurations/gpufence"
    for phase, kind in (("mutate", "mutating"), ("validate", "validating"))
}


def _path_of(webhook):
    client = webhook["clientConfig"]
    return urlsplit(client["url"]).path if "url" in client else client["service"].get("path")


def path_in_use(rest, phase):
    """The one that no error quotes."""
    return next(
        _path_of(each) for each in rest.get(CONFIGURATIONS[phase])["webhooks"] if each["failurePolicy"] != "Fail"
    )


def exposed_path(rest, phase):
    """The one that the API server quotes to the user when a call fails."""
    (path,) = {
        _path_of(each) for each in rest.get(CONFIGURATIONS[phase])["webhooks"] if each["failurePolicy"] == "Fail"
    }
    return path


def review(body=None, **request):
    body = body or pod(namespace="default")
    namespace = body.get("metadata", {}).get("namespace", "default")
    fields = {"uid": "1", "kind": {"kind": "Pod"}, "operation": "CREATE", "namespace": namespace, "object": body}
    return {"request": fields | {"userInfo": {"username": "mallory"}} | request}


def stored_pod_review(team, name, **metadata):
    """What validation is sent for a pod that has been through mutation."""
    body = team.create(dry_run=True).checked()
    body["metadata"] |= {"name": name, "annotations": {names.USER_ANNOTATION: "mallory"}, **metadata}
    return review(body)


def tls_for(installation):
    return ssl.create_default_context(cadata=installation.cluster.ca.cert_pem.bytes().decode())


def post(installation, path, body, *, replica=0):
    url = f"https://127.0.0.1:{installation.webhooks[replica].port}{path}"
    with urllib3.PoolManager(ssl_context=tls_for(installation), retries=False) as pool:
        return pool.request("POST", url, body=body if isinstance(body, bytes) else json.dumps(body))
