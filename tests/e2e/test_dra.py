"""Claims on a real kubelet. The stand-in for NVIDIA's plugin prepares them, and delivers no device."""

from devtools.e2e.release import simulated_dra_driver
from devtools.waiting import wait_for
from gpufence.inventory import Inventory
from tests.claims import claims_in
from tests.running import logs, running_pod, shell

RESTRICTED = {
    "runAsNonRoot": True,
    "runAsUser": 1000,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}


def test_real_containers_get_their_claims_under_restricted_pod_security_and_are_listed(
    admin, release, rest, node, new_team
):
    def grants():
        gpus = Inventory.from_node(rest.get(node)).gpus
        return sorted((each.granted_bytes // 2**30, f"gpu-{gpu.index}") for gpu in gpus for each in gpu.containers)

    release.install()
    with simulated_dra_driver(rest, node.rpartition("/")[2]):
        team = new_team(allocation="DRA")
        level = {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}}
        rest.patch(f"/api/v1/namespaces/{team.namespace}", level).checked()
        for name, memory in (("small", "2Gi"), ("large", "60Gi")):
            body = team.pod(shell("env") | {"securityContext": RESTRICTED}, name=name, memory=memory)
            wait_for(lambda body=body: rest.create(body).ok)
            assert "GPU_QUOTA=8" in logs(admin, running_pod(team, name))
        # The scheduler tries a node's slices in any order.
        given = [claim["status"]["allocation"]["devices"]["results"][0] for claim in claims_in(team)]
        device_of = {each["consumedCapacity"]["memory"]: each["device"] for each in given}
        wait_for(lambda: grants() == [(2, device_of["2Gi"]), (60, device_of["60Gi"])])
        team.wait_for_use(gpus=2, memory="62Gi", pods=2)
        team.delete_pods()
        wait_for(lambda: not claims_in(team) and not grants())
        team.wait_for_use(gpus=0)
