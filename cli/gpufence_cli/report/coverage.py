"""Which GPUs Prometheus has seen, when, and how often."""

import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from statistics import median

from gpufence.errors import UnhealthyError
from gpufence_cli.report.periods import Span, format_time
from gpufence_cli.report.prometheus import Prometheus

_INFO = "gpufence_gpu_info"
_GPUS_PER_QUERY = 100
# When an agent's pod is replaced, both may be seen within one step.
_HANDOVERS = 5
_HOUR = 3600


class Coverage:
    """Filled a day at a time."""

    def __init__(self, prometheus: Prometheus) -> None:
        self._prometheus = prometheus
        self._seen: defaultdict[str, list[Span]] = defaultdict(list)
        self.models: dict[str, str] = {}
        """By UUID."""
        self.simulated = False

    def read(self, span: Span) -> Iterator[tuple[Span, dict[str, float]]]:
        """Yield its pieces that have data, each with the seconds that one sample stands for on each GPU."""
        if not (usual := self._scrape_seconds(span)):
            return
        counts = self._count_samples(span)
        throughout = {uuid: [span] for uuid, count in counts.items() if abs(count - span.seconds / usual) <= 2}
        seen = throughout | self._when_seen(sorted(counts.keys() - throughout.keys()), span, usual)
        intervals = {uuid: _seconds_per_sample(counts[uuid], spans, usual) for uuid, spans in seen.items()}
        # The scrape interval itself has changed, and one mean would favour the pods from before or after that.
        if span.seconds > _HOUR and sum(each != usual for each in intervals.values()) > len(intervals) / 2:
            for hour in span.pieces(_HOUR):
                yield from self.read(hour)
            return
        for uuid, spans in seen.items():
            self._seen[uuid] = _joined([*self._seen[uuid], *spans])
        yield span, intervals

    def _count_samples(self, span: Span) -> dict[str, float]:
        counts: defaultdict[str, float] = defaultdict(float)
        query = f"sum by (gpu_uuid, model, simulated) (count_over_time({self._prometheus.selector(_INFO)}{span.range}))"
        for labels, count in self._prometheus.values(query, at=span.end).items():
            gpu = dict(labels)
            uuid = gpu.get("gpu_uuid", "")
            counts[uuid] += count
            self.models[uuid] = gpu.get("model") or self.models.get(uuid, "")
            self.simulated |= gpu.get("simulated") == "true"
        return counts

    @property
    def is_empty(self) -> bool:
        return not self.models

    def gaps(self, period: Span) -> dict[Span, list[str]]:
        """When which GPUs had no data. An empty list means all. A GPU is expected between its first and last data."""
        everywhere = list(_uncovered(period, itertools.chain(*self._seen.values())))
        gaps: dict[Span, list[str]] = {span: [] for span in everywhere}
        for uuid, spans in sorted(self._seen.items()):
            for span in _uncovered(Span(spans[0].start, spans[-1].end), [*spans, *everywhere]):
                gaps.setdefault(span, []).append(uuid)
        return dict(sorted(gaps.items()))

    def _scrape_seconds(self, day: Span) -> float:
        prometheus, wider = self._prometheus, Span(min(day.start, day.end - 900), day.end)
        busiest = f"topk(1, count_over_time({prometheus.selector(_INFO)}{wider.range}) > 1)"
        for labels in prometheus.values(busiest, at=day.end):
            for samples in prometheus.samples(
                prometheus.selector(_INFO, dict(labels)) + wider.range, at=day.end
            ).values():
                return float(median(after[0] - before[0] for before, after in itertools.pairwise(samples)))
        return 0

    def _when_seen(self, uuids: list[str], day: Span, interval: float) -> dict[str, list[Span]]:
        step, seen = _step_for(interval), {}
        # Counted back from the day's end, so that the steps cover all of it.
        start = day.end - (day.seconds - 1) // step * step
        for first in range(0, len(uuids), _GPUS_PER_QUERY):
            pattern = "|".join(map(re.escape, uuids[first : first + _GPUS_PER_QUERY]))
            series = self._prometheus.selector(_INFO, matcher=f"gpu_uuid=~{json.dumps(pattern)}")
            query = f"count by (gpu_uuid) (count_over_time({series}[{step}s]))"
            for labels, samples in self._prometheus.steps(query, start=start, end=day.end, step=step).items():
                uuid = dict(labels).get("gpu_uuid", "")
                if sum(series > 1 for _, series in samples) > max(_HANDOVERS, len(samples) / 100):
                    raise UnhealthyError(
                        f"{uuid} is scraped twice, from {format_time(day.start)}, and would be counted twice. "
                        "Choose one scrape job or replica, as with --label job=NAME"
                    )
                spans = (Span(max(day.start, int(at) - step), int(at)) for at, _ in samples)
                seen[uuid] = _joined(spans)
        return seen


def _seconds_per_sample(count: float, seen: list[Span], usual: float) -> float:
    """More than usual for a GPU whose agent is scraped less often, or misses scrapes."""
    seconds = sum(span.seconds for span in seen)
    # Each edge of a span is known only to a step.
    slack = 2 * len(seen) * _step_for(usual)
    return usual if abs(count * usual - seconds) <= slack else seconds / count


def _step_for(interval: float) -> int:
    return int(max(2 * interval, 30))


def _joined(spans: Iterable[Span]) -> list[Span]:
    joined: list[Span] = []
    for span in sorted(spans):
        if joined and span.start <= joined[-1].end:
            joined[-1] = Span(joined[-1].start, max(span.end, joined[-1].end))
        else:
            joined.append(span)
    return joined


def _uncovered(whole: Span, spans: Iterable[Span]) -> Iterator[Span]:
    edges = _joined([Span(whole.start, whole.start), *spans, Span(whole.end, whole.end)])
    for before, after in itertools.pairwise(edges):
        if whole.start <= before.end and after.start <= whole.end:
            yield Span(before.end, after.start)
