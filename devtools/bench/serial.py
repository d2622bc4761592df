"""One create at a time, beside the baseline, with the API server's own account of where the time goes."""

import itertools
import random
from collections import Counter
from collections.abc import Callable, Iterator
from statistics import median

from devtools.bench.native import clear, side_by_side
from devtools.bench.rig import Row, create_all, gpu_pod, minimal_pod
from devtools.local.control_plane import ControlPlane
from gpufence.kube.objects import Json

ROUNDS = 7
SERIAL = 100
_STEPS = {
    "mutation": ("apiserver_admission_webhook_admission_duration_seconds", "pods.gpufence", 'type="admit"'),
    "validation": ("apiserver_admission_webhook_admission_duration_seconds", "pods.gpufence", 'type="validating"'),
    "a ledger write": ("apiserver_request_duration_seconds", "gpuprojects", "PUT"),
    "the native quota's write": ("apiserver_request_duration_seconds", "resourcequotas", "PUT"),
}


def measure() -> Iterator[Row]:
    with side_by_side() as installation:
        for namespace, mode, target in (("fenced", "Refuse", "≤ 1.4x"), ("waiting", "Wait", "≤ 1.3x")):
            result, means = _serial(installation.cluster, namespace, gpu_pod)
            yield Row(f"Serial create under `{mode}`, p50", result, target)
            yield Row("… means, as the API server timed them", means)
            yield Row("… with a minimal pod", _serial(installation.cluster, namespace, minimal_pod)[0], target)


def _timings(cluster: ControlPlane) -> Counter[tuple[str, str]]:
    """The API server's own sums and counts."""
    lines = cluster.rest.request("GET", "/metrics").body.splitlines()
    totals: Counter[tuple[str, str]] = Counter()
    for (step, (metric, *words)), part in itertools.product(_STEPS.items(), ("sum", "count")):
        found = (line for line in lines if line.startswith(f"{metric}_{part}") and all(word in line for word in words))
        totals[step, part] = round(sum(float(line.split()[-1]) for line in found) * 1e6)
    return totals


def _serial(cluster: ControlPlane, namespace: str, make_pod: Callable[[str], Json]) -> tuple[str, str]:
    rounds, spent, sides = [], Counter[tuple[str, str]](), (namespace, "native")
    for seed in range(ROUNDS):
        order = list(sides) * SERIAL
        random.Random(seed).shuffle(order)
        before = _timings(cluster)
        timed = list(zip(order, create_all(cluster, map(make_pod, order), clients=1), strict=True))
        spent += _timings(cluster) - before
        rounds.append([median(seconds for side, seconds in timed if side == name) for name in sides])
        clear(cluster)
    ours, theirs = (median(each) * 1000 for each in zip(*rounds, strict=True))
    means = (f"{step} {spent[step, 'sum'] / spent[step, 'count'] * 1000:.1f} ms" for step in _STEPS)
    return f"{median(a / b for a, b in rounds):.2f}x native ({ours:.1f} against {theirs:.1f} ms)", "; ".join(means)
