"""Health when an agent falls silent, timed on the webhook's own monotonic clock."""

import json

import pytest

from devtools.local.nodes import SimulatedNode, gpu
from devtools.waiting import wait_for
from gpufence.api import names
from gpufence.inventory import Inventory, StaleInventoryError
from gpufence.kube.conditions import find_condition
from tests.fleets import schedule
from tests.inventories import publish

# Shorter than the chart allows, since a real agent writes only every two minutes.
ENV = {"GPUFENCE_STALE_AFTER_SECONDS": "4"}


@pytest.fixture
def new_node(installation, rest):
    def make(name, health="healthy"):
        node = SimulatedNode(installation=installation, name=name, gpus=[gpu()])
        node.register()
        publish(rest, node)
        rest.patch(node.path, {"metadata": {"labels": {names.HEALTH_LABEL: health}}}).checked()
        return node

    return make


def label(rest, node):
    return rest.get(node.path)["metadata"]["labels"][names.HEALTH_LABEL]


def is_marked(rest, node):
    return find_condition(rest.get(node.path), names.HEALTH_CONDITION).get("reason") == "Stale"


@pytest.mark.parametrize("age", [360, -3 * 3600], ids=["slow", "fast"])
def test_a_node_is_stale_when_it_is_silent_whatever_its_clock_says(cluster, new_node, rest, age):
    skewed = new_node(f"skewed{abs(age)}")
    publish(rest, skewed, age=age)
    silent = new_node(f"silent{abs(age)}")

    def has_outlasted_the_control():
        assert label(rest, skewed) == "healthy"
        publish(rest, skewed, age=age)
        return label(rest, silent) == "unknown"

    wait_for(has_outlasted_the_control, seconds=30, pause=0.3)
    assert Inventory.from_node(rest.get(skewed.path)).status == "healthy"
    with pytest.raises(StaleInventoryError, match="silent"):
        Inventory.from_node(rest.get(silent.path))
    wait_for(lambda: label(rest, skewed) == "unknown", seconds=30)
    assert "unknown (stale: " in cluster.admin.gpufence("gpus").stdout


@pytest.mark.parametrize("why", ["silent", "not-ready"])
def test_a_failed_node_stays_closed_when_it_goes_stale(new_node, new_team, rest, why):
    node = new_node(f"failed-{why}", health="failed")
    if why == "not-ready":
        rest.patch(
            f"{node.path}/status", {"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}
        ).checked()
    wait_for(lambda: is_marked(rest, node), seconds=30)
    assert (label(rest, node), find_condition(rest.get(node.path), names.HEALTH_CONDITION)["status"]) == (
        "failed",
        "False",
    )
    assert schedule(new_team(), nodeSelector={"kubernetes.io/hostname": node.name})[0] is None


def test_a_node_whose_agent_is_of_a_later_release_keeps_its_health(new_node, rest):
    later, silent = new_node("later"), new_node("silent")

    def has_outlasted_the_control():
        assert label(rest, later) == "healthy"
        version = rest.get(later.path)["metadata"]["resourceVersion"]
        text = json.dumps({"version": 2, "anything": version})
        rest.patch(later.path, {"metadata": {"annotations": {names.INVENTORY_ANNOTATION: text}}}).checked()
        return label(rest, silent) == "unknown"

    wait_for(has_outlasted_the_control, seconds=30, pause=0.3)


def test_a_new_node_is_held_back_only_for_an_agent_that_is_coming_and_not_for_ever(installation, rest):
    def sharing(node):
        return rest.get(node.path)["metadata"]["labels"].get(names.SHARING_LABEL)

    alone, awaited = (SimulatedNode(installation=installation, name=name, gpus=[gpu()]) for name in ("one", "two"))
    for node in (alone, awaited):
        node.register(offers_gpus=False)
    installation.account("agent", node=awaited.name)
    for node in (alone, awaited):
        node.offer_gpus()
    assert (sharing(alone), sharing(awaited)) == (None, "pending")
    wait_for(lambda: sharing(awaited) is None, seconds=20)
