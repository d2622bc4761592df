"""Chart values that change admission, claims, and what works while the webhook is down."""

import json
from pathlib import Path

import pytest

from devtools import programs
from devtools.local.rest import path_of
from devtools.waiting import wait_for
from gpufence.api import names
from gpufence.kube.conditions import find_condition
from tests.builders import MEMORY, container, pod, variables, workload
from tests.teams import new_namespace

HAS_V1_CLAIMS = int(programs.KUBERNETES_VERSION.split(".")[1]) >= 34
_POLICY = Path(__file__).with_name("audit-policy.yaml")
API_FLAGS = [f"--audit-policy-file={_POLICY}", "--audit-log-path=-"]
if not HAS_V1_CLAIMS:
    API_FLAGS += ["--feature-gates=DynamicResourceAllocation=true", "--runtime-config=resource.k8s.io/v1alpha2=true"]


def claim(kind, namespace, device_class, mode="All"):
    if HAS_V1_CLAIMS:
        exactly = {"deviceClassName": device_class, "allocationMode": mode}
        version, spec = "v1", {"devices": {"requests": [{"name": "gpu", "exactly": exactly}]}}
    else:
        version, spec = "v1alpha2", {"resourceClassName": device_class}
    metadata = {"generateName": "claim-", "namespace": namespace}
    spec = {"spec": spec} if kind == "ResourceClaimTemplate" else spec
    return {"apiVersion": f"resource.k8s.io/{version}", "kind": kind, "metadata": metadata, "spec": spec}


@pytest.mark.parametrize("kind", ["ResourceClaim", "ResourceClaimTemplate"])
def test_a_claim_that_cannot_be_counted_is_refused(new_team, rest, kind):
    namespace = new_team().namespace
    for device_class in ("gpu.nvidia.com", "mig.nvidia.com"):
        response = rest.create(claim(kind, namespace, device_class))
        assert (response.status, "no GPU quota can count" in response.message) == (403, True)
    assert rest.create(claim(kind, namespace, "nic.example.com")).ok


def test_a_cluster_without_nvidias_dra_driver_says_what_a_project_lacks(new_team, rest):
    team, lack = new_team(allocation="DRA"), "no DeviceClass" if HAS_V1_CLAIMS else "needs Kubernetes 1.34"
    assert lack in team.create().message
    assert lack in find_condition(rest.get(team.path), "CannotAllocate")["message"]


def test_a_claim_that_the_scheduler_makes_for_a_metered_request_is_not_charged_again(new_team, rest):
    team = new_team(quota={"gpus": 1})
    reference = {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "cluster-admin"}
    binding = {"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "RoleBinding", "roleRef": reference}
    binding |= {"metadata": {"name": "claims", "namespace": team.namespace}}
    rest.create(binding | {"subjects": [{"kind": "User", "name": "system:kube-scheduler"}]}).checked()

    def made_for(owner):
        body = claim("ResourceClaim", team.namespace, "gpu.nvidia.com", "ExactCount")
        keys = {key: owner["metadata"][key] for key in ("name", "uid")}
        body["metadata"]["ownerReferences"] = [{"apiVersion": "v1", "kind": "Pod", **keys}]
        return rest.acting_as("system:kube-scheduler").create(body)

    metered = team.create().checked()
    wait_for(lambda: made_for(metered).ok or (not HAS_V1_CLAIMS and "can count" in made_for(metered).message))
    refusal = "in use 1 of 1" if HAS_V1_CLAIMS else "no GPU quota can count"
    assert refusal in made_for(team.create(container(gpus=None)).checked()).message


def test_with_the_webhook_stopped_only_new_gpu_pods_fail(new_team, installation, rest):
    team = new_team()
    held = team.pod()
    held["metadata"]["finalizers"] = ["example.com/hold"]
    rest.create(held).checked()
    deployment = rest.create(workload("Deployment", team.pod(), replicas=2)).checked()
    team.wait_for_use(pods=3)
    installation.webhooks[0].process.kill()

    assert team.create(container(gpus=None), name="cpu").ok
    assert "failed calling webhook" in team.create().message
    assert rest.delete(path_of(held)).ok
    assert rest.patch(path_of(held), {"metadata": {"finalizers": None}}).ok
    assert rest.patch(path_of(deployment), {"spec": {"replicas": 0}}).ok
    wait_for(lambda: [each["metadata"]["name"] for each in team.pods()] == ["cpu"])

    installation.webhooks[0].restart()
    team.assert_exact()


def test_allow_admits_unassigned_pods_and_claims_and_other_resources_can_be_metered(installation, new_team, rest):
    sized = ["nvidia[.]com/gpu-([0-9]+)gb"]
    installation.install({"unassignedNamespaces": "Allow", "unmeteredClaims": "Allow", "sizedResources": sized})
    namespace = new_namespace(rest)
    assert variables(rest.create(pod(namespace=namespace)).checked()) == {}
    wait_for(lambda: rest.create(claim("ResourceClaim", namespace, "gpu.nvidia.com")).ok)
    team = new_team()
    team.create(container(resource="nvidia.com/gpu-10gb")).checked()
    team.wait_for_use(gpus=1, memory="10Gi")


def test_audit_on_the_chart_leaves_an_audit_annotation_and_fails_open(installation, new_team, cluster):
    installation.install({"mode": "Audit"})
    team = new_team(perContainer={"memory": "1Gi"})
    assert MEMORY not in variables(team.create(name="audited", memory="2Gi").checked())

    def recorded():
        lines = cluster.processes["kube-apiserver"].log.read_text().splitlines()
        return next((json.loads(line) for line in lines if line.startswith("{") and '"audited"' in line), None)

    assert "asked 2Gi" in wait_for(recorded)["annotations"]["pods.gpufence.dev/would-refuse"]
    team.configure()
    row = cluster.admin.kubectl("get", "gpuproject", team.name, "--no-headers").stdout
    listed = json.loads(cluster.admin.gpufence("projects", "-n", team.namespace, "-o", "json").stdout)["projects"]
    assert (row.split()[2], listed[0]["mode"], team.config_status()["mode"]) == ("Audit",) * 3
    installation.webhooks[0].process.kill()
    assert names.PROJECT_LABEL not in team.create().checked()["metadata"].get("labels", {})
