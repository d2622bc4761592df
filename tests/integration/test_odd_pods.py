"""Pods that are valid, but far larger than any real one."""

import json
import sys

import pytest

from devtools.bench.rig import resident_mib
from devtools.local.nodes import SimulatedNode, gpu
from devtools.local.rest import collection_of, path_of
from devtools.paths import GPUFENCE
from devtools.waiting import wait_for
from gpufence.api import names
from tests.builders import config, container, workload
from tests.inventories import events, finding, publish
from tests.teams import in_parallel


def many_containers(team, number, *, gpus=None, **spec):
    """1,000 containers, and 4,000 annotations for containers that it does not have."""
    others = [container(f"container-{number}-{n}".ljust(60, "x"), gpus=gpus) for n in range(999)]
    annotations = {f"{names.CONTAINER_MEMORY_PREFIX}absent-{number}-{n}": "1Gi" for n in range(4000)}
    return team.pod(container(), *others, annotations=annotations, **spec)


def peak_mib(kubeconfig, *arguments, exit_code=0):
    """Measured by a small process in between, since a child starts out with its parent's peak."""
    script = (
        "import resource, subprocess, sys\n"
        "code = subprocess.call(sys.argv[1:])\n"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)\n"
        "sys.exit(code)"
    )
    done = kubeconfig.run(sys.executable, "-c", script, GPUFENCE, *arguments)
    assert done.returncode == exit_code, done.stdout[-2000:] + done.stderr[-2000:]
    return int(done.stdout.split()[-1]) / 1024


@pytest.fixture(scope="module")
def node(installation):
    node = SimulatedNode(installation=installation, name="node", gpus=[gpu()], sharing="mps", replicas=8)
    node.register()
    return node


def test_a_thousand_containers_with_four_thousand_faults(installation, cluster, new_team, node, rest, tmp_path):
    team, audited = new_team(), new_team(mode="Audit")
    for number in range(6):
        refused = rest.create(many_containers(team, number, gpus=number % 2 or None), dry_run=True)
        assert (refused.status, "does not exist" in refused.message, len(refused.message) < 20_000) == (403, True, True)
    for number in range(3):
        rest.create(many_containers(audited, number, nodeName=node.name)).checked()
    audited.wait_for_use(pods=3)
    agent = node.start_agent()
    agent.wait_until_ready()
    (tmp_path / "pod.json").write_text(json.dumps(many_containers(team, 0)))
    peaks = {
        "webhook": resident_mib(installation.webhooks[0].process.pid),
        "agent": resident_mib(agent.process.pid),
        "check": peak_mib(cluster.admin, "check", "-f", tmp_path / "pod.json", exit_code=1),
    }
    print(peaks)
    agent.process.kill()
    audited.delete_pods()
    assert max(peaks.values()) < 200, peaks


@pytest.mark.alone
def test_many_large_reviews_at_once(installation, new_team, rest):
    team = new_team()
    installation.start_webhooks(1)

    def dry_run(number):
        inits = [container(f"init-{number}-{n}") for n in range(400)]
        body = team.pod(initContainers=inits, memory="1Gi")
        body["spec"]["containers"][0]["env"] = [{"name": f"V{n}"} for n in range(20_000)]
        return rest.create(body, dry_run=True)

    before = resident_mib(installation.webhooks[0].process.pid)
    assert any(response.ok for response in in_parallel(dry_run, range(16), workers=16))
    assert team.create().ok
    assert resident_mib(installation.webhooks[0].process.pid) - before < 60


def create_deeply_nested(rest, body):
    """The API server takes any depth in managedFields, and Python's JSON readers do not."""
    entry = {"manager": "deep", "operation": "Update", "apiVersion": body["apiVersion"], "fieldsType": "FieldsV1"}
    body["metadata"]["managedFields"] = [entry | {"fieldsV1": "DEEP"}]
    text = json.dumps(body).replace('"DEEP"', '{"f:a":' * 3000 + "{}" + "}" * 3000)
    headers = rest.headers | {"Content-Type": "application/json"}
    answer = rest.pool.request("POST", rest.server + collection_of(body), body=text, headers=headers)
    assert (answer.status, answer.data.count(b"f:a") >= 3000) == (201, True), answer.data[:500]


def test_objects_that_are_nested_thousands_deep(installation, cluster, new_team, rest):
    installation.install({"pipelines": {"enabled": True}})
    controller = installation.start_server("pipelines")
    controller.wait_until_ready()
    team = new_team(quota={"gpus": 2})
    service = {"name": "deep", "target": {"kind": "Deployment", "name": "deep"}}
    pipeline = config(team.namespace, "deep", memoryBudget="8Gi", services=[service]) | {"kind": "GPUPipeline"}
    for body in (
        team.pod(container(gpus=None)),
        config(team.namespace, defaults={"memory": "1Gi"}),
        workload("Deployment", team.pod(), name="deep", replicas=0),
        pipeline,
        team.pod(),
    ):
        create_deeply_nested(rest, body)
    for _ in range(2):
        held = team.create().checked()
        team.wait_for_use(gpus=2, seconds=20)
        rest.delete(path_of(held)).checked()
        team.wait_for_use(gpus=1, seconds=20)
        installation.start_webhooks(1)
    assert "Stopped" in cluster.admin.gpufence("pipeline", "status", "-n", team.namespace).stdout
    assert controller.process.exit_code is None
    controller.process.kill()
    cluster.admin.kubectl("delete", "pods,deployments,mpsconfigs,gpupipelines", "--all", "-n", team.namespace)


def test_a_user_name_of_any_length_fits_the_ledger(installation, new_team, rest):
    installation.install({"trustedCreators": ["admin"]})
    team = new_team(quota={"gpus": 20}, perUser={"pods": 1})
    for number in range(10):
        team.create(annotations={names.USER_ANNOTATION: "x" * 200_000 + str(number)}).checked()
    team.wait_for_use(pods=10)
    assert team.create(annotations={names.USER_ANNOTATION: "x" * 200_000 + "0"}).status == 403
    team.delete_pods()


@pytest.mark.long
def test_250_cpu_pods_of_700_kib(installation, cluster, new_team, node, rest, tmp_path):
    team = new_team()
    gpu_pod = team.create(name="a-first", nodeName=node.name).checked()
    team.create(name="z-last").checked()
    cluster.processes["hollow_kubelet"].kill()
    large = [team.pod(container(gpus=None, env={"BLOB": "x" * 700 * 1024}), nodeName=node.name) for _ in range(250)]
    for body in large:
        rest.create(body).checked()
        (tmp_path / f"{body['metadata']['name']}.json").write_text(json.dumps(body))

    installation.start_webhooks(1)
    publish(rest, node, finding(gpu_pod))
    wait_for(lambda: events(rest, gpu_pod))
    team.create().checked()
    team.wait_for_use(pods=3)
    agent = node.start_agent()
    agent.wait_until_ready()
    peaks = {
        "webhook": resident_mib(installation.webhooks[0].process.pid),
        "agent": resident_mib(agent.process.pid),
        "check": peak_mib(cluster.admin, "check", "-f", tmp_path),
        "pods": peak_mib(cluster.admin, "pods", "-A"),
        "gpus": peak_mib(cluster.admin, "gpus"),
        "doctor": peak_mib(cluster.admin, "doctor"),
    }
    print(peaks)
    assert max(peaks.values()) < 250, peaks
