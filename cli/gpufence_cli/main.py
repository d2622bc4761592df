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
    by: Annotated[
        list[str] | None,
        typer.Option(metavar="KEYS", help="Any of project, user, namespace, model and pod, such as project,model."),
    ] = None,
    project: Annotated[str | None, typer.Option(metavar="NAME", help="Count only this project.")] = None,
    user: Annotated[str | None, typer.Option(metavar="NAME", help="Count only this user.")] = None,
    rates: Annotated[Path | None, typer.Option(metavar="FILE", help="Prices, with lines such as H100: 4.10.")] = None,
    sort: Annotated[
        Literal["name", "idle", "unused-memory", "cost"], typer.Option(help="What comes first: the most of this.")
    ] = "name",
    label: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="Read only the series with this label.")
    ] = None,
    header: Annotated[list[str] | None, typer.Option(metavar="'NAME: VALUE'", help="An extra HTTP header.")] = None,
    ca_file: Annotated[Path | None, typer.Option(metavar="FILE", help="The CA of Prometheus's certificate.")] = None,
    output: Annotated[Literal["table", "wide", "json", "yaml", "csv"], typer.Option("--output", "-o")] = "table",
) -> None:
    """Add up GPU-hours, memory, utilization, kWh and cost.

    Credentials are taken from PROMETHEUS_TOKEN, or from PROMETHEUS_USERNAME and PROMETHEUS_PASSWORD.
    """
    from gpufence_cli.report.command import Question, read_keys, run_report
    from gpufence_cli.report.periods import read_period
    from gpufence_cli.report.prometheus import Prometheus, read_headers, read_labels
    from gpufence_cli.report.rates import read_rates

    headers, labels = read_headers(header or (), os.environ), read_labels(label or ())
    only = {key: value for key, value in (("project", project), ("user", user)) if value is not None}
    question = Question(read_period(start, end), read_keys(by or ()), only, read_rates(rates) if rates else None, sort)
    source = Prometheus(prometheus, headers=headers, ca_file=ca_file, labels=labels)
    raise typer.Exit(run_report(source, question, output=output))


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
