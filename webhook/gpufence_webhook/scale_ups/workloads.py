"""Reading a Deployment's ReplicaSets, and writing a workload's records. Workloads are never cached."""

from collections.abc import AsyncIterator, Mapping

from gpufence.admission.patch import annotation_operations
from gpufence.admission.workloads import resource_of, workload_path
from gpufence.kube.client import Api
from gpufence.kube.objects import Json, controller_of
from gpufence.kube.selectors import as_query


async def replica_sets_of(api: Api, deployment: Json) -> AsyncIterator[Json]:
    metadata = deployment["metadata"]
    path = f"/apis/apps/v1/namespaces/{metadata['namespace']}/replicasets"
    async for each in api.each(path, {"labelSelector": as_query(deployment["spec"]["selector"])}):
        if (owner := controller_of(each)) and owner["uid"] == metadata["uid"]:
            yield each | {"kind": "ReplicaSet"}


def path_of(workload: Json) -> str:
    return workload_path(workload["metadata"]["namespace"], resource_of(workload["kind"]), workload["metadata"]["name"])


async def write_records(api: Api, workload: Json, records: Mapping[str, str | None]) -> None:
    """Fails with a 422 if the workload has been edited since it was read. Its status may change all the time."""
    metadata = workload["metadata"]
    unchanged = [
        {"op": "test", "path": f"/metadata/{field}", "value": metadata.get(field)}
        for field in ("uid", "generation", "annotations")
    ]
    patch = [*unchanged, *annotation_operations(workload, records)]
    await api.request("PATCH", path_of(workload), patch, content_type="application/json-patch+json")
