"""Events by which the replicas tell each other something. They need no cleaning up."""

from gpufence.api import names
from gpufence.kube.client import Api
from gpufence.kube.events import create_event


async def create_own_event(api: Api, namespace: str, *, name: str, reason: str, message: str) -> bool:
    """In gpufence's namespace, where no tenant can make or delete one. False if there is one of that name already."""
    lease = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "name": names.LEASE_NAME, "namespace": namespace}
    return await create_event(api, lease, name=name, reason=reason, message=message, kind="Normal")
