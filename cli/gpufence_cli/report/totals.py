"""Adding up a period, a day at a time.

PromQL's increase() will not do: it extrapolates, and it misses what a series had counted before its first scrape,
which for a short job is most of it.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

from gpufence_cli.report.prometheus import Labels, Prometheus, Samples, selector

_DAY = 86400
_GIB = 2**30
_JOULES_PER_KWH = 3.6e6
_MEASURED = "gpufence_gpu_joules_total"
_DEVICE = "gpufence_gpu_device_joules_total"
_GRANTED = "gpufence_container_gpu_memory_granted_bytes"
_USED = "gpufence_container_gpu_memory_used_bytes"
_ATTRIBUTED = "gpufence_container_gpu_estimated_joules_total"
_SHARED_ROWS = {"idle": "gpufence_gpu_idle_joules_total", "unattributed": "gpufence_gpu_unattributed_joules_total"}
# The second stands in for a GPU that reports no energy.
_HEARTBEATS = (_MEASURED, "gpufence_gpu_info")


class Span(NamedTuple):
    """A stretch of time."""

    start: int
    end: int

    @property
    def range(self) -> str:
        """Without its first instant, which belongs to the span before."""
        return f"[{(self.end - self.start) * 1000 - 1}ms]"

    def days(self) -> Iterator["Span"]:
        return (Span(start, min(start + _DAY, self.end)) for start in range(self.start, self.end, _DAY))


@dataclass
class Row:
    """One line of the report."""

    gpu_hours: float = 0
    granted_gib_hours: float = 0
    used_gib_hours: float = 0
    kwh: float = 0


@dataclass
class Totals:
    """The whole report."""

    rows: defaultdict[str, Row] = field(default_factory=lambda: defaultdict(Row))
    shared_kwh: dict[str, float] = field(default_factory=dict)
    scrape_seconds: float = 0
    """0 if there is no data at all."""
    simulated: bool = False


def add_up(prometheus: Prometheus, period: Span, *, by: str, only: Mapping[str, str]) -> Totals:
    totals = Totals()
    for day in period.days():
        if not (interval := _scrape_seconds(prometheus, day)):
            continue
        totals.scrape_seconds = max(totals.scrape_seconds, interval)
        totals.simulated |= bool(
            prometheus.values(f'count(last_over_time(gpufence_gpu_info{{simulated="true"}}{day.range}))', at=day.end)
        )
        granted, used = (selector(metric, only) + day.range for metric in (_GRANTED, _USED))
        for name, query, unit in (
            ("gpu_hours", f"count_over_time({granted}) and max_over_time({granted}) > 0", 1),
            ("granted_gib_hours", f"sum_over_time({granted})", _GIB),
            ("used_gib_hours", f"sum_over_time({used})", _GIB),
        ):
            for labels, value in prometheus.values(f"sum by ({by}) ({query})", at=day.end).items():
                row = totals.rows[dict(labels).get(by, "")]
                setattr(row, name, getattr(row, name) + value / unit * interval / 3600)

    first_seen = _first_seen(prometheus, period)
    for labels, joules in _increases(prometheus, _ATTRIBUTED, only, period, first_seen):
        totals.rows[dict(labels).get(by, "")].kwh += joules / _JOULES_PER_KWH
    for name, metric in () if only else _SHARED_ROWS.items():
        increases = _increases(prometheus, metric, {}, period, first_seen)
        totals.shared_kwh[name] = sum(joules for _, joules in increases) / _JOULES_PER_KWH
    if not only:
        totals.shared_kwh["unattributed"] += _uncounted_joules(prometheus, period, first_seen) / _JOULES_PER_KWH
    return totals


def find_gaps(prometheus: Prometheus, period: Span, *, scrape_seconds: float) -> dict[Span, list[str]]:
    """When which GPUs had no data. An empty list means all. A GPU is expected only between its first and last data."""
    step = int(max(2 * scrape_seconds, 30, (period.end - period.start) // 2000))
    query = " or ".join(f"count by (gpu_uuid) (count_over_time({metric}[{step}s]))" for metric in _HEARTBEATS)
    if period.start + step > period.end:
        return {}
    found = prometheus.steps(query, start=period.start + step, end=period.end, step=step)
    ends = {dict(labels).get("gpu_uuid", ""): {int(at) for at, _ in samples} for labels, samples in found.items()}
    anywhere = set[int]().union(*ends.values())
    grid = range(period.start + step, period.end + 1, step)
    gaps: dict[Span, list[str]] = {span: [] for span in _spans([at for at in grid if at not in anywhere], step)}
    for uuid, own in sorted(ends.items()):
        for span in _spans([at for at in range(min(own), max(own), step) if at in anywhere and at not in own], step):
            gaps.setdefault(span, []).append(uuid)
    return dict(sorted(gaps.items()))


def _spans(ends: list[int], step: int) -> Iterator[Span]:
    for _, run in itertools.groupby(enumerate(ends), key=lambda pair: pair[1] - pair[0] * step):
        times = [at for _, at in run]
        yield Span(times[0] - step, times[-1])


def _scrape_seconds(prometheus: Prometheus, day: Span) -> float:
    """How long each sample of a gauge stands for."""
    wider = Span(min(day.start, day.end - 900), day.end)
    for metric in _HEARTBEATS:
        for labels in prometheus.values(f"topk(1, count_over_time({metric}{wider.range}) > 1)", at=day.end):
            for samples in prometheus.samples(selector(metric, dict(labels)) + wider.range, at=day.end).values():
                return float(median(after[0] - before[0] for before, after in itertools.pairwise(samples)))
    return 0


def _first_seen(prometheus: Prometheus, period: Span) -> dict[str, float]:
    """For each GPU that Prometheus first saw during the period: when. What its counters held then came earlier."""
    first_seen: dict[str, float] = {}
    known: set[str] = set()
    for day in (Span(period.start - _DAY, period.start), *period.days()):
        present = prometheus.values(f"count by (gpu_uuid) (last_over_time({_MEASURED}{day.range}))", at=day.end)
        for uuid in {dict(labels).get("gpu_uuid", "") for labels in present} - known:
            known.add(uuid)
            if day.start >= period.start:
                series = prometheus.samples(selector(_MEASURED, {"gpu_uuid": uuid}) + day.range, at=day.end)
                first_seen[uuid] = min(samples[0][0] for samples in series.values())
    return first_seen


def _uncounted_joules(prometheus: Prometheus, period: Span, first_seen: Mapping[str, float]) -> float:
    """What GPUs drew while their agent restarted: its counters begin again at 0, but each device's own goes on.

    Across a reload of the driver, which resets that too, this finds too little, and never too much.
    """

    def device_counters(at: int) -> dict[str, float]:
        found = prometheus.values(f"max by (gpu_uuid) (last_over_time({_DEVICE}[{_DAY}s]))", at=at)
        return {dict(labels).get("gpu_uuid", ""): joules for labels, joules in found.items()}

    previous = device_counters(period.start)
    for uuid, at in first_seen.items():
        for joules in prometheus.values(f"max({selector(_DEVICE, {'gpu_uuid': uuid})})", at=math.ceil(at)).values():
            previous[uuid] = joules
    uncounted: defaultdict[str, float] = defaultdict(float)
    for day in period.days():
        for uuid, joules in device_counters(day.end).items():
            uncounted[uuid] += max(0, joules - previous.get(uuid, joules))
            previous[uuid] = joules
    for labels, joules in _increases(prometheus, _MEASURED, {}, period, first_seen):
        uncounted[dict(labels).get("gpu_uuid", "")] -= joules
    return sum(max(0, joules) for joules in uncounted.values())


def _increases(
    prometheus: Prometheus, metric: str, only: Mapping[str, str], period: Span, first_seen: Mapping[str, float]
) -> Iterator[tuple[Labels, float]]:
    series = selector(metric, only)
    previous = prometheus.values(f"last_over_time({series}[{_DAY}s])", at=period.start)
    for day in period.days():
        least, last, resets = (
            prometheus.values(f"{function}({series}{day.range})", at=day.end)
            for function in ("min_over_time", "last_over_time", "resets")
        )
        # Two values tell all about a counter that only rose. The others need every sample.
        history: dict[Labels, Samples] = {
            labels: [(day.end, least[labels]), (day.end, last[labels])] for labels in last.keys() & least.keys()
        }
        restarted = {dict(labels).get("gpu_uuid", "") for labels, count in resets.items() if count}
        for uuid in restarted | {uuid for uuid, at in first_seen.items() if day.start < at <= day.end}:
            history |= prometheus.samples(selector(metric, {**only, "gpu_uuid": uuid}) + day.range, at=day.end)
        for labels, samples in history.items():
            from_before = samples[0][0] == first_seen.get(dict(labels).get("gpu_uuid", ""))
            values = [previous.get(labels, samples[0][1] if from_before else 0), *(value for _, value in samples)]
            yield (
                labels,
                sum(after - before if after >= before else after for before, after in itertools.pairwise(values)),
            )
            previous[labels] = values[-1]
