"""The controller on a real API server, with pods that only pretend to run. tests/e2e has those that do."""

import asyncio
import copy
import signal

import pytest
import yaml

from devtools.local.nodes import SimulatedNode, gpu
from devtools.local.rest import path_of
from devtools.paths import EXAMPLES
from devtools.waiting import wait_for
from gpufence_pipelines import errors
from tests.builders import container
from tests.studios import Studio, account_token

VALUES = {"pipelines": {"enabled": True}}


@pytest.fixture(scope="module")
def controller(installation):
    node = SimulatedNode(
        installation=installation, name="gpu", gpus=[gpu() for _ in range(8)], sharing="mps", replicas=4
    )
    node.register()
    node.start_agent("--interval=0.5")
    service = installation.start_server("pipelines")
    service.wait_until_ready()
    return service


@pytest.fixture
def new_studio(controller, new_team, cluster):
    def make(quota="64Gi", **changes):
        team, url = new_team(quota={"gpus": 8, "memory": quota}), f"https://127.0.0.1:{controller.port}"
        return Studio(team, lambda _: container(), url=url, ca_file=cluster.folder / "ca.crt", **changes)

    return make


def test_editing_the_phase_works_with_kubectl_wait_and_the_commands(new_studio, cluster):
    studio = new_studio()
    where = ("-n", studio.team.namespace)
    studio.rest.patch(studio.path, {"spec": {"phase": 2}}).checked()
    assert cluster.admin.kubectl("wait", *where, "gpupipeline/studio", "--for=condition=Ready").returncode == 0
    assert studio.running() == ["speech", "video"]

    done = cluster.admin.gpufence("pipeline", "prepare", "render", *where)
    assert (done.returncode, done.stdout) == (0, "Phase render is ready.\n")
    assert "Stopping video, speech." in done.stderr or "Starting image." in done.stderr
    assert studio.rest.get(studio.path)["status"]["workingAt"]
    shown = cluster.admin.gpufence("pipeline", "status", *where).stdout
    assert "20Gi/22Gi" in shown
    assert [line.split()[1] for line in shown.splitlines()[3:]] == ["Stopped", "Stopped", "Ready"]
    assert cluster.admin.gpufence("pipeline", "prepare", "rendre", *where).returncode == 2


async def test_status_shows_the_gpu_its_temperature_and_who_holds_it(new_studio):
    studio = new_studio()
    async with studio.client() as client, client.use_service("image"), asyncio.timeout(60):
        while not (status := await client.status())["gpus"]:
            await asyncio.sleep(0.1)
    (device,) = status["gpus"]
    assert (device["temperatureCelsius"], device["simulated"], device["holders"][0]["service"]) == (41, True, "image")
    assert (status["memoryUsed"], status["services"][2]["heldBy"][0].endswith(":caller")) == ("20Gi", True)


async def test_a_phase_that_the_quota_cannot_take_stops_nothing_until_there_is_room(new_studio, cluster):
    studio = new_studio(quota="24Gi")
    stranger = studio.team.create(memory="8Gi", labels={"app": "stranger"}).checked()
    async with studio.client() as client:
        await client.prepare_phase(2)
        studio.team.wait_for_use(memory="16Gi")
        with pytest.raises(errors.InsufficientVRAM, match="quota"):
            await client.prepare_phase("render")
    assert (studio.running(), studio.rest.get(studio.path)["spec"]["phase"]) == (["speech", "stranger", "video"], 2)

    done = cluster.admin.gpufence("pipeline", "prepare", "render", "-n", studio.team.namespace)
    assert (done.returncode, "InsufficientVRAM" in done.stderr) == (1, True)
    studio.rest.delete(path_of(stranger))
    studio.wait_for("PhaseReady", "render")


async def test_a_service_that_was_applied_with_replicas_and_is_refused_by_the_quota_gets_room(new_studio, rest):
    studio = new_studio(quota="22Gi")
    rest.patch(studio.path, {"spec": {"memoryBudget": "40Gi"}}).checked()
    image = f"/apis/apps/v1/namespaces/{studio.team.namespace}/deployments/image"
    async with studio.client() as client:
        await client.prepare_phase("transcribe")
        rest.patch(image, {"spec": {"replicas": 1}}).checked()
        wait_for(lambda: "ReplicaFailure" in str(rest.get(image)["status"]))
        await client.prepare_phase("render")
    assert studio.running() == ["image"]


async def test_a_waiting_phase_is_prepared_once_its_blocker_is_stopped_by_hand(new_studio):
    studio = new_studio()
    async with studio.client() as client, client.use_service("speech"):
        studio.rest.patch(studio.path, {"spec": {"phase": "render"}}).checked()
        await asyncio.to_thread(studio.wait_for, "InsufficientVRAM")
        await client.stop_service("speech", force=True)
    studio.wait_for("PhaseReady", "render")


async def test_a_missing_target_and_unknown_names_stop_nothing(new_studio):
    studio = new_studio(image={"target": {"kind": "Deployment", "name": "gone"}})
    async with studio.client() as client:
        await client.ensure_service("speech")
        for failure, call in [
            (errors.TargetNotFound, client.prepare_phase("render")),
            (errors.NotFound, client.prepare_phase("rendre")),
            (errors.NotFound, client.stop_service("../x")),
            (errors.BadRequest, client.prepare_phase(2, lock_timeout=0)),
        ]:
            with pytest.raises(failure):
                await call
    assert studio.running() == ["speech"]


async def test_a_service_that_loses_its_readiness_while_warming_up_fails_three_checks(new_studio):
    studio = new_studio(speech={"warmup": "60s"})
    async with studio.client() as client:
        preparing = asyncio.create_task(client.prepare_phase("transcribe"))
        await asyncio.to_thread(studio.wait_for, "Preparing", "Warming up")
        with pytest.raises(errors.LockTimeout):
            await client.prepare_phase("render", lock_timeout=1)
        path = path_of({"apiVersion": "v1", "kind": "Pod"} | studio.team.pods()[0])
        studio.rest.patch(
            f"{path}/status", {"status": {"conditions": [{"type": "Ready", "status": "False"}]}}
        ).checked()
        with pytest.raises(errors.HealthCheckFailed, match="3 checks"):
            await preparing
    assert studio.ready()["reason"] == "HealthCheckFailed"


async def test_a_hold_is_renewed_lost_to_force_and_freed_when_its_holder_dies(new_studio):
    studio = new_studio()
    async with studio.client() as client:
        async with client.use_service("speech", ttl=4) as ready:
            leases = "/apis/coordination.k8s.io/v1/namespaces/gpufence-system/leases?labelSelector=gpufence.dev/service"
            renewals = set()
            await asyncio.to_thread(
                wait_for, lambda: renewals.add(studio.rest.items(leases)[0]["spec"]["renewTime"]) or len(renewals) > 5
            )
            with pytest.raises(errors.ServiceInUse):
                await client.stop_service("speech")
            assert ready
            await client.prepare_phase("render", force=True)
            await asyncio.wait_for(ready.lost.wait(), 30)

        await client._call("POST", "services/image/hold", ttl=5)
        studio.rest.patch(studio.path, {"spec": {"phase": "transcribe"}}).checked()
    studio.wait_for("InsufficientVRAM", "In use: image")
    studio.wait_for("PhaseReady", "transcribe")


async def test_nobody_scales_through_a_pipeline_what_they_could_not_scale_themselves(new_studio, rest):
    studio = new_studio()
    rules = [
        {"apiGroups": ["gpufence.dev"], "resources": ["gpupipelines"], "verbs": ["*"]},
        {"apiGroups": ["apps"], "resources": ["deployments/scale"], "resourceNames": ["speech"], "verbs": ["patch"]},
    ]
    rest.apply(
        {
            "apiVersion": "rbac.authorization.k8s.io/v1",
            "kind": "ClusterRole",
            "metadata": {"name": "speech-only"},
            "rules": rules,
        }
    )
    limited, viewer = (account_token(rest, studio.team.namespace, role, role) for role in ("speech-only", "view"))
    for patch in ({"spec": {"phase": "render"}}, {"metadata": {"annotations": {"gpufence.dev/prepare": "force"}}}):
        assert "you may not scale video" in rest.with_token(limited).patch(studio.path, patch).message
    for token, words in ((limited, "/scale"), (viewer, "may not patch gpupipelines")):
        async with studio.client(token) as client:
            assert (await client.status())["memoryBudget"] == "22Gi"
            with pytest.raises(errors.Forbidden, match=words):
                await client.ensure_service("speech")
    async with studio.client(
        account_token(rest, studio.team.namespace, "narrow", "edit", audiences=["gpufence"])
    ) as client:
        assert await client.ensure_service("speech") == {"success": True, "service": "speech"}


def test_a_pipeline_of_the_largest_size_and_the_example_are_accepted(new_studio, rest):
    body = copy.deepcopy(new_studio().body)
    body["metadata"]["name"] = "large"
    body["spec"]["services"] = [{"name": f"s{n}", "target": {"kind": "Deployment", "name": f"s{n}"}} for n in range(20)]
    assert rest.create(body, dry_run=True).checked()
    assert rest.create(
        body | {"spec": yaml.safe_load((EXAMPLES / "pipeline.yaml").read_text())["spec"]}, dry_run=True
    ).checked()
    body["spec"]["services"][1]["target"]["name"] = "s0"
    assert "two services cannot have one target" in rest.create(body).message


def test_two_pipelines_cannot_own_one_target_even_if_both_get_saved(new_studio, rest):
    studio = new_studio()
    rival = copy.deepcopy(studio.body)
    rival["metadata"]["name"], rival["spec"]["phase"] = "the-rival", "render"
    wait_for(lambda: "already belongs to pipeline studio" in rest.create(rival, dry_run=True).message, seconds=90)
    rest.delete("/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicybindings/gpufence-pipeline-targets")
    wait_for(lambda: rest.create(rival).ok)
    wait_for(lambda: "belongs to pipeline studio" in str(rest.get(path_of(rival)).get("status")))
    assert studio.running() == []


async def test_sigterm_tells_the_caller_and_a_restart_finishes_ensuring_a_service(new_studio, controller):
    studio = new_studio(speech={"warmup": "8s"})
    async with studio.client() as client:
        ensuring = asyncio.create_task(client.ensure_service("speech"))
        await asyncio.to_thread(studio.wait_for, "Preparing")
        controller.process.send(signal.SIGTERM)
        with pytest.raises(errors.Unavailable):
            await ensuring
    assert controller.process.wait() == 0
    assert studio.rest.get(studio.path)["status"]["transition"]["service"] == "speech"
    controller.restart()
    wait_for(lambda: "transition" not in studio.rest.get(studio.path)["status"])
    assert studio.rest.get(studio.path)["status"]["services"][0]["state"] == "Ready"
