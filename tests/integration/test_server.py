"""The webhook's port, called directly."""

import json
import socket
import ssl

import pytest
import urllib3

from tests.builders import container, pod

REVIEW = {"uid": "1", "kind": {"kind": "Pod"}, "operation": "CREATE", "namespace": "default", "object": pod()}


@pytest.fixture(scope="module")
def tls(installation):
    return ssl.create_default_context(cadata=installation.cluster.ca.cert_pem.bytes().decode())


@pytest.fixture(scope="module")
def post(installation, tls):
    pool, url = urllib3.PoolManager(ssl_context=tls), f"https://127.0.0.1:{installation.webhooks[0].port}"
    return lambda path, body: pool.request(
        "POST", url + path, body=body if isinstance(body, bytes) else json.dumps(body)
    )


@pytest.mark.parametrize("path", ["/mutate", "/validate"])
@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"\xff{",
        b"[" * 100_000,
        [],
        {"request": None},
        {"request": REVIEW | {"uid": 5}},
        {"request": REVIEW | {"object": "text"}},
        {"request": REVIEW | {"object": {"spec": {"containers": [5]}}}},
    ],
    ids=range(8),
)
def test_a_malformed_review_gets_a_400_and_the_server_carries_on(post, path, body):
    assert post(path, body).status == 400
    assert post(path, {"request": REVIEW}).json()["response"]["uid"] == "1"


def test_a_review_of_6_mib_is_served(post, new_team):
    team = new_team()
    large = team.pod(container(env={"BLOB": "x" * 6 * 2**20}))
    response = post("/mutate", {"request": REVIEW | {"namespace": team.namespace, "object": large}}).json()["response"]
    assert (response["allowed"], response["patchType"]) == (True, "JSONPatch")


def test_a_review_past_the_limit_is_refused_before_it_is_sent(installation, tls):
    plain = socket.create_connection(("127.0.0.1", installation.webhooks[0].port), timeout=30)
    with tls.wrap_socket(plain, server_hostname="127.0.0.1") as connection:
        connection.sendall(b"POST /mutate HTTP/1.1\r\nHost: x\r\nContent-Length: 9000000\r\n\r\n")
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
