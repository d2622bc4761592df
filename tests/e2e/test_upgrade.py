"""From the last release to this tree, and back, under a stream of creates."""

from contextlib import contextmanager
from dataclasses import replace

import pytest

from devtools import programs
from devtools.e2e.images import RELEASED_TAG, RELEASED_TREE
from devtools.local.rest import path_of
from devtools.waiting import wait_for
from gpufence.api import names
from tests.builders import MEMORY, variables, workload
from tests.churn import churn
from tests.lines import gang, is_gated
from tests.reviews import CONFIGURATIONS, path_in_use, review
from tests.running import shell
from tests.teams import bind

OURS = "/api/v1/namespaces/gpufence-system"
GATED = {"schedulingGates": [{"name": "example.com/never"}]}


def versions(rest):
    pods = rest.items(f"{OURS}/pods?labelSelector=app.kubernetes.io/name=gpufence")
    return {pod["spec"]["containers"][0]["image"].rpartition(":")[2] for pod in pods}


def stranger_gets(rest):
    return rest.request("POST", f"{OURS}/services/https:gpufence-webhook:443/proxy/validate", review()).status


def users(team):
    return sorted(pod["metadata"]["annotations"][names.USER_ANNOTATION] for pod in team.live_pods())


def stored(team):
    project, config = team.rest.get(team.path), team.rest.get(names.config_path(team.namespace))
    status = {key: project["status"][key] for key in ("namespaces", "used", "holds", "uncappedPods")}
    return project["spec"], status, config["spec"], users(team)


@contextmanager
def stream_of_creates(roomy, tight):
    """churn() itself checks that the tight quota is never exceeded."""
    with churn(roomy, workers=2, pause=0.1, **GATED) as admitted, churn(tight, workers=3, pause=0.1, **GATED) as full:
        yield
    assert set(admitted.statuses) == {201}, admitted.messages
    assert set(full.statuses) == {201, 403}, full.messages
    assert [message for message in full.messages if message and "GPU quota of" not in message] == []


@pytest.mark.parametrize("helm_version", programs.HELM_VERSIONS)
def test_an_upgrade_fails_no_create_and_keeps_what_users_stored(release, rest, node, new_team, helm_version):
    release.uninstall()
    current = replace(release, helm_version=helm_version)
    replace(current, tree=RELEASED_TREE, tag=RELEASED_TAG).install()
    wait_for(lambda: stranger_gets(rest) == 200)

    spec = {"quota": {"gpus": 4, "memory": "16Gi"}, "perUser": {"gpus": 2}, "holdAfterStop": "1h"}
    team = new_team(**spec, config={"defaults": {"memory": "2Gi"}})
    alice, bob = (bind(rest, name, "edit", team.namespace) for name in ("alice", "bob"))
    deployment = alice.create(workload("Deployment", team.pod(shell()))).checked()
    ended = bob.create(team.pod(shell(), nodeName=node.rpartition("/")[2])).checked()
    team.wait_for_use(pods=2)
    bob.delete(path_of(ended)).checked()
    wait_for(lambda: "holds" in team.status() and len(team.pods()) == 1)
    before = stored(team)
    roomy, tight = new_team(quota={"gpus": 1000}), new_team(quota={"gpus": 5})

    with stream_of_creates(roomy, tight):
        current.install()
        wait_for(lambda: versions(rest) == {current.tag}, "the released pods to go", pause=0.5)
        wait_for(lambda: [stranger_gets(rest) for _ in range(8)] == [404] * 8, "the old paths to close", pause=1)
        # The next upgrade finds paths that Helm did not write.
        current.install({"watchdog": {"graceSeconds": 60}, "monitoring": {"dashboard": {"enabled": True}}})
        assert all(len(path_in_use(rest, phase)) > 32 for phase in CONFIGURATIONS)
    assert stored(team) == before
    tight.assert_exact()

    # Bob's hold still keeps others out, and the Deployment is still Alice's.
    bind(rest, "system:serviceaccount:keda:keda-operator", "edit", team.namespace).patch(
        f"{path_of(deployment)}/scale", {"spec": {"replicas": 2}}
    ).checked()
    wait_for(lambda: users(team) == ["alice", "alice"])
    assert [team.create(**GATED).status for _ in range(2)] == [201, 403]
    assert variables(bob.create(team.pod(**GATED)).checked())[MEMORY] == "0=2048M"

    waiting = new_team(quota={"gpus": 2}, whenFull="Wait")
    lone = waiting.create(**GATED, **gang(2, "pair")).checked()
    with stream_of_creates(roomy, tight):
        current.roll_back(revision=1)
        wait_for(lambda: versions(rest) == {RELEASED_TAG}, "this tree's pods to go", pause=0.5)
    assert "in use 4 of 4" in team.create(**GATED).message
    assert is_gated(rest.get(path_of(lone)))
    assert "Released 1 pod." in release.kubeconfig.gpufence("release").stdout
    assert not is_gated(rest.get(path_of(lone)))
    current.uninstall()
