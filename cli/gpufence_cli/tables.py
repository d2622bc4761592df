"""Tables, aligned as kubectl aligns them. In a pipe, each row is one whole line, for grep and awk."""

import sys
from collections.abc import Container, Sequence
from itertools import zip_longest
from typing import NamedTuple

import typer
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from gpufence.text import printable
from gpufence_cli.rendering import screen_width

_GAP = "  "


class Coloured(NamedTuple):
    """A table cell with a colour."""

    text: str
    colour: str | None = None


Cell = str | Coloured


def print_table(
    headings: Sequence[str],
    rows: Sequence[Sequence[Cell]],
    *,
    right: Container[str] = (),
    only: Container[str] | None = None,
    wide: bool = False,
) -> None:
    """Unless `wide`, show `only` those columns, if they hold anything, and break cells that a terminal cannot fit."""
    columns = [list(map(_as_shown, column)) for column in zip(headings, *rows, strict=True)]
    if only is not None and not wide:
        columns = [each for each in columns if each[0].text in only and any(cell.text != "-" for cell in each[1:])]
    widths = _widths(columns, None if wide else screen_width(sys.stdout))
    to_the_right, lines = [column[0].text in right for column in columns], []
    for row in zip(*columns, strict=True):
        broken = (_lines_of(cell.text, width) for cell, width in zip(row, widths, strict=True))
        for texts in zip_longest(*broken, fillvalue=""):
            lines.append(_GAP.join(map(_padded, texts, row, widths, to_the_right)).rstrip())
    typer.echo("\n".join(lines))


def _as_shown(cell: Cell) -> Coloured:
    return Coloured(printable(cell)) if isinstance(cell, str) else Coloured(printable(cell.text), cell.colour)


def _widths(columns: Sequence[Sequence[Coloured]], room: int | None) -> list[int]:
    """Columns that can be broken between words are narrowed first."""
    widths = [max(cell_len(cell.text) for cell in column) for column in columns]
    if room is None:
        return widths
    room -= len(_GAP) * (len(columns) - 1)
    words = [max(cell_len(word) for cell in column for word in cell.text.split(" ")) for column in columns]
    for least in (words, [len(column[0].text) for column in columns]):
        while sum(widths) > room and (loose := [index for index, width in enumerate(widths) if width > least[index]]):
            widths[max(loose, key=widths.__getitem__)] -= 1
    return widths


def _lines_of(text: str, width: int) -> list[str]:
    return [text] if cell_len(text) <= width else [line.plain.rstrip() for line in Text(text).wrap(Console(), width)]


def _padded(text: str, cell: Coloured, width: int, to_the_right: bool) -> str:
    padding, shown = " " * (width - cell_len(text)), typer.style(text, fg=cell.colour) if cell.colour and text else text
    return padding + shown if to_the_right else shown + padding
