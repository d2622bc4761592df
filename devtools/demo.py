"""`make demo`: gpufence on a real local control plane, through real kubectl. The GPUs are simulated."""

import json
import os
import shlex
import shutil
import signal
import sys
import tempfile
import textwrap
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import typer
import yaml

from devtools import programs
from devtools.local.control_plane import ControlPlane
from devtools.local.installation import Installation
from devtools.local.kubeconfig import output_of
from devtools.local.nodes import SimulatedNode, gpu
from devtools.paths import CACHE, EXAMPLES, GPUFENCE, ROOT
from devtools.waiting import wait_for
from gpufence.api import names
from gpufence.kube.objects import Json

_KEPT = Path(os.environ.get("DEMO_RECORD") or CACHE / "demo.json")
_VARIABLES = 'jsonpath={range .spec.containers[0].env[*]}{.name}={.value}{"\\n"}{end}'
app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


def _pod(name: str, namespace: str = "vision-dev", *, gpus: int = 1, memory: str | None = None) -> Json:
    metadata: Json = {"name": name, "namespace": namespace}
    if memory:
        metadata["annotations"] = {names.MEMORY_ANNOTATION: memory, names.THREADS_ANNOTATION: "25"}
    container: Json = {"name": "main", "image": "cuda-app"}
    if gpus:
        container["resources"] = {"limits": {"nvidia.com/gpu": gpus}}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"containers": [container]}}


def _job(name: str, pods: int, annotations: dict[str, str]) -> Json:
    template = {"metadata": {"annotations": annotations}, "spec": _pod(name)["spec"] | {"restartPolicy": "Never"}}
    spec = {"parallelism": pods, "completions": pods, "template": template}
    return _pod(name) | {"apiVersion": "batch/v1", "kind": "Job", "spec": spec}


class _Tour:
    """Each step checks its own outcome, so a demo that ends has shown what it says."""

    def __init__(self, cluster: ControlPlane) -> None:
        self._cluster = cluster

    def run(self) -> None:
        self._heading("A platform admin creates a project, and a project admin sets its defaults")
        self._kubectl("apply", "-f", EXAMPLES / "project.yaml", "-f", EXAMPLES / "config.yaml")
        wait_for(lambda: all(map(self._cluster.has_service_account, ("vision-dev", "vision-prod"))))
        self._kubectl("-n", "vision-dev", "create", "rolebinding", "alice", "--clusterrole=admin", "--user=alice")

        self._heading("A GPU pod gets its limits")
        self._kubectl("apply", "-f", EXAMPLES / "pod.yaml")
        self._kubectl("-n", "vision-dev", "get", "pod", "train", "-o", _VARIABLES, expect="=0=4096M")

        self._heading("A CPU pod is untouched")
        self._apply("a pod with no GPU", _pod("web", gpus=0))
        fields = "custom-columns=NAME:.metadata.name,ENV:.spec.containers[0].env,LABELS:.metadata.labels"
        self._kubectl("-n", "vision-dev", "get", "pod", "web", "-o", fields, expect="<none>   <none>")

        self._heading("A pod over its ceiling is refused")
        self._apply("a pod that asks for 12Gi", _pod("greedy", memory="12Gi"), expect="over the ceiling")

        self._heading("One quota spans both namespaces: it fills, a pod waits, and it starts when there is room")
        self._apply("3 pods of 16Gi", *(_pod(f"serve-{n}", "vision-prod", memory="16Gi") for n in (1, 2, 3)))
        self._apply("a pod of 8Gi", _pod("tune", memory="8Gi"))
        self._show_use("60Gi")
        self._apply("another pod of 8Gi", _pod("one-more", memory="8Gi"))
        self._gpufence("queue", "-n", "vision-dev", expect="in use 60Gi of 64Gi")
        self._kubectl("-n", "vision-prod", "delete", "pod", "serve-3")
        self._show_use("52Gi")

        self._heading("A sweep of 5 has room for 2 at a time, and drains (the demo plays its containers' ends)")
        self._sweep()

        self._heading("A gang of 3 has room for 2, so none starts. Then all do")
        self._gang()

        self._heading("Alice, a project admin, changes the default. A Deployment's pods get the new one")
        patch = '{"spec":{"defaults":{"memory":"3Gi"}}}'
        self._kubectl("--as=alice", "-n", "vision-dev", "patch", "mpsconfig", "default", "--type=merge", "-p", patch)
        self._deployment()

        self._heading("Another project has allocation: DRA. The same manifests get slices of any size, on one GPU")
        self._slices()

        self._heading("Each node's VRAM and health (simulated GPUs)")
        self._nodes()

    def _sweep(self) -> None:
        self._apply("a Job of 5 pods of 6Gi", _job("sweep", 5, {names.MEMORY_ANNOTATION: "6Gi"}))
        for running, waiting in ((2, 3), (2, 1), (1, 0)):
            pods = self._wait_for_job("sweep", running=running, waiting=waiting)
            self._kubectl("-n", "vision-dev", "get", "pods", "-l", "job-name=sweep", expect="Running")
            self._finish(pods)

    def _gang(self) -> None:
        annotations = {names.MEMORY_ANNOTATION: "6Gi", names.GANG_SIZE_ANNOTATION: "3"}
        self._show_use("52Gi")
        self._apply("a Job of 3 pods of 6Gi, with gang-size 3", _job("ddp", 3, annotations))
        self._wait_for_job("ddp", running=0, waiting=3)
        self._gpufence("queue", "-n", "vision-dev", expect="for its gang of 3")
        self._kubectl("-n", "vision-dev", "delete", "pod", "tune")
        pods = self._wait_for_job("ddp", running=3, waiting=0)
        self._kubectl("-n", "vision-dev", "get", "pods", "-l", "job-name=ddp", expect="Running")
        self._finish(pods)

    def _wait_for_job(self, job: str, *, running: int, waiting: int) -> list[Json]:
        def reached() -> bool:
            pods[:] = self._cluster.rest.items(f"/api/v1/namespaces/vision-dev/pods?labelSelector=job-name={job}")
            gated = [pod for pod in pods if pod["spec"].get("schedulingGates")]
            pods[:] = (pod for pod in pods if pod["status"]["phase"] == "Running")
            return (len(pods), len(gated)) == (running, waiting)

        pods: list[Json] = []
        wait_for(reached, f"{running} pods to run and {waiting} to wait")
        return pods

    def _finish(self, pods: list[Json]) -> None:
        for pod in pods:
            path = f"/api/v1/namespaces/vision-dev/pods/{pod['metadata']['name']}/status"
            self._cluster.rest.patch(path, {"status": {"phase": "Succeeded"}}).checked()

    def _deployment(self) -> None:
        rest, labels = self._cluster.rest, {"app": "infer"}
        wait_for(lambda: rest.get(names.config_path("vision-dev")).get("status", {}).get("observedGeneration") == 2)
        template = {"metadata": {"labels": labels}, "spec": _pod("infer")["spec"]}
        spec = {"replicas": 2, "selector": {"matchLabels": labels}, "template": template}
        deployment = _pod("infer") | {"apiVersion": "apps/v1", "kind": "Deployment", "spec": spec}
        self._apply("a Deployment of 2 GPU pods that state no amounts", deployment)
        output_of(self._cluster.admin.kubectl("-n", "vision-dev", "rollout", "status", "deployment/infer"))
        fields = "custom-columns=NAME:.metadata.name,NODE:.spec.nodeName,VALUES:.spec.containers[0].env[*].value"
        self._kubectl("-n", "vision-dev", "get", "pods", "-l", "app=infer", "-o", fields, expect="0=3072M")
        self._show_use("50Gi")

    def _slices(self) -> None:
        namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "speech"}}
        spec = {"namespaces": ["speech"], "quota": {"gpus": 8, "memory": "80Gi"}, "allocation": "DRA"}
        project = namespace | {"apiVersion": names.API_VERSION, "kind": "GPUProject", "spec": spec}
        self._kubectl("apply", "-f", "-", stdin=yaml.safe_dump_all([namespace, project]), remark="project speech")
        wait_for(lambda: self._cluster.has_service_account("speech"))
        pods = [_pod(name, "speech") for name in ("notebook", "finetune", "serve")]
        for pod, memory in zip(pods, ("2Gi", "16Gi", "60Gi"), strict=True):
            pod["metadata"]["annotations"] = {names.MEMORY_ANNOTATION: memory}
        self._apply("pods of 2Gi, 16Gi and 60Gi", *pods)
        output_of(self._cluster.admin.kubectl("-n", "speech", "wait", "--for=condition=Ready", "pods", "--all"))
        result = ".status.allocation.devices.results[0]"
        fields = f"custom-columns=NAME:.metadata.name,NODE:{result}.pool,GPU:{result}.device"
        fields += f",MEMORY:{result}.consumedCapacity.memory"
        self._kubectl("-n", "speech", "get", "resourceclaims", "-o", fields, expect="60Gi")

    def _nodes(self) -> None:
        def listed() -> int:
            nodes = self._cluster.rest.items("/api/v1/nodes")
            return sum(node["metadata"]["annotations"][names.INVENTORY_ANNOTATION].count("podUid") for node in nodes)

        wait_for(lambda: listed() == 9, "the agents to list every container")
        self._kubectl("get", "nodes", "-L", f"{names.HEALTH_LABEL},{names.SHARING_LABEL}", expect="warning")
        self._gpufence("gpus", expect="simulated")

    def _gpufence(self, *arguments: str, expect: str) -> None:
        typer.secho(f"$ gpufence {shlex.join(arguments)}", fg="cyan")
        printed = output_of(self._cluster.admin.gpufence(*arguments))
        typer.echo(textwrap.indent(printed.rstrip(), "  "))
        if expect not in printed:
            raise RuntimeError(f"the demo expected {expect}")

    def _show_use(self, memory: str) -> None:
        wait_for(lambda: self._cluster.rest.get(f"{names.PROJECTS_PATH}/vision")["status"]["used"]["memory"] == memory)
        self._kubectl("get", "gpuprojects")

    def _heading(self, text: str) -> None:
        typer.secho(f"\n== {text}", bold=True)

    def _apply(self, what: str, *objects: Json, expect: str | None = None) -> None:
        where = objects[0]["metadata"]["namespace"]
        self._kubectl(
            "apply", "-f", "-", stdin=yaml.safe_dump_all(objects), remark=f"{what}, in {where}", expect=expect
        )

    def _kubectl(self, *arguments: object, stdin: str = "", remark: str = "", expect: str | None = None) -> None:
        words = shlex.join(str(each).removeprefix(f"{ROOT}/") for each in arguments)
        shown = words if len(words) < 110 else words.partition(" -o ")[0] + " -o ..."
        if remark:
            shown += f"    # {remark}"
        typer.secho(f"$ kubectl {shown}", fg="cyan")
        finished = self._cluster.admin.kubectl(*arguments, stdin=stdin)
        printed = finished.stderr + finished.stdout
        typer.echo(textwrap.indent(printed.rstrip(), "  "))
        if expect not in printed if expect else finished.returncode:
            raise RuntimeError(f"the demo expected {expect or 'success'}")


def _start(cluster: ControlPlane) -> None:
    installation = Installation(cluster)
    installation.install()
    nodes = [
        SimulatedNode(installation=installation, name="mps-1", gpus=[gpu(), gpu()], sharing="mps", replicas=4),
        SimulatedNode(
            installation=installation, name="whole-1", gpus=[gpu(), gpu(temperatureCelsius=88, memoryUsed="30Gi")]
        ),
        SimulatedNode(installation=installation, name="dra-1", gpus=[gpu()], sharing="dra"),
    ]
    for node in nodes:
        node.labels["nvidia.com/gpu.product"] = node.gpus[0]["model"].replace(" ", "-")
        node.register()
    for agent in [node.start_agent("--interval=1") for node in nodes]:
        agent.wait_until_ready()


def _interrupted(number: int, _: object) -> NoReturn:
    for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(each, signal.SIG_IGN)
    sys.exit(128 + number)


@app.command()
def up(keep: bool = False) -> None:
    """Run the demo."""
    if keep:
        down()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, _interrupted)
    typer.echo("Starting a real Kubernetes control plane, the webhook and three agents.")
    typer.secho("The GPUs are SIMULATED, and no container runs: the nodes have no kubelet.", fg="yellow")
    folder = Path(tempfile.mkdtemp(prefix="gpufence-demo-"))
    cluster, kept = ControlPlane(folder, dra=True), False
    try:
        cluster.start()
        _start(cluster)
        _Tour(cluster).run()
        if keep:
            _KEPT.write_text(json.dumps({"folder": str(folder), "pids": [p.pid for p in cluster.processes.values()]}))
            kept = True
    finally:
        if not kept:
            cluster.stop()
            shutil.rmtree(folder)
    if kept:
        typer.echo("\nThe cluster is still up. `make demo-down` removes it. To play with it:\n")
        typer.echo(f"export KUBECONFIG={shlex.quote(str(cluster.admin.path))}")
        typer.echo(f'export PATH="{programs.install(programs.kubectl())}:{GPUFENCE.parent}:$PATH"')
    else:
        typer.echo("\nCleaned up. `make demo KEEP=1` leaves the cluster up to play with.")


@app.command()
def down() -> None:
    """Remove the cluster that --keep left up."""
    if not _KEPT.exists():
        return
    kept = json.loads(_KEPT.read_text())
    for pid in kept["pids"]:
        with suppress(OSError):
            # After a reboot the number may be another process's. Ours all log into the folder.
            if Path(f"/proc/{pid}/fd/1").resolve().parent == Path(kept["folder"]).resolve():
                os.killpg(pid, signal.SIGKILL)
    shutil.rmtree(kept["folder"], ignore_errors=True)
    _KEPT.unlink()
    typer.echo("Removed the demo cluster.")


if __name__ == "__main__":
    app()
