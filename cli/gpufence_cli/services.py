"""The commands that the chart runs."""

import importlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from gpufence.errors import InputError
from gpufence_cli import options

Host = Annotated[str | None, typer.Option("--host", metavar="ADDRESS", help="Where to listen. [default: everywhere]")]
Port = Annotated[int, typer.Option("--port", metavar="PORT", min=1, max=65535, help="For HTTPS.")]
MetricsPort = Annotated[
    int, typer.Option("--metrics-port", metavar="PORT", min=1, max=65535, help="For /metrics, /healthz and /readyz.")
]
TlsCert = Annotated[Path, typer.Option("--tls-cert", metavar="FILE", help="Loaded again whenever it changes.")]
TlsKey = Annotated[Path, typer.Option("--tls-key", metavar="FILE", help="The certificate's private key.")]
OwnNamespace = Annotated[
    str | None,
    typer.Option(
        "--namespace",
        "-n",
        metavar="NAME",
        callback=options.dns_label,
        help="gpufence's own namespace, which holds its Lease. [default: gpufence-system]",
    ),
]
TLS_FOLDER = Path("/etc/gpufence/tls")


def server_command(module: str, function: str) -> Callable[..., None]:
    """The webhook and the pipeline controller take the same flags."""

    def serve(
        host: Host = None,
        port: Port = 9443,
        tls_cert: TlsCert = TLS_FOLDER / "tls.crt",
        tls_key: TlsKey = TLS_FOLDER / "tls.key",
        metrics_port: MetricsPort = 9402,
        namespace: OwnNamespace = None,
        kubeconfig: options.Kubeconfig = None,
        context: options.Context = None,
    ) -> None:
        import uvloop

        from gpufence.https import ServerOptions
        from gpufence.observability import configure_logging
        from gpufence.settings import load_settings

        configure_logging()
        server = ServerOptions(host=host, port=port, tls_cert=tls_cert, tls_key=tls_key, metrics_port=metrics_port)
        run = getattr(importlib.import_module(module), function)
        uvloop.run(run(server, load_settings(namespace), kubeconfig=kubeconfig, context=context))

    return serve


def agent(
    node_name: Annotated[
        str | None, typer.Option(metavar="NAME", callback=options.dns_name, help="The Node to publish on.")
    ] = None,
    metrics_port: MetricsPort = 9403,
    interval: Annotated[float, typer.Option(metavar="SECONDS", min=0.1, max=60, help="Between samples.")] = 10,
    simulate: Annotated[Path | None, typer.Option(metavar="FILE", help="Read simulated GPUs from this file.")] = None,
    once: Annotated[bool, typer.Option("--once", help="Print the inventory and exit. Needs no cluster.")] = False,
    nvml_timeout: Annotated[
        float, typer.Option(metavar="SECONDS", min=0.1, max=60, help="After this long, NVML counts as hung.")
    ] = 8,
    idle_watts: Annotated[
        float | None, typer.Option(metavar="WATTS", min=0, help="What a GPU draws at rest. [default: learned]")
    ] = None,
    kubelet_socket: Annotated[Path, typer.Option(metavar="FILE", help="The kubelet's pod-resources API.")] = Path(
        "/var/lib/kubelet/pod-resources/kubelet.sock"
    ),
    host: Host = None,
    output: Annotated[options.Format, typer.Option("--output", "-o", help="For --once.")] = "json",
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
) -> None:
    """Publish this node's GPUs on its Node."""
    if node_name is None and not once:
        raise InputError("give --node-name, or --once to print the inventory without a cluster")
    # gRPC otherwise writes to standard error whenever the NVML child is started.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    import asyncio

    from gpufence.observability import configure_logging
    from gpufence.settings import load_settings
    from gpufence_agent.agent import AgentOptions, observe_once, run_agent
    from gpufence_agent.sources.gpus.nvml_process import NvmlProcess
    from gpufence_agent.sources.gpus.simulator import Simulator

    configure_logging()
    name, settings = node_name or "", load_settings()
    gpus = Simulator(simulate, node_name=name) if simulate else NvmlProcess(deadline_seconds=nvml_timeout)
    if once:
        from gpufence_cli.once import print_inventory

        raise typer.Exit(print_inventory(asyncio.run(observe_once(gpus, settings)), output))
    wanted = AgentOptions(
        node_name=name,
        host=host,
        metrics_port=metrics_port,
        interval_seconds=interval,
        kubelet_socket=kubelet_socket,
        idle_watts=idle_watts,
    )
    asyncio.run(run_agent(gpus, wanted, settings, kubeconfig=kubeconfig, context=context))


def cleanup(kubeconfig: options.Kubeconfig = None, context: options.Context = None) -> None:
    """Release waiting pods, and remove what the agents wrote on Nodes. `helm uninstall` runs this."""
    from gpufence.text import counted
    from gpufence_agent.cleanup import clean_nodes
    from gpufence_cli.cluster import on_cluster
    from gpufence_cli.release import release_all

    target = options.Target(kubeconfig, context)
    typer.echo(f"Cleaned {counted(on_cluster(target, clean_nodes), 'node')}.")
    typer.echo(f"Released {counted(on_cluster(target, release_all), 'pod')}.")
