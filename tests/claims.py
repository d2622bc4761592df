"""Claims for NVIDIA's DRA driver, and pods that use them."""

import itertools

from devtools.waiting import wait_for
from gpufence.api import names
from tests.builders import container

_numbers = itertools.count(100_000)


def selectors(*expressions):
    return {"selectors": [{"cel": {"expression": each}} for each in expressions]}


def whole(**fields):
    return {"deviceClassName": names.GPU_CLASS, **fields}


def share(memory, *expressions, key="memory", **fields):
    shareable = selectors(*(expressions or ["device.allowMultipleAllocations"]))
    return whole(capacity={"requests": {key: memory}}, **shareable, **fields)


def claim(*requests, namespace="dev", name=None, template=False, metadata=None, **devices):
    """A request that is a list is one with alternatives."""
    listed = [
        {"name": f"r{n}"}
        | (
            {"firstAvailable": [one | {"name": f"o{m}"} for m, one in enumerate(each)]}
            if type(each) is list
            else {"exactly": each}
        )
        for n, each in enumerate(requests)
    ]
    spec = {"devices": {"requests": listed, **devices}}
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaimTemplate" if template else "ResourceClaim",
        "metadata": {"name": name or f"claim-{next(_numbers)}", "namespace": namespace, **(metadata or {})},
        "spec": {"spec": spec} if template else spec,
    }


def using(source):
    """The fields of a pod that uses a claim or template."""
    field = "resourceClaimName" if source["kind"] == "ResourceClaim" else "resourceClaimTemplateName"
    main = container(gpus=None, resources={"claims": [{"name": "gpu"}]})
    return {"containers": [main], "resourceClaims": [{"name": "gpu", field: source["metadata"]["name"]}]}


def claims_in(team, resource="resourceclaims"):
    return team.rest.items(f"{names.DRA_PATH}/namespaces/{team.namespace}/{resource}")


def running(team, count=1):
    return wait_for(
        lambda: len(pods := [p for p in team.pods() if p["status"]["phase"] == "Running"]) == count and pods
    )


def free_its_devices(team):
    team.rest.delete(f"/apis/batch/v1/namespaces/{team.namespace}/jobs")
    wait_for(lambda: team.delete_pods() or not team.pods())
    wait_for(lambda: not any(each["status"].get("allocation") for each in claims_in(team)))
