"""The webhook's port, called directly."""

import json
import socket
from contextlib import ExitStack, contextmanager

import pytest

from devtools.local.rest import path_of
from devtools.waiting import wait_for
from tests.builders import container, workload
from tests.reviews import exposed_path, path_in_use, post, review, tls_for

VALUES = {"webhook": {"timeoutSeconds": 5}}


@pytest.fixture(scope="module")
def call(installation, rest):
    return lambda phase, body: post(installation, path_in_use(rest, phase), body)


@pytest.mark.parametrize("phase", ["mutate", "validate"])
@pytest.mark.parametrize(
    "body",
    [b"", b"\xff{", b"[" * 100_000, [], {"request": None}, review(uid=5), review(object="text")],
    ids=range(7),
)
def test_a_malformed_review_gets_a_400_and_the_server_carries_on(call, phase, body):
    assert call(phase, body).status == 400
    assert call(phase, review()).json()["response"]["uid"] == "1"


def test_a_review_of_6_mib_is_served(call, new_team):
    response = call("mutate", review(new_team().pod(container(env={"BLOB": "x" * 6 * 2**20})))).json()["response"]
    assert (response["allowed"], response["patchType"]) == (True, "JSONPatch")


@contextmanager
def stalled_call(installation, path, size, start=b" " * 4096):
    """It announces `size` bytes, and sends the first few."""
    plain = socket.create_connection(("127.0.0.1", installation.webhooks[0].port), timeout=30)
    with tls_for(installation).wrap_socket(plain, server_hostname="127.0.0.1") as connection:
        connection.sendall(f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {size}\r\n\r\n".encode() + start)
        yield connection


def test_a_review_past_the_limit_is_refused_after_its_first_bytes(installation, rest):
    with stalled_call(installation, path_in_use(rest, "mutate"), 9_000_000) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_a_refusal_is_one_log_line_without_the_pods_environment(installation, new_team):
    team = new_team(perContainer={"memory": "1Gi"})
    assert team.create(container(env={"TOKEN": "hunter2"}), name="logged", memory="2Gi").status == 403
    assert team.create(container(env={"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": "hunter2"})).status == 403
    log = installation.webhooks[0].process.log.read_text()
    (line,) = [json.loads(line) for line in log.splitlines() if '"logged"' in line]
    assert (line["event"], line["project"], line["reason"], line["user"]) == (
        "refused",
        team.name,
        "OverCeiling",
        "admin",
    )
    assert "hunter2" not in log


def test_metrics_tell_decisions_quota_use_and_the_replicas_own_state(installation, new_team):
    team, metric = new_team(quota={"gpus": 1}), installation.webhooks[0].metric
    assert [team.create().status for _ in range(2)] == [201, 403]
    team.wait_for_use(gpus=1)
    decisions = "gpufence_admission_decisions_total"
    assert metric(decisions, project=team.name, kind="Pod", result="admitted") == 1
    assert metric(decisions, project=team.name, result="refused", reason="QuotaExceeded") == 1
    assert metric("gpufence_project_quota", project=team.name, resource="gpus") == 1
    assert metric("gpufence_project_used", project=team.name, resource="gpus") == 1
    assert metric("gpufence_accountant") == 1
    assert 0 < metric("gpufence_cache_age_seconds", resource="pods") < 90
    assert metric("gpufence_certificate_expiry_timestamp_seconds") > 2e9


def test_a_caller_that_never_sends_its_body_loses_its_turn(installation, new_team, rest):
    with stalled_call(installation, f"{exposed_path(rest, 'validate')}?timeout=99s", 8_000_000) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 408")
        assert new_team().create(container(env={"BLOB": "x" * 600_000})).ok


def test_without_room_a_huge_pod_or_workload_is_to_be_tried_again(installation, new_team, rest):
    """An HTTP error would be ignored, and after a second call, or for a workload, nothing would notice."""
    team = new_team()
    large, huge = (team.pod(container(env={"BLOB": "x" * size})) for size in (100_000, 600_000))
    with stalled_call(installation, f"{path_in_use(rest, 'mutate')}?timeout=60s", 8_000_000):
        for body in (huge, workload("Deployment", huge)):
            (response,) = wait_for(
                lambda body=body: [each for each in [rest.create(body, dry_run=True)] if not each.ok]
            )
            assert (response.status, "too many large objects" in response.message) == (503, True)
        assert rest.create(large).ok
    assert rest.create(huge).ok


def test_a_stranger_cannot_queue_for_room_in_the_name_of_other_namespaces(installation, new_team, rest):
    team = new_team()
    path = f"{exposed_path(rest, 'validate')}?timeout=99s"
    namespaces = [team.namespace, *(f"other-{number}" for number in range(7))] * 3
    with ExitStack() as calls:
        for namespace in namespaces:
            body = review(team.pod(container(env={"BLOB": "x" * 50_000}), namespace=namespace))["request"]
            # In the API server's order.
            fields = {key: body[key] for key in ("uid", "kind", "operation", "namespace", "userInfo", "object")}
            start = json.dumps({"request": fields}, separators=(",", ":")).encode()[:40_000]
            calls.enter_context(stalled_call(installation, path, 500_000, start))
        assert team.create(container(env={"BLOB": "x" * 300_000})).ok


def test_a_workload_that_could_not_be_edited_again_is_refused(new_team, rest):
    team = new_team()

    def padded(size):
        return workload("Deployment", team.pod(container(env={"BLOB": "<" * (size // 6)})), replicas=0)

    response = rest.create(padded(4_500_000))
    assert (response.status, "3 MiB" in response.message) == (403, True)
    sizes = range(3 * 2**20, 0, -200)
    path = path_of(next(each for size in sizes if (each := rest.create(padded(size))).ok).body)
    restart = {"template": {"metadata": {"annotations": {"kubectl.kubernetes.io/restartedAt": "2027-01-01T00:00:00Z"}}}}
    rest.patch(f"{path}?fieldManager=another", {"spec": restart | {"paused": True}}).checked()
    grown = {"spec": {"template": {"spec": padded(4_500_000)["spec"]["template"]["spec"]}}}
    assert "3 MiB" in rest.patch(path, grown).message
    rest.delete(path).checked()
