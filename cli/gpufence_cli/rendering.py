"""Printing results. Text from a file or a cluster is never left able to act on the terminal."""

import json

import typer
import yaml

from gpufence.names import Json
from gpufence.text import printable
from gpufence_cli.options import Format


def print_document(document: object, output: Format) -> None:
    if output == "yaml":
        typer.echo(yaml.dump(document, Dumper=yaml.CSafeDumper, sort_keys=False), nl=False)
    else:
        typer.echo(json.dumps(document, indent=2))


def say(line: str = "", *, colour: str | None = None) -> None:
    """Colour is left out in a pipe."""
    typer.secho(printable(line), fg=colour)


def format_amounts(amounts: Json) -> str:
    return ", ".join(f"{field} {amount}" for field, amount in amounts.items() if amount not in (0, "0"))
