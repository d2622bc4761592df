"""Creating pods through gpufence in bursts, beside the baseline."""

import json
import random
import time
import timeit
from collections.abc import Iterator
from statistics import median
from typing import cast

from devtools.bench.native import clear, side_by_side
from devtools.bench.rig import Row, cpu_seconds, create_all, gpu_pod, gpu_project
from devtools.local.control_plane import ControlPlane
from devtools.local.installation import Installation
from devtools.local.rest import path_of
from devtools.waiting import wait_for
from gpufence.admission.decision import Context, decide
from gpufence.admission.patch import build_patch
from gpufence.kube.objects import Json, Pod
from gpufence.quota.policy import Project, policy_for
from gpufence.settings import Settings

ROUNDS = 7
BURST = 400


def measure() -> Iterator[Row]:
    yield _in_process()
    with side_by_side() as installation:
        cluster = installation.cluster
        yield from _burst(installation, "Burst rate, 32 clients, one project, 1 replica", "≥ 0.55x")
        yield _cpu_pod_calls(installation)
        yield _release(cluster)
        _add_replica(installation)
        yield from _burst(installation, "The same, 2 replicas", "≥ 0.45x")


def _in_process() -> Row:
    pod = cast(Pod, gpu_pod("fenced"))
    pod["spec"]["containers"][0]["env"] = [{"name": f"SETTING_{n}", "value": "x" * 56} for n in range(42)]
    assert 4000 < len(json.dumps(pod)) < 4500
    context = Context(
        "fenced", policy_for(Project.from_object(gpu_project("fenced", ["fenced"])), None), Settings(), user="alice"
    )
    runs = timeit.repeat(lambda: build_patch(pod, decide(pod, context).grant, context), number=2000)
    return Row("Decision and patch for a 4 KB pod, in process", f"{median(runs) / 2000 * 1e6:.0f} µs", "≤ 150 µs")


def _burst(installation: Installation, title: str, target: str) -> Iterator[Row]:
    cluster, replicas = installation.cluster, len(installation.webhooks)
    watched = {
        "API server": [cluster.processes["kube-apiserver"]],
        "webhook": [w.process for w in installation.webhooks],
    }
    rates: dict[str, list[float]] = {"native": [], "fenced": []}
    costs: dict[tuple[str, str], list[float]] = {(side, name): [] for side in rates for name in watched}

    def spent() -> dict[str, float]:
        return {name: sum(cpu_seconds(each.pid) for each in processes) for name, processes in watched.items()}

    for seed in range(ROUNDS):
        for side in random.Random(seed).sample(list(rates), 2):
            pods = [gpu_pod(side, labels={"replica": str(number % replicas)}) for number in range(BURST)]
            before, busy = spent(), sum(create_all(cluster, pods))
            # Each of the 32 clients is busy throughout, so this leaves out the time to connect them.
            rates[side].append(BURST / (busy / 32))
            for name, seconds in spent().items():
                costs[side, name].append((seconds - before[name]) / BURST * 1000)
            clear(cluster)
    ratio = median(ours / theirs for ours, theirs in zip(rates["fenced"], rates["native"], strict=True))
    yield Row(
        title,
        f"{ratio:.2f}x native ({median(rates['fenced']):.0f} against {median(rates['native']):.0f} pods/s)",
        target,
    )
    ours = ", ".join(f"{name} {median(costs['fenced', name]):.1f} ms" for name in watched)
    yield Row("… CPU per pod", f"{ours}; native API server {median(costs['native', 'API server']):.1f} ms")


def _add_replica(installation: Installation) -> None:
    """Pods are split by a label, since a proxy in between would take its own share of the cores."""
    installation.webhooks.append(installation.start_server("webhook", 1))
    installation.webhooks[1].wait_until_ready()
    each: list[list[Json]] = [installation.webhook_configurations(webhook.port) for webhook in installation.webhooks]
    for configurations in zip(*each, strict=True):
        webhooks = [
            hook | {"name": f"r{n}.gpufence.dev", "objectSelector": {"matchLabels": {"replica": str(n)}}}
            for n, body in enumerate(configurations)
            for hook in body["webhooks"]
            if hook["name"] == "pods.gpufence.dev"
        ]
        installation.cluster.rest.apply(configurations[0] | {"webhooks": webhooks}).checked()
    probe, calls = gpu_pod("fenced", labels={"replica": "1"}), "gpufence_admission_duration_seconds_count"
    wait_for(
        lambda: installation.cluster.rest.create(probe) and installation.webhooks[1].metric(calls, phase="validate")
    )


def _cpu_pod_calls(installation: Installation) -> Row:
    calls = "gpufence_admission_duration_seconds_count"
    before = installation.webhooks[0].metric(calls)
    create_all(installation.cluster, [gpu_pod("fenced", gpus=0)] * 100)
    clear(installation.cluster)
    return Row("Webhook calls for 100 CPU pods", f"{installation.webhooks[0].metric(calls) - before:.0f}", "0")


def _release(cluster: ControlPlane) -> Row:
    """From the answer to a delete until a pod that needs its quota has been created."""
    cluster.create_namespace("full")
    cluster.rest.create(gpu_project("full", ["full"], gpus=1)).checked()
    held, waits = cluster.rest.create(gpu_pod("full")).checked(), []
    for _ in range(50):
        cluster.rest.delete(path_of(held)).checked()
        began = time.perf_counter()
        held = cluster.rest.create(gpu_pod("full")).checked()
        waits.append((time.perf_counter() - began) * 1000)
    cluster.rest.delete(path_of(held)).checked()
    return Row("Freed quota usable again", f"{median(waits):.0f} ms, at worst {max(waits):.0f} ms", "≤ 250 ms")
