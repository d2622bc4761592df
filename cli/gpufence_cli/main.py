"""The `gpufence` command. Each command imports its work when run, so that `--help` is quick and the agent never
loads kopf."""

import os
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Literal

import typer

from gpufence_cli import commands, options, pipelines, services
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


app.command(cls=options.TrailingWordsCommand)(commands.run)
for command in (commands.available, commands.pods, commands.queue, commands.gpus, commands.projects, commands.doctor):
    app.command()(command)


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
    """Show the webhook's verdict on manifests, and its changes."""
    from gpufence_cli.check.command import run_check

    raise typer.Exit(run_check(files, policy, options.Target(kubeconfig, context, namespace), output=output))


@app.command()
def report(
    prometheus: Annotated[str, typer.Option(metavar="URL", help="A Prometheus that scrapes the agents.")],
    start: Annotated[
        str,
        typer.Option("--from", metavar="TIME", help="2026-03-01, 2026-03-01T09:00+01:00 or 7d. UTC unless it says."),
    ] = "7d",
    end: Annotated[str, typer.Option("--to", metavar="TIME", help="Likewise. A date is its first instant.")] = "now",
    by: Annotated[Literal["project", "user", "namespace"], typer.Option(help="What each row is.")] = "project",
    project: Annotated[str | None, typer.Option(metavar="NAME", help="Count only this project.")] = None,
    user: Annotated[str | None, typer.Option(metavar="NAME", help="Count only this user.")] = None,
    output: Annotated[Literal["table", "json", "yaml", "csv"], typer.Option("--output", "-o")] = "table",
) -> None:
    """Add up GPU-hours, VRAM-hours and kWh.

    A bearer token is taken from PROMETHEUS_TOKEN.
    """
    from gpufence_cli.report.command import read_period, run_report
    from gpufence_cli.report.prometheus import Prometheus

    source = Prometheus(prometheus, token=os.environ.get("PROMETHEUS_TOKEN", "").strip())
    only = {label: value for label, value in (("project", project), ("user", user)) if value is not None}
    run_report(source, read_period(start, end), by=by, only=only, output=output)


@app.command()
def probe(output: options.Output = "table") -> None:
    """Test, where a GPU is, whether the limits on its memory hold."""
    from gpufence_agent.probe import probe as run_probe
    from gpufence_cli.probe import print_report

    raise typer.Exit(print_report(run_probe(), output))


app.add_typer(pipelines.app, name="pipeline")
app.command("webhook", help="Serve admission, and keep the quota ledger.")(
    services.server_command("gpufence_webhook.operator", "run_webhook")
)
app.command()(services.agent)
app.command()(commands.release)
app.command()(services.cleanup)
