"""`allocation: DRA` and hard limits, with the real scheduler, claim controller and agent."""

import json
from itertools import chain

import pytest

from devtools.local.hollow_kubelet import container_id
from devtools.local.nodes import SimulatedNode, gpu
from devtools.local.rest import path_of
from devtools.waiting import wait_for
from gpufence.api import names
from gpufence.inventory import Inventory
from gpufence.kube.conditions import find_condition
from tests.builders import container, variables, workload
from tests.claims import claim, claims_in, free_its_devices, running, share, using, whole
from tests.fleets import node_of
from tests.lines import (
    ENDS,
    events_of,
    finish,
    gang,
    message_of,
    wait_for_line,
    wait_for_released,
)
from tests.models import PRODUCT, model, model_of, used_by_model
from tests.pools import PREEMPTIBLE, member
from tests.teams import bind

DRA = True
GIB = 2**30


def test_the_status_doctor_and_the_refusal_say_what_the_cluster_lacks(cluster, installation, new_team, rest):
    team = new_team(hardMemoryLimit=False)

    def all_say(words):
        wait_for(lambda: words in find_condition(rest.get(team.path), "CannotAllocate").get("message", ""))
        assert words in team.create(memory="1Gi").message
        assert words in cluster.admin.gpufence("doctor").stdout
        assert words in cluster.admin.gpufence("check", "-f", "-", stdin=json.dumps(team.pod(memory="1Gi"))).stdout

    all_say("no DeviceClass")
    SimulatedNode(installation=installation, name="unshared", gpus=[gpu()], sharing="dra-whole").register()
    all_say("DRAConsumableCapacity")
    assert node_of(rest, team.create().checked()) == "unshared"
    rest.patch("/api/v1/nodes/unshared", {"spec": {"unschedulable": True}}).checked()


@pytest.fixture(scope="module")
def nodes(installation):
    nodes = [
        SimulatedNode(
            installation=installation,
            name=name,
            gpus=[gpu(), gpu()],
            sharing="dra",
            driver=driver,
            labels={PRODUCT: name.upper()},
        )
        for name, driver in (("old", "595.1"), ("new", "615.41.3"))
    ]
    for node in nodes:
        node.register()
    for agent in [node.start_agent("--interval=0.2") for node in nodes]:
        agent.wait_until_ready()
    return {node.name: node for node in nodes}


@pytest.fixture
def new_team(new_team):
    teams = []
    yield lambda **spec: teams.append(new_team(**{"allocation": "DRA"} | spec)) or teams[-1]
    for team in teams:
        free_its_devices(team)


def holders(rest, nodes):
    gpus = (gpu for node in nodes.values() for gpu in Inventory.from_node(rest.get(node.path)).gpus)
    return sorted(sorted(each.granted_bytes / GIB for each in gpu.containers) for gpu in gpus if gpu.containers)


def test_shares_of_any_size_are_packed_on_one_node_and_shown(cluster, installation, nodes, new_team, rest):
    team = new_team()
    for count, memory in enumerate(("2Gi", "16Gi", "60Gi"), start=1):
        team.create(memory=memory).checked()
        running(team, count)
    assert len({pod["spec"]["nodeName"] for pod in team.pods()}) == 1
    # Among a node's slices, the scheduler has no fixed order.
    held = wait_for(lambda: sorted(chain(*(found := holders(rest, nodes)))) == [2, 16, 60] and found)
    team.wait_for_use(gpus=3, exclusiveGpus=0, memory="78Gi", pods=3)
    listed = json.loads(cluster.admin.gpufence("pods", "-n", team.namespace, "-o", "json").stdout)["pods"]
    assert [(each["grantedBytes"] / GIB, each["capHeldBy"], each["uncapped"]) for each in listed] == [
        (size, {"main": "nothing"}, False) for size in (2, 16, 60)
    ]
    gpus = json.loads(cluster.admin.gpufence("gpus", "--fits", "3Gi", "-o", "json").stdout)["gpus"]
    assert [each["sharing"] for each in gpus] == ["dra"] * (3 if len(held) == 1 else 4)
    bind(rest, "alice", "edit", team.namespace)
    offers = json.loads(cluster.kubeconfig("alice").gpufence("available", "-n", team.namespace, "-o", "json").stdout)
    assert [(each["kind"], each["gpus"], each.get("memory")) for each in offers["offers"]] == [
        ("share", 1, "80Gi"),
        ("whole", 2, None),
    ]


def test_whole_gpus_several_shares_init_containers_and_sidecars_run(nodes, new_team, rest):
    team = new_team()
    team.create(container(gpus=2)).checked()
    running(team)
    inits = [container("side", restartPolicy="Always"), container("init")]
    team.create(container(gpus=2), initContainers=inits, memory="4Gi").checked()
    running(team, 2)
    wait_for(lambda: holders(rest, nodes) == [[4], [4, 4], [80], [80]])
    team.wait_for_use(gpus=5, exclusiveGpus=2, memory="12Gi", pods=2)


@pytest.mark.parametrize("side", ["--server-side=false", "--server-side"])
def test_a_bare_pod_can_be_applied_again_unchanged(cluster, nodes, new_team, side):
    team = new_team()

    def applied(gpus):
        body = team.pod(container(gpus=gpus), name="train", memory="2Gi")
        return cluster.admin.kubectl("apply", "-f", "-", side, stdin=json.dumps(body)).stderr

    assert [applied(1), applied(1)] == ["", ""]
    assert "pod updates may not change" in applied(2)


def test_a_job_that_is_a_gang_waits_and_starts_whole(nodes, new_team, rest):
    team = new_team(whenFull="Wait", quota={"gpus": 8, "memory": "20Gi"})
    holder = team.create(memory="10Gi", **ENDS).checked()
    running(team)
    rest.create(workload("Job", team.pod(memory="5Gi", **gang(3)), parallelism=3)).checked()
    wait_for_line(team, 3)
    wait_for(lambda: len(claims_in(team)) == 4)
    assert team.status()["used"]["memory"] == "10Gi"
    finish(rest, holder)
    running(team, 3)
    team.wait_for_use(memory="15Gi")


def test_templates_are_gpufences_own_come_back_while_needed_and_go_when_not(installation, nodes, new_team, rest):
    team = new_team()
    alice, webhook = bind(rest, "alice", "edit", team.namespace), installation.account("webhook").rest
    squatter = claim(share("60Gi"), namespace=team.namespace, name="gpufence-1-share-4096mi", template=True)
    assert alice.create(squatter).status == 403
    assert webhook.create(claim(whole(), namespace=team.namespace, template=True)).status == 403
    pod = team.create(memory="4Gi").checked()
    (before,) = claims_in(team, "resourceclaimtemplates")
    alice.delete(path_of(squatter)).checked()
    wait_for(
        lambda: [
            each
            for each in claims_in(team, "resourceclaimtemplates")
            if each["metadata"]["uid"] != before["metadata"]["uid"]
        ]
    )
    rest.delete(path_of(pod)).checked()
    wait_for(lambda: not claims_in(team, "resourceclaimtemplates"), pause=0.5)


def test_a_hard_limit_counts_only_once_it_reads_back_as_the_grant(cluster, nodes, new_team, rest):
    team, new = new_team(), nodes["new"]
    assert f"project {team.name} could set hardMemoryLimit: 1 of 2" in cluster.admin.gpufence("doctor").stdout
    team.edit(hardMemoryLimit=True)
    team.wait_until_counted()
    pods = [team.create(name=name, memory="2Gi").checked() for name in ("held", "other", "unset")]
    assert [each["spec"]["nodeName"] for each in running(team, 3)] == ["new"] * 3
    assert variables(pods[0])[names.HARD_LIMIT_VARIABLE] == "2048"
    ids = [container_id(each["metadata"]["uid"], "main") for each in pods]
    for each in new.gpus:
        each["hardLimits"] = {ids[0]: "2Gi", ids[1]: "70Gi"}
    new.save()

    def shown():
        listed = json.loads(cluster.admin.gpufence("pods", "-n", team.namespace, "-o", "json").stdout)["pods"]
        return [(each["capHeldBy"].get("main"), each["findings"]) for each in listed]

    wait_for(lambda: shown() == [("driver", []), *[("nothing", ["NotEnforced"])] * 2], pause=0.5)
    wait_for(
        lambda: {"other", "unset"} <= {each["involvedObject"]["name"] for each in events_of(team, "GPUNotEnforced")}
    )


def test_a_pod_with_a_claim_borrows_and_its_claim_goes_when_the_loan_is_taken_back(new_team, nodes):
    lender, borrower = (new_team(**member(1) | {"quota": {"gpus": 1, "memory": "8Gi"}}) for _ in range(2))
    for count, name in enumerate(("home", "loan"), 1):
        borrower.create(name=name, memory="8Gi", annotations=PREEMPTIBLE, **ENDS).checked()
        running(borrower, count)
    wait_for(lambda: lender.status()["lent"]["memory"] == "8Gi")
    borrower.wait_for_use(gpus=1, memory="8Gi")
    lender.create(memory="4Gi", **ENDS).checked()
    running(lender)
    wait_for(lambda: len(claims_in(borrower)) == 1)
    borrower.wait_for_use(gpus=1, memory="8Gi")
    assert [pod["metadata"]["name"] for pod in borrower.live_pods()] == ["home"]


@pytest.mark.parametrize("when_full", ["Refuse", "Wait"])
def test_converted_pods_and_those_with_claims_of_their_own_count_under_a_model(nodes, new_team, rest, when_full):
    models = [model("old", memory="2Gi"), model("new", memory="2Gi")]
    team = new_team(hardMemoryLimit=False, models=models, whenFull=when_full)
    template = rest.create(claim(share("2Gi"), namespace=team.namespace, template=True)).checked()
    for count, fields in enumerate(({"memory": "2Gi"}, using(template)), start=1):
        team.create(**fields).checked()
        wait_for_released(team, count)
    wait_for(lambda: all(pod["spec"].get("nodeName") == model_of(pod) for pod in team.pods()))
    wait_for(lambda: used_by_model(team) == {"old": 1, "new": 1})
    third = team.create(memory="1Gi")
    assert "memory of model new" in (third.message if when_full == "Refuse" else message_of(rest, third.checked()))
    team.delete_pods()
