import json

from devtools.e2e.release import UUIDS
from devtools.local.rest import path_of
from devtools.waiting import wait_for
from gpufence.inventory import Inventory
from tests.inventories import events
from tests.running import logs, running_pod, shell


def test_a_real_container_above_its_grant_gets_its_event_and_under_evict_is_evicted(
    admin, release, rest, node, new_team
):
    """The readings are simulated. The process, its cgroup and its container are real."""
    release.install({"watchdog": {"graceSeconds": 2}})
    team = new_team()
    # With the host's PIDs it can tell us its own, as NVML would. The kubelet halves the dollars.
    path = path_of(team.create(shell("echo $$$$ $NVIDIA_VISIBLE_DEVICES"), memory="2Gi", hostPID=True).checked())
    pod = running_pod(team)
    pid, given = logs(admin, pod).split()
    processes = [{"pid": int(pid), "memory": "3Gi", "utilizationPercent": 50}]
    gpus = [{"uuid": uuid, "memory": "80Gi", "mps": True, "processes": processes * (uuid == given)} for uuid in UUIDS]
    release.install({"watchdog": {"graceSeconds": 2}, "agent": {"simulate": {"gpus": gpus}}})

    ((reason, message),) = wait_for(lambda: events(rest, pod), seconds=120)
    assert (reason, "uses 3Gi" in message, "grant of 2Gi" in message) == ("GPUOveruse", True, True)
    assert Inventory.from_node(rest.get(node)).device(given).containers[0].used_bytes == 3 * 2**30
    assert "deletionTimestamp" not in json.dumps(rest.get(path))

    team.edit(onOveruse="Evict")
    wait_for(lambda: not team.pods())
    assert "GPUEvicted" in dict(events(rest, pod))
