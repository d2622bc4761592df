"""What gpufence asks of the API server, counted in its audit log."""

import json
import re
from collections import Counter
from pathlib import Path

import pytest

from devtools.local.nodes import SimulatedNode, gpu
from devtools.local.rest import path_of
from devtools.waiting import wait_for
from gpufence.api import names
from tests.builders import config, container, workload
from tests.inventories import events, finding, publish
from tests.teams import in_parallel, new_namespace

VALUES = {"pipelines": {"enabled": True}}
REPLICAS = 2
API_FLAGS = [f"--audit-policy-file={Path(__file__).with_name('own-calls-policy.yaml')}", "--audit-log-path=calls.log"]
_PATHS = re.compile(b"webhookconfigurations|/namespaces/gpufence-system/pods")


class Calls:
    """From now on, by verb and resource."""

    def __init__(self, cluster):
        self._file = cluster.folder / "calls.log"
        self._start = self._file.stat().st_size

    def counted(self):
        lines = self._file.read_bytes()[self._start :].split(b"\n")[:-1]
        # Each replica replaces the secret paths once, a few seconds after it starts.
        entries = (json.loads(line) for line in lines if line.startswith(b'{"kind"') and not _PATHS.search(line))
        return Counter((each["verb"], each.get("objectRef", {}).get("resource")) for each in entries)

    def after_renewals(self, count):
        """A Lease is renewed every two seconds, which makes a clock of the log itself."""
        goal = self.counted()["update", "leases"] + count
        wait_for(lambda: self.counted()["update", "leases"] >= goal, pause=0.3)
        return self.counted()


@pytest.fixture(scope="module")
def node(installation):
    node = SimulatedNode(installation=installation, name="node", gpus=[gpu()], sharing="mps", replicas=100)
    node.register()
    return node


def test_a_pod_costs_no_write_for_each_namespace_of_its_project(cluster, new_team, rest):
    team = new_team(namespaces=in_parallel(lambda _: new_namespace(rest), range(100), workers=8))
    for namespace in team.namespaces:
        rest.create(config(namespace)).checked()
    wait_for(lambda: all("status" in each for each in rest.items(names.CONFIGS_PATH)), pause=0.5)
    calls = Calls(cluster)
    team.create().checked()
    team.wait_for_use(pods=1)
    assert calls.after_renewals(2)["update", "mpsconfigs"] == 0
    assert "used" not in team.config_status()
    team.edit(quota={"gpus": 9})
    wait_for(lambda: team.config_status()["quota"]["gpus"] == 9)


def test_a_standing_finding_costs_one_list_of_pods(cluster, new_team, node, rest):
    team = new_team()
    first, second = (team.create(nodeName=node.name).checked() for _ in range(2))
    publish(rest, node, finding(first))
    wait_for(lambda: events(rest, first))
    calls = Calls(cluster)
    wait_for(lambda: publish(rest, node, finding(first)) or calls.counted()["update", "leases"] > 2, pause=0.3)
    assert calls.counted()["list", "pods"] == 0
    publish(rest, node, finding(first), finding(second))
    wait_for(lambda: events(rest, second))


def test_fifty_idle_pipelines_cost_nothing_and_still_follow_their_services(cluster, installation, new_team, node, rest):
    team = new_team(quota={"gpus": 100})
    installation.start_server("pipelines").wait_until_ready()
    targets, pipelines = [], []
    for number in range(50):
        name = f"service-{number}"
        template = team.pod(container(), memory="512Mi", nodeName=node.name)
        targets.append(path_of(rest.create(workload("Deployment", template, name=name, replicas=0)).checked()))
        service = {"name": name, "target": {"kind": "Deployment", "name": name}, "phases": ["on"]}
        spec = {"memoryBudget": "8Gi", "services": [service]} | ({"phase": "on"} if number % 10 == 0 else {})
        body = {"apiVersion": names.API_VERSION, "kind": "GPUPipeline", "spec": spec}
        pipelines.append(path_of(rest.create(body | {"metadata": {"name": name, "namespace": team.namespace}}).body))

    def state(number):
        return rest.get(pipelines[number]).get("status", {}).get("services", [{}])[0].get("state")

    for number in range(50):
        wait_for(lambda n=number: state(n) == ("Stopped" if n % 10 else "Ready"))
    Calls(cluster).after_renewals(6)
    # Twelve seconds, with two Leases.
    calls = Calls(cluster).after_renewals(12)
    print(calls)
    assert {key: count for key, count in calls.items() if key[0] != "watch" and key[1] != "leases" and count > 4} == {}
    assert calls["get", "leases"] <= 8

    rest.patch(targets[1], {"spec": {"replicas": 1}}).checked()
    rest.patch(targets[10], {"spec": {"replicas": 0}}).checked()
    rest.delete(targets[2]).checked()
    wait_for(lambda: [state(1), state(10), state(2)] == ["Ready", "Stopped", "Missing"])
