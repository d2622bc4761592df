import asyncio
import base64
import socket
import ssl
from contextlib import contextmanager

import pytest
import urllib3

from devtools import programs
from devtools.local.kubeconfig import output_of
from devtools.local.processes import Process, free_port
from gpufence.kube.conditions import is_ready
from gpufence.quantities import parse_memory_mib
from gpufence_pipelines import errors
from tests.running import running_pod, shell
from tests.studios import Studio, account_token
from tests.watching import looking

OURS = "/api/v1/namespaces/gpufence-system"
HOST = "gpufence-pipelines.gpufence-system.svc"


@pytest.fixture(scope="module")
def endpoint(release, rest, tmp_path_factory):
    release.install({"pipelines": {"enabled": True}})
    ca_file = tmp_path_factory.mktemp("pipelines") / "ca.crt"
    ca_file.write_bytes(base64.b64decode(rest.get(f"{OURS}/secrets/gpufence-tls")["data"]["ca.crt"]))
    return ca_file


@pytest.fixture
def forward(admin, endpoint, monkeypatch):
    """The Service, under its own name, through `kubectl port-forward`."""
    port, resolve = free_port(), socket.getaddrinfo
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda host, *a, **k: resolve("127.0.0.1" if host == HOST else host, *a, **k)
    )
    command = [
        programs.install(programs.kubectl()) / "kubectl",
        "port-forward",
        "-n",
        "gpufence-system",
        "svc/gpufence-pipelines",
        f"{port}:443",
    ]
    process = Process(
        command,
        log=endpoint.with_name(f"{port}.log"),
        env={"KUBECONFIG": str(admin.path), "HOME": str(endpoint.parent)},
    )
    process.wait_until(lambda: "Forwarding" in process.log.read_text())
    yield f"https://{HOST}:{port}"
    process.kill()


@pytest.fixture
def new_studio(new_team, endpoint, forward):
    def make(never_ready="", slow_to_stop="", **changes):
        def service(name):
            script = "" if name == never_ready else "touch /tmp/ready"
            probe = {"exec": {"command": ["test", "-e", "/tmp/ready"]}, "periodSeconds": 1}
            lifecycle = {"preStop": {"sleep": {"seconds": 6}}} if name == slow_to_stop else {}
            return shell(script, readinessProbe=probe, lifecycle=lifecycle)

        return Studio(new_team(quota={"gpus": 8, "memory": "22Gi"}), service, url=forward, ca_file=endpoint, **changes)

    return make


@contextmanager
def never_refused_or_over_budget(studio):
    most = [0]

    def look():
        most.append(
            sum(
                parse_memory_mib(pod["metadata"]["annotations"]["gpufence.dev/memory"])
                for pod in studio.team.live_pods()
            )
        )

    with looking(look, every=0.05):
        yield
    assert 0 < max(most) <= 22 * 1024
    assert not studio.rest.items(f"/api/v1/namespaces/{studio.team.namespace}/events?fieldSelector=reason=FailedCreate")


async def test_the_example_through_its_phases_with_a_hold_and_two_callers(new_studio):
    studio = new_studio()
    with never_refused_or_over_budget(studio):
        async with studio.client() as client:
            assert await client.prepare_phase("transcribe") == {"success": True, "phase": "transcribe"}
            (speech,) = studio.team.live_pods()
            await client.prepare_phase(2)
            assert studio.running() == ["speech", "video"]
            assert speech["metadata"]["uid"] in [pod["metadata"]["uid"] for pod in studio.team.live_pods()]

            async with client.use_service("speech") as ready:
                with pytest.raises(errors.InsufficientVRAM) as failure:
                    await client.prepare_phase("render")
                assert (bool(ready), failure.value.blocking, studio.running()) == (
                    True,
                    ["speech"],
                    ["speech", "video"],
                )
            assert await client.prepare_phase(4) == {"success": True, "phase": 4}
            assert studio.running() == ["image"]
            assert all(map(is_ready, studio.team.live_pods()))

            answers = await asyncio.gather(client.prepare_phase("transcribe"), client.prepare_phase("render"))
            assert all(answer["success"] for answer in answers)
            reached = (await client.status())["phase"]
            assert studio.running() == [{"transcribe": "speech", "render": "image"}[reached]]


async def test_a_start_timeout_is_named_and_can_be_retried(new_studio, admin):
    studio = new_studio(never_ready="speech", speech={"startTimeout": "6s"})
    async with studio.client() as client:
        with pytest.raises(errors.ServiceStartTimeout, match="not ready within 6s") as failure:
            await client.prepare_phase("transcribe")
        assert (failure.value.retryable, studio.ready()["reason"]) == (True, "ServiceStartTimeout")
        pod = running_pod(studio.team)["metadata"]["name"]
        output_of(admin.kubectl("exec", "-n", studio.team.namespace, pod, "--", "touch", "/tmp/ready"))
        assert (await client.prepare_phase("transcribe"))["success"]


async def test_calls_with_no_token_or_another_namespaces_are_refused(new_studio, new_team, rest):
    studio = new_studio()
    pool = urllib3.PoolManager(ssl_context=ssl.create_default_context(cafile=studio.ca_file))
    root = f"{studio.url}/namespaces/{studio.team.namespace}/pipelines/studio/gpu"
    assert [
        pool.request(*call).status for call in (("GET", f"{root}/status"), ("POST", f"{root}/prepare-phase/4"))
    ] == [401] * 2
    for token, failure in (
        ("nonsense", errors.Unauthorized),
        (account_token(rest, new_team().namespace, "x", "edit"), errors.Forbidden),
    ):
        async with studio.client(token) as client:
            for call in (client.status(), client.prepare_phase(4)):
                with pytest.raises(failure):
                    await call
    assert studio.running() == []


async def test_a_controller_killed_in_mid_transition_finishes_it(new_studio, rest):
    studio = new_studio(slow_to_stop="speech")
    with never_refused_or_over_budget(studio):
        async with studio.client() as client:
            await client.prepare_phase("transcribe")
            preparing = asyncio.create_task(client.prepare_phase("render"))
            await asyncio.to_thread(studio.wait_for, "Preparing", "Stopping speech")
            rest.delete(
                f"{OURS}/pods?labelSelector=app.kubernetes.io/component=pipelines&gracePeriodSeconds=0"
            ).checked()
            with pytest.raises(errors.Unavailable):
                await preparing
        studio.wait_for("PhaseReady", "render")
    assert studio.running() == ["image"]
