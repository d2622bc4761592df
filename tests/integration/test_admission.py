import pytest
import yaml

from devtools.local.rest import path_of
from devtools.waiting import wait_for
from gpufence.api import names
from tests.builders import GPU, MEMORY, QUOTA, THREADS, config, container, pod, project, variables, workload
from tests.teams import bind, new_namespace

KINDS = ["Deployment", "StatefulSet", "DaemonSet", "ReplicaSet", "Job", "CronJob"]
DEVICES = names.DEVICES_VARIABLE
OWN = {MEMORY: "0=1G,1=3G", THREADS: "30"}
POD_WIDE = {names.MEMORY_ANNOTATION: "4Gi", names.THREADS_ANNOTATION: "35"}
PER_CONTAINER = {f"{names.CONTAINER_MEMORY_PREFIX}main": "5Gi", f"{names.CONTAINER_THREADS_PREFIX}main": "40"}
CALLS = "gpufence_admission_duration_seconds_count"


@pytest.fixture(scope="module")
def team(new_team):
    return new_team(
        namespaces=2,
        quota={"gpus": 100, "exclusiveGpus": 2, "memory": "640Gi"},
        perContainer={"gpus": 2, "memory": "16Gi", "threadPercentage": 50},
        config={"defaults": {"memory": "2Gi", "threadPercentage": 25}, "max": {"memory": "8Gi"}},
    )


def refusal(response):
    assert response.status == 403, response
    assert "gpufence.dev" in response.message or "gpufence-" in response.message
    return response.message


def warned(response, words):
    assert response.ok, response.message
    return any(words in warning for warning in response.warnings)


@pytest.mark.parametrize(
    ("annotations", "env", "space", "memory", "threads"),
    [
        (POD_WIDE | PER_CONTAINER, OWN, 0, "0=5120M", "40"),
        (POD_WIDE, OWN, 0, "0=4096M", "35"),
        (None, OWN, 0, "0=3072M", "30"),
        (None, None, 0, "0=2048M", "25"),
        (None, None, 1, "0=16384M", "50"),
    ],
    ids=["container annotation", "pod annotation", "own variable", "default", "ceiling"],
)
def test_a_grant_comes_from_the_first_source_that_gives_one(team, annotations, env, space, memory, threads):
    stored = team.create(container(env=env), annotations=annotations, namespace=team.namespaces[space]).checked()
    assert variables(stored) == {QUOTA: "100", MEMORY: memory, THREADS: threads}


def test_init_and_sidecar_containers_are_granted_and_a_request_gets_its_limit(team):
    inits = [container("setup", section="requests"), container("proxy", restartPolicy="Always")]
    stored = team.create(container(gpus=None), initContainers=inits).checked()
    assert [variables(stored, name).get(MEMORY) for name in ("setup", "proxy", "main")] == ["0=2048M", "0=2048M", None]
    assert stored["spec"]["initContainers"][0]["resources"]["limits"] == {GPU: "1"}


@pytest.mark.parametrize(
    "body",
    [
        container(gpus=None),
        container(gpus=0),
        container(gpus=3000, resource="nvidia.com/gpudirect"),
        container(gpus=None, env={DEVICES: "void"}),
    ],
)
def test_the_webhook_is_not_called_for_a_pod_without_a_gpu(team, installation, body):
    before = installation.webhooks[0].metric(CALLS, kind="Pod")
    stored = team.create(body).checked()
    assert "labels" not in stored["metadata"]
    assert installation.webhooks[0].metric(CALLS, kind="Pod") == before


@pytest.mark.parametrize("namespace", ["kube-system", "gpufence-system", "gpu-operator"])
def test_the_webhook_is_not_called_in_an_exempt_namespace(installation, rest, namespace):
    installation.cluster.create_namespace(namespace)
    before = installation.webhooks[0].metric(CALLS)
    stored = rest.create(pod(container(env={DEVICES: "all"}), namespace=namespace)).checked()
    assert variables(stored) == {DEVICES: "all"}
    assert installation.webhooks[0].metric(CALLS) == before


def test_forged_keys_are_overwritten_or_stripped(team, rest):
    alice = bind(rest, "alice", "edit", team.namespace)
    forged = {"labels": {names.PROJECT_LABEL: "other"}, "annotations": {names.USER_ANNOTATION: "bob"}}
    metadata = alice.create(team.pod(**forged)).checked()["metadata"]
    assert (metadata["labels"], metadata["annotations"]) == (
        {names.PROJECT_LABEL: team.name, names.TICKET_LABEL: "true"},
        {names.USER_ANNOTATION: "alice"},
    )
    metadata = alice.create(team.pod(container(gpus=None), **forged)).checked()["metadata"]
    assert not metadata.get("labels")
    assert not metadata.get("annotations")


@pytest.mark.parametrize("subresource", ["", "/status"])
@pytest.mark.parametrize(
    "change",
    [
        {"labels": {names.PROJECT_LABEL: None}},
        {"annotations": {names.MEMORY_ANNOTATION: "1Gi"}},
        {"annotations": {names.MEMORY_ANNOTATION: None}},
        {"annotations": {names.USER_ANNOTATION: "bob"}},
        {"annotations": {names.EXCLUSIVE_ANNOTATION: "true"}},
        {"annotations": {f"{names.CONTAINER_MEMORY_PREFIX}main": "1Gi"}},
    ],
)
def test_the_keys_that_decide_a_charge_cannot_change(team, rest, change, subresource):
    stored = team.create(memory="2Gi").checked()
    path = path_of(stored) + subresource
    response = rest.patch(path, {"metadata": change})
    removes = None in [value for keys in change.values() for value in keys.values()]
    assert response.status == (200 if removes and not subresource else 403), "a key that is removed is put back"
    after = rest.get(path)["metadata"]
    assert [after[field] for field in change] == [stored["metadata"][field] for field in change]
    assert rest.patch(path, {"metadata": {"labels": {"other": "x"}, "annotations": {"other": "x"}}}).ok


def test_a_pod_made_again_from_its_own_yaml_is_treated_like_the_original(team, rest):
    first = team.create().checked()
    rest.delete(path_of(first))
    del first["metadata"]["resourceVersion"]
    assert rest.create(first).checked()["spec"] == first["spec"]


@pytest.mark.parametrize(
    ("body", "annotations", "words"),
    [
        (container(), {names.MEMORY_ANNOTATION: "9Gi"}, "memory: asked 9Gi, limit 8Gi"),
        (container(), {names.MEMORY_ANNOTATION: "2GB"}, 'gpufence.dev/memory: "2GB" is not a memory amount: write 2Gi'),
        (
            container(),
            {names.THREADS_ANNOTATION: "25%"},
            'thread-percentage: "25%" is not a thread percentage: write "25"',
        ),
        (container(resource="nvidia.com/mig-3g.20gb"), None, "such as nvidia.com/mig-1g.5gb"),
        (container(gpus=None, env={DEVICES: "all"}), None, "asks for no GPU"),
        (
            container(gpus=None, env={DEVICES: {"valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}}),
            None,
            "no GPU",
        ),
        (container(env={THREADS: "$(SHARE)"}), None, "cannot be checked"),
        (
            container(env={MEMORY: {"valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}}),
            None,
            "cannot be checked",
        ),
        (container(), {f"{names.CONTAINER_MEMORY_PREFIX}mian": "1Gi"}, "does not exist"),
    ],
)
def test_a_pod_is_refused_with_its_project_container_and_cure(team, body, annotations, words):
    message = refusal(team.create(body, annotations=annotations))
    assert words in message
    assert f'"{team.name}"' in message
    assert '"main"' in message


def test_a_gpu_pod_needs_a_project(rest):
    assert "belongs to no GPUProject" in refusal(rest.create(pod(namespace=new_namespace(rest))))


def test_a_monitor_that_needs_to_see_gpus_is_told_of_exempt_namespaces(rest):
    exporter = workload("DaemonSet", pod(container(gpus=None, env={DEVICES: "all"}), namespace=new_namespace(rest)))
    assert "exemptNamespaces" in refusal(rest.create(exporter))


def test_an_amount_under_quota_must_be_stated_when_nothing_gives_it(new_team):
    assert "State it" in refusal(new_team(quota={"gpus": 1, "memory": "4Gi"}).create())


def test_an_ephemeral_container_cannot_reach_gpus(team, rest):
    path = f"{path_of(team.create(container(gpus=None)).checked())}/ephemeralcontainers"
    debug = container("debug", gpus=None, env={DEVICES: "all"})
    assert '"debug"' in refusal(rest.patch(path, {"spec": {"ephemeralContainers": [debug]}}))
    assert rest.patch(path, {"spec": {"ephemeralContainers": [container("debug", gpus=None)]}}).ok


@pytest.mark.parametrize("variable", [DEVICES, names.PIPE_VARIABLE])
def test_the_device_plugins_variables_are_removed_with_a_warning(team, variable):
    response = team.create(container(env={variable: "all"}))
    assert warned(response, f"{variable} is removed")
    assert variable not in variables(response.body)


def test_pods_are_warned(team):
    assert warned(team.create(), "capped by default at 2Gi")
    assert not warned(team.create(memory="1Gi", threads=5), "by default")
    assert warned(team.create(container(gpus=2), memory="1Gi"), "2 capped GPUs")
    assert warned(team.create(annotations={"gpufence.dev/memroy": "1Gi"}), 'Did you mean "gpufence.dev/memory"')


@pytest.mark.parametrize("kind", KINDS)
def test_a_workload_that_could_never_run_is_refused_and_a_good_one_keeps_its_template(team, rest, kind):
    assert "asked 9Gi" in refusal(rest.create(workload(kind, team.pod(memory="9Gi"))))
    assert MEMORY not in str(rest.create(workload(kind, team.pod(memory="1Gi")), dry_run=True).checked())


def test_a_workload_is_not_judged_when_owned_or_when_its_ask_stays(new_team, rest):
    team = new_team()
    deployment = rest.create(workload("Deployment", team.pod(memory="4Gi"), replicas=0)).checked()
    team.edit(perContainer={"memory": "1Gi"})
    team.wait_until_counted()
    assert rest.patch(path_of(deployment), {"spec": {"template": {"metadata": {"labels": {"v": "2"}}}}}).ok
    wait_for(lambda: len(rest.items(f"/apis/apps/v1/namespaces/{team.namespace}/replicasets")) == 2)
    more = {"annotations": {names.MEMORY_ANNOTATION: "5Gi"}}
    refusal(rest.patch(path_of(deployment), {"spec": {"template": {"metadata": more}}}))


def test_workloads_are_warned(new_team, rest):
    team = new_team(quota={"gpus": 4})

    def applied(**fields):
        return rest.create(workload("Deployment", team.pod(), **fields), dry_run=True)

    assert warned(applied(replicas=5), "5 pods would not fit")
    assert warned(applied(replicas=4), "rollout surge of 1")
    assert not warned(applied(replicas=3), "would not fit")
    assert warned(applied(annotations={names.MEMORY_ANNOTATION: "1Gi"}), "move it to spec.template.metadata")


def test_audit_admits_unchanged_counts_and_reports(new_team, installation):
    team = new_team(mode="Audit", quota={"gpus": 1}, perContainer={"memory": "2Gi"})
    first, second = team.create(), team.create(memory="4Gi")
    assert variables(first.checked()) == variables(second.checked()) == {}
    assert second.body["metadata"]["labels"] == {names.PROJECT_LABEL: team.name, names.TICKET_LABEL: "true"}
    assert warned(second, "Audit: Enforce would refuse this")
    team.wait_for_use(gpus=2, memory="6Gi")
    assert team.status()["uncappedPods"] == 2
    decisions = "gpufence_admission_decisions_total"
    assert installation.webhooks[0].metric(decisions, project=team.name, result="would_refuse") == 1


def test_a_namespace_its_project_its_config_and_a_pod_apply_as_one_file(cluster, installation):
    for number in range(5):
        name = f"at-once-{number}"
        objects = [
            {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}},
            {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "own", "namespace": name}},
            project(name, [name]),
            config(name, defaults={"memory": "3Gi"}),
            pod(name="p", namespace=name, serviceAccountName="own"),
        ]
        done = cluster.admin.kubectl("apply", "-f", "-", stdin=yaml.safe_dump_all(objects))
        assert done.returncode == 0, done.stderr
        assert variables(cluster.rest.get(path_of(objects[-1])))[MEMORY] == "0=3072M"


def test_check_reads_the_policy_from_the_cluster(team, cluster):
    done = cluster.admin.gpufence("check", "-f", "-", stdin=yaml.safe_dump_all([team.pod(), team.pod(memory="9Gi")]))
    assert done.returncode == 1, done.stderr
    assert "0=2048M" in done.stdout
    assert refusal(team.create(memory="9Gi")).splitlines()[-1] in done.stdout


def test_absurd_amounts_are_refused_or_counted_and_harm_nobody(new_team):
    enforced, audited = new_team(), new_team(mode="Audit", config={"defaults": {"memory": "9" * 18 + "Ti"}})
    assert "more than any GPU has" in refusal(enforced.create(memory="20000000000000Ti"))
    audited.create(memory="20000000000000Ti").checked()
    audited.create(container(gpus=9 * 10**15, resource="nvidia.com/gpu.shared")).checked()
    audited.create(container(resource=f"nvidia.com/mig-1g.{'9' * 30}gb")).checked()
    audited.wait_for_use(pods=3)
    assert enforced.create().ok
