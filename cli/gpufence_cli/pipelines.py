"""`gpufence pipeline`."""

from functools import partial
from typing import Annotated

import typer

from gpufence_cli import options, services
from gpufence_cli.options import Target

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Serve, show and switch GPUPipeline phases.")


@app.command()
def status(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", callback=options.dns_name)] = None,
    namespace: options.Namespace = None,
    all_namespaces: options.AllNamespaces = False,
    output: options.Output = "table",
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
) -> None:
    """Show pipelines and their services."""
    from gpufence_cli.cluster import on_cluster
    from gpufence_cli.views.pipelines import show_pipelines

    show = partial(show_pipelines, name=name, everywhere=all_namespaces, output=output)
    on_cluster(Target(kubeconfig, context, namespace), show)


@app.command()
def prepare(
    phase: Annotated[str, typer.Argument(metavar="PHASE")],
    pipeline: Annotated[
        str | None, typer.Option(metavar="NAME", callback=options.dns_name, help="If the namespace has several.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Also stop held services of no higher priority.")] = False,
    namespace: options.Namespace = None,
    output: options.Output = "table",
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
) -> None:
    """Make a phase the wanted one, and wait until it is ready."""
    from gpufence_cli.cluster import on_cluster
    from gpufence_cli.views.pipelines import prepare_phase

    work = partial(prepare_phase, phase=phase, name=pipeline, force=force, output=output)
    raise typer.Exit(on_cluster(Target(kubeconfig, context, namespace), work))


app.command("serve", help="Run the controller and its HTTP API.")(
    services.server_command("gpufence_pipelines.operator", "run_controller")
)
