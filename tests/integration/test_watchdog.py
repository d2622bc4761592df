"""Each guard has a control beside it: a pod whose eviction on the same evidence shows that time enough passed."""

import itertools

import pytest

from devtools.local.nodes import SimulatedNode, gpu
from devtools.local.rest import path_of
from devtools.waiting import wait_for
from gpufence.kube.client import connect
from gpufence.kube.errors import ApiError
from gpufence.kube.eviction import Evictor
from gpufence_webhook.controllers.violations import bound_pod
from tests.builders import workload
from tests.inventories import events, finding, publish

VALUES = {"watchdog": {"graceSeconds": 1, "evictionsPerMinute": 100}}
_numbers = itertools.count(100_000)


@pytest.fixture
def new_node(installation):
    def make():
        node = SimulatedNode(installation=installation, name=f"node-{next(_numbers)}", gpus=[gpu()], replicas=20)
        node.register()
        return node

    return make


def run(team, node, **fields):
    path = path_of(team.create(nodeName=node.name, **fields).checked())
    return wait_for(lambda: (pod := team.rest.get(path))["status"]["phase"] == "Running" and pod)


def exists(rest, pod):
    response = rest.request("GET", path_of({"apiVersion": "v1", "kind": "Pod"} | pod))
    return response.ok and "deletionTimestamp" not in response.body["metadata"]


def reasons(rest, pod):
    return [reason for reason, _ in events(rest, pod)]


def outlast_a_control(new_team, node, *findings, idle=(), also=lambda: None):
    rest = node.installation.cluster.rest
    control = run(new_team(onOveruse="Evict"), node)
    wait_for(
        lambda: also() or publish(rest, node, *findings, finding(control), idle=idle) or not exists(rest, control),
        pause=0.3,
    )
    wait_for(lambda: reasons(rest, control) == ["GPUEvicted", "GPUOveruse"])
    assert "will be evicted" in events(rest, control)[1][1]


def test_by_default_each_finding_gives_one_event_and_a_metric_and_evicts_nothing(
    new_team, new_node, rest, installation
):
    node, team = new_node(), new_team(idle={"after": "1h"})
    rest.create(workload("ReplicaSet", team.pod(nodeName=node.name))).checked()
    (pod,) = wait_for(team.pods)
    findings = [finding(pod, kind) for kind in ("Overuse", "UngrantedUse", "NotEnforced", "GpuGone")]
    outlast_a_control(new_team, node, *findings, idle=[(pod, 3600)])
    assert installation.webhooks[0].metric("gpufence_findings", project=team.name) == 5

    installation.start_webhooks(1)
    outlast_a_control(new_team, node, *findings, idle=[(pod, 3600)])
    assert reasons(rest, pod) == ["GPUGone", "GPUIdle", "GPUNotEnforced", "GPUOveruse", "GPUUngrantedUse"]
    assert "uses 3Gi" in dict(events(rest, pod))["GPUOveruse"]
    assert exists(rest, pod)
    publish(rest, node)
    wait_for(lambda: installation.webhooks[0].metric("gpufence_findings") == 0)


def test_audit_a_missing_daemon_and_a_disruption_budget_evict_nothing(new_team, new_node, rest):
    node, evicting = new_node(), new_team(onOveruse="Evict")
    audited = run(new_team(onOveruse="Evict", mode="Audit"), node)
    unenforced, protected = run(evicting, node), run(evicting, node, labels={"keep": "yes"})
    budget = {
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": {"name": "keep", "namespace": evicting.namespace},
    }
    rest.create(budget | {"spec": {"minAvailable": 1, "selector": {"matchLabels": {"keep": "yes"}}}}).checked()
    outlast_a_control(new_team, node, finding(audited), finding(unenforced, "NotEnforced"), finding(protected))
    assert all(exists(rest, pod) and len(events(rest, pod)) == 1 for pod in (audited, unenforced, protected))


def test_a_forged_inventory_cannot_touch_a_pod_on_another_node(new_team, new_node, rest):
    victim = run(new_team(onOveruse="Evict"), new_node())
    outlast_a_control(new_team, new_node(), finding(victim))
    assert (exists(rest, victim), events(rest, victim)) == (True, [])


def test_evidence_that_is_never_confirmed_or_from_a_node_that_is_not_ready_evicts_nothing(new_team, new_node, rest):
    team, nodes = new_team(onOveruse="Evict"), [new_node() for _ in range(2)]
    once, stale = (run(team, node) for node in nodes)
    publish(rest, nodes[0], finding(once))
    rest.patch(
        f"{nodes[1].path}/status", {"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}
    ).checked()
    for _ in range(2):
        outlast_a_control(new_team, new_node(), also=lambda: publish(rest, nodes[1], finding(stale)))
    assert [(exists(rest, pod), len(events(rest, pod))) for pod in (once, stale)] == [(True, 1), (True, 0)]


def test_a_nodes_clock_does_not_shield_a_pod(new_team, new_node, rest):
    team = new_team(onOveruse="Evict")
    for age in (400, -3 * 3600):
        node = new_node()
        pod = run(team, node)
        wait_for(
            lambda n=node, p=pod, a=age: publish(rest, n, finding(p), age=a) or not exists(rest, p),
            seconds=20,
            pause=0.3,
        )
        assert "GPUOveruse" in reasons(rest, pod)


def test_ungranted_use_follows_on_overuse(new_team, new_node, rest):
    node = new_node()
    pod = run(new_team(onOveruse="Evict"), node)
    wait_for(lambda: publish(rest, node, finding(pod, "UngrantedUse")) or not exists(rest, pod), pause=0.3)
    wait_for(lambda: reasons(rest, pod) == ["GPUEvicted", "GPUUngrantedUse"])


async def test_an_eviction_spares_a_later_pod_of_the_same_name(new_team, new_node, rest, installation):
    successor = run(new_team(), new_node())
    predecessor = bound_pod(successor).reference._replace(uid="its-predecessor")
    async with connect(kubeconfig=installation.account("webhook").path) as api:
        with pytest.raises(ApiError, match="UID"):
            await Evictor(api, per_minute=1, leads=lambda: True).evict(predecessor)
    assert exists(rest, successor)


def test_idle_pods_are_evicted_only_after_their_projects_time(new_team, new_node, rest):
    node, team = new_node(), new_team(idle={"after": "2h", "action": "Evict"})
    long, short, untimed = run(team, node), run(team, node), run(new_team(), node)
    outlast_a_control(new_team, node, idle=[(long, 7200), (short, 7100), (untimed, 10**6)])
    wait_for(lambda: not exists(rest, long))
    assert [(exists(rest, pod), events(rest, pod)) for pod in (short, untimed)] == [(True, [])] * 2


def test_recovery_moves_a_controllers_pod_off_a_lost_gpu_and_leaves_a_bare_one(installation, new_team, rest):
    installation.install(VALUES | {"recovery": {"enabled": True}})
    team = new_team()
    broken, spare = (
        SimulatedNode(
            installation=installation, name=name, gpus=[gpu()], sharing="mps", replicas=4, labels={"pool": "r"}
        )
        for name in ("broken", "spare")
    )
    broken.register()
    broken.start_agent("--interval=0.2").wait_until_ready()
    bare = run(team, broken)
    rest.create(workload("ReplicaSet", team.pod(nodeSelector={"pool": "r"}))).checked()
    wait_for(lambda: [pod["status"]["phase"] for pod in team.pods()] == ["Running"] * 2)
    spare.register()
    broken.gpus[0]["lost"] = True
    broken.save()
    wait_for(lambda: sorted(pod["spec"].get("nodeName", "") for pod in team.live_pods()) == ["broken", "spare"])
    assert (exists(rest, bare), reasons(rest, bare)) == (True, ["GPUGone"])


def test_evictions_stay_under_the_rate_cap(installation, new_team, new_node, rest):
    installation.install({"watchdog": {"graceSeconds": 1, "evictionsPerMinute": 2}})
    node, team = new_node(), new_team(onOveruse="Evict")
    pods = [run(team, node) for _ in range(5)]
    findings = list(map(finding, pods))
    wait_for(lambda: publish(rest, node, *findings) or len(team.live_pods()) < 5, pause=0.3)
    # Each new finding's Event shows that another round has been made.
    for kind in ("NotEnforced", "GpuGone"):
        findings.append(finding(pods[-1], kind))
        wait_for(lambda: publish(rest, node, *findings) or len(events(rest, pods[-1])) == len(findings) - 4, pause=0.3)
    assert sum(exists(rest, pod) for pod in pods) == 3
    assert installation.webhooks[0].metric("gpufence_evictions_total") == 2
