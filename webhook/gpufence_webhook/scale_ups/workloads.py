"""Reading a Deployment's ReplicaSets, and writing a workload's records. Workloads are never cached."""

from collections.abc import AsyncIterator, Mapping

from gpufence.admission.scale_ups import ScaleUp
from gpufence.admission.workloads import resource_of, workload_path
from gpufence.api import names
from gpufence.kube.client import Api
from gpufence.kube.objects import Json, controller_of
from gpufence.kube.selectors import as_query


async def replica_sets_of(api: Api, deployment: Json, *, orphans: bool = False) -> AsyncIterator[Json]:
    """With `orphans`, those that it would adopt instead."""
    metadata = deployment["metadata"]
    path = f"/apis/apps/v1/namespaces/{metadata['namespace']}/replicasets"
    async for each in api.each(path, {"labelSelector": as_query(deployment["spec"]["selector"])}):
        if (controller_of(each) or {}).get("uid") == (None if orphans else metadata["uid"]):
            yield each | {"kind": "ReplicaSet"}


def path_of(workload: Json) -> str:
    return workload_path(workload["metadata"]["namespace"], resource_of(workload["kind"]), workload["metadata"]["name"])


async def write_records(api: Api, workload: Json, records: Mapping[str, str | None]) -> None:
    """Conflicts if the workload has changed since it was read, unless all that is written is a new scale-up."""
    is_new = records.keys() == {names.SCALE_UP_ANNOTATION} and ScaleUp.on(workload) is None
    precondition = "uid" if is_new else "resourceVersion"
    await api.patch(
        path_of(workload), {"metadata": {precondition: workload["metadata"][precondition], "annotations": records}}
    )
