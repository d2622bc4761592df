"""The energy of a period, from the agents' counters.

PromQL's increase() will not do: it extrapolates, and it misses what a series had counted before its first scrape,
which for a short job is most of it.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from gpufence_cli.report.periods import DAY, Span
from gpufence_cli.report.prometheus import Labels, Prometheus, Samples

_JOULES_PER_KWH = 3.6e6
_MEASURED = "gpufence_gpu_joules_total"
_DEVICE = "gpufence_gpu_device_joules_total"
_ATTRIBUTED = "gpufence_container_gpu_estimated_joules_total"
_OWN_LABELS = ("gpu_uuid", "namespace", "pod", "container", "project", "user", "method")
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
        for uuid in {_gpu_of(labels) for labels in present} - known:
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
        return {_gpu_of(labels): joules for labels, joules in found.items()}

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
        uncounted[_gpu_of(labels)] -= joules
    return sum(max(0, joules) for joules in uncounted.values())


def _increases(
    prometheus: Prometheus, metric: str, only: Mapping[str, str], period: Span, first_seen: Mapping[str, float]
) -> Iterator[tuple[Labels, float]]:
    earlier = _histories(prometheus, metric, only, Span(period.start - DAY, period.start), in_full=set())
    previous = {labels: samples[-1][1] for labels, samples in earlier.items()}
    for day in period.days():
        new = {uuid for uuid, at in first_seen.items() if day.start < at <= day.end}
        for labels, samples in _histories(prometheus, metric, only, day, in_full=new).items():
            from_before = samples[0][0] == first_seen.get(_gpu_of(labels))
            values = [previous.get(labels, samples[0][1] if from_before else 0), *(value for _, value in samples)]
            rises = (after - before if after >= before else after for before, after in itertools.pairwise(values))
            yield labels, sum(rises)
            previous[labels] = values[-1]


def _histories(
    prometheus: Prometheus, metric: str, only: Mapping[str, str], day: Span, *, in_full: set[str]
) -> dict[Labels, Samples]:
    """By the agent's own labels. A counter goes on when Prometheus relabels it, and must not count as a new one."""
    least, last, resets = (
        prometheus.values(f"{function}({prometheus.selector(metric, only)}{day.range})", at=day.end)
        for function in ("min_over_time", "last_over_time", "resets")
    )
    # Two values tell all about one series that only rose. The others need every sample.
    series_of = Counter(map(_own, last))
    uneven = in_full | {_gpu_of(labels) for labels in last if resets.get(labels) or series_of[_own(labels)] > 1}
    histories: defaultdict[Labels, Samples] = defaultdict(list)
    for labels in last.keys() & least.keys():
        if _gpu_of(labels) not in uneven:
            histories[_own(labels)] = [(day.end, least[labels]), (day.end, last[labels])]
    for uuid in uneven:
        found = prometheus.samples(prometheus.selector(metric, {**only, "gpu_uuid": uuid}) + day.range, at=day.end)
        for labels, samples in sorted(found.items(), key=lambda series: series[1][0][0]):
            history = histories[_own(labels)]
            # Where two overlap, the order of their values is not certain.
            history += [sample for sample in samples if not history or sample[0] > history[-1][0] + 1]
    return {labels: samples for labels, samples in histories.items() if samples}


def _own(labels: Labels) -> Labels:
    return frozenset(pair for pair in labels if pair[0] in _OWN_LABELS)


def _gpu_of(labels: Labels) -> str:
    return dict(labels).get("gpu_uuid", "")
