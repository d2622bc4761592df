"""Only the API server can use the webhook's port."""

import json

import jsonpatch
import pytest

from devtools.local.rest import collection_of, path_of
from devtools.waiting import wait_for
from gpufence.admission.quota_view import query_pod
from gpufence.api import names
from tests.builders import container, pod
from tests.churn import churn
from tests.ledgers import read_ledger
from tests.lines import is_gated
from tests.reviews import CONFIGURATIONS, exposed_path, path_in_use, post, review, stored_pod_review
from tests.teams import bind

REPLICAS = 2
# The mode in which the chart cannot keep a secret of its own.
VALUES = {"tls": {"mode": "existingSecret", "secretName": "mine", "caBundle": "PEM"}}
VALUES["sizedResources"] = ["example[.]com/gpu-([0-9]+)gb"]


def set_paths(installation, path):
    """As `helm upgrade` or `helm rollback` would: without taking the field from another manager by force."""
    rest = installation.cluster.rest
    for phase, location in CONFIGURATIONS.items():
        port = rest.get(location)["webhooks"][0]["clientConfig"]["url"].split("/")[2].rpartition(":")[2]
        (body,) = (each for each in installation.webhook_configurations(port) if path_of(each) == location)
        for webhook in body["webhooks"]:
            webhook["clientConfig"]["url"] = f"https://127.0.0.1:{port}{path.format(phase=phase)}"
        rest.request("PATCH", f"{location}?fieldManager=devtools", body, kind="apply-patch+yaml").checked()


@pytest.mark.parametrize("path", ["/", "/{phase}", "/{phase}/", "/{phase}/" + "0" * 32, "/{phase}/%C3%A9"])
def test_a_stranger_learns_nothing_and_changes_nothing(installation, new_team, path):
    team = new_team(quota={"gpus": 1})
    forged = {
        "validate": stored_pod_review(team, "forged"),
        "mutate": review(query_pod(team.namespace), dryRun=True),
    }
    for phase, body in forged.items():
        for replica in range(REPLICAS):
            response = post(installation, path.format(phase=phase), body, replica=replica)
            assert (response.status, team.name.encode() in response.data) == (404, False)
    assert read_ledger(team)["reservations"] == []
    assert team.create().ok


def test_the_viewer_role_has_the_settings_but_not_the_paths(installation, cluster, rest, new_team):
    viewer = bind(rest, "bob", "gpufence-viewer")
    secrets = [path_in_use(rest, phase).rpartition("/")[2] for phase in CONFIGURATIONS]
    assert [viewer.request("GET", location).status for location in CONFIGURATIONS.values()] == [403, 403]
    role = json.dumps(viewer.get("/apis/rbac.authorization.k8s.io/v1/clusterroles/gpufence-viewer"))
    logs = [each.process.log.read_text() for each in installation.webhooks]
    assert not [secret for secret in secrets for text in (role, *logs) if secret in text]

    # Only the chart's settings say that this resource is a GPU.
    sized = json.dumps(new_team().pod(container(resource="example.com/gpu-10gb")))
    assert "memory 10Gi" in cluster.kubeconfig("bob").gpufence("check", "-f", "-", stdin=sized).stdout


def test_the_replicas_expose_a_path_to_exactly_the_webhooks_that_fail_closed(rest):
    def exposed(configuration):
        return {each["name"] for each in configuration["webhooks"] if "/exposed/" in each["clientConfig"]["url"]}

    # In this mode the chart has written no path.
    for configuration in map(rest.get, CONFIGURATIONS.values()):
        failing_closed = {each["name"] for each in configuration["webhooks"] if each["failurePolicy"] == "Fail"}
        assert exposed(configuration) == failing_closed != set()


def test_a_path_that_an_outage_gave_away_is_replaced_and_no_create_fails(installation, new_team, rest):
    team = new_team(quota={"gpus": 1000})
    for webhook in installation.webhooks:
        webhook.process.kill()
    leaked = exposed_path(rest, "mutate")
    assert leaked in team.create().message
    for webhook in installation.webhooks:
        webhook.restart()
    wait_for(lambda: team.create().ok)
    with churn(team, workers=2, pause=0.05) as load:
        for replica in range(REPLICAS):
            wait_for(lambda n=replica: post(installation, leaked, review(), replica=n).status == 404, pause=0.5)
    assert set(load.statuses) == {201}, load.messages


def test_a_path_is_replaced_as_soon_as_a_call_on_it_is_given_up(installation, new_team, rest):
    """A user can cause that, with a short timeout of their own, and the error may quote the path."""
    team = new_team(quota={"gpus": 1})
    team.create().checked()
    for _ in range(2):
        before = path_in_use(rest, "validate")
        body = team.pod()
        wait_for(
            lambda before=before, body=body: (
                rest.request("POST", f"{collection_of(body)}?timeout=200ms", body).status >= 500
                and path_in_use(rest, "validate") != before
            ),
            seconds=30,
        )


@pytest.mark.parametrize("chart", ["0.1.0", "0.2.0"], ids=["the released chart", "this chart with the released image"])
def test_the_released_paths_stay_until_the_released_replicas_are_gone(installation, new_team, rest, chart):
    def replica(version, image):
        labels = {"name": "gpufence", "component": "webhook", "version": version}
        labels = {f"app.kubernetes.io/{key}": value for key, value in labels.items()}
        body = pod(container("webhook", gpus=None, image=image), namespace=names.DEFAULT_NAMESPACE, labels=labels)
        return rest.create(body).checked()

    replica("0.2.0", "new")
    released = replica(chart, "old")
    team, behind_a_quota = new_team(quota={"gpus": 1000}), new_team()
    metadata = {"name": "native", "namespace": behind_a_quota.namespace}
    rest.create({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": metadata}).checked()
    wait_for(lambda: is_gated(behind_a_quota.create(dry_run=True).checked()))
    with churn(team, workers=2, pause=0.05) as load:
        set_paths(installation, "/{phase}")
        load.wait_for_creates(50)
        # Those replicas would never remove a gate.
        assert not is_gated(behind_a_quota.create(dry_run=True).checked())
        assert [path_in_use(rest, phase) for phase in CONFIGURATIONS] == ["/mutate", "/validate"]
        rest.delete(path_of(released)).checked()
        wait_for(lambda: post(installation, "/validate", review()).status == 404, pause=0.5)
    assert set(load.statuses) == {201}, load.messages


def test_the_webhook_may_change_nothing_but_its_paths(installation, rest):
    own = installation.account("webhook").rest
    rules = [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["secrets"], "operations": ["CREATE"]}]

    def put(location, change):
        # A replica may replace the path in between.
        while True:
            response = own.request("PUT", f"{location}?dryRun=All", jsonpatch.apply_patch(rest.get(location), [change]))
            if response.status != 409:
                return response

    for location in CONFIGURATIONS.values():
        url = rest.get(location)["webhooks"][0]["clientConfig"]["url"]
        for change in (
            {"op": "add", "path": "/webhooks/0/rules", "value": rules},
            {"op": "add", "path": "/webhooks/0/clientConfig/url", "value": url.replace("127.0.0.1", "localhost")},
            {"op": "remove", "path": "/webhooks/0/clientConfig/caBundle"},
            {"op": "remove", "path": "/webhooks/0"},
            {"op": "add", "path": "/metadata/labels/other", "value": "x"},
        ):
            response = put(location, change)
            assert (response.status, "only the paths" in response.message) == (403, True), change


@pytest.mark.parametrize(
    "metadata", [{"name": ""}, {"name": "a/b"}, {"name": "../x"}, {"name": 5}, {"uid": ""}, {"uid": "u" * 5000}]
)
def test_even_the_api_server_cannot_store_a_reservation_that_no_pod_could_have(installation, new_team, rest, metadata):
    team = new_team()
    body = stored_pod_review(team, **{"name": "fine"} | metadata)
    assert post(installation, path_in_use(rest, "validate"), body).status == 400
    assert read_ledger(team)["reservations"] == []


def test_a_verdict_without_a_ticket_reaches_the_other_replica(installation, new_team, rest):
    for mode, is_allowed in (("Audit", True), ("Enforce", False)):
        late = review(new_team(mode=mode).pod())
        assert post(installation, path_in_use(rest, "validate"), late, replica=0).status == 200
        response = post(installation, exposed_path(rest, "validate"), late, replica=1).json()["response"]
        assert (response["allowed"], response.get("status", {}).get("code", 403)) == (is_allowed, 403)
