import json
import signal

import pytest

from devtools.fake_nvml import GIB, UNKNOWN, FakeNvml, h100
from devtools.local.nodes import SimulatedNode, gpu
from devtools.local.processes import fetch
from devtools.local.rest import path_of
from devtools.waiting import wait_for
from gpufence.api import names
from gpufence.inventory import Inventory
from gpufence.kube.conditions import find_condition
from tests.fleets import EXCLUSIVE, schedule

FAST = "--interval=0.2"


@pytest.fixture
def node(installation, request):
    name = request.node.originalname.replace("_", "-")[5:40].strip("-")
    node = SimulatedNode(
        installation=installation, name=name, gpus=[gpu(), gpu(memoryUsed="30Gi")], sharing="mps", replicas=4
    )
    node.register()
    yield node
    if agent := installation.cluster.processes.get(f"agent-{name}"):
        agent.kill()


def label(rest, node):
    return rest.get(node.path)["metadata"]["labels"].get(names.HEALTH_LABEL)


def test_the_node_shows_vram_sharing_and_health(node, rest):
    agent = node.start_agent(FAST)
    agent.wait_until_ready()
    body = rest.get(node.path)
    ours = {
        k.removeprefix("gpufence.dev/"): v
        for part in ("labels", "annotations")
        for k, v in body["metadata"][part].items()
    }
    expected = {"health": "healthy", "sharing": "mps", "share-memory-mib": "20480", "vram-total-mib": "163840"}
    expected |= {"share-memory-gib": "20", "share-thread-percentage": "25"}
    assert (expected | {"vram-free-mib": "133120", "vram-available-mib": "133120"}).items() <= ours.items()
    assert json.loads(ours["inventory"])["simulated"]
    assert find_condition(body, "GPUHealthy")["status"] == "True"
    assert agent.metric("gpufence_gpu_memory_used_bytes") == 30 * GIB

    node.gpus[1]["lost"] = True
    node.save()
    wait_for(lambda: label(rest, node) == "failed")
    assert "GPU 1 is failed (Lost)" in find_condition(rest.get(node.path), "GPUHealthy")["message"]
    agent.process.send(signal.SIGTERM)
    assert agent.process.wait() == 0


def test_a_restarted_agent_publishes_the_same_allocations_and_lost_gpus(node, rest, new_team):
    def listed():
        inventory = Inventory.from_node(rest.get(node.path))
        return [(gpu.uuid, gpu.health.status, gpu.memory, gpu.containers) for gpu in inventory.gpus]

    agent = node.start_agent(FAST)
    agent.wait_until_ready()
    pod = new_team().create(memory="4Gi", nodeName=node.name).checked()
    wait_for(lambda: rest.get(path_of(pod))["status"]["phase"] == "Running")
    del node.gpus[1]
    node.save()
    before = wait_for(lambda: (found := listed())[0][3] and found[1][1] == "failed" and found)
    (held,) = before[0][3]
    assert (held.pod_uid, held.name, held.granted_bytes) == (pod["metadata"]["uid"], "main", 4 * GIB)
    assert held.since

    agent.restart()
    assert listed() == before
    rest.delete(path_of(pod))
    wait_for(lambda: not listed()[0][3])


def test_a_hang_publishes_failed_while_the_agent_answers_and_then_recovers(node, installation, rest, tmp_path):
    nvml = FakeNvml(tmp_path)
    nvml.show(h100())
    agent = installation.start_agent(node.name, FAST, "--nvml-timeout=2", env=nvml.env)
    wait_for(lambda: label(rest, node) == "healthy")
    nvml.show(h100(hang=1))
    wait_for(lambda: label(rest, node) == "failed")
    assert fetch(f"http://127.0.0.1:{agent.metrics_port}/healthz")
    nvml.show(h100())
    wait_for(lambda: label(rest, node) == "healthy")


def test_without_nvml_it_publishes_unknown_and_exits_with_the_cure(node, installation, rest, tmp_path):
    nvml = FakeNvml(tmp_path)
    nvml.show(init="!12")
    process = installation.start_agent(node.name, env=nvml.env).process
    assert process.wait(60) == 1
    assert "agent.runtimeClassName" in process.log.read_text().splitlines()[-1]
    assert label(rest, node) == "unknown"


def test_health_is_unknown_while_the_node_is_not_ready_and_back_after(node, rest):
    node.start_agent(FAST).wait_until_ready()

    def set_ready(status):
        patch = {"status": {"conditions": [{"type": "Ready", "status": status}]}}
        rest.request("PATCH", f"{node.path}/status", patch, kind="strategic-merge-patch+json").checked()

    for lost, during, after in ((False, "unknown", "healthy"), (True, "failed", "failed")):
        node.gpus[0]["lost"] = lost
        node.save()
        wait_for(lambda after=after: label(rest, node) == after)
        set_ready("Unknown")
        wait_for(lambda: find_condition(rest.get(node.path), "GPUHealthy")["reason"] == "Stale")
        assert label(rest, node) == during
        set_ready("True")
        wait_for(lambda: find_condition(rest.get(node.path), "GPUHealthy")["reason"] != "Stale", seconds=20)
        assert label(rest, node) == after


def test_a_fatal_xid_outlasts_unreadable_nvml_and_restarts_and_ends_with_a_reset(node, installation, rest, tmp_path):
    nvml = FakeNvml(tmp_path)
    nvml.show(h100(recovery=None))
    agent = installation.start_agent(node.name, FAST, env=nvml.env)
    agent.wait_until_ready()
    nvml.show(h100(recovery=None, xid=79))
    wait_for(lambda: label(rest, node) == "failed")
    nvml.show(h100(every=UNKNOWN))
    for _ in range(2):
        assert (agent.process.wait(60), label(rest, node)) == (1, "failed")
        agent.process.start()
    agent.process.wait(60)
    nvml.show(h100(recovery=None))
    agent.restart()
    assert label(rest, node) == "failed"
    # The agent was paused for the reset, so only the Node remembers how far the energy counter had got.
    agent.process.kill()
    nvml.show(h100(recovery=None, millijoules=10))
    agent.restart()
    assert label(rest, node) == "healthy"


def test_device_ids_beat_a_label_that_says_none(installation, rest, new_team):
    labels = {"nvidia.com/gpu.sharing-strategy": "none", "nvidia.com/gpu.replicas": "1"}
    node = SimulatedNode(
        installation=installation, name="lying", gpus=[gpu()], sharing="mps", replicas=4, labels=labels
    )
    node.register()
    agent = node.start_agent(FAST)
    agent.wait_until_ready()
    agent.process.kill()
    published = rest.get(node.path)["metadata"]["labels"]
    assert (published[names.SHARING_LABEL], published[names.SHARE_MEMORY_LABEL]) == ("mps", "20480")
    assert schedule(new_team(), nodeSelector={"kubernetes.io/hostname": "lying"}, **EXCLUSIVE)[0] is None


@pytest.mark.parametrize("account", ["agent", "webhook"])
def test_our_tokens_change_nothing_on_a_node_that_is_not_ours(installation, account):
    own, other = (
        SimulatedNode(installation=installation, name=f"{n}-{account}", gpus=[gpu()]) for n in ("own", "other")
    )
    own.register()
    other.register()
    token = installation.account(account, node=own.name).rest

    def status(node, patch, subresource="/status"):
        return token.request("PATCH", node.path + subresource, patch, kind="strategic-merge-patch+json").status

    ours = {"metadata": {"labels": {names.SHARING_LABEL: "mps"}}}
    assert status(own, ours) == 200
    assert status(other, ours) == (403 if account == "agent" else 200)
    assert status(own, ours, "") == 403
    owner = {"apiVersion": "v1", "kind": "Pod", "name": "x", "uid": "1"}
    for patch in [
        {"metadata": {"labels": {"team": "mine"}}},
        {"metadata": {"labels": {"kubernetes.io/hostname": None}}},
        {"metadata": {"annotations": {"other": "x"}}},
        {"metadata": {"finalizers": ["example.com/x"]}},
        {"metadata": {"ownerReferences": [owner]}},
        {"status": {"conditions": [{"type": "Ready", "status": "False"}]}},
        {"status": {"conditions": [{"type": "Ready", "$patch": "delete"}]}},
        {"status": {"allocatable": {"nvidia.com/gpu": "99"}}},
        {"status": {"addresses": [{"type": "InternalIP", "address": "192.0.2.1"}]}},
    ]:
        assert status(own, patch) == 403, patch


def test_an_agents_token_without_a_node_changes_nothing(node, installation):
    patch = {"metadata": {"labels": {names.SHARING_LABEL: "mps"}}}
    assert installation.account("agent").rest.patch(f"{node.path}/status", patch).status == 403
