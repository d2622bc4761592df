"""The agent's cost on a full node, through the real pynvml and a stand-in library."""

import random
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from devtools.bench.rig import Row, cpu_seconds, create_all, fresh_installation, gpu_pod, resident_mib
from devtools.fake_nvml import GIB, FakeNvml, h100
from devtools.local.nodes import SimulatedNode, gpu
from devtools.local.processes import fetch
from devtools.waiting import wait_for
from gpufence.api import names
from gpufence.kube.objects import annotations_of, labels_of

GPUS, PER_GPU, SECONDS, SCRAPE_SECONDS = 8, 48, 150, 30


def measure() -> Iterator[Row]:
    with fresh_installation() as installation, ExitStack() as sleepers:
        cluster, noise = installation.cluster, random.Random(0)
        devices = [gpu(uuid=h100(index)["uuid"]) for index in range(GPUS)]
        node = SimulatedNode(installation=installation, name="full", gpus=devices, sharing="mps", replicas=PER_GPU)
        node.register()
        create_all(cluster, [gpu_pod("default", nodeName=node.name)] * (GPUS * PER_GPU))
        wait_for(lambda: not cluster.rest.items("/api/v1/pods?fieldSelector=status.phase=Pending"), pause=1)
        pids = [_sleeper(sleepers) for _ in range(GPUS * PER_GPU)]
        nvml = FakeNvml(cluster.folder)

        def show(temperature: int = 0) -> None:
            readings = (
                h100(
                    index,
                    memory=f"{80 * GIB} 0 {noise.randint(40 * GIB, 48 * GIB)}",
                    temperature=temperature or noise.randint(60, 80),
                    millijoules=int(time.monotonic() * 400_000),
                    mps=" ".join(f"{pid}:{noise.randint(GIB // 2, GIB)}" for pid in pids[index::GPUS]),
                    activity=" ".join(f"{pid}:{noise.randint(0, 3)}" for pid in pids[index::GPUS]),
                )
                for index in range(GPUS)
            )
            nvml.show(*readings)

        show()
        agent = installation.start_agent(node.name, env=nvml.env)
        agent.wait_until_ready()
        children = Path(f"/proc/{agent.process.pid}/task/{agent.process.pid}/children").read_text().split()
        family = [agent.process.pid, *map(int, children)]
        published, spent, began = set(), sum(map(cpu_seconds, family)), time.monotonic()
        for second in range(SECONDS):
            show()
            published.add(annotations_of(cluster.rest.get(node.path))[names.INVENTORY_ANNOTATION])
            if second % SCRAPE_SECONDS == 0:
                fetch(f"http://127.0.0.1:{agent.metrics_port}/metrics")
            time.sleep(max(0, began + second + 1 - time.monotonic()))
        share = (sum(map(cpu_seconds, family)) - spent) / SECONDS

        title = f"Agent and child, {GPUS} GPUs and {GPUS * PER_GPU} containers, every 10 s"
        yield Row(title, f"{sum(map(resident_mib, family)):.0f} MiB at peak, {share:.1%} of a core", "≤ 120 MiB, ≤ 2%")
        yield Row("… Node writes under noisy readings", f"{len(published) - 1} in {SECONDS} s", "≤ 1 a minute")
        yield Row("… size of the annotation", f"{max(map(len, published)) / 1024:.0f} KiB", "< 64 KiB")
        show(temperature=99)
        began = time.monotonic()
        wait_for(lambda: labels_of(cluster.rest.get(node.path))[names.HEALTH_LABEL] == "critical")
        yield Row("… a change of health is published after", f"{time.monotonic() - began:.1f} s", "one interval")


def _sleeper(stack: ExitStack) -> int:
    """A real process, whose cgroup the agent has to read."""
    process = stack.enter_context(subprocess.Popen(["sleep", "3600"]))
    stack.callback(process.kill)
    return process.pid
