"""Whose a GPU's activity was during one interval, in proportion."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from gpufence_agent.monitor.holders import Holder
from gpufence_agent.monitor.shares import slices_of
from gpufence_agent.monitor.snapshot import Snapshot
from gpufence_agent.sources.gpus.readings import GpuReading, ProcessReading

Method = Literal["sm_utilization", "granted_threads", "slice_size"]


class Weight(NamedTuple):
    """One claim on a GPU's active energy, and how that was estimated."""

    holder: Holder | None
    """None for a process outside any known container."""
    amount: float
    method: Method


def activity_weights(gpu: GpuReading, snapshot: Snapshot) -> list[Weight]:
    if gpu.mig_enabled:
        return list(_by_slice(gpu, snapshot))
    holder_of = {each.pid: holder for holder in snapshot.holders[gpu.uuid or ""] for each in holder.processes}
    servers = [each for each in gpu.processes or () if each.pid in snapshot.mps_servers]
    workers = [each for each in gpu.processes or () if each.pid not in snapshot.mps_servers]
    if any(each.sm_percent is None for each in workers):
        return _by_threads(1.0, (holder_of.get(each.pid) for each in workers))

    # A driver that does not list MPS clients apart credits them with nothing.
    clients = [each for each in workers if each.is_mps_client]
    clients = clients or [each for each in workers if servers and not each.sm_percent]
    pooled = _activity(servers)
    if not clients or not (pooled or (gpu.utilization_percent and not _activity(workers))):
        measured = [Weight(holder_of.get(each.pid), each.sm_percent or 0, "sm_utilization") for each in workers]
        return [*measured, Weight(None, pooled, "sm_utilization")]
    others = (each for each in workers if each not in clients)
    return [
        *(Weight(holder_of.get(each.pid), each.sm_percent or 0, "sm_utilization") for each in others),
        *_by_threads(pooled + _activity(clients) or 1.0, (holder_of.get(each.pid) for each in clients)),
    ]


def _activity(processes: Iterable[ProcessReading]) -> float:
    return sum(each.sm_percent or 0 for each in processes)


def _by_threads(total: float, holders: Iterable[Holder | None]) -> list[Weight]:
    """Each container once, however many processes it has. An unknown one counts as the largest."""
    distinct = list(dict.fromkeys(holders))
    largest = max((holder.granted_threads for holder in distinct if holder), default=100)
    threads = [holder.granted_threads if holder else largest for holder in distinct]
    return [
        Weight(holder, total * own / sum(threads), "granted_threads")
        for holder, own in zip(distinct, threads, strict=True)
    ]


def _by_slice(gpu: GpuReading, snapshot: Snapshot) -> Iterator[Weight]:
    """Only a slice on which something runs has a share."""
    for mig in gpu.mig_devices:
        holder_of = {each.pid: holder for holder in snapshot.holders[mig.uuid] for each in holder.processes}
        users = dict.fromkeys(holder_of.get(each.pid) for each in mig.processes or ())
        yield from (Weight(holder, slices_of(mig) / len(users), "slice_size") for holder in users)
