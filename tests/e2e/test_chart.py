import base64
from dataclasses import replace

import pytest
import trustme

from devtools import programs
from devtools.local.kubeconfig import output_of
from devtools.local.rest import path_of
from devtools.waiting import wait_for
from gpufence.api import names
from gpufence.inventory import Inventory
from gpufence.kube.conditions import find_condition, is_ready
from tests.builders import MEMORY, QUOTA, THREADS, container, variables, workload
from tests.churn import churn
from tests.lines import gang, is_gated, wait_for_line
from tests.reviews import CONFIGURATIONS
from tests.running import logs, running_pod, shell

WEBHOOK_PODS = "/api/v1/namespaces/gpufence-system/pods?labelSelector=app.kubernetes.io/component=webhook"
GATED = {"schedulingGates": [{"name": "example.com/never"}]}


@pytest.fixture(scope="module", autouse=True)
def installed(release):
    assert "SIMULATED" in release.install()


def webhook_uids(rest):
    pods = rest.items(WEBHOOK_PODS)
    return {pod["metadata"]["uid"] for pod in pods} if len(pods) == 2 and all(map(is_ready, pods)) else set()


def test_a_job_sees_its_limits_and_is_listed_on_the_gpu_that_the_kubelet_gave_it(admin, rest, node, new_team):
    def holders():
        gpus = Inventory.from_node(rest.get(node)).gpus
        return [(gpu.uuid, each.pod_uid, each.granted_bytes) for gpu in gpus for each in gpu.containers]

    team = new_team(config={"defaults": {"memory": "2Gi", "threadPercentage": 25}})
    rest.create(workload("Job", team.pod(shell("env")))).checked()
    pod = running_pod(team)
    seen = dict(line.split("=", 1) for line in logs(admin, pod).splitlines())
    assert {QUOTA: "8", MEMORY: "0=2048M", THREADS: "25"}.items() <= seen.items()
    assert wait_for(holders) == [(seen[names.DEVICES_VARIABLE], pod["metadata"]["uid"], 2 * 2**30)]
    team.wait_for_use(gpus=1)

    output_of(admin.kubectl("exec", "-n", team.namespace, pod["metadata"]["name"], "--", "touch", "/tmp/done"))
    wait_for(lambda: not holders())
    team.wait_for_use(gpus=0)
    assert [each["status"]["phase"] for each in team.pods()] == ["Succeeded"]


def test_a_waiting_pod_runs_when_the_container_before_it_exits(admin, new_team):
    team = new_team(quota={"gpus": 1}, whenFull="Wait")
    for name in ("first", "second"):
        team.create(shell(), name=name, restartPolicy="Never").checked()
    running_pod(team, "first")
    wait_for_line(team, 1)
    assert list(map(is_gated, team.pods())) == [False, True]
    output_of(admin.kubectl("exec", "-n", team.namespace, "first", "--", "touch", "/tmp/done"))
    running_pod(team, "second")


def test_the_agent_has_no_capabilities_and_bytecode_for_all_that_it_loads(admin):
    script = (
        "import os, sys, gpufence_agent.agent, gpufence_webhook.operator\n"
        "files = [vars(module).get('__cached__') for module in list(sys.modules.values())]\n"
        "print([file for file in files if file and not os.path.exists(file)])\n"
        "print(open('/proc/self/status').read(), os.access('/opt', os.W_OK))"
    )
    printed = output_of(
        admin.kubectl("exec", "-n", "gpufence-system", "ds/gpufence-agent", "--", "python", "-c", script)
    )
    assert printed.startswith("[]\n")
    assert "CapEff:\t0000000000000000" in printed
    assert printed.endswith("False\n")


@pytest.mark.parametrize(
    "pause", [{"nvidia.com/gpu.deploy.device-plugin": "paused-for-driver-upgrade"}, {names.PAUSE_LABEL: "true"}]
)
def test_the_agent_leaves_a_paused_node_and_comes_back(rest, node, pause):
    agents = WEBHOOK_PODS.replace("=webhook", "=agent")
    rest.patch(node, {"metadata": {"labels": pause}}).checked()
    wait_for(lambda: not rest.items(agents), "the agent to stop", seconds=20)
    rest.patch(node, {"metadata": {"labels": dict.fromkeys(pause)}}).checked()
    wait_for(lambda: any(map(is_ready, rest.items(agents))), "the agent to come back")


def test_an_upgrade_and_a_lost_replica_fail_no_create(release, rest, new_team):
    def ca():
        return rest.get(CONFIGURATIONS["mutate"])["webhooks"][0]["clientConfig"]["caBundle"]

    team, before, trusted = new_team(quota={"gpus": 1000}), webhook_uids(rest), ca()
    with churn(team, workers=2, pause=0.05, **GATED) as load:
        release.install({"webhook": {"podAnnotations": {"restart": "1"}}})
        upgraded = wait_for(lambda: not (uids := webhook_uids(rest)) & before and uids, pause=0.5)
        rest.delete(path_of({"apiVersion": "v1", "kind": "Pod"} | rest.items(WEBHOOK_PODS)[0])).checked()
        wait_for(lambda: webhook_uids(rest) - upgraded, pause=0.5)
    assert set(load.statuses) == {201}, load.messages
    assert ca() == trusted


def test_with_every_replica_gone_it_comes_back_and_cpu_pods_never_notice(rest, new_team):
    team, before = new_team(), wait_for(lambda: webhook_uids(rest))
    rest.delete(f"{WEBHOOK_PODS}&gracePeriodSeconds=0").checked()

    def back():
        assert team.create(container(gpus=None), dry_run=True).ok
        return not (uids := webhook_uids(rest)) & before and uids

    wait_for(back)
    assert QUOTA in variables(wait_for(lambda: (response := team.create(**GATED)).ok and response.body))
    team.wait_for_use(gpus=1)


def test_uninstall_then_audit_over_running_pods_then_enforce_under_another_name_with_helm_3(
    release, rest, node, new_team
):
    team = new_team(quota={"gpus": 2}, perContainer={"memory": "2Gi"})
    team.create(shell(), name="first").checked()
    team.wait_for_use(gpus=1)
    release.install({"agent": {"simulate": {"gpus": [{"memory": "80Gi", "lost": True}]}}})
    wait_for(lambda: rest.get(node)["metadata"]["labels"][names.HEALTH_LABEL] == "failed")
    team.create(shell(), name="kept-off").checked()
    wait_for(lambda: find_condition(team.pods()[1], "PodScheduled").get("reason") == "Unschedulable")

    waiting = new_team(quota={"gpus": 2}, whenFull="Wait")
    waiting.create(shell(), name="lone", **gang(2, "pair")).checked()

    release.uninstall()
    running_pod(waiting, "lone")
    left = rest.items("/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicybindings")
    assert [each["metadata"]["name"].endswith("-idle") for each in left] == [True] * 4
    assert "gpufence.dev" not in str({part: rest.get(node)["metadata"][part] for part in ("labels", "annotations")})
    running_pod(team, "kept-off")
    assert variables(team.create(shell(), name="unfenced").checked()) == {}
    running_pod(team, "unfenced")
    assert rest.get(team.path)["spec"]["quota"] == {"gpus": 2}

    ca = trustme.CA()
    issued = ca.issue_cert("shared-gpufence-webhook.platform.svc")
    pair = {"tls.crt": issued.cert_chain_pems[0], "tls.key": issued.private_key_pem}
    data = {name: base64.b64encode(blob.bytes()).decode() for name, blob in pair.items()}
    rest.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "platform"}}).checked()
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "own", "namespace": "platform"}, "data": data}
    rest.apply(secret).checked()
    # The CRDs still belong to the first release.
    values = {"crds": {"enabled": False}}
    values["tls"] = {"mode": "existingSecret", "secretName": "own", "caBundle": ca.cert_pem.bytes().decode()}
    other = replace(release, name="shared", namespace="platform", helm_version=programs.HELM_VERSIONS[1])
    try:
        other.install(values | {"mode": "Audit"})
        team.wait_for_use(gpus=3, memory="6Gi")
        assert team.status()["uncappedPods"] == 1
        wait_for(lambda: "Enforce would refuse" in str(team.create(dry_run=True).warnings))
        other.install(values)
        wait_for(lambda: "in use 3 of 2" in team.create(dry_run=True).message)
        assert len(team.live_pods()) == 3
    finally:
        other.uninstall()

    release.install()
    rest.delete(f"/api/v1/namespaces/{team.namespace}/pods/first")
    team.wait_for_use(gpus=2)
