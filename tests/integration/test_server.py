"""The webhook's port, called directly."""

import json
import socket

import pytest

from tests.builders import container
from tests.reviews import path_in_use, post, review, tls_for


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


def test_a_review_past_the_limit_is_refused_before_it_is_sent(installation, rest):
    plain = socket.create_connection(("127.0.0.1", installation.webhooks[0].port), timeout=30)
    with tls_for(installation).wrap_socket(plain, server_hostname="127.0.0.1") as connection:
        path = path_in_use(rest, "mutate")
        connection.sendall(f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: 9000000\r\n\r\n".encode())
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
