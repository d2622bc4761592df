"""Beside a real second mutating webhook, which is called after ours and undoes part of what it did."""

import base64
import json
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from devtools.waiting import wait_for
from gpufence.api import names
from tests.builders import MEMORY, container, pod, variables
from tests.ledgers import read_ledger
from tests.teams import new_namespace

_ENV = "/spec/containers/0/env"
_COSTLY = {"limits": {f"{'.'.join(['a' * 57] * 4)}/{'b' * 57}{n:05}": "0" for n in range(3200)}}
TRICKS = {
    "drop-variables": [{"op": "add", "path": _ENV, "value": []}],
    "all-devices": [{"op": "add", "path": f"{_ENV}/-", "value": {"name": names.DEVICES_VARIABLE, "value": "all"}}],
    "raise-cap": [{"op": "add", "path": f"{_ENV}/-", "value": {"name": MEMORY, "value": "0=80G"}}],
    "drop-label": [{"op": "remove", "path": "/metadata/labels/gpufence.dev~1project"}],
    "replace-labels": [
        {"op": "add", "path": "/metadata/labels", "value": {"trick": "replace-labels", "again": "IfNeeded"}}
    ],
    "other-user": [{"op": "add", "path": "/metadata/annotations/gpufence.dev~1user", "value": "bob"}],
    "drop-ticket": [
        {"op": "add", "path": "/metadata/selfLink", "value": ""},
        {"op": "add", "path": "/metadata/annotations/gpufence.dev~1ticket", "value": ""},
    ],
    "drop-affinity": [
        {"op": "add", "path": "/spec/affinity", "value": {}},
        {"op": "add", "path": "/metadata/annotations/padding", "value": "<" * 100_000},
    ],
    "pad-and-drop-affinity": [
        {"op": "add", "path": "/spec/affinity", "value": {}},
        {"op": "add", "path": "/spec/containers/0", "value": container("padding", gpus=None, resources=_COSTLY)},
    ],
    "add-key": [{"op": "add", "path": "/metadata/annotations", "value": {names.PREEMPTIBLE_ANNOTATION: "true"}}],
    "add-container": [{"op": "add", "path": "/spec/containers/-", "value": container("added")}],
}
UNDOING = ["drop-variables", "all-devices", "raise-cap", "drop-label", "other-user"]


class Meddler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["request"]
        patch = base64.b64encode(json.dumps(TRICKS[request["object"]["metadata"]["labels"]["trick"]]).encode())
        response = {"uid": request["uid"], "allowed": True, "patchType": "JSONPatch", "patch": patch.decode()}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        review = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}
        self.wfile.write(json.dumps(review).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def team(cluster, new_team, rest):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(*cluster.issue_certificate("meddler", "127.0.0.1"))
    server = ThreadingHTTPServer(("127.0.0.1", 0), Meddler)
    server.socket = tls.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    ca = base64.b64encode(cluster.ca.cert_pem.bytes()).decode()
    webhooks = [
        {
            "name": f"{policy.lower()}.example.com",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "clientConfig": {"url": f"https://127.0.0.1:{server.server_port}", "caBundle": ca},
            "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]}],
            "objectSelector": {"matchLabels": {"again": policy}},
            "reinvocationPolicy": policy,
        }
        for policy in ("Never", "IfNeeded")
    ]
    # Configurations are called in the order of their names.
    body = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": "MutatingWebhookConfiguration"}
    rest.create(body | {"metadata": {"name": "meddler"}, "webhooks": webhooks}).checked()
    team = new_team(quota={"gpus": 100})
    labels = {"trick": "add-container", "again": "Never"}
    wait_for(lambda: len(team.create(labels=labels, dry_run=True).checked()["spec"]["containers"]) == 2)
    yield team
    server.shutdown()


@pytest.mark.parametrize("trick", UNDOING)
def test_a_webhook_with_the_last_word_gets_the_pod_refused(team, installation, trick):
    decisions = "gpufence_admission_decisions_total"
    before = installation.webhooks[0].metric(decisions, reason="NotMutated")
    response = team.create(memory="2Gi", labels={"trick": trick, "again": "IfNeeded"})
    assert (response.status, "another mutating webhook is undoing" in response.message) == (403, True)
    assert installation.webhooks[0].metric(decisions, reason="NotMutated") == before + 1
    assert read_ledger(team)["reservations"] == []


@pytest.mark.parametrize("trick", [*UNDOING, "add-container", "drop-ticket", "drop-affinity"])
def test_what_a_webhook_does_once_is_put_right(team, trick):
    stored = team.create(memory="2Gi", labels={"trick": trick, "again": "Never"}, dry_run=True).checked()
    for each in stored["spec"]["containers"]:
        assert variables(stored, each["name"]) == {names.QUOTA_VARIABLE: "100", MEMORY: "0=2048M"}
    assert stored["spec"]["affinity"]["nodeAffinity"]
    metadata = stored["metadata"]
    assert (metadata["labels"][names.PROJECT_LABEL], metadata["annotations"][names.USER_ANNOTATION]) == (
        team.name,
        "admin",
    )


def test_an_author_cannot_make_our_second_call_fail_unnoticed(team, rest):
    """Escaped, this status leaves room in the first review, and none for what the other webhook adds."""
    body = team.pod(memory="2Gi", labels={"trick": "drop-affinity", "again": "Never"})
    response = rest.create(body | {"status": {"message": "<" * 1_350_000}})
    assert (response.status, "8 MiB" in response.message) == (403, True)


def test_nor_skip_it_with_more_than_the_api_server_will_search_for_gpus(team, rest):
    """The other webhook puts the padding in front, where the first call did not have to look."""
    response = team.create(memory="2Gi", labels={"trick": "pad-and-drop-affinity", "again": "Never"}, dry_run=True)
    assert response.checked()["spec"]["affinity"]["nodeAffinity"]


@pytest.mark.parametrize("verb", ["create", "apply"])
def test_one_that_replaces_all_labels_gets_no_pod_past_validation(team, rest, verb):
    response = getattr(rest, verb)(team.pod(memory="2Gi", labels={"trick": "replace-labels", "again": "IfNeeded"}))
    assert (response.status, "another mutating webhook is undoing" in response.message) == (403, True)


def test_one_that_removes_the_ticket_is_named_as_a_cause(team):
    response = team.create(labels={"trick": "drop-ticket", "again": "IfNeeded"})
    assert (response.status, "another webhook removed" in response.message) == (503, True)


def late_gpu_pod(namespace):
    """It has no GPU when the API server decides whether to call us."""
    return pod(container(gpus=None), namespace=namespace, labels={"trick": "add-container", "again": "Never"})


def test_a_gpu_that_a_later_webhook_adds_is_refused_or_in_audit_counted(team, new_team, rest):
    for namespace in (team.namespace, new_namespace(rest)):
        response = rest.create(late_gpu_pod(namespace))
        assert (response.status, "another mutating webhook added a GPU" in response.message) == (403, True)
    audited = new_team(mode="Audit")
    assert "Enforce would refuse this: gpufence has granted" in str(
        rest.create(late_gpu_pod(audited.namespace)).warnings
    )
    audited.wait_for_use(gpus=1)


def test_a_cpu_pod_to_which_a_later_webhook_adds_an_annotation_of_ours_is_admitted(team):
    stored = team.create(container(gpus=None), labels={"trick": "add-key", "again": "Never"}).checked()
    assert stored["metadata"]["annotations"] == {names.PREEMPTIBLE_ANNOTATION: "true"}


def test_a_late_gpu_is_admitted_where_pods_need_no_project(team, installation, rest):
    installation.install({"unassignedNamespaces": "Allow"})
    assert len(rest.create(late_gpu_pod(new_namespace(rest))).checked()["spec"]["containers"]) == 2
    assert rest.create(late_gpu_pod(team.namespace)).status == 403


def test_one_that_drops_our_affinity_gets_the_pod_refused_if_it_could_then_land_where_its_cap_does_not_hold(team, rest):
    """The same is left of a pod whose second call has failed."""

    def create(**fields):
        return team.create(memory="2Gi", labels={"trick": "drop-affinity", "again": "IfNeeded"}, dry_run=True, **fields)

    for sharing in ("mps", "none"):
        assert create().ok
        metadata = {"name": sharing, "labels": {names.SHARING_LABEL: sharing, "pool": sharing}}
        status = {"allocatable": {"nvidia.com/gpu": "4"}}
        rest.create({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": status}).checked()
    (response,) = wait_for(lambda: [each for each in [create()] if not each.ok], seconds=10)
    assert (response.status, "/spec/affinity" in response.message) == (403, True)
    assert create(tolerations=[{"key": f"{'a' * 55}{n}", "operator": "Exists"} for n in range(220)]).status == 403
    assert create(nodeSelector={"pool": "mps"}).ok
    assert team.create(memory="2Gi", dry_run=True).ok
    rest.delete("/api/v1/nodes").checked()
