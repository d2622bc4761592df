"""Printing results. Text from a file or a cluster is never left able to act on the terminal."""

import json
import math
import re
import shutil
import sys
import textwrap
from typing import TextIO

import typer
from rich.cells import cell_len

from gpufence.kube.objects import Json
from gpufence.text import printable, printable_json

_BAR_WIDTH = 8
_NARROWEST = 40
_COMMAND_AT_THE_END = re.compile(r"(?:(?<=: )|(?<=^  ))(?:gpufence|kubectl) [a-z].*[^.]$")


def is_for_programs(output: str) -> bool:
    return output in ("json", "yaml")


def print_document(document: object, output: str) -> None:
    if output == "yaml":
        import yaml  # Here, since every command loads this module, and `--help` must be quick.

        plain = json.loads(json.dumps(document))
        typer.echo(yaml.dump(plain, Dumper=yaml.CSafeDumper, sort_keys=False, allow_unicode=True), nl=False)
    else:
        typer.echo(printable_json(document, indent=2))


def say(line: str = "", *, colour: str | None = None, err: bool = False) -> None:
    """In a terminal, a long line is broken between words. In a pipe it stays one line, and has no colour."""
    text, width = printable(line), screen_width(sys.stderr if err else sys.stdout)
    text = "\n".join(_broken(text, width)) if width else text
    typer.echo(typer.style(text, fg=colour) if colour else text, err=err)


def screen_width(stream: TextIO) -> int | None:
    """None for a pipe."""
    return max(_NARROWEST, shutil.get_terminal_size().columns) if stream.isatty() else None


def _broken(text: str, width: int) -> list[str]:
    """A command at its end stays in one piece, so that it can be copied."""
    indent = " " * (len(text) - len(text.lstrip()) + 2)
    if cell_len(text) > width and (command := _COMMAND_AT_THE_END.search(text)):
        return [
            *textwrap.wrap(text[: command.start()], width, subsequent_indent=indent, break_on_hyphens=False),
            indent + command[0],
        ]
    return textwrap.wrap(text, width, subsequent_indent=indent, break_on_hyphens=False, break_long_words=False)


def format_amounts(amounts: Json) -> str:
    return ", ".join(f"{field} {amount}" for field, amount in amounts.items() if amount not in (0, "0"))


def bar(amount: float, whole: float) -> str:
    """Anything at all shows, and only all of it fills."""
    filled = _BAR_WIDTH if amount >= whole else min(_BAR_WIDTH - 1, math.ceil(_BAR_WIDTH * amount / whole))
    return f"[{'#' * filled}{'.' * (_BAR_WIDTH - filled)}]"


def gib(amount_bytes: int | None) -> str:
    return "-" if amount_bytes is None else f"{amount_bytes / 2**30:.1f}".removesuffix(".0") + "Gi"


def percent(amount: float | None) -> str:
    return "-" if amount is None else f"{amount:.0f}%"


def short_uuid(uuid: str) -> str:
    """Its first group of digits, which nvidia-smi also takes as a name."""
    return match[0] if (match := re.match(r"(GPU|MIG)-[0-9a-f]{8}(?=-)", uuid)) else uuid
