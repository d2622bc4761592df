"""The energy of a period, from the agents' counters.

PromQL's increase() will not do: it extrapolates, and it misses what a series had counted before its first scrape,
which for a short job is most of it.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping

from gpufence_cli.report.periods import DAY, Span
from gpufence_cli.report.prometheus import Labels, Prometheus, Samples

_JOULES_PER_KWH = 3.6e6
_MEASURED = "gpufence_gpu_joules_total"
_DEVICE = "gpufence_gpu_device_joules_total"
_ATTRIBUTED = "gpufence_container_gpu_estimated_joules_total"
_SHARED = {"idle": "gpufence_gpu_idle_joules_total", "unattributed": "gpufence_gpu_unattributed_joules_total"}


class Energy:
    """In kWh."""

    def __init__(self, prometheus: Prometheus, period: Span) -> None:
        self._prometheus = prometheus
        self._period = period
        self._first_seen = _first_seen(prometheus, period)

    def of_containers(self, only: Mapping[str, str]) -> Iterator[tuple[Labels, float]]:
        for labels, joules in _increases(self._prometheus, _ATTRIBUTED, only, self._period, self._first_seen):
            yield labels, joules / _JOULES_PER_KWH

    def of_nobody(self) -> dict[str, float]:
        """Idle, and unattributed."""
        joules = {
            name: sum(each for _, each in _increases(self._prometheus, metric, {}, self._period, self._first_seen))
            for name, metric in _SHARED.items()
        }
        joules["unattributed"] += _uncounted_joules(self._prometheus, self._period, self._first_seen)
        return {name: amount / _JOULES_PER_KWH for name, amount in joules.items()}


def _first_seen(prometheus: Prometheus, period: Span) -> dict[str, float]:
    """For each GPU that Prometheus first saw during the period: when. What its counters held then came earlier."""
    first_seen: dict[str, float] = {}
    known: set[str] = set()
    for day in (Span(period.start - DAY, period.start), *period.days()):
        present = prometheus.values(
            f"count by (gpu_uuid) (last_over_time({prometheus.selector(_MEASURED)}{day.range}))", at=day.end
        )
        for uuid in {dict(labels).get("gpu_uuid", "") for labels in present} - known:
            known.add(uuid)
            if day.start >= period.start:
                series = prometheus.samples(prometheus.selector(_MEASURED, {"gpu_uuid": uuid}) + day.range, at=day.end)
                first_seen[uuid] = min(samples[0][0] for samples in series.values())
    return first_seen


def _uncounted_joules(prometheus: Prometheus, period: Span, first_seen: Mapping[str, float]) -> float:
    """What GPUs drew while their agent restarted: its counters begin again at 0, but each device's own goes on.

    Across a reload of the driver, which resets that too, this finds too little, and never too much.
    """

    def device_counters(at: int) -> dict[str, float]:
        found = prometheus.values(f"max by (gpu_uuid) (last_over_time({prometheus.selector(_DEVICE)}[{DAY}s]))", at=at)
        return {dict(labels).get("gpu_uuid", ""): joules for labels, joules in found.items()}

    previous = device_counters(period.start)
    for uuid, at in first_seen.items():
        for joules in prometheus.values(
            f"max({prometheus.selector(_DEVICE, {'gpu_uuid': uuid})})", at=math.ceil(at)
        ).values():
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
    series = prometheus.selector(metric, only)
    previous = prometheus.values(f"last_over_time({series}[{DAY}s])", at=period.start)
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
            history |= prometheus.samples(
                prometheus.selector(metric, {**only, "gpu_uuid": uuid}) + day.range, at=day.end
            )
        for labels, samples in history.items():
            from_before = samples[0][0] == first_seen.get(dict(labels).get("gpu_uuid", ""))
            values = [previous.get(labels, samples[0][1] if from_before else 0), *(value for _, value in samples)]
            yield (
                labels,
                sum(after - before if after >= before else after for before, after in itertools.pairwise(values)),
            )
            previous[labels] = values[-1]
