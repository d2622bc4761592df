"""A report's rows as a table, as CSV, or as a document."""

import csv
import re
import sys
from collections.abc import Iterator, Sequence

from pydantic.alias_generators import to_camel

from gpufence.kube.objects import Json
from gpufence.text import printable
from gpufence_cli.report.rows import AMOUNTS, Amounts, Rows
from gpufence_cli.tables import print_table

# Each amount's heading, and its digits after the point.
_COLUMNS = {
    "gpu_hours": ("GPU-H", 2),
    "whole_gpu_hours": ("WHOLE-H", 2),
    "borrowed_whole_gpu_hours": ("BORROWED-H", 2),
    "utilization_percent": ("UTIL%", 0),
    "idle_whole_gpu_hours": ("IDLE-H", 2),
    "granted_gib_hours": ("GRANTED", 1),
    "used_gib_hours": ("USED", 1),
    "unused_gib_hours": ("UNUSED", 1),
    "kwh": ("kWh", 3),
    "cost": ("COST", 2),
}


def document_of(rows: Rows, by: Sequence[str]) -> Json:
    def fields(amounts: Amounts) -> Json:
        return {to_camel(name): amount and round(amount, 6) for name, amount in amounts.items()}

    keyed = [
        {key: name or None for key, name in zip(by, names, strict=True)} | fields(amounts)
        for names, amounts in rows.keyed.items()
    ]
    shared = {f"{row}_{name}": amount for row, amounts in rows.shared.items() for name, amount in amounts.items()}
    return {"rows": keyed, **fields(shared), "total": fields(rows.total)}


def print_rows(rows: Rows, by: Sequence[str], *, order: str, wide: bool) -> None:
    columns = {name: column for name, column in _COLUMNS.items() if name in rows.total}
    lines = [
        [
            *(name.removeprefix("NVIDIA ") if key == "model" else name for key, name in zip(by, names, strict=True)),
            *(_shown(amounts, name, digits, unknown="?") for name, (_, digits) in columns.items()),
        ]
        for names, amounts in _lines(rows, len(by))
    ]
    keys, headings = [key.upper() for key in by], [heading for heading, _ in columns.values()]
    print_table([*keys, *headings], lines, right=headings, only=[*keys, *_narrow(rows, by, order)], wide=wide)


def _narrow(rows: Rows, by: Sequence[str], order: str) -> list[str]:
    """Return the columns that matter most to this question, so that it fits 80."""
    if order == "idle":
        return ["WHOLE-H", "UTIL%", "IDLE-H", "COST"]
    if order == "unused-memory":
        return ["GRANTED", "USED", "UNUSED", "COST"]
    headings = ["WHOLE-H", "UTIL%", "kWh", "COST"] + ["BORROWED-H"] * bool(rows.total["borrowed_whole_gpu_hours"])
    if len(by) == 1:
        headings += ["GPU-H"] if "cost" in rows.total else ["GPU-H", "GRANTED", "USED"]
    return headings


def print_csv(rows: Rows, by: Sequence[str]) -> None:
    columns = [name for name in (*AMOUNTS, "cost") if name in rows.total]
    writer = csv.writer(sys.stdout, lineterminator="\n", quoting=csv.QUOTE_ALL)
    writer.writerow([*by, *columns])
    for names, amounts in _lines(rows, len(by)):
        writer.writerow([*map(_as_text, names), *(_shown(amounts, name, 6, unknown="") for name in columns)])


def _lines(rows: Rows, keys: int) -> Iterator[tuple[list[str], Amounts]]:
    for names, amounts in rows.keyed.items():
        yield [name or "(none)" for name in names], amounts
    # Without rates there is no total, which a program that adds up the rows would count again.
    for name, amounts in (rows.shared | ({"total": rows.total} if "cost" in rows.total else {})).items():
        yield [f"({name})", *[""] * (keys - 1)], amounts


def _shown(amounts: Amounts, name: str, digits: int, *, unknown: str) -> str:
    if name not in amounts:
        return ""
    return unknown if amounts[name] is None else f"{amounts[name]:.{digits}f}"


def _as_text(name: str) -> str:
    """A spreadsheet would run some names as formulas, or turn one such as 007 into a number."""
    return f"'{printable(name)}" if re.match(r"\s*[=+\-@\d.]", name) else printable(name)
