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
# A restarted Prometheus, or a new agent pod, can add a scrape or two.
_SPARE_SCRAPES = 5


class Coverage:
    """Filled a day at a time."""

    def __init__(self, prometheus: Prometheus) -> None:
        self._prometheus = prometheus
        self._seen: defaultdict[str, list[Span]] = defaultdict(list)
        self.models: dict[str, str] = {}
        """By UUID."""
        self.simulated = False

    def read(self, day: Span) -> float:
        """Return the seconds that each of that day's samples stands for, or 0 if it has none."""
        if not (interval := self._scrape_seconds(day)):
            return 0
        counts: defaultdict[str, float] = defaultdict(float)
        query = f"sum by (gpu_uuid, model, simulated) (count_over_time({self._prometheus.selector(_INFO)}{day.range}))"
        for labels, count in self._prometheus.values(query, at=day.end).items():
            gpu = dict(labels)
            uuid = gpu.get("gpu_uuid", "")
            counts[uuid] += count
            self.models[uuid] = gpu.get("model") or self.models.get(uuid, "")
            self.simulated |= gpu.get("simulated") == "true"

        expected = day.seconds / interval
        whole_day = {uuid: [day] for uuid, count in counts.items() if abs(count - expected) <= 2}
        seen = whole_day | self._when_seen(sorted(counts.keys() - whole_day.keys()), day, interval)
        for uuid, spans in seen.items():
            if counts[uuid] > 1.01 * sum(span.seconds for span in spans) / interval + _SPARE_SCRAPES:
                raise UnhealthyError(
                    f"{uuid} is scraped twice, or more often than other GPUs, from {format_time(day.start)}. Its hours "
                    "would be too high. Choose one scrape job or replica, as with --label job=NAME"
                )
            self._seen[uuid] = _joined([*self._seen[uuid], *spans])
        return interval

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
        step, seen = int(max(2 * interval, 30)), {}
        # Counted back from the day's end, so that the steps cover all of it.
        start = day.end - (day.seconds - 1) // step * step
        for first in range(0, len(uuids), _GPUS_PER_QUERY):
            pattern = "|".join(map(re.escape, uuids[first : first + _GPUS_PER_QUERY]))
            series = self._prometheus.selector(_INFO, matcher=f"gpu_uuid=~{json.dumps(pattern)}")
            query = f"count by (gpu_uuid) (count_over_time({series}[{step}s]))"
            for labels, samples in self._prometheus.steps(query, start=start, end=day.end, step=step).items():
                spans = (Span(max(day.start, int(at) - step), int(at)) for at, _ in samples)
                seen[dict(labels).get("gpu_uuid", "")] = _joined(spans)
        return seen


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
