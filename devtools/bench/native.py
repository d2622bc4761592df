"""The baseline, Kubernetes' own way: a ResourceQuota, and a MutatingAdmissionPolicy that adds the same variables."""

from collections.abc import Iterator
from contextlib import contextmanager

from devtools.bench.rig import fresh_installation, gpu_pod, gpu_project
from devtools.local.control_plane import ControlPlane
from devtools.local.installation import Installation
from devtools.waiting import wait_for
from gpufence.api import names

_API_FLAGS = (
    "--feature-gates=MutatingAdmissionPolicy=true",
    "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
)


_NATIVE_PATCH = """Object{spec: Object.spec{containers: object.spec.containers.map(c, Object.spec.containers{
  name: c.name, env: [
    Object.spec.containers.env{name: 'GPU_QUOTA', value: '1000000'},
    Object.spec.containers.env{name: 'CUDA_MPS_PINNED_DEVICE_MEM_LIMIT', value: '0=2048M'},
    Object.spec.containers.env{name: 'CUDA_MPS_ACTIVE_THREAD_PERCENTAGE', value: '25'}]})}}"""


def _set_up_native(cluster: ControlPlane) -> None:
    cluster.create_namespace("native")
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}
    policy = {
        "matchConstraints": {
            "resourceRules": [rule],
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "native"}},
        },
        "reinvocationPolicy": "IfNeeded",
        "mutations": [{"patchType": "ApplyConfiguration", "applyConfiguration": {"expression": _NATIVE_PATCH}}],
    }
    shared = {"apiVersion": "admissionregistration.k8s.io/v1beta1", "metadata": {"name": "native"}}
    quota = {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "gpus", "namespace": "native"}}
    for body in (
        shared | {"kind": "MutatingAdmissionPolicy", "spec": policy},
        shared | {"kind": "MutatingAdmissionPolicyBinding", "spec": {"policyName": "native"}},
        quota | {"spec": {"hard": {"requests.nvidia.com/gpu": "1000000"}}},
    ):
        cluster.rest.create(body).checked()
    wait_for(lambda: names.MEMORY_VARIABLE in str(cluster.rest.create(gpu_pod("native"), dry_run=True).body))


def clear(cluster: ControlPlane) -> None:
    """Both sides start every round empty and at rest."""
    rest = cluster.rest
    for namespace in ("native", "fenced", "waiting"):
        rest.delete(f"/api/v1/namespaces/{namespace}/pods").checked()
    wait_for(lambda: not any(each["status"]["used"]["pods"] for each in rest.items(names.PROJECTS_PATH)))
    wait_for(lambda: set(rest.get("/api/v1/namespaces/native/resourcequotas/gpus")["status"]["used"].values()) == {"0"})


@contextmanager
def side_by_side() -> Iterator[Installation]:
    """Namespace "native" has the baseline, and "fenced" and "waiting" a project each, with all the room they need."""
    with fresh_installation(_API_FLAGS, {"exemptNamespaces": ["native"]}) as installation:
        cluster = installation.cluster
        _set_up_native(cluster)
        installation.start_webhooks(1)
        for name, when_full in (("fenced", "Refuse"), ("waiting", "Wait")):
            cluster.create_namespace(name)
            cluster.rest.create(gpu_project(name, [name], whenFull=when_full)).checked()
        wait_for(lambda: all("status" in each for each in cluster.rest.items(names.PROJECTS_PATH)))
        yield installation
