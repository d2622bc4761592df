"""The `gpufence` command. Each command imports its work when run, so that `--help` is quick and the agent never
loads kopf."""

from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from gpufence_cli import options, services
from gpufence_cli.failures import ExplainingGroup

app = typer.Typer(
    cls=ExplainingGroup,
    name="gpufence",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"gpufence {version('gpufence')}")
        raise typer.Exit


@app.callback()
def main(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")] = False,
) -> None:
    """Share NVIDIA GPUs on Kubernetes: project quotas, CUDA MPS limits and GPU health.

    Exit codes: 0 fine, 1 refused or unhealthy, 2 bad usage or unreadable input.
    """


@app.command(cls=options.SeveralValuesCommand)
def check(
    files: Annotated[
        list[Path], typer.Option("--filename", "-f", metavar="FILE...", help="Files, folders, or - for standard input.")
    ],
    policy: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE...", help="GPUProjects, MPSConfigs and Namespaces to judge by, with no cluster."),
    ] = None,
    namespace: options.Namespace = None,
    output: options.Output = "table",
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
) -> None:
    """Show the webhook's verdict on manifests, and what it would inject."""
    from gpufence_cli.check.command import run_check

    raise typer.Exit(run_check(files, policy, options.Target(kubeconfig, context, namespace), output=output))


app.command()(services.webhook)
app.command()(services.agent)
app.command()(services.cleanup)
