"""What the commands and the metrics say of waiting."""

import json
from collections import Counter
from functools import partial

import pytest

from devtools.local.nodes import SimulatedNode, gpu
from devtools.local.rest import path_of
from devtools.waiting import wait_for
from tests.builders import container, workload
from tests.lines import (
    gang,
    wait_for_line,
)
from tests.teams import Team, bind


@pytest.fixture(scope="module")
def new_team(installation, new_team):
    SimulatedNode(installation=installation, name="node", gpus=[gpu()], sharing="mps", replicas=400).register()
    return partial(new_team, whenFull="Wait")


@pytest.fixture(scope="module")
def team(new_team, rest):
    team = new_team(namespaces=2, quota={"gpus": 2})
    alice, bob = bind(rest, "alice", "edit", team.namespace), bind(rest, "bob", "edit", team.namespaces[1])
    for name in ("running-0", "running-1"):
        alice.create(team.pod(name=name)).checked()
    team.wait_for_use(gpus=2)
    alice.create(team.pod(name="next", memory="2Gi")).checked()
    bob.create(team.pod(name="secret", namespace=team.namespaces[1])).checked()
    for number in range(3):
        alice.create(team.pod(name=f"large-{number}", **gang(3, "large"))).checked()
    wait_for_line(team, 5)
    return team


def places(user, *flags):
    done = user.gpufence("queue", *flags, "-o", "json")
    return [(each["place"], each["name"], each["user"], each["cause"]) for each in json.loads(done.stdout)["pods"]]


def test_queue_shows_each_place_and_to_edit_only_that_namespace(cluster, team):
    large = [(None, f"large-{number}", "alice", "TooLarge") for number in range(3)]
    own, alice = [(2, "next", "alice", "Quota"), *large], cluster.kubeconfig("alice", namespace=team.namespace)
    for flags in (["-n", team.namespace], ["--project", team.name]):
        assert places(cluster.admin, *flags) == [(1, "secret", "bob", "Quota"), *own]
    assert places(alice) == own == places(cluster.admin, "--project", team.name, "--user", "alice")
    shown = alice.gpufence("queue")
    assert "1 GPU, 2Gi" in shown.stdout
    assert "the project's quota (gpus: asked 1, in use 2 of 2)" in shown.stdout
    assert ("secret" in shown.stdout + shown.stderr, "1 more pod in this line" in shown.stderr) == (False, True)
    assert "belongs to no GPUProject" in cluster.admin.gpufence("queue").stderr


def test_the_other_views_know_of_waiting(cluster, installation, team):
    alice = cluster.kubeconfig("alice", namespace=team.namespace)
    assert "5 waiting" in cluster.admin.gpufence("projects", "-n", team.namespace).stdout
    listed = json.loads(alice.gpufence("pods", "-o", "json").stdout)["pods"]
    assert Counter((each["status"] == "Waiting", each["charge"]["gpus"]) for each in listed) == {
        (True, 0): 4,
        (False, 1): 2,
    }
    assert "The line has 5 pods" in alice.gpufence("available").stdout
    assert f"{team.namespace}/large-0 has waited" in cluster.admin.gpufence("doctor").stdout
    checked = alice.gpufence("check", "-f", "-", stdin=json.dumps(team.pod()))
    assert (checked.returncode, "it would wait for the GPU quota" in checked.stdout) == (0, True)
    again = alice.gpufence("check", "-f", "-", stdin=json.dumps(team.pod(name="running-0"))).stdout
    assert ("would wait" in again, "exists already" in again) == (False, True)
    assert f"{team.namespaces[1]}  secret" in cluster.admin.gpufence("queue", "-A").stdout
    webhook = installation.webhooks[0]
    assert webhook.metric("gpufence_project_waiting_pods", project=team.name) == 5
    assert webhook.metric("gpufence_wait_duration_seconds_count", project=team.name) == 2


def test_run_says_whether_its_pod_waits(cluster, new_team, rest):
    team = new_team(quota={"gpus": 1})
    bind(rest, "alice", "edit", team.namespace)
    run = partial(cluster.kubeconfig("alice", namespace=team.namespace).gpufence, "run", "--image", "app")
    assert "wait" not in run("first", "--dry-run").stdout + run("first").stdout
    assert "It would wait for GPU quota" in run("second", "--dry-run").stdout
    assert "It waits for GPU quota" in run("second").stdout


@pytest.mark.parametrize(
    ("kind", "size", "spec", "words"),
    [
        ("Job", 4, {"parallelism": 3}, "can never form, since this makes only 3 GPU pods"),
        ("Job", 4, {"parallelism": 4, "completions": 2}, "can never form, since this makes only 2 GPU pods"),
        ("CronJob", 4, {}, "can never form"),
        ("Job", 9, {"parallelism": 9}, "a gang of 9 such pods can never fit"),
        ("StatefulSet", 2, {"replicas": 2}, "Set podManagementPolicy to Parallel"),
        ("Deployment", 4, {"replicas": 4}, "a rollout will stall"),
        ("Deployment", 4, {"replicas": 4, "strategy": {"type": "Recreate"}}, None),
        ("StatefulSet", 2, {"replicas": 2, "podManagementPolicy": "Parallel"}, None),
        ("Job", 4, {"parallelism": 4, "suspend": True}, None),
    ],
)
def test_a_gang_that_can_never_form_or_fit_is_warned_of_when_applied(new_team, rest, kind, size, spec, words):
    response = rest.create(workload(kind, new_team().pod(**gang(size)), **spec), dry_run=True)
    assert response.ok
    assert words in str(response.warnings) if words else response.warnings == []


@pytest.fixture(scope="module")
def training_job(rest):
    """A kind of Kubeflow's group, with no schema and no operator. Its name is that of a built-in kind."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {"group": "kubeflow.org", "scope": "Namespaced", "names": {"kind": "Job", "plural": "jobs"}}
    spec["versions"] = [{"name": "v1", "served": True, "storage": True, "schema": schema}]
    kind = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
    rest.create(kind | {"metadata": {"name": "jobs.kubeflow.org"}, "spec": spec}).checked()
    wait_for(lambda: rest.request("GET", "/apis/kubeflow.org/v1/jobs").ok)

    def build(template, replicas):
        spec = {"replicaSpecs": {"Worker": {"replicas": replicas, "template": template}}}
        return {"apiVersion": "kubeflow.org/v1", "kind": "Job", "metadata": template["metadata"], "spec": spec}

    return build


@pytest.mark.parametrize(
    ("fields", "replicas", "words"),
    [
        ({}, 9, "9 pods can never fit the GPU quota"),
        (gang(4), 3, "can never form, since this makes only 3 GPU pods"),
        ({"memory": "2GB"}, 1, "would be refused"),
        (gang(4), 4, None),
        ({"nodeSelector": ["not", "a", "map"]}, 9, None),
    ],
)
def test_a_custom_resource_is_warned_of_when_applied(new_team, rest, training_job, fields, replicas, words):
    response = rest.create(training_job(new_team().pod(**fields), replicas))
    assert response.ok
    assert words in str(response.warnings) if words else response.warnings == []
    assert rest.patch(path_of(response.body), {"spec": {"suspend": True}}).warnings == []


@pytest.mark.parametrize("when_full", ["Wait", "Refuse"])
def test_an_update_whose_rollout_will_stall_is_warned_of(new_team, rest, when_full):
    team = new_team(quota={"gpus": 1}, whenFull=when_full)
    path = path_of(rest.create(workload("Deployment", team.pod())).checked()) + "?dryRun=All"
    team.wait_for_use(gpus=1)
    change = {"template": {"spec": {"containers": [container(image="app:2")]}}}
    in_place = {"strategy": {"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}}}
    wait_for(lambda: "The rollout will stall" in str(rest.patch(path, {"spec": change}).warnings), seconds=10)
    assert rest.patch(path, {"spec": change | in_place}).warnings == []
    assert rest.patch(path, {"spec": {"minReadySeconds": 5}}).warnings == []


def test_a_project_that_sets_nothing_new_is_stored_as_the_last_release_can_read_it(rest, installation):
    team = Team(rest)
    assert not {"whenFull", "queue"} & rest.get(team.path)["spec"].keys()
