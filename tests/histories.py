"""A real Prometheus that holds what agents would have exported."""

import subprocess

import yaml
from prometheus_client import CollectorRegistry
from prometheus_client.openmetrics.exposition import generate_latest

from devtools import programs
from devtools.local.processes import free_port
from gpufence_agent.exporters.metrics import DeviceCollector, UsageCollector


def scrape(latest, meter, *, at, **target):
    registry, own = CollectorRegistry(), "".join(f'{name}="{value}",' for name, value in target.items())
    registry.register(DeviceCollector(lambda: latest))
    registry.register(UsageCollector(lambda: latest, meter))
    lines = generate_latest(registry).decode().splitlines()
    return [f"{line.replace('{', '{' + own, 1)} {at}\n" for line in lines if not line.startswith("#")]


def start_prometheus(cluster, name, *flags, history=(), targets=(), **config):
    """Returns its port. `targets` are the ports that it scrapes."""
    folder, binaries, port = cluster.folder / name, programs.install(programs.prometheus()), free_port()
    folder.mkdir()
    if history:
        (folder / "history.txt").write_text("".join(history) + "# EOF\n")
        backfill = ["tsdb", "create-blocks-from", "openmetrics", folder / "history.txt", folder / "tsdb"]
        subprocess.run([binaries / "promtool", *backfill], check=True, capture_output=True)
    addresses = [{"targets": [f"127.0.0.1:{each}" for each in targets]}]
    job = {"job_name": "live", "scrape_interval": "1s", "honor_labels": True, "static_configs": addresses}
    (folder / "prometheus.yaml").write_text(yaml.safe_dump({"scrape_configs": [job], **config}))
    own = [f"--config.file={folder}/prometheus.yaml", f"--storage.tsdb.path={folder}/tsdb"]
    server = cluster.spawn(name, [binaries / "prometheus", *own, f"--web.listen-address=127.0.0.1:{port}", *flags])
    server.wait_until(lambda: "Server is ready" in server.log.read_text())
    return port
