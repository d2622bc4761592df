"""Claims whose pods are stuck, cannot fit, or cannot be read."""

import itertools
import json
from functools import partial

import pytest

from devtools.local.dra import device_classes
from devtools.local.rest import path_of
from devtools.waiting import wait_for
from gpufence.api import names
from tests.builders import container
from tests.claims import claim, claims_in, share, using, whole
from tests.ledgers import read_ledger
from tests.lines import message_of
from tests.models import model
from tests.pools import PREEMPTIBLE, member, new_pool, wait_for_loans
from tests.rights import without_right

DRA = True
_numbers = itertools.count(100_000)


@pytest.fixture
def node(rest):
    """With one GPU and no kubelet, so that nothing completes a pod's deletion."""
    for device_class in device_classes():
        rest.apply(device_class).checked()
    name = f"node-{next(_numbers)}"
    status = {"allocatable": {"pods": "10"}, "conditions": [{"type": "Ready", "status": "True"}]}
    metadata = {"name": name, "labels": {"name": name}}
    rest.create({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": status}).checked()
    pool = {"name": name, "generation": 1, "resourceSliceCount": 1}
    devices = [{"name": "gpu-0", "attributes": {"type": {"string": "gpu"}}}]
    spec = {"driver": names.DRA_DRIVER, "nodeName": name, "pool": pool, "devices": devices}
    rest.create(
        {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice", "metadata": metadata, "spec": spec}
    ).checked()
    return name


def give_gpus(rest, node, count):
    devices = [{"name": f"gpu-{number}", "attributes": {"type": {"string": "gpu"}}} for number in range(count)]
    rest.patch(f"{names.DRA_PATH}/resourceslices/{node}", {"spec": {"devices": devices}}).checked()


def create_on(node, team, source, **fields):
    anywhere = [{"operator": "Exists"}]
    fields = {"nodeSelector": {"name": node}, "tolerations": anywhere, "terminationGracePeriodSeconds": 1} | fields
    return team.create(**using(source) | fields).checked()


def is_bound(rest, pod):
    return rest.get(path_of(pod))["spec"].get("nodeName")


def lose(node, team, pods):
    wait_for(lambda: all(is_bound(team.rest, pod) for pod in pods))
    team.wait_for_use(gpus=1)
    conditions = [{"type": "Ready", "status": "Unknown"}]
    team.rest.patch(f"/api/v1/nodes/{node}/status", {"status": {"conditions": conditions}}).checked()
    for pod in pods:
        team.rest.delete(path_of(pod)).checked()


@pytest.mark.parametrize("comes_late", [False, True], ids=["before its pod", "after its pod"])
@pytest.mark.parametrize(("when_full", "template"), [("Wait", False), ("Wait", True), ("Refuse", True)])
def test_a_claim_is_not_charged_for_pods_that_are_stuck_on_a_dead_node(
    cluster, new_team, node, rest, when_full, template, comes_late
):
    team = new_team(quota={"gpus": 1}, whenFull=when_full, holdAfterStop="1s")
    source = claim(whole(), namespace=team.namespace, template=template)
    if not comes_late:
        rest.create(source).checked()
    pod = create_on(node, team, source)
    if comes_late:
        rest.create(source).checked()
    lose(node, team, [pod])
    team.wait_for_use(gpus=0, seconds=15)
    assert claims_in(team)[0]["status"]["allocation"]
    assert "charged by itself" not in cluster.admin.gpufence("pods", "-n", team.namespace).stdout
    checks = json.loads(cluster.admin.gpufence("doctor", "-o", "json").stdout)["checks"]
    assert team.name not in str([each for each in checks if each["check"] == "Ledgers against a recount"])

    # It has not been freed for a pod that names it, which needs quota again.
    wait_for(lambda: team.create(nodeName=node).ok)
    heir = team.create(**using({"kind": "ResourceClaim"} | claims_in(team)[0]), nodeName=node)
    assert (heir.status, "in use 1 of 1" in heir.message) == (403, True)


def test_a_claim_made_by_itself_is_charged_until_it_is_deleted_though_a_stuck_pod_keeps_it(new_team, node, rest):
    team = new_team(quota={"gpus": 1})
    source = rest.create(claim(whole(), namespace=team.namespace)).checked()
    lose(node, team, [create_on(node, team, source)])
    team.wait_for_use(gpus=1, pods=0, seconds=15)
    rest.delete(path_of(source)).checked()
    team.wait_for_use(gpus=0)
    assert len(claims_in(team)) == 1


def test_one_pod_that_is_not_stuck_keeps_a_claim_charged(new_team, node, rest):
    team = new_team(quota={"gpus": 1}, whenFull="Wait")
    source = rest.create(claim(whole(), namespace=team.namespace)).checked()
    stuck, staying = (create_on(node, team, source) for _ in range(2))
    wait_for(lambda: is_bound(rest, staying))
    lose(node, team, [stuck])
    team.wait_for_use(gpus=1, pods=1, seconds=15)
    assert team.create(**using(source), nodeName=node).ok


def test_a_pod_that_has_not_recorded_a_claim_can_share_it_though_the_quota_is_full(new_team, node, rest):
    team = new_team(quota={"gpus": 1}, whenFull="Wait")
    source = claim(whole(), namespace=team.namespace)
    early = create_on(node, team, source, schedulingGates=[{"name": "example.com/later"}])
    rest.create(source).checked()
    first = create_on(node, team, source)
    wait_for(lambda: is_bound(rest, first))
    rest.patch(path_of(early), {"spec": {"schedulingGates": []}}).checked()
    wait_for(lambda: is_bound(rest, early))
    team.wait_for_use(gpus=1)


@pytest.mark.parametrize("cause", ["it came before the claim", "an outage"])
def test_but_it_takes_over_a_stranded_claim_only_within_the_quota(installation, new_team, node, rest, cause):
    team = new_team(quota={"gpus": 1}, whenFull="Wait")
    source = claim(whole(), namespace=team.namespace)
    if cause == "an outage":
        installation.webhooks[0].process.kill()
    heir = create_on(node, team, source, schedulingGates=[{"name": "example.com/later"}])
    if cause == "an outage":
        installation.start_webhooks(1)
    rest.create(source).checked()
    lose(node, team, [create_on(node, team, source)])
    team.wait_for_use(gpus=0, seconds=15)
    other = team.create().checked()
    team.wait_for_use(gpus=1)

    rest.patch(path_of(heir), {"spec": {"schedulingGates": []}}).checked()
    wait_for(lambda: "in use 1 of 1" in str(rest.get(path_of(heir))["status"]), seconds=20)
    assert (len(claims_in(team)[0]["status"]["reservedFor"]), team.status()["used"]["gpus"]) == (1, 1)
    rest.delete(path_of(other)).checked()
    wait_for(lambda: is_bound(rest, heir))
    team.wait_for_use(gpus=1)
    wait_for(lambda: read_ledger(team)["reservations"] == [], seconds=15)


def test_a_claim_that_keeps_its_devices_after_a_failed_bind_is_not_asked_for_twice(new_team, node, rest):
    give_gpus(rest, node, 3)
    team = new_team(quota={"gpus": 3}, whenFull="Wait")
    other = team.create().checked()
    team.wait_for_use(gpus=1)
    late = [claim(whole(count=count), namespace=team.namespace) for count in (2, 1)]
    entries = [*using(late[0])["resourceClaims"], {"name": "more", "resourceClaimName": late[1]["metadata"]["name"]}]
    pod = create_on(node, team, late[0], resourceClaims=entries)
    for each in late:
        rest.create(each).checked()
    wait_for(lambda: "in use 3 of 3" in str(rest.get(path_of(pod))["status"]))
    rest.delete(path_of(other)).checked()
    wait_for(lambda: is_bound(rest, pod), seconds=30)


def test_a_pod_that_has_ended_is_not_given_a_claim_again(new_team, node, rest):
    """Kubernetes tries to, over and over, which would bring a stranded claim back into the sum."""
    team = new_team(quota={"gpus": 1}, whenFull="Wait")
    source = rest.create(claim(whole(), namespace=team.namespace)).checked()
    ended, stuck = pods = [create_on(node, team, source) for _ in range(2)]
    wait_for(lambda: all(is_bound(rest, pod) for pod in pods))
    rest.patch(f"{path_of(ended)}/status", {"status": {"phase": "Succeeded"}}).checked()
    lose(node, team, [stuck])
    consumers = [{"resource": "pods"} | {key: pod["metadata"][key] for key in ("name", "uid")} for pod in pods]
    rejoin = partial(rest.patch, f"{path_of(source)}/status", {"status": {"reservedFor": consumers}})
    wait_for(lambda: "has ended" in rejoin().message, seconds=15)
    team.wait_for_use(gpus=0, seconds=15)
    rest.delete(path_of(ended)).checked()


def test_sharing_a_claim_costs_no_event_and_leaves_its_metadata_alone(new_team, node, rest):
    team = new_team(quota={"gpus": 1}, whenFull="Wait")
    source = rest.create(claim(whole(), namespace=team.namespace)).checked()
    pods = [create_on(node, team, source) for _ in range(3)]
    wait_for(lambda: all(is_bound(rest, pod) for pod in pods))
    assert team.namespace not in str(rest.items(f"/api/v1/namespaces/{names.DEFAULT_NAMESPACE}/events"))
    assert rest.get(path_of(source))["metadata"]["annotations"] == source["metadata"]["annotations"]


def test_a_pod_that_would_outlast_a_loan_in_the_borrowers_claim_needs_its_own_quota(new_team, node, rest):
    home, lender = new_pool(new_team, 1, 1)
    own = home.create().checked()
    home.wait_for_use(gpus=1)
    source = rest.create(claim(whole(), namespace=home.namespace, template=True)).checked()
    borrower = create_on(node, home, source, annotations=PREEMPTIBLE)
    wait_for(lambda: is_bound(rest, borrower))
    made = {"kind": "ResourceClaim"} | claims_in(home)[0]
    assert "in use 1 of 1" in home.create(**using(made), nodeName=node).message
    joiner = create_on(node, home, made)
    assert "needs more gpus" in message_of(rest, joiner)
    rest.delete(path_of(own)).checked()
    wait_for(lambda: is_bound(rest, joiner))
    # Both count at home from then on, for one GPU.
    wait_for(lambda: names.LENDER_LABEL not in rest.get(path_of(borrower))["metadata"]["labels"], seconds=15)
    home.wait_for_use(gpus=1, pods=2)
    wait_for_loans(lender, 0)


@pytest.mark.parametrize("allocation", ["DevicePlugin", "DRA"], ids=["its own template", "allocation: DRA"])
def test_a_borrower_gets_a_claim_that_is_larger_than_its_own_quota(new_team, node, rest, allocation):
    give_gpus(rest, node, 2)
    home, lender = (new_team(**member(gpus, node), allocation=allocation) for gpus in (1, 2))
    if allocation == "DRA":
        there = {"nodeSelector": {"name": node}, "tolerations": [{"operator": "Exists"}]}
        borrower = home.create(container(gpus=2), annotations=PREEMPTIBLE, **there).checked()
    else:
        assert (
            "the whole quota is 1"
            in rest.create(claim(whole(count=3), namespace=home.namespace, template=True)).message
        )
        by_itself = rest.create(claim(whole(count=2), namespace=home.namespace))
        assert "To borrow it, create a claim template, and then a preemptible pod" in by_itself.message
        source = rest.create(claim(whole(count=2), namespace=home.namespace, template=True))
        assert "only a preemptible pod" in str(source.warnings), source.message
        assert "the whole quota is 1" in home.create(**using(source.checked())).message
        borrower = create_on(node, home, source.checked(), annotations=PREEMPTIBLE)
    wait_for(lambda: is_bound(rest, borrower), seconds=20)
    wait_for_loans(lender, 2)
    home.wait_for_use(gpus=0)


def test_a_claim_that_is_paid_for_at_home_is_not_asked_for_again_because_a_borrower_uses_it(new_team, node, rest):
    give_gpus(rest, node, 5)
    home, _ = new_pool(new_team, 1, 4)
    own = rest.create(claim(whole(count=2), namespace=home.namespace, template=True)).checked()
    late = claim(whole(), namespace=home.namespace)
    entries = [*using(own)["resourceClaims"], {"name": "more", "resourceClaimName": late["metadata"]["name"]}]
    borrow = partial(create_on, node, home, own, resourceClaims=entries, annotations=PREEMPTIBLE)
    first, second = borrow(), borrow(schedulingGates=[{"name": "example.com/later"}])
    rest.create(late).checked()
    wait_for(lambda: is_bound(rest, first), seconds=30)
    wait_for(lambda: home.status()["used"]["gpus"] == 1 and not read_ledger(home)["reservations"])
    rest.patch(path_of(second), {"spec": {"schedulingGates": [{"name": names.QUOTA_GATE}]}}).checked()
    wait_for(lambda: is_bound(rest, second), seconds=20)


def test_a_pod_with_another_claim_that_is_missing_still_pays_for_a_stranded_one(new_team, node, rest):
    team = new_team(quota={"gpus": 1}, whenFull="Wait")
    source = rest.create(claim(whole(), namespace=team.namespace)).checked()
    lose(node, team, [create_on(node, team, source)])
    team.wait_for_use(gpus=0, seconds=15)
    team.create().checked()
    team.wait_for_use(gpus=1)
    fields = using(source)
    fields["resourceClaims"].append({"name": "nic", "resourceClaimName": "missing"})
    heir = team.create(**fields).checked()
    assert "needs more gpus" in message_of(rest, heir)
    assert team.status()["used"]["gpus"] == 1


@pytest.mark.parametrize("template", [False, True])
def test_a_claim_without_any_request_is_none_of_ours(new_team, rest, template):
    assert "gpufence" not in str(rest.create(claim(namespace=new_team().namespace, template=template)).checked())
    without = claim(namespace="default", template=template)
    (without["spec"]["spec"] if template else without["spec"])["devices"] = {}
    assert rest.create(without).ok


def test_a_claim_whose_pod_is_within_its_grace_period_can_still_be_shared(new_team, node, rest):
    team = new_team(quota={"gpus": 1}, whenFull="Wait")
    source = rest.create(claim(whole(), namespace=team.namespace)).checked()
    lose(node, team, [create_on(node, team, source, terminationGracePeriodSeconds=600)])
    assert team.create(**using(source), nodeName=node).ok


def test_a_claim_that_is_named_twice_counts_once(new_team, rest):
    team = new_team(quota={"gpus": 2})
    fields = using(rest.create(claim(whole(), namespace=team.namespace)).checked())
    fields["resourceClaims"].append(fields["resourceClaims"][0] | {"name": "again"})
    fields["containers"].append(container("second"))
    team.create().checked()
    assert "exceeded quota" in team.create(**fields).message


def test_a_pod_whose_own_claim_fills_the_quota_is_not_told_to_wait(new_team, rest):
    team = new_team(quota={"gpus": 2})
    fields = using(rest.create(claim(whole(count=2), namespace=team.namespace)).checked())
    assert team.create(**fields, dry_run=True).ok
    fields["containers"].append(container("second"))
    never, for_now = team.create(**fields), team.create()
    assert [(each.status, "exceeded quota" in each.message) for each in (never, for_now)] == [(403, False), (403, True)]


def test_a_template_that_cannot_be_read_is_not_said_to_be_missing(installation, new_team, rest):
    teams = [new_team(hardMemoryLimit=True), new_team(models=[model("h100")]), new_team()]
    sources = [rest.create(claim(share("1Gi"), namespace=each.namespace, template=True)).checked() for each in teams]
    with without_right(installation, "resourceclaimtemplates", ("GET", path_of(sources[0]))):
        statuses = [team.create(**using(source)).status for team, source in zip(teams, sources, strict=True)]
    # Elsewhere it may not be for GPUs at all, and if it is, its claim is charged by itself.
    assert statuses == [503, 503, 201]
