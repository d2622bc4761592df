"""The commands, as an admin and as a researcher who has only `edit` in one namespace."""

import json
import os
import pty
import re
import select
import shlex
import subprocess
import termios
from datetime import UTC, datetime, timedelta

import pytest
import yaml
from rich.cells import cell_len

from devtools.local.kubeconfig import output_of
from devtools.local.nodes import SimulatedNode, gpu
from devtools.local.processes import isolated_environment
from devtools.local.rest import path_of
from devtools.paths import GPUFENCE
from devtools.waiting import wait_for
from gpufence.api import names
from tests.builders import MEMORY, config, container, variables
from tests.inventories import finding, publish
from tests.teams import bind

MIGS = [{"profile": "1g.10gb", "memory": "10Gi"} for _ in range(3)]


def test_a_missing_crd_is_one_line(cluster):
    for command in ("projects", "pods", "available", "doctor"):
        done = cluster.admin.gpufence(command)
        assert (done.returncode, done.stderr.count("\n"), "is not installed" in done.stderr) == (1, 1, True)


@pytest.fixture(scope="module")
def fleet(installation):
    nodes = {
        name: SimulatedNode(installation=installation, name=name, **fields)
        for name, fields in {
            "mps": {"gpus": [gpu(memoryUsed="30Gi")], "sharing": "mps", "replicas": 4},
            "whole": {"gpus": [gpu(), gpu(temperatureCelsius=90)]},
            "mig": {"gpus": [gpu(migDevices=MIGS)]},
            "bare": {"gpus": [gpu(migDevices=[{"profile": "7g.80gb", "memory": "80Gi"}])]},
        }.items()
    }
    for node in nodes.values():
        node.register()
    for agent in [nodes[name].start_agent("--interval=0.3") for name in ("mps", "whole", "mig")]:
        agent.wait_until_ready()
    return nodes


@pytest.fixture(scope="module")
def team(fleet, new_team, rest):
    team = new_team(
        namespaces=2,
        quota={"gpus": 8, "exclusiveGpus": 1, "memory": "64Gi"},
        perContainer={"gpus": 2, "memory": "32Gi", "threadPercentage": 50},
        perUser={"memory": "26Gi"},
    )
    bind(rest, "alice", "edit", team.namespace).create(team.pod(name="train", memory="4Gi")).checked()
    team.create(name="other", namespace=team.namespaces[1], memory="8Gi").checked()
    wait_for(
        lambda: rest.get(fleet["mps"].path)["metadata"]["annotations"][names.INVENTORY_ANNOTATION].count("podUid") == 2
    )
    team.wait_for_use(pods=2)
    return team


@pytest.fixture(scope="module")
def alice(cluster, team):
    return cluster.kubeconfig("alice", namespace=team.namespace)


@pytest.fixture(scope="module")
def viewer(cluster, team, rest):
    bind(rest, "bob", "gpufence-viewer")
    return cluster.kubeconfig("bob", namespace=team.namespace)


def document(done):
    assert done.stdout, done.stderr
    return json.loads(done.stdout)


def test_gpus_shows_each_device_aligned_and_without_colour(viewer, team):
    heading, *rows = viewer.gpufence("gpus", "-o", "wide").stdout.splitlines()
    by_node = {name: [row for row in rows if row.startswith(f"{name} ")] for name in ("bare", "mig", "mps", "whole")}
    assert [len(own) for own in by_node.values()] == [1, 4, 1, 2]
    assert "unknown (NoAgent)" in by_node["bare"][0]
    assert by_node["whole"][1][heading.index("HEALTH") :].startswith("warning (TemperatureHigh)")
    assert by_node["mps"][0][heading.index("USED") :].split()[:5] == ["[###.....]", "30Gi/80Gi", "-", "12Gi", "38Gi"]
    assert f"{team.namespace}/train" in by_node["mps"][0]
    assert "(simulated)" in by_node["mps"][0]
    assert "\x1b" not in "".join(rows)


@pytest.mark.parametrize(
    ("amount", "nodes"), [("10Gi", "mig mps whole"), ("16Gi", "mps whole"), ("21Gi", "whole"), ("81Gi", "")]
)
def test_gpus_fits_minds_mig_and_the_size_of_a_share(viewer, amount, nodes):
    done = viewer.gpufence("gpus", "--fits", amount, "-o", "yaml")
    assert {entry["node"] for entry in yaml.safe_load(done.stdout)["gpus"]} == set(nodes.split())
    assert done.returncode == (0 if nodes else 1)


def test_gpus_fits_leaves_out_a_gpu_with_no_free_unit(viewer, installation, new_team, rest):
    node = SimulatedNode(installation=installation, name="few-units", gpus=[gpu(), gpu()], sharing="mps", replicas=2)
    node.register()
    agent, other = node.start_agent("--interval=0.3"), new_team()
    try:
        for _ in range(3):
            other.create(memory="1Gi", nodeName=node.name).checked()
        wait_for(lambda: str(rest.get(node.path)).count("podUid") == 3)
        listed = document(viewer.gpufence("gpus", "--fits", "8Gi", "-o", "json"))["gpus"]
        assert [each["uuid"] for each in listed if each["node"] == node.name] == [node.gpus[1]["uuid"]]
    finally:
        agent.process.kill()
        other.delete_pods()
        wait_for(lambda: not other.pods())
        rest.delete(node.path).checked()


def test_doctors_probe_leaves_a_node_with_running_work_alone(cluster, team, rest):
    labels = {"app.kubernetes.io/name": "gpufence", "app.kubernetes.io/component": "agent"}
    agent = rest.create(team.pod(container(gpus=None), namespace=names.DEFAULT_NAMESPACE, labels=labels)).checked()
    checks = document(cluster.admin.gpufence("doctor", "--probe", "-n", team.namespace, "-o", "json"))["checks"]
    rest.delete(path_of(agent)).checked()
    assert (checks[-1]["check"], checks[-1]["status"]) == ("Probe on mps", "skipped")
    assert "gpufence-probe" not in str(rest.get(f"/api/v1/namespaces/{team.namespace}/events"))


def test_pods_and_projects_for_a_viewer(viewer, team, fleet):
    (entry,) = document(viewer.gpufence("pods", "--user", "alice", "-o", "json"))["pods"]
    expected = {"name": "train", "project": team.name, "node": "mps", "grantedBytes": 4 * 2**30, "usedBytes": 0}
    assert (expected | {"gpuUuids": [fleet["mps"].gpus[0]["uuid"]]}).items() <= entry.items()
    assert len(viewer.gpufence("pods", "--project", team.name).stdout.splitlines()) == 3
    assert "[##......] 2/8" in viewer.gpufence("projects").stdout


def test_available_names_the_limit_that_binds_and_tells_a_researcher_the_same(alice, viewer):
    mine = alice.gpufence("available", "-o", "json")
    assert document(mine) == document(viewer.gpufence("available", "--user", "alice", "-o", "json"))
    offers = {offer["kind"]: offer for offer in document(mine)["offers"]}
    assert (offers["share"]["memory"], offers["share"]["memoryLimitedBy"]) == ("20Gi", "the largest free share")
    assert (offers["whole"]["gpus"], "exclusiveGpus" in offers["whole"]["gpusLimitedBy"]) == (1, True)
    assert (offers["mig-1g.10gb"]["gpus"], offers["mig-7g.80gb"]["gpus"]) == (2, 0)
    assert mine.stderr.startswith("hidden: ")
    assert mine.stderr.count("\n") == 1
    assert "25% of threads" in alice.gpufence("available").stdout


def test_a_researcher_sees_her_pods_and_one_line_on_what_is_hidden(alice, team):
    done = alice.gpufence("pods", "--project", team.name)
    assert [row.split()[:2] for row in done.stdout.splitlines()[1:]] == [["train", "alice"]]
    assert (done.stderr.count("\n"), "pods in other namespaces" in done.stderr) == (1, True)
    assert "asked 33Gi" in alice.gpufence("check", "-f", "-", stdin=json.dumps(team.pod(memory="33Gi"))).stdout


def test_check_applies_a_new_config_for_someone_who_may_not_read_projects(alice, team):
    files = yaml.safe_dump_all([config(team.namespace, max={"memory": "2Gi"}), team.pod(memory="4Gi")])
    assert "limit 2Gi per container" in alice.gpufence("check", "-f", "-", stdin=files).stdout


@pytest.mark.parametrize(
    "command", ["gpus", "projects", "doctor", "available -n default", "available --user bob", "pods -n default"]
)
def test_a_denied_request_is_one_line(alice, command):
    done = alice.gpufence(*command.split())
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1), done.stderr


def test_run_creates_a_pod_or_gives_the_refusal(alice, team, rest):
    words = ["run", "mine", "--image", "app", "--memory"]
    assert "would be created" in alice.gpufence(*words, "2Gi", "--dry-run").stdout
    refused = alice.gpufence(*words, "24Gi")
    assert refused.returncode == 1
    assert '\nerror: GPU quota of user "alice"' in refused.stderr
    assert "or less (--memory)" in refused.stderr
    assert "got no limits" in alice.gpufence(*words, "2Gi", "--resource", "nvidia.com/gpus", "--dry-run").stderr
    done = alice.gpufence(*words, "2Gi", "--", "python", "-c", "print()")
    assert 'warning: container "main" is capped by default at 50% of threads' in done.stderr
    stored = rest.delete(f"/api/v1/namespaces/{team.namespace}/pods/mine").checked()
    assert (variables(stored)[MEMORY], stored["spec"]["containers"][0]["command"]) == (
        "0=2048M",
        ["python", "-c", "print()"],
    )
    team.wait_for_use(pods=2)


class Terminal:
    def __init__(self, kubeconfig, *arguments):
        self._ours, theirs = pty.openpty()
        termios.tcsetwinsize(theirs, (24, 80))
        env = isolated_environment(KUBECONFIG=str(kubeconfig.path), COLUMNS="")
        self.process = subprocess.Popen([GPUFENCE, *arguments], stdin=theirs, stdout=theirs, stderr=theirs, env=env)
        self.screen = ""

    def read(self):
        while select.select([self._ours], [], [], 0)[0]:
            self.screen += os.read(self._ours, 65536).decode()
        return self.screen

    def expect(self, text):
        start = len(self.screen)
        wait_for(lambda: text in self.read()[start:], text)

    def answer(self, prompt, reply):
        self.expect(prompt)
        os.write(self._ours, f"{reply}\n".encode())


@pytest.mark.parametrize(
    ("answers", "flags"),
    [
        (
            [
                ("Choose", ""),
                ("GPU memory", "2GB"),
                ("write 2Gi", "99Gi"),
                ("at least", "3Gi"),
                ("threads", ""),
            ],
            "--memory 3Gi --threads 25",
        ),
        ([("Choose", "7"), ("from 1 to 3", "3"), ("2) 2 instances", "2")], "--gpus 2 --mig 1g.10gb"),
        ([("Choose", "2")], "--exclusive"),
    ],
)
def test_guided_run_in_a_terminal_prints_a_command_that_does_the_same(alice, team, answers, flags):
    terminal = Terminal(alice, "run", "--guided", "--dry-run")
    for prompt, reply in [*answers, ("A name", "nb"), ("Its image", "app")]:
        terminal.answer(prompt, reply)
    terminal.expect("would be created")
    assert terminal.process.wait() == 0
    command = f"gpufence run nb -n {team.namespace} --image app {flags}"
    assert f"  {command}\r\n" in terminal.screen
    assert alice.gpufence(*shlex.split(command)[1:], "--dry-run").returncode == 0


@pytest.mark.parametrize(
    "command", ["gpus", "pods -A", "projects", "available", "queue", "doctor", "run x --image i --dry-run", "report -h"]
)
def test_every_view_fits_a_terminal_of_80_columns(cluster, team, rest, command):
    long = team.pod(name="a-very-long-name-" * 4 + "0", memory="1Gi")
    created = ("create", "-f", "-", "--as=zoë-研究", "--as-group=system:masters")
    output_of(cluster.admin.kubectl(*created, stdin=json.dumps(long)))
    try:
        terminal = Terminal(cluster.kubeconfig("admin", namespace=team.namespace), *command.split())
        wait_for(lambda: terminal.read() and terminal.process.poll() is not None)
        lines = re.sub(r"\x1b\[\d+m", "", terminal.read()).splitlines()
    finally:
        rest.delete(f"{path_of(long)}?gracePeriodSeconds=0").checked()
    assert max(map(cell_len, lines)) <= 80, "\n".join(lines)
    assert ("zoë-研究" in "".join(lines)) == (command == "pods -A")


def test_the_command_that_a_refusal_suggests_works_for_whoever_reads_it(cluster, team, rest):
    refusal = rest.acting_as("alice").create(team.pod(memory="24Gi"), dry_run=True).message
    words = shlex.split(re.search("gpufence (pods .*)", refusal)[1])
    for user in ("alice", "admin"):
        assert "train" in cluster.kubeconfig(user, namespace="default").gpufence(*words).stdout


def test_watch_follows_the_cluster_and_never_shows_stale_data_as_healthy(viewer, fleet, rest):
    def set_ready(status):
        conditions = [{"type": "Ready", "status": status}]
        rest.patch(f"{fleet['bare'].path}/status", {"status": {"conditions": conditions}}).checked()

    terminal = Terminal(viewer, "gpus", "--watch")
    try:
        terminal.expect("\x1b[32mhealthy")
        publish(rest, fleet["bare"])
        set_ready("Unknown")
        terminal.expect("unknown (stale: the Node is not Ready)")
    finally:
        set_ready("True")
        terminal.process.kill()


def test_findings_reach_the_viewer_and_the_researcher(alice, viewer, fleet, team, rest):
    publish(rest, fleet["bare"], finding(team.create(name="greedy", memory="1Gi", nodeName="bare").checked()))
    for user in (viewer, alice):
        wait_for(lambda user=user: "Overuse" in user.gpufence("pods").stdout)


def test_doctor_finds_each_problem_and_gives_its_fix(cluster, installation, fleet, team, new_team, rest):
    def problems():
        done = cluster.admin.gpufence("doctor", "-o", "json")
        found = [check for check in document(done)["checks"] if check["status"] != "ok"]
        assert all(check["fix"] for check in found)
        assert done.returncode == any(check["status"] == "failed" for check in found)
        return {check["check"]: " ".join(check["details"]) for check in found}

    publish(rest, fleet["bare"])
    team.edit(perContainer={"memory": "20Gi"})
    assert problems().keys() == {"GPU health"}

    team.create(name="uid", memory="1Gi", nodeName="mps", securityContext={"runAsUser": 1000}).checked()
    sharing = team.pod(name="shm", memory="1Gi", nodeName="mps", volumes=[{"name": "shm", "emptyDir": {}}])
    sharing["spec"]["containers"][0]["volumeMounts"] = [{"name": "shm", "mountPath": "/dev/shm"}]
    rest.create(sharing).checked()
    orphaned = new_team()
    orphaned.create().checked()
    rest.delete(orphaned.path).checked()
    new_team(cappedPodsRunOn="MPS", perContainer={"memory": "40Gi"})
    team.edit(perContainer={"memory": "6Gi"})
    rest.patch(fleet["bare"].path, {"metadata": {"annotations": {names.INVENTORY_ANNOTATION: None}}}).checked()
    found = problems()
    assert found["Agents on GPU nodes"] == "bare has no agent"
    assert "defaults to 40Gi, and the largest share is 20Gi" in found["Defaults against the nodes' shares"]
    assert found["GPU pods outside any project"] == f"{orphaned.namespace} has 1 GPU pod"
    assert "/other: " in found["What Enforce would refuse among running pods"]
    assert "has UID 1000" in found["UIDs of MPS clients"]
    assert "/shm, container main" in found["/dev/shm of MPS clients"]

    soon = cluster.ca.issue_cert("127.0.0.1", not_after=datetime.now(UTC) + timedelta(days=3))
    soon.private_key_pem.write_to_path(installation.certificate[1])
    soon.cert_chain_pems[0].write_to_path(installation.certificate[0])
    wait_for(lambda: "expires in 2d" in problems().get("Certificate expiry", ""))

    installation.webhooks[0].process.kill()
    rest.delete(f"/api/v1/namespaces/{team.namespace}/pods/uid?gracePeriodSeconds=0").checked()
    rest.delete(fleet["mps"].path).checked()
    found = problems()
    assert "failed calling webhook" in found["The webhook's answer to a dry run"]
    assert team.name in found["Ledgers against a recount"]
    assert "Nodes that run MPS" in found
