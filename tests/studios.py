"""The example pipeline: speech, video and image, within 22Gi."""

from devtools.local.rest import path_of
from devtools.waiting import wait_for
from gpufence.api import names
from gpufence.kube.conditions import find_condition
from gpufence_pipelines.client import PipelineClient
from tests.builders import workload

SERVICES = {
    "speech": ("4Gi", 50, ["transcribe", 2]),
    "video": ("4Gi", 40, [2]),
    "image": ("20Gi", 100, ["render", 4]),
}


class Studio:
    """`make_container` is given each service's name. Other arguments change that service's entry."""

    def __init__(self, team, make_container, *, url, ca_file, **changes):
        self.team, self.rest, self.url, self.ca_file = team, team.rest, url, ca_file
        services = []
        for name, (memory, priority, phases) in SERVICES.items():
            kind = "StatefulSet" if name == "video" else "Deployment"
            self.rest.create(
                workload(kind, team.pod(make_container(name), memory=memory), name=name, replicas=0)
            ).checked()
            entry = {"name": name, "target": {"kind": kind, "name": name}, "priority": priority, "phases": phases}
            services.append(entry | changes.get(name, {}))
        metadata = {"name": "studio", "namespace": team.namespace}
        self.body = {"apiVersion": names.API_VERSION, "kind": "GPUPipeline", "metadata": metadata}
        self.body["spec"] = {"memoryBudget": "22Gi", "services": services}
        self.path = path_of(self.body)
        self.rest.create(self.body).checked()
        self.token = account_token(self.rest, team.namespace, "caller", "edit")

    def client(self, token=None):
        return PipelineClient(
            self.url, namespace=self.team.namespace, name="studio", token=token or self.token, ca_file=self.ca_file
        )

    def running(self):
        return sorted(pod["metadata"]["labels"]["app"] for pod in self.team.live_pods())

    def ready(self):
        return find_condition(self.rest.get(self.path), "Ready")

    def wait_for(self, reason, message=""):
        wait_for(
            lambda: (ready := self.ready()).get("reason") == reason and message in ready["message"], reason, seconds=90
        )


def account_token(rest, namespace, name, role, **spec):
    metadata = {"name": name, "namespace": namespace}
    rest.apply({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata}).checked()
    reference = {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": role}
    binding = {
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "RoleBinding",
        "metadata": metadata,
        "roleRef": reference,
    }
    rest.apply(binding | {"subjects": [{"kind": "ServiceAccount", **metadata}]}).checked()
    asked = {"user": f"system:serviceaccount:{namespace}:{name}"}
    asked["resourceAttributes"] = {"namespace": namespace, "group": names.GROUP, "resource": "gpupipelines"}
    asked["resourceAttributes"]["verb"] = "get" if role == "view" else "patch"
    review = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
    wait_for(lambda: rest.request("POST", review, {"spec": asked}).checked()["status"]["allowed"])
    path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{name}/token"
    return rest.request("POST", path, {"spec": spec}).checked()["status"]["token"]
