"""Users' own claims, with the real scheduler and claim controller."""

import json
from collections import Counter

import pytest

from devtools.local.nodes import SimulatedNode, gpu
from devtools.local.rest import path_of
from devtools.waiting import wait_for
from gpufence.api import names
from tests.claims import claim, claims_in, free_its_devices, running, share, using, whole
from tests.lines import (
    ENDS,
    finish,
    gang,
    message_of,
    names_of,
    wait_for_line,
    wait_for_released,
)
from tests.teams import bind, in_parallel, new_namespace

DRA = True
REPLICAS = 2


@pytest.fixture(scope="module", autouse=True)
def node(installation):
    SimulatedNode(installation=installation, name="node", gpus=[gpu() for _ in range(4)], sharing="dra").register()


@pytest.fixture
def new_team(new_team):
    teams = []
    yield lambda **spec: teams.append(new_team(**spec)) or teams[-1]
    for team in teams:
        free_its_devices(team)


def add(user, team, *requests, **fields):
    return user.create(claim(*requests, namespace=team.namespace, **fields))


@pytest.mark.alone
def test_200_racing_claims_against_a_quota_of_50_admit_50(new_team, rest):
    team = new_team(quota={"gpus": 50})
    assert Counter(in_parallel(lambda _: add(rest, team, whole()).status, range(200), 200)) == {201: 50, 403: 150}
    team.wait_for_use(gpus=50, exclusiveGpus=50, pods=0)
    assert "in use 50 of 50" in team.create().message
    rest.delete(path_of({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim"} | claims_in(team)[0])).checked()
    assert [add(rest, team, whole()).status for _ in range(2)] == [201, 403]


def test_a_claim_counts_for_its_creator_whatever_it_says_and_other_drivers_are_left_alone(cluster, new_team, rest):
    team = new_team(perUser={"memory": "4Gi"})
    alice, bob = (bind(rest, name, "edit", team.namespace) for name in ("alice", "bob"))
    forged = {"annotations": {names.USER_ANNOTATION: "bob"}, "labels": {names.METERING_LABEL: "with-pod"}}
    own = add(alice, team, share("3Gi"), metadata=forged).checked()
    assert 'user "alice"' in add(alice, team, share("2Gi")).message
    bobs = add(bob, team, share("4Gi")).checked()
    for patch in ({"annotations": {names.USER_ANNOTATION: "carol"}}, {"labels": {names.METERING_LABEL: "in-use"}}):
        assert alice.patch(path_of(bobs), {"metadata": patch}).status == 403
        # Her own manifest has these keys, so applying it again must work, and change nothing.
        after = alice.patch(path_of(own), {"metadata": patch}).checked()["metadata"]
        assert [after.get(field) for field in patch] == [own["metadata"].get(field) for field in patch]
    nic = add(alice, team, {"deviceClassName": "nic.example.com"}).checked()
    assert "gpufence" not in str(nic) + str(alice.create(team.pod(**using(nic))).checked())
    team.wait_for_use(gpus=2, memory="7Gi")
    listed = cluster.admin.gpufence("pods", "-n", team.namespace).stdout
    assert f"{own['metadata']['name']} of alice is charged by itself: gpus 1, memory 3Gi" in listed
    assert "belongs to no GPUProject" in rest.create(claim(whole(), namespace=new_namespace(rest))).message


def test_a_pod_and_its_claim_are_charged_once_and_refused_together(cluster, new_team, rest):
    team = new_team(quota={"gpus": 2, "memory": "8Gi"})
    template = add(rest, team, share("4Gi"), template=True).checked()
    statuses = in_parallel(lambda _: team.create(**using(template), **ENDS).status, range(6))
    assert sorted(statuses) == [201] * 2 + [403] * 4
    first, _ = running(team, 2)
    assert team.status()["used"] == {"gpus": 2, "exclusiveGpus": 0, "memory": "8Gi", "threadPercentage": 0, "pods": 2}
    checks = json.loads(cluster.admin.gpufence("doctor", "-o", "json").stdout)["checks"]
    assert [each["status"] for each in checks if each["check"] == "Ledgers against a recount"] == ["ok"]
    finish(rest, first)
    assert team.create(**using(template)).ok


def test_a_claim_that_pods_share_is_charged_once_until_it_is_gone(new_team, rest):
    team = new_team(quota={"gpus": 1})
    shared = add(rest, team, share("4Gi")).checked()
    for _ in range(3):
        team.create(**using(shared)).checked()
    running(team, 3)
    team.wait_for_use(gpus=1, memory="4Gi", pods=3)
    team.delete_pods()
    team.wait_for_use(gpus=1, memory="4Gi", pods=0)


def test_a_pods_claim_cannot_be_made_to_outlive_it_for_free(new_team, rest):
    team = new_team(quota={"gpus": 1})
    alice = bind(rest, "alice", "edit", team.namespace)
    owner = alice.create(team.pod(**using(add(alice, team, whole(), template=True).checked()))).checked()
    running(team)
    generated = {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim"} | claims_in(team)[0]
    alice.create(team.pod(**using(generated))).checked()
    running(team, 2)
    team.wait_for_use(gpus=1, pods=2)
    assert alice.delete(path_of(generated)).status == 403
    assert alice.patch(path_of(generated), {"metadata": {"ownerReferences": None}}).status == 403
    alice.delete(path_of(owner)).checked()
    team.wait_for_use(gpus=1, pods=1)
    assert alice.patch(path_of(generated), {"metadata": {"finalizers": None}}).status == 403
    assert team.create().status == 403
    team.delete_pods()
    team.wait_for_use(gpus=0)


@pytest.mark.parametrize("when_full", ["Refuse", "Wait"])
@pytest.mark.parametrize("template", [True, False])
def test_what_appears_or_is_swapped_after_its_pod_was_admitted_still_meets_the_quota(
    new_team, rest, when_full, template
):
    team = new_team(quota={"gpus": 8, "memory": "64Gi"}, whenFull=when_full)
    alice = bind(rest, "alice", "edit", team.namespace)
    holder = alice.create(team.pod(**using(add(alice, team, share("30Gi"), template=True).checked()))).checked()
    running(team)
    later = claim(share("60Gi"), namespace=team.namespace, template=template)
    alice.create(team.pod(name="late", **using(later))).checked()
    if when_full == "Refuse" and not template:
        assert "in use 30Gi of 64Gi" in alice.create(later).message
    else:
        alice.create(later).checked()
        events = f"/api/v1/namespaces/{team.namespace}/events?fieldSelector=involvedObject.name=late"
        wait_for(lambda: "in use 30Gi of 64Gi" in str(rest.items(events)))
    assert (len(running(team)), team.status()["used"]["memory"]) == (1, "30Gi")
    alice.delete(path_of(holder)).checked()
    if when_full == "Refuse" and not template:
        wait_for(lambda: alice.create(later).status == 201)
    team.wait_for_use(memory="60Gi")


def test_a_claim_that_is_larger_than_its_pod_recorded_is_charged_by_itself(new_team, rest):
    team = new_team()
    maker = rest.acting_as("system:serviceaccount:kube-system:resource-claim-controller")
    template = add(rest, team, share("4Gi"), template=True).checked()
    owner = team.create(**using(template), nodeSelector={"pool": "none"}).checked()["metadata"]
    reference = {"apiVersion": "v1", "kind": "Pod", "name": owner["name"], "uid": owner["uid"]}
    metadata = {"ownerReferences": [reference], "annotations": {"resource.kubernetes.io/pod-claim-name": "gpu"}}
    made = add(maker, team, share("60Gi"), metadata=metadata).checked()
    assert made["metadata"]["labels"] == {names.TICKET_LABEL: "true", names.METERING_LABEL: "in-use"}
    result = {"request": "r0", "driver": names.DRA_DRIVER, "pool": "elsewhere", "device": "gpu-0"}
    status = {"allocation": {"devices": {"results": [result]}}}
    status["reservedFor"] = [{"resource": "pods", "name": owner["name"], "uid": owner["uid"]}]
    rest.patch(f"{path_of(made)}/status", {"status": status}).checked()
    team.wait_for_use(memory="64Gi")
    rest.patch(f"{path_of(made)}/status", {"status": dict.fromkeys(status)}).checked()


def test_under_wait_a_pod_with_a_claim_waits_and_a_gang_that_shares_one_pays_for_it_once(new_team, rest):
    team = new_team(quota={"gpus": 2}, whenFull="Wait")
    template, shared = (
        add(rest, team, share("1Gi", count=1), share("1Gi"), template=each).checked() for each in (True, False)
    )
    first, second = (team.create(**using(template), **ENDS).checked() for _ in range(2))
    for _ in range(3):
        team.create(**using(shared), **gang(3, "trio"), **ENDS).checked()
    wait_for_line(team, 4)
    wait_for(lambda: len(claims_in(team)) == 3)
    team.wait_for_use(gpus=2, pods=1)
    finish(rest, first)
    assert names_of(wait_for_released(team, 1)) == names_of([second])
    finish(rest, second)
    trio = running(team, 3)
    team.wait_for_use(gpus=2, pods=3)
    finish(rest, *trio)
    team.wait_for_use(gpus=0, pods=0)


def test_orphaning_a_waiting_pods_claim_neither_charges_it_nor_pays_for_it(new_team, rest):
    team = new_team(quota={"gpus": 1}, whenFull="Wait")
    template = add(rest, team, whole(), template=True).checked()
    team.create(name="holder", **using(template)).checked()
    running(team)
    owner = team.create(name="owner", **using(template)).checked()
    (orphan,) = wait_for(lambda: [each for each in claims_in(team) if each["metadata"]["name"].startswith("owner")])
    # As `--cascade=orphan` does, when it beats the controller that deletes an ended pod's claims.
    collector = rest.acting_as("system:serviceaccount:kube-system:generic-garbage-collector")
    orphan |= {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim"}
    collector.patch(path_of(orphan), {"metadata": {"ownerReferences": None}}).checked()
    rest.delete(path_of(owner)).checked()
    wait_for(lambda: names_of(team.pods()) == ["holder"])
    heir = team.create(**using(orphan)).checked()
    assert "needs more gpus" in message_of(rest, heir)
    assert team.status()["used"]["gpus"] == 1


def test_a_pod_that_comes_before_its_template_is_still_its_users_and_gets_no_way_round_a_hard_limit(new_team, rest):
    team, hard = new_team(perUser={"gpus": 1}), new_team(hardMemoryLimit=True)
    alice = bind(rest, "alice", "edit", team.namespace)
    template = claim(share("1Gi"), namespace=team.namespace, template=True)
    assert names.PROJECT_LABEL not in str(alice.create(team.pod(**using(template))).checked())
    alice.create(template).checked()
    team.wait_for_use(gpus=1)
    assert 'user "alice"' in alice.create(team.pod(**using(template))).message
    assert "Create it first" in hard.create(**using(template)).message
