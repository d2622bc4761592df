"""Samples and pods of one node, for the agent's pure functions."""

from datetime import UTC, datetime, timedelta

from gpufence_agent.allocation import ContainerKey
from gpufence_agent.monitor.snapshot import NodeFacts, take_snapshot
from gpufence_agent.sources.gpus.readings import GpuReading, MemoryReading, ProcessReading, Sample
from gpufence_agent.sources.kubelet.device_plugin import DeviceIds, allocations_from
from gpufence_agent.sources.kubelet.pods import LocalContainer, LocalPod
from gpufence_agent.sources.kubelet.processes import ProcessOwner

GIB = 2**30
START = datetime(2026, 1, 1, tzinfo=UTC)
MPS_SERVER = 9999


def labels(strategy, replicas=4):
    return {"nvidia.com/gpu.sharing-strategy": strategy, "nvidia.com/gpu.replicas": str(replicas)}


def process(pid, gib=0, sm=0.0, **fields):
    """PID n runs in pod n % 100."""
    return ProcessReading(pid=pid, used_bytes=None if gib is None else int(gib * GIB), sm_percent=sm, **fields)


def memory(total=80, used=0):
    return MemoryReading(total_bytes=total * GIB, used_bytes=int(used * GIB), free_bytes=int((total - used) * GIB))


def reading(*processes, uuid="GPU-a", index=0, used=None, **fields):
    used = sum(each.used_bytes or 0 for each in processes) / GIB if used is None else used
    return GpuReading(**{"index": index, "uuid": uuid, "memory": memory(80, used), "processes": processes, **fields})


def local_pod(number, cap=0, *, threads=0, gpu=True, exempt=False):
    main = LocalContainer("main", f"c{number}", START, gpu, cap * GIB, threads)
    return LocalPod(f"uid-{number}", "dev", f"pod-{number}", "vision", "alice", exempt, (main,))


def snapshot(*gpus, pods=(), given=None, previous=None, seconds=0, **facts):
    """`given` maps pod numbers to device IDs. By default each GPU pod has a unit of the first GPU."""
    numbered = {int(pod.uid.removeprefix("uid-")): pod for pod in pods}
    if given is None:
        given = {n: [f"{gpus[0].uuid}::{n}"] for n, pod in numbered.items() if pod.containers[0].asks_for_gpu}
    held = {ContainerKey("dev", f"pod-{number}", "main"): ids for number, ids in given.items()}
    pids = {each.pid for gpu in gpus for device in gpu.devices for each in device.processes or ()}
    owners = {pid: ProcessOwner(f"uid-{pid % 100}", f"c{pid % 100}") for pid in pids if pid % 100 in numbered}
    owners |= {MPS_SERVER: ProcessOwner(is_mps_server=True)} if MPS_SERVER in pids else {}
    facts = {"labels": labels("mps"), "pods": pods, "allocations": DeviceIds(held, []), "owners": owners, **facts}
    facts["allocations"] = facts["allocations"] and allocations_from(facts["allocations"], gpus)
    return take_snapshot(
        Sample(gpus=gpus), NodeFacts(**facts), previous=previous, now=START + timedelta(seconds=seconds)
    )
