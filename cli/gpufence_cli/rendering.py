"""Printing results. Text from a file or a cluster is never left able to act on the terminal."""

import json
import math
import re
from collections.abc import Container, Sequence
from typing import NamedTuple

import typer
import yaml
from rich.cells import cell_len

from gpufence.kube.objects import Json
from gpufence.text import printable
from gpufence_cli.options import Format

_BAR_WIDTH = 8


class Coloured(NamedTuple):
    """A table cell with a colour."""

    text: str
    colour: str | None


Cell = str | Coloured


def print_document(document: object, output: Format) -> None:
    if output == "yaml":
        typer.echo(yaml.dump(json.loads(json.dumps(document)), Dumper=yaml.CSafeDumper, sort_keys=False), nl=False)
    else:
        typer.echo(json.dumps(document, indent=2))


def say(line: str = "", *, colour: str | None = None) -> None:
    """Colour is left out in a pipe."""
    typer.secho(printable(line), fg=colour)


def format_amounts(amounts: Json) -> str:
    return ", ".join(f"{field} {amount}" for field, amount in amounts.items() if amount not in (0, "0"))


def print_table(headings: Sequence[str], rows: Sequence[Sequence[Cell]], *, right: Container[int] = ()) -> None:
    """Aligned as kubectl aligns: never wrapped or cut, so that it can go through grep and awk."""
    plain = [
        [printable(cell.text if isinstance(cell, Coloured) else cell) for cell in row] for row in (headings, *rows)
    ]
    widths = [max(map(cell_len, column)) for column in zip(*plain, strict=True)]
    lines = []
    for texts, cells in zip(plain, (headings, *rows), strict=True):
        padded = []
        for column, (text, cell) in enumerate(zip(texts, cells, strict=True)):
            padding = " " * (widths[column] - cell_len(text))
            shown = typer.style(text, fg=cell.colour) if isinstance(cell, Coloured) and cell.colour else text
            padded.append(padding + shown if column in right else shown + padding)
        lines.append("  ".join(padded).rstrip())
    typer.echo("\n".join(lines))


def bar(amount: float, whole: float) -> str:
    """Anything at all shows, and only all of it fills."""
    filled = _BAR_WIDTH if amount >= whole else min(_BAR_WIDTH - 1, math.ceil(_BAR_WIDTH * amount / whole))
    return f"[{'#' * filled}{'.' * (_BAR_WIDTH - filled)}]"


def gib(amount_bytes: int | None) -> str:
    return "-" if amount_bytes is None else f"{amount_bytes / 2**30:.1f}".removesuffix(".0") + "Gi"


def short_uuid(uuid: str) -> str:
    """Its first group of digits, which nvidia-smi also takes as a name."""
    return match[0] if (match := re.match(r"(GPU|MIG)-[0-9a-f]{8}(?=-)", uuid)) else uuid
