"""An API server that restarts, forgets and stays away."""

import json
import signal
import time

import pytest

from devtools.local.nodes import SimulatedNode, gpu
from devtools.waiting import wait_for
from gpufence.api import names
from tests.builders import MEMORY, variables
from tests.churn import churn

REPLICAS = 2


def restart_api_server(cluster):
    cluster.processes["kube-apiserver"].kill()
    cluster.processes["kube-apiserver"].start()
    cluster.wait_for_api()


@pytest.mark.long
def test_two_minutes_without_the_api_server_end_no_process(cluster, installation, new_team, rest):
    team = new_team(quota={"gpus": 15}, config={})
    node = SimulatedNode(installation=installation, name="gpu-1", gpus=[gpu()])
    node.register()
    agent = node.start_agent("--interval=1")
    agent.wait_until_ready()
    rest.patch(node.path, {"spec": {"unschedulable": True}}).checked()
    ours = [service.process for service in (agent, *installation.webhooks)]
    team.create().checked()

    cluster.processes["kube-apiserver"].kill()
    node.gpus[0]["temperatureCelsius"] = 90
    node.save()
    over = time.monotonic() + 120
    wait_for(lambda: time.monotonic() > over or any(each.exit_code is not None for each in ours), seconds=130, pause=1)
    assert [each.exit_code for each in ours] == [None] * 3
    restart_api_server(cluster)

    wait_for(lambda: team.create().ok)
    team.assert_exact()
    team.configure(defaults={"memory": "1Gi"})
    wait_for(lambda: rest.get(node.path)["metadata"]["labels"][names.HEALTH_LABEL] == "warning")


def test_a_watch_that_ends_in_410_forgets_what_was_deleted_meanwhile(cluster, installation, new_team, rest):
    installation.start_webhooks(1)
    team = new_team(quota={"gpus": 3}, config={"defaults": {"memory": "1Gi"}})
    for _ in range(3):
        team.create().checked()
    team.wait_for_use(gpus=3)
    webhook = installation.webhooks[0].process
    logged = len(webhook.log.read_text())
    webhook.send(signal.SIGSTOP)
    try:
        # A restarted API server has no history to resume from.
        restart_api_server(cluster)
        team.delete_pods()
        rest.delete(names.config_path(team.namespace)).checked()
    finally:
        webhook.send(signal.SIGCONT)
    wait_for(lambda: 410 in [json.loads(line).get("status") for line in webhook.log.read_text()[logged:].splitlines()])
    team.assert_exact()
    assert MEMORY not in variables(team.create().checked())


def test_a_restart_of_the_api_server_under_load(cluster, new_team):
    team = new_team(quota={"gpus": 15})
    with churn(team):
        restart_api_server(cluster)
    team.assert_exact()
