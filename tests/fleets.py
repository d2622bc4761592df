"""Nodes with the labels of their agents, and the real scheduler's choice among them."""

from devtools.local.nodes import SimulatedNode
from devtools.local.rest import path_of
from devtools.waiting import wait_for
from gpufence.api import names
from gpufence.kube.conditions import find_condition

EXCLUSIVE = {"annotations": {names.EXCLUSIVE_ANNOTATION: "true"}}


def start_fleet(installation, fleet, *, without_agent=()):
    nodes = {name: SimulatedNode(installation=installation, name=name, **fields) for name, fields in fleet.items()}
    for node in nodes.values():
        node.register()
    for agent in [node.start_agent() for name, node in nodes.items() if name not in without_agent]:
        agent.wait_until_ready()
        agent.process.kill()
    return nodes


def node_of(rest, pod):
    """None if the scheduler finds none."""
    path = path_of({"apiVersion": "v1", "kind": "Pod"} | pod)
    return wait_for(lambda: find_condition(found := rest.get(path), "PodScheduled") and found)["spec"].get("nodeName")


def schedule(team, *containers, **fields):
    """The node that the scheduler chose, or None, and the webhook's warning. The pod is deleted again."""
    response = team.create(*containers, **fields)
    node, path = node_of(team.rest, response.checked()), path_of(response.body)
    team.rest.request("DELETE", path, {"gracePeriodSeconds": 0})
    wait_for(lambda: not team.rest.request("GET", path).ok)
    return node, next((each for each in response.warnings if "no known node" in each), None)
