"""docs/metrics.md, from the collectors themselves."""

from collections.abc import Iterable, Iterator
from typing import Any

from gpufence.bugs import INTERNAL_ERRORS
from gpufence.kube.controller import RETRIES
from gpufence_agent.exporters.metrics import DeviceCollector, UsageCollector
from gpufence_agent.monitor.energy.meter import Meter
from gpufence_webhook.metrics import CacheCollector, Metrics

_INTRODUCTION = """\
<!-- Written by `make generate` from the collectors. -->
# Metrics

Each process serves `/metrics` on its metrics port. Scrape the agents with `honor_labels: true`, as the chart's
PodMonitor does: `namespace`, `pod` and `container` name the user of a GPU, not the agent. A NetworkPolicy keeps these
ports to the namespaces in the chart's `monitoring.networkPolicy`.

A reading that a device cannot give has no series. An ended container's gauges go at once, and its counters after
five minutes. A container on a MIG device has the UUID of the parent GPU.
"""


def _table(metrics: Iterable[Any]) -> Iterator[str]:
    yield "| Metric | Type | Labels | Meaning |\n| --- | --- | --- | --- |"
    for metric in metrics:
        (family,) = metric.describe() if hasattr(metric, "describe") else (metric,)
        name = f"{family.name}_total" if family.type == "counter" else family.name
        yield f"| `{name}` | {family.type} | {', '.join(metric._labelnames)} | {family.documentation} |"


def page() -> str:
    own = [metric for metric in vars(Metrics()).values() if hasattr(metric, "describe")]
    webhook = _table([*own, *CacheCollector(projects={}, informers=dict).collect()])
    agent = _table([*DeviceCollector(lambda: None).collect(), *UsageCollector(lambda: None, Meter()).collect()])
    return "\n".join(
        [
            _INTRODUCTION,
            "## Every process\n",
            *_table([INTERNAL_ERRORS, RETRIES]),
            "\n## Webhook\n",
            *webhook,
            "\n## Agent\n",
            *agent,
            "",
        ]
    )
