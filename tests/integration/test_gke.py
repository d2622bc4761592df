"""Nodes labelled as GKE's are, where a share is only two variables, which ours replace."""

import json

import pytest

from devtools.local.nodes import gpu
from devtools.waiting import wait_for
from gpufence.kube.selectors import selects
from tests.builders import MEMORY, THREADS, variables
from tests.fleets import node_of, start_fleet
from tests.teams import bind

CLIENTS = "cloud.google.com/gke-max-shared-clients-per-gpu"


def gke_node(clients):
    labels = {"cloud.google.com/gke-gpu-sharing-strategy": "mps", CLIENTS: str(clients), "pool": f"of-{clients}"}
    return {"gpus": [gpu()], "sharing": "mps", "replicas": clients, "labels": labels}


@pytest.fixture(scope="module")
def team(installation, new_team):
    start_fleet(installation, {"halves": gke_node(2), "quarters": gke_node(4), "whole": {"gpus": [gpu()]}})
    return new_team(quota={"gpus": 100})


@pytest.mark.parametrize(
    ("fields", "memory", "threads"),
    [
        ({"memory": "4Gi", "threads": 10}, "0=4096M", "10"),
        ({"memory": "4Gi", "threads": 40}, "0=4096M", "25"),
        ({"memory": "30Gi", "threads": 80}, "0=30720M", "50"),
        ({"memory": "4Gi", "threads": 40, "nodeSelector": {"pool": "of-2"}}, "0=4096M", "40"),
        ({"memory": "4Gi", "threads": 40, "nodeSelector": {CLIENTS: "10"}}, "0=4096M", "10"),
        ({"memory": "30Gi", "threads": 40, "nodeName": "quarters"}, "0=20480M", "25"),
    ],
)
def test_a_grant_never_raises_a_nodes_limit(team, fields, memory, threads):
    response = team.create(dry_run=True, **fields)
    assert {MEMORY: memory, THREADS: threads}.items() <= variables(response.checked()).items()
    assert ("of threads" in str(response.warnings)) == (threads != str(fields["threads"]))


def test_a_smaller_share_that_comes_later_does_not_get_the_pod(installation, team):
    later = {"nodeSelector": {"pool": "of-8"}, "memory": "4Gi"}
    large, small = (team.create(threads=threads, **later).checked() for threads in (40, 12))
    assert node_of(team.rest, large) is None
    nodes = start_fleet(installation, {"eighths": gke_node(8) | {"labels": gke_node(8)["labels"] | {"pool": "x"}}})
    team.rest.patch(nodes["eighths"].path, {"metadata": {"labels": {"pool": "of-8"}}}).checked()
    wait_for(lambda: node_of(team.rest, small) == "eighths")
    assert node_of(team.rest, large) is None


def test_run_sets_host_ipc_for_a_share_and_a_manifest_without_it_is_warned(cluster, team):
    bind(team.rest, "alice", "edit", team.namespace)
    alice = cluster.kubeconfig("alice", namespace=team.namespace)

    def host_ipc(*flags):
        done = alice.gpufence("run", "x", "--image", "app", "--dry-run", "-o", "json", *flags)
        assert "hostIPC" not in done.stderr
        return json.loads(done.stdout)["spec"].get("hostIPC", False)

    assert [host_ipc("--memory", "1Gi"), host_ipc("--exclusive"), host_ipc("--gpus", "2")] == [True, False, False]
    assert "hostIPC: true" in str(team.create(memory="1Gi", dry_run=True).warnings)


@pytest.mark.parametrize(
    ("memory", "gpu_memory", "variable"), [("10300Mi", "20500Mi", "0=10240M"), ("900Mi", "1700Mi", None)]
)
def test_the_first_pod_of_a_pool_with_no_node_gets_no_more_than_its_share(
    installation, team, memory, gpu_memory, variable
):
    """A share is known only to the GiB, by its node's label, and must not be raised by the rest."""
    name = f"first-{memory.lower()}"
    pod = team.create(memory=memory, nodeSelector={"pool": name, CLIENTS: "2"}).checked()
    labels = gke_node(2)["labels"] | {"pool": "x"}
    nodes = start_fleet(installation, {name: gke_node(2) | {"gpus": [gpu(gpu_memory)], "labels": labels}})
    team.rest.patch(nodes[name].path, {"metadata": {"labels": {"pool": name}}}).checked()
    if variable:
        wait_for(lambda: node_of(team.rest, pod) == name)
        assert variables(pod)[MEMORY] == variable
    else:
        assert not selects(pod["spec"], name, team.rest.get(nodes[name].path)["metadata"]["labels"])
