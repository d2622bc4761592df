"""Making the API server fail the webhook's own requests."""

from contextlib import contextmanager

from devtools.waiting import wait_for

ROLE = "/apis/rbac.authorization.k8s.io/v1/clusterroles/gpufence-webhook"


@contextmanager
def without_right(installation, resource, probe):
    """The API server answers the webhook's requests for this resource with an error."""
    rest, own = installation.cluster.rest, installation.account("webhook").rest
    rules = rest.get(ROLE)["rules"]
    fewer = [
        rule | {"resources": [each for each in rule["resources"] if each != resource] or ["none"]} for rule in rules
    ]
    rest.patch(ROLE, {"rules": fewer}).checked()
    wait_for(lambda: own.request(*probe).status == 403)
    try:
        yield
    finally:
        rest.patch(ROLE, {"rules": rules}).checked()
        wait_for(lambda: own.request(*probe).status != 403)
