import pytest

from devtools.local.chart import render
from devtools.local.rest import path_of
from devtools.waiting import wait_for
from gpufence.api import names
from gpufence.kube.conditions import find_condition
from tests.builders import MEMORY, config, pod, project, variables
from tests.teams import bind, new_namespace


@pytest.mark.parametrize(
    ("body", "words"),
    [
        *((config("default", defaults={"memory": text}), "spec.defaults.memory") for text in ("2GB", "2 Gi", "2gi")),
        (config("default", defaults={"memory": 2048}), "such as 2Gi or 2048Mi"),
        (config("default", defaults={"memory": "256Mi"}), "at least 512Mi"),
        (config("default", max={"threadPercentage": "25%"}), "no quotes or % sign"),
        (config("default", max={"threadPercentage": 101}), "up to 100"),
        (config("default", name="mine"), 'must be named "default"'),
        (project(quota={"gpus": 0}), "spec.quota.gpus"),
        (project(quota={"memory": "1Gi"}), "spec.quota.gpus: Required"),
        (project(holdAfterStop="1d"), "such as 90s, 1h30m or 24h"),
        *(
            (project(extraQuota=[{"gpus": 1, "until": text}]), "with its zone, such as 2027-03-01T00:00:00Z")
            for text in ("2027-03-01", "2027-03-01T00:00:00", "2027-02-30T00:00:00Z")
        ),
        (project(mode="audit"), "spec.mode"),
        (project("p" * 64), "63"),
    ],
)
def test_the_schema_refuses_a_bad_spec(rest, body, words):
    response = rest.create(body, dry_run=True)
    assert response.status == 422
    assert words in response.message


@pytest.mark.parametrize("memory", ["2G", "1.5Gi", "2048Mi", 0, 2**31])
def test_the_schema_accepts_kubernetes_quantities(rest, memory):
    assert rest.create(config("default", defaults={"memory": memory}), dry_run=True).ok


def test_a_config_above_its_projects_ceiling_is_refused(new_team, rest):
    team = new_team(perContainer={"memory": "4Gi"})
    response = rest.create(config(team.namespace, max={"memory": "8Gi"}))
    assert (response.status, "spec.max.memory: 8Gi is above" in response.message) == (403, True)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (project(namespaces=["npl"]), '"npl" does not exist'),
        (project(namespaces=[]), "has no namespaces"),
        (project(idle={"action": "Evict"}), "without spec.idle.after"),
        (project(quota={"gpus": 2, "exclusiveGpus": 0}), "sets no limit here"),
        (project(quota={"gpus": 2, "memory": "8Gi"}, perContainer={"memory": "40Gi"}), "is above spec.quota.memory"),
    ],
)
def test_a_project_that_is_unlikely_to_be_meant_is_warned(rest, body, words):
    assert words in " ".join(rest.create(body, dry_run=True).warnings)
    assert rest.create(project(namespaces=["default"]), dry_run=True).warnings == []


def test_a_namespace_cannot_be_listed_twice(new_team, rest):
    team = new_team()
    response = rest.create(project("second", team.namespaces))
    assert (response.status, f'already listed by project "{team.name}"' in response.message) == (403, True)


def test_a_lowered_ceiling_wins_and_stops_no_pod(new_team, rest):
    team = new_team(config={"defaults": {"memory": "4Gi"}})
    running = team.create().checked()
    team.edit(perContainer={"memory": "1Gi"})
    wait_for(lambda: team.config_status()["defaults"] == {"memory": "1Gi"})
    assert team.config_status()["conditions"][0]["reason"] == "Clamped"
    assert variables(team.create().checked())[MEMORY] == "0=1024M"
    assert "deletionTimestamp" not in rest.get(path_of(running))["metadata"]
    wait_for(lambda: team.config_status()["used"]["memory"] == "5Gi")
    assert team.config_status()["project"] == team.name


def test_listing_beats_selecting_and_the_loser_says_so(new_team, rest):
    namespace = new_namespace(rest, {"team": "x"})
    selector = new_team(namespaces=[], namespaceSelector={"matchLabels": {"team": "x"}})
    assert rest.create(pod(namespace=namespace)).checked()["metadata"]["labels"][names.PROJECT_LABEL] == selector.name
    lister = new_team(namespaces=[namespace])
    conflict = wait_for(lambda: find_condition(rest.get(selector.path), "NamespaceConflict"))
    assert lister.name in conflict["message"]
    lister.wait_for_use(gpus=1)
    selector.wait_for_use(gpus=0)


def test_a_config_without_a_project_is_not_ready(rest):
    path = path_of(rest.create(config(new_namespace(rest))).checked())
    ready = wait_for(lambda: find_condition(rest.get(path), "Ready"))
    assert (ready["status"], ready["reason"]) == ("False", "NoProject")


@pytest.mark.parametrize(("role", "may_write"), [("admin", True), ("edit", False), ("view", False)])
def test_built_in_roles_reach_configs_and_never_projects(new_team, rest, role, may_write):
    team = new_team(config={})
    user = bind(rest, f"a-{role}", role, team.namespace)
    path = names.config_path(team.namespace)
    assert user.request("GET", path).ok
    assert user.patch(path, {"spec": {"defaults": {"memory": "1Gi"}}}).ok == may_write
    assert user.patch(f"{path}/status", {"status": {"project": "x"}}).status == 403
    assert user.patch(team.path, {"spec": {"quota": {"gpus": 99}}}).status == 403


def test_kubectl_explains_and_lists_both_kinds(cluster, new_team):
    team = new_team(quota={"gpus": 7}, config={"defaults": {"memory": "2Gi"}})
    assert "one GPU's worth" in " ".join(cluster.admin.kubectl("explain", "gpuproject.spec.quota").stdout.split())
    assert "at least 512Mi" in " ".join(cluster.admin.kubectl("explain", "mpsconfig.spec.defaults").stdout.split())
    row = cluster.admin.kubectl("get", "gpuproject", team.name, "--no-headers").stdout.split()
    assert row[:6] == [team.name, "True", "Enforce", "0", "0", "7"]
    row = cluster.admin.kubectl("get", "mpsconfigs", "-n", team.namespace, "--no-headers").stdout.split()
    assert row[:4] == ["default", "True", team.name, "2Gi"]


@pytest.mark.parametrize(
    "values",
    [
        {},
        {"pipelines": {"enabled": True}, "monitoring": {"dashboard": {"enabled": True}}, "trustedCreators": ["a'b"]},
        {"mode": "Audit", "webhook": {"hostNetwork": True, "networkPolicy": {"apiServerCidrs": ["10.0.0.0/28"]}}},
        {"agent": {"driverRoot": "/run/nvidia/driver", "privileged": True}, "image": {"pullSecrets": ["a", "b"]}},
        {"agent": {"migMonitoring": True, "nodeSelector": {"pool": "gpu"}, "runtimeClassName": "nvidia"}},
    ],
)
def test_the_api_server_accepts_all_that_the_chart_renders(rest, values):
    objects = render(values)
    for body in objects:
        # The installed ones reach the webhook by URL, which cannot be merged with the chart's Service.
        if "webhooks" in body:
            body["metadata"]["name"] = "as-rendered"
    responses = [rest.apply(body, dry_run=True) for body in objects]
    assert [each.message or each.warnings for each in responses if not each.ok or each.warnings] == []


def test_kubernetes_finds_no_type_error_in_a_policy(rest):
    path = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies"
    wait_for(lambda: all("typeChecking" in each["status"] for each in rest.items(path)), seconds=30)
    assert {
        each["metadata"]["name"]: found for each in rest.items(path) if (found := each["status"]["typeChecking"])
    } == {}


def test_the_webhooks_pods_meet_the_restricted_level(rest):
    namespace = new_namespace(rest, {"pod-security.kubernetes.io/warn": "restricted"})
    warned = {
        body["metadata"]["name"]: bool(rest.create(body, dry_run=True).warnings)
        for body in render({"exemptNamespaces": [namespace], "agent": {"simulate": {"gpus": []}}}, namespace=namespace)
        if body["kind"] in ("Deployment", "DaemonSet", "Job")
    }
    assert warned == {"gpufence-webhook": False, "gpufence-cleanup": False, "gpufence-agent": True}
