"""The webhook's Prometheus metrics."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from gpufence.kube.informer import Informer
from gpufence.quota.dimensions import DIMENSIONS, RESOURCES, Dimension
from gpufence.quota.usage import NOTHING, total
from gpufence_webhook.cache.policies import StoredProject

_LATENCY_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
_WAIT_BUCKETS = (1, 10, 60, 300, 1800, 3600, 4 * 3600, 12 * 3600, 48 * 3600)


class Metrics:
    """Those that are counted as things happen."""

    def __init__(self) -> None:
        registry = self.registry = CollectorRegistry()
        self.decisions = Counter(
            "gpufence_admission_decisions_total",
            "Final verdicts, dry runs left out. result is admitted, refused, would_refuse (Audit), unavailable, error "
            "(a bug), or unchecked (admitted after either of the last two, in Audit or where a check fails open).",
            ["project", "kind", "result", "reason"],
            registry=registry,
        )
        self.unproven = Counter(
            "gpufence_admission_unproven_total",
            "Reviews by an exposed path that were turned away without a ticket or voucher. Either an earlier call of "
            "the API server's has failed, or the caller is someone else.",
            registry=registry,
        )
        self.latency = Histogram(
            "gpufence_admission_duration_seconds",
            "Time to answer one review. A quota refusal includes its wait for a release.",
            ["phase", "kind"],
            buckets=_LATENCY_BUCKETS,
            registry=registry,
        )
        self.ledger_conflicts = Counter(
            "gpufence_ledger_conflicts_total", "Ledger writes that lost a race and were retried.", registry=registry
        )
        self.wait_seconds = Histogram(
            "gpufence_wait_duration_seconds",
            "Time from a gated pod's creation to its release.",
            ["project"],
            buckets=_WAIT_BUCKETS,
            registry=registry,
        )
        self._findings_by_source: dict[str, set[tuple[str, ...]]] = {}
        self._findings = Gauge(
            "gpufence_findings",
            "1 for each standing finding: Overuse, UngrantedUse, NotEnforced, Idle, GpuGone, GangNotStarted or "
            "PreemptionBlocked.",
            ["project", "namespace", "pod", "container", "finding"],
            registry=registry,
        )
        self.evictions = Counter(
            "gpufence_evictions_total",
            "Pods that were evicted for a finding.",
            ["project", "finding"],
            registry=registry,
        )
        self.loans = Counter(
            "gpufence_loans_total",
            "Pods that were released on a lender's quota.",
            ["project", "lender"],
            registry=registry,
        )
        self.preemptions = Counter(
            "gpufence_preemptions_total",
            "Pods that were evicted from a project's quota. reason is Reclaimed or Recalled for a loan, or Priority.",
            ["project", "reason"],
            registry=registry,
        )
        self.accountant = Gauge("gpufence_accountant", "1 on the replica that holds the Lease.", registry=registry)
        self.certificate_expiry = Gauge(
            "gpufence_certificate_expiry_timestamp_seconds", "When the serving certificate expires.", registry=registry
        )

    def set_findings(self, source: str, findings: Iterable[tuple[str, ...]]) -> None:
        """Replace all of one controller's findings, each given as its label values."""
        before, after = self._findings_by_source.get(source, set()), set(findings)
        self._findings_by_source[source] = after
        for labels in before - after:
            self._findings.remove(*labels)
        for labels in after - before:
            self._findings.labels(*labels).set(1)


class CacheCollector(Collector):
    """Read from the caches when scraped, so that a deleted project leaves no series behind."""

    def __init__(
        self, *, projects: Mapping[str, StoredProject], informers: Callable[[], Mapping[str, Informer[Any]]]
    ) -> None:
        self._projects = projects
        self._informers = informers

    def collect(self) -> Iterator[GaugeMetricFamily]:
        by_resource, by_project = ["project", "resource"], ["project"]
        quota = GaugeMetricFamily(
            "gpufence_project_quota", "Each limit that a project has, with its extra quota.", labels=by_resource
        )
        used = GaugeMetricFamily("gpufence_project_used", "The sums over a project's live pods.", labels=by_resource)
        reservations = GaugeMetricFamily(
            "gpufence_project_reservations", "Admitted pods that the accountant has not seen yet.", labels=by_project
        )
        uncapped = GaugeMetricFamily(
            "gpufence_project_uncapped_pods",
            "Live GPU pods that lack a limit which a new pod would get.",
            labels=by_project,
        )
        lent = GaugeMetricFamily(
            "gpufence_project_lent", "What other projects' pods hold of a project's quota.", labels=by_resource
        )
        borrowed = GaugeMetricFamily(
            "gpufence_project_borrowed", "What a project's pods hold of others' quotas.", labels=by_resource
        )
        by_model = ["project", "model", "resource"]
        model_quota = GaugeMetricFamily("gpufence_project_model_quota", "Each limit on a model.", labels=by_model)
        model_used = GaugeMetricFamily(
            "gpufence_project_model_used", "The sums over a project's live pods on each of its models.", labels=by_model
        )
        waiting = GaugeMetricFamily("gpufence_project_waiting_pods", "Pods that wait for quota.", labels=by_project)
        since = GaugeMetricFamily(
            "gpufence_project_oldest_waiting_timestamp_seconds",
            "When the pod that has waited longest was created. Absent while none waits.",
            labels=by_project,
        )
        for name, stored in self._projects.items():
            _add_amounts(quota, name, {each: limit for each, limit in stored.project.quota.items() if not each.model})
            _add_amounts(model_quota, name, {each: limit for each, limit in stored.project.quota.items() if each.model})
            if stored.ledger is not None:
                on_models = (Dimension(each, model.name) for model in stored.project.models for each in RESOURCES)
                _add_amounts(model_used, name, {each: stored.ledger.used[each] for each in on_models})
                _add_amounts(used, name, {each: stored.ledger.used[each] for each in DIMENSIONS})
                for family, usage in ((lent, stored.ledger.lent), (borrowed, total(stored.ledger.borrowed.values()))):
                    if stored.project.pool or usage != NOTHING:
                        _add_amounts(family, name, {each: usage[each] for each in DIMENSIONS})
                reservations.add_metric([name], len(stored.ledger.reservations))
                uncapped.add_metric([name], stored.ledger.uncapped_pods)
                waiting.add_metric([name], stored.ledger.line.pods)
                if stored.ledger.line.pods:
                    since.add_metric([name], stored.ledger.line.oldest)
        age = GaugeMetricFamily(
            "gpufence_cache_age_seconds",
            "Time since a cache last heard from the API server. Up to about 60 is normal.",
            labels=["resource"],
        )
        for resource, informer in self._informers().items():
            age.add_metric([resource], informer.age_seconds)
        yield from (quota, used, model_quota, model_used, lent, borrowed, reservations, uncapped, waiting, since, age)


def _add_amounts(family: GaugeMetricFamily, project: str, amounts: Mapping[Dimension, int]) -> None:
    for dimension, amount in amounts.items():
        resource = RESOURCES[dimension.resource]
        labels = [project, dimension.model] if dimension.model else [project]
        family.add_metric([*labels, resource.metric_label], amount * resource.metric_scale)
