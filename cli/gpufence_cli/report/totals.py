"""Adding up a period, a day at a time, so that no query is larger than Prometheus allows."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, field

from gpufence_cli.report.coverage import Coverage
from gpufence_cli.report.energy import Energy
from gpufence_cli.report.periods import Span
from gpufence_cli.report.prometheus import Labels, Prometheus

_GIB = 2**30
_GAUGES = ("memory_granted_bytes", "memory_used_bytes", "share_ratio", "borrowed_share_ratio", "utilization_percent")


@dataclass
class Sums:
    """What some containers held and used. docs/report.md says what each column means."""

    gpu_hours: float = 0
    granted_gib_hours: float = 0
    used_gib_hours: float = 0
    kwh: float = 0
    whole_gpu_hours: float = 0
    borrowed_whole_gpu_hours: float = 0
    idle_whole_gpu_hours: float = 0
    unused_gib_hours: float = 0
    measured_gpu_hours: float = 0
    """Those for which the utilization is known."""
    utilization_percent_hours: float = 0
    gpu_hours_with_share: float = 0

    @property
    def utilization_percent(self) -> float | None:
        """Under MIG and MPS it may be known only while nothing runs. A mean of those moments would mislead."""
        is_known = self.measured_gpu_hours and self.measured_gpu_hours >= self.gpu_hours / 2
        return self.utilization_percent_hours / self.measured_gpu_hours if is_known else None

    @property
    def gpu_hours_without_share(self) -> float:
        return round(max(0, self.gpu_hours - self.gpu_hours_with_share), 6)


def sum_of(parts: Iterable[Sums]) -> Sums:
    return Sums(*map(sum, zip(*map(astuple, parts), strict=True)))


@dataclass
class Totals:
    """The whole report."""

    coverage: Coverage
    rows: defaultdict[tuple[str, ...], defaultdict[str, Sums]] = field(
        default_factory=lambda: defaultdict(lambda: defaultdict(Sums))
    )
    """By the values of the keys, and then by model."""
    shared_kwh: dict[str, float] = field(default_factory=dict)


def add_up(prometheus: Prometheus, period: Span, *, by: Sequence[str], only: Mapping[str, str]) -> Totals:
    totals = Totals(Coverage(prometheus))

    def sums_for(labels: Labels) -> Sums:
        known = dict(labels)
        known["model"] = totals.coverage.models.get(known.get("gpu_uuid", ""), "")
        return totals.rows[tuple(known.get(key, "") for key in by)][known["model"]]

    for span, intervals in (piece for day in period.days() for piece in totals.coverage.read(day)):
        for name, query in _queries(prometheus, span, only).items():
            for labels, value in prometheus.values(
                f"sum by (gpu_uuid, {', '.join(by)}) ({query})", at=span.end
            ).items():
                sums, interval = sums_for(labels), intervals.get(dict(labels).get("gpu_uuid", ""), 0)
                setattr(sums, name, getattr(sums, name) + value * interval / 3600)

    energy = Energy(prometheus, period)
    for labels, kwh in energy.of_containers(only):
        sums_for(labels).kwh += kwh
    totals.shared_kwh = {} if only else energy.of_nobody()
    return totals


def _queries(prometheus: Prometheus, span: Span, only: Mapping[str, str]) -> dict[str, str]:
    """For each of the sums: its amount for each container, added over the span's samples."""
    granted, used, share, borrowed, busy = (
        prometheus.selector(f"gpufence_container_gpu_{name}", only) + span.range for name in _GAUGES
    )
    return {
        "gpu_hours": f"count_over_time({granted}) and max_over_time({granted}) > 0",
        "granted_gib_hours": f"sum_over_time({granted}) / {_GIB}",
        "used_gib_hours": f"sum_over_time({used}) / {_GIB}",
        "whole_gpu_hours": f"sum_over_time({share})",
        "borrowed_whole_gpu_hours": f"sum_over_time({borrowed})",
        "idle_whole_gpu_hours": (
            f"clamp_min(avg_over_time({share}) - avg_over_time({busy}) / 100, 0) * count_over_time({busy})"
        ),
        "unused_gib_hours": (
            f"clamp_min(avg_over_time({granted}) - avg_over_time({used}), 0) * count_over_time({used}) / {_GIB}"
        ),
        "measured_gpu_hours": f"count_over_time({busy})",
        "utilization_percent_hours": f"sum_over_time({busy})",
        "gpu_hours_with_share": f"count_over_time({share}) and max_over_time({granted}) > 0",
    }
