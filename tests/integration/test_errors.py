"""API errors, our own bugs, and objects from a later release."""

import json

import pytest

from devtools.local.rest import path_of
from devtools.waiting import wait_for
from gpufence.api import names
from gpufence.kube.conditions import find_condition
from tests.builders import MEMORY, config, container, project, variables, workload
from tests.ledgers import edit_ledger, read_ledger, reservation
from tests.reviews import path_in_use, post, review
from tests.rights import without_right
from tests.teams import bind, new_namespace

# This pattern takes any word for a size, so that a pod can make the code fail.
VALUES = {"webhook": {"timeoutSeconds": 3}, "sizedResources": ["example[.]com/size-(.+)"]}
ERRORS = "gpufence_internal_errors_total"


def test_a_ledger_that_cannot_be_written_is_a_503_except_in_audit(installation, new_team):
    team, audited = new_team(), new_team(mode="Audit")
    with without_right(installation, "gpuprojects/status", ("PUT", f"{team.path}/status", {})):
        response = team.create()
        assert (response.status, response.body["details"]["retryAfterSeconds"]) == (503, 1)
        assert ("Nothing was created" in response.message, team.pods()) == (True, [])
        assert audited.create().ok
    assert installation.webhooks[0].metric("gpufence_admission_decisions_total", result="unavailable") == 1
    assert team.create().ok
    audited.wait_for_use(pods=1)


def test_an_api_error_denies_nothing_that_should_fail_open(installation, new_team, rest):
    team, audited = new_team(), new_team(mode="Audit")
    with without_right(installation, "gpuprojects", ("GET", names.PROJECTS_PATH)):
        saved = rest.create(project("saved", [new_namespace(rest)]))
        assert (saved.status, "not checked" in str(saved.warnings)) == (201, True)

    bind(rest, "system:kube-controller-manager", "edit", team.namespace)
    cron = rest.create(workload("CronJob", team.pod())).checked()
    job = workload("Job", team.pod(), suspend=True)
    owner = {"apiVersion": "batch/v1", "kind": "CronJob", "controller": True}
    job["metadata"]["ownerReferences"] = [owner | {key: cron["metadata"][key] for key in ("name", "uid")}]
    with without_right(installation, "cronjobs", ("GET", path_of(cron))):
        assert rest.acting_as("system:kube-controller-manager").create(job).ok

    with without_right(installation, "replicasets", ("GET", "/apis/apps/v1/namespaces/default/replicasets/x")):
        for each in (team, audited):
            rest.create(workload("ReplicaSet", each.pod())).checked()
        wait_for(audited.pods, seconds=20)
        assert team.pods() == []


@pytest.mark.parametrize(("mode", "allowed"), [("Enforce", False), ("Audit", True)])
def test_a_bug_of_ours_is_named_as_one_with_a_traceback_and_a_metric(installation, new_team, rest, mode, allowed):
    webhook, body = installation.webhooks[0], new_team(mode=mode).pod()
    # The API server never sends this, so it stands in for any bug.
    body["spec"]["containers"] = ["hunter2"]
    before = webhook.metric(ERRORS, component="admission")
    try:
        response = post(installation, path_in_use(rest, "mutate"), review(body)).json()["response"]
        assert (response["allowed"], "a bug in gpufence" in json.dumps(response)) == (allowed, True)
        assert webhook.metric(ERRORS, component="admission") == before + 1
        log = webhook.process.log.read_text()
        assert ("Traceback" in log, "AttributeError" in log, "hunter2" in log) == (True, True, False)
    finally:
        webhook.process.log.write_text("")


def test_a_pod_that_trips_a_bug_in_a_cache_ends_no_process(installation, new_team, rest):
    webhook, team = installation.webhooks[0], new_team(mode="Audit")
    try:
        team.create(container(resource="example.com/size-large")).checked()
        wait_for(lambda: webhook.process.exit_code is not None or webhook.metric(ERRORS, component="cache"))
        team.create().checked()
        team.wait_for_use(pods=1)
        webhook.restart()
        team.create().checked()
        team.wait_for_use(pods=2)
    finally:
        team.delete_pods()
        webhook.restart()
        webhook.process.log.write_text("")


def test_a_project_has_at_most_2000_reservations(new_team):
    team = new_team(quota={"gpus": 5000})
    edit_ledger(team, reservations=[reservation(team, f"pod-{n}") for n in range(2000)])
    assert team.create().status == 503
    assert (len(read_ledger(team)["reservations"]), new_team().create().status) == (2000, 201)
    edit_ledger(team, reservations=[reservation(team, f"pod-{n}") for n in range(1999)])
    assert team.create().ok
    team.rest.delete(team.path).checked()


@pytest.mark.parametrize("fields", [{"used": ["x"] * 5}, {"stamp": [1, "a", None]}, {"holds": [["a", [1], "x"]]}])
def test_a_ledger_with_values_of_the_wrong_type_is_counted_afresh(new_team, fields):
    team = new_team(quota={"gpus": 1}, holdAfterStop="1h")
    edit_ledger(team, **fields)
    assert [team.create().status for _ in range(2)] == [201, 403]


def add_to_schema(rest, plural, change):
    path = f"/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{plural}.{names.GROUP}"
    crd = rest.get(path)
    change(crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"])
    rest.request("PUT", path, crd).checked()


def test_fields_and_choices_of_a_later_release_are_read_past(cluster, installation, new_team, rest):
    def later_project(spec):
        spec["whenEmpty"] = spec["quota"]["properties"]["tpus"] = {"type": "string"}
        spec["onOveruse"]["enum"].append("Throttle")

    add_to_schema(rest, "gpuprojects", later_project)
    add_to_schema(rest, "mpsconfigs", lambda spec: spec["defaults"]["properties"].update(tpus={"type": "string"}))
    team = new_team(quota={"gpus": 1})
    later = {"whenEmpty": "Sleep", "quota": {"tpus": "1"}, "onOveruse": "Throttle"}
    wait_for(
        lambda: rest.patch(team.path, {"spec": later}).ok and "whenEmpty" in rest.get(team.path)["spec"], seconds=10
    )
    wait_for(lambda: rest.apply(config(team.namespace, defaults={"memory": "3Gi", "tpus": "1"})).ok, seconds=10)
    # A watch that began under the old schema would not show the new fields.
    installation.start_webhooks(1)
    wait_for(lambda: team.config_status().get("defaults") == {"memory": "3Gi"}, seconds=10)

    assert variables(team.create().checked())[MEMORY] == "0=3072M"
    assert team.create().status == 403
    ignored = "spec.onOveruse, spec.quota.tpus, spec.whenEmpty"
    wait_for(lambda: ignored in find_condition(rest.get(team.path), "UnknownFields").get("message", ""))
    bind(rest, "alice", "edit", team.namespace)
    assert team.name in cluster.admin.gpufence("projects").stdout
    for user in (cluster.admin, cluster.kubeconfig("alice")):
        assert team.name in user.gpufence("pods", "-n", team.namespace, "-o", "wide").stdout


def test_a_ledger_of_a_later_format_is_never_overwritten(cluster, installation, new_team, rest):
    team, audited, other, waiting = new_team(), new_team(mode="Audit"), new_team(), new_team(whenFull="Wait")
    held = team.create().checked()
    team.wait_for_use(pods=1)
    for each in (team, audited, waiting):
        edit_ledger(each, format=3, reservations={"of": "another shape"})
    later = [team.status(), audited.status()]

    rest.delete(path_of(held)).checked()
    team.edit(quota={"gpus": 9})
    installation.start_webhooks(1)
    for refused in (team.create(), waiting.create()):
        assert (refused.status, "a later release" in refused.message) == (503, True)
    assert (audited.create().ok, other.create().ok) == (True, True)
    other.wait_for_use(pods=1)
    assert [team.status(), audited.status()] == later

    checks = json.loads(cluster.admin.gpufence("doctor", "-o", "json").stdout)["checks"]
    (check,) = (each for each in checks if each["check"] == "Ledger formats")
    assert (check["status"], team.name in str(check["details"])) == ("failed", True)
    command = check["fix"].partition("kubectl ")[2].replace("NAME", team.name).replace("'", "")
    assert cluster.admin.kubectl(*command.split()).returncode == 0
    wait_for(lambda: team.create().ok)
