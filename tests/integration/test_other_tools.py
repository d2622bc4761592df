"""What kubectl, controllers and backup tools do to pods that gpufence has changed."""

import json

import pytest

from devtools.local.nodes import SimulatedNode, gpu
from devtools.local.rest import path_of
from devtools.waiting import wait_for
from gpufence.api import names
from gpufence.kube.objects import annotations_of, labels_of
from gpufence.kube.selectors import PREFERRED, REQUIRED
from tests.builders import MEMORY, QUOTA, THREADS, container, pod, workload
from tests.lines import is_gated
from tests.models import PRODUCT, model
from tests.teams import new_namespace

PRESENT = {"matchExpressions": [{"key": "nvidia.com/gpu.present", "operator": "In", "values": ["true"]}]}
WRITTEN = {
    "nothing": {},
    "affinity": {"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [PRESENT]}}}},
    "preference": {"affinity": {"nodeAffinity": {PREFERRED: [{"weight": 5, "preference": PRESENT}]}}},
    "selector": {"nodeSelector": {"nvidia.com/gpu.present": "true"}},
    "limits": {"containers": [container(env={"A": "1", MEMORY: "0=2G", THREADS: "010", QUOTA: "99", "B": "2"})]},
    "devices": {"containers": [container(env={names.DEVICES_VARIABLE: "all"})]},
    "records": {"annotations": {names.USER_ANNOTATION: "ann"}, "labels": {names.PROJECT_LABEL: "other"}},
    "gate": {"schedulingGates": [{"name": names.QUOTA_GATE}]},
}


@pytest.fixture(scope="module", autouse=True)
def node(installation):
    node = SimulatedNode(
        installation=installation, name="node", gpus=[gpu()], sharing="mps", replicas=200, labels={PRODUCT: "H100"}
    )
    node.register()
    return node


@pytest.fixture(scope="module")
def teams(new_team):
    spec = {"quota": {"gpus": 80}, "perContainer": {"memory": "4Gi"}, "models": [model("h100")]}
    return {when_full: new_team(**spec, whenFull=when_full) for when_full in ("Refuse", "Wait")}


def settled(rest, body):
    return wait_for(lambda: (stored := rest.get(path_of(body)))["status"]["phase"] == "Running" and stored)


def content(stored):
    return stored["spec"], labels_of(stored), annotations_of(stored)


@pytest.mark.parametrize("when_full", ["Refuse", "Wait"])
@pytest.mark.parametrize("side", ["--server-side=false", "--server-side"])
def test_applying_a_pod_twice_changes_nothing(cluster, teams, rest, side, when_full):
    pods = [teams[when_full].pod(**fields) for fields in WRITTEN.values()]
    manifest = json.dumps({"apiVersion": "v1", "kind": "List", "items": pods})
    assert cluster.admin.kubectl("apply", side, "-f", "-", stdin=manifest).returncode == 0
    before = [settled(rest, each) for each in pods]
    again = cluster.admin.kubectl("apply", side, "-f", "-", stdin=manifest)
    assert again.returncode == 0, again.stderr
    assert [content(rest.get(path_of(each))) for each in pods] == list(map(content, before))


@pytest.mark.parametrize(
    ("written", "old", "new"),
    [("affinity", '["true"]', '["false"]'), ("limits", "0=2G", "0=3G"), ("limits", '"value": "1"', '"value": "3"')],
)
def test_a_real_change_is_still_refused_and_not_dropped(cluster, teams, written, old, new):
    manifest = json.dumps(teams["Refuse"].pod(**WRITTEN[written]))
    assert cluster.admin.kubectl("apply", "-f", "-", stdin=manifest).returncode == 0
    assert "may not change fields" in cluster.admin.kubectl("apply", "-f", "-", stdin=manifest.replace(old, new)).stderr


@pytest.mark.parametrize("section", ["labels", "annotations"])
def test_a_controller_that_replaces_a_pods_metadata_gets_our_keys_put_back(cluster, teams, rest, section):
    stored = settled(rest, teams["Wait"].create(memory="2Gi", labels={"old": "x"}, annotations={"old": "x"}).checked())
    patch = json.dumps([{"op": "replace", "path": f"/metadata/{section}", "value": {"app": "x"}}])
    where = ("-n", teams["Wait"].namespace, "pod", stored["metadata"]["name"])
    done = cluster.admin.kubectl("patch", *where, "--type=json", "-p", patch)
    assert done.returncode == 0, done.stderr
    ours = {key: value for key, value in stored["metadata"][section].items() if key != "old"}
    assert rest.get(path_of(stored))["metadata"][section] == ours | {"app": "x"}


def test_finalizers_deletes_and_cpu_pods_call_no_webhook(installation, teams, rest):
    def calls():
        return installation.webhooks[0].metric("gpufence_admission_duration_seconds_count", kind="Pod")

    team = teams["Refuse"]
    path = path_of(settled(rest, team.create().checked()))
    before, cpu = calls(), team.create(container(gpus=None), schedulingGates=[{"name": "other"}]).checked()
    rest.patch(path_of(cpu), {"metadata": {"labels": None}, "spec": {"nodeSelector": {"a": "b"}}}).checked()
    rest.patch(path, {"metadata": {"finalizers": ["example.com/keep"], "labels": {"app": "x"}}}).checked()
    rest.delete(path).checked()
    rest.patch(path, {"metadata": {"finalizers": None}}).checked()
    assert calls() == before > 0


def test_a_workload_that_is_restored_before_its_project_is_kept_and_then_runs(new_team, rest):
    namespace = new_namespace(rest)
    response = rest.create(workload("Deployment", pod(namespace=namespace)))
    assert (response.status, "belongs to no GPUProject" in str(response.warnings)) == (201, True)
    assert rest.create(pod(namespace=namespace)).status == 403
    team = new_team(namespaces=[namespace])
    assert not is_gated(wait_for(team.pods)[0])


def test_a_workload_that_velero_restores_before_its_namespaces_defaults_is_kept(new_team, rest):
    job = workload("Job", new_team(quota={"gpus": 1, "memory": "8Gi"}).pod())
    assert rest.create(job, dry_run=True).status == 403
    job["metadata"]["labels"] = {"velero.io/restore-name": "monday"}
    assert "states none" in str(rest.create(job, dry_run=True).warnings)


def test_an_untrusted_creator_is_told_that_the_user_it_named_was_replaced(teams, rest):
    named = teams["Refuse"].pod(annotations={names.USER_ANNOTATION: "ann"})
    for body in (named, workload("Job", named)):
        assert 'counts as "admin", not "ann"' in str(rest.create(body, dry_run=True).warnings).replace("\\", "")
    own = teams["Refuse"].create(annotations={names.USER_ANNOTATION: "admin"}, dry_run=True)
    assert "trustedCreators" not in str(own.warnings)


@pytest.mark.parametrize(
    ("fields", "ours"),
    [
        ({"annotations": {"gpu-memory": "3000"}, "containers": [container(gpus=None)]}, "gpufence.dev/memory: 3000Mi"),
        ({"annotations": {"gpu-fraction": "0.5"}, "containers": [container(gpus=None)]}, "gpufence.dev/memory"),
        ({"containers": [container(resource="nvidia.com/gpumem", gpus="3k")]}, "gpufence.dev/memory: 3000Mi"),
        ({"containers": [container(resource="nvidia.com/gpucores", gpus=30)]}, "gpufence.dev/thread-percentage: "),
    ],
)
def test_the_share_requests_of_hami_and_kai_get_a_warning_with_our_spelling(teams, rest, fields, ours):
    body = teams["Refuse"].pod(**fields)
    for each in (body, workload("Job", body)):
        assert ours in str(rest.create(each, dry_run=True).warnings)


def test_gpus_that_are_not_metered_are_not_judged_and_doctor_lists_them(cluster, teams, node, rest):
    theirs = ["tencent.com/vcuda-core", "amd.com/gpu", "habana.ai/gaudi", "example.com/a100"]
    offered = dict.fromkeys([*theirs, "rdma/hca", "vpc.amazonaws.com/efa", "nvidia.com/hostdev"], "1")
    rest.patch(f"{node.path}/status", {"status": {"capacity": offered, "allocatable": offered}}).checked()
    pods = [teams["Refuse"].pod(container(resource=name)) for name in offered]
    checked = cluster.admin.gpufence("check", "-f", "-", "-o", "json", stdin=json.dumps(pods))
    assert [each["verdict"] for each in json.loads(checked.stdout)["results"]] == ["not judged"] * 4 + ["no GPU"] * 3
    found = {
        each["check"]: each for each in json.loads(cluster.admin.gpufence("doctor", "-o", "json").stdout)["checks"]
    }
    assert [line.split()[0] for line in found["Devices that no quota counts"]["details"]] == sorted(theirs)
