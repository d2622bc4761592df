"""Read the flags, add up, print."""

import csv
import re
import sys
from collections.abc import Mapping
from dataclasses import asdict, astuple
from datetime import UTC, datetime
from typing import Literal

from gpufence.errors import InputError, UnhealthyError
from gpufence.kube.conditions import timestamp
from gpufence.kube.objects import Json
from gpufence.text import listed, printable, quoted
from gpufence_cli.failures import complain
from gpufence_cli.options import Format
from gpufence_cli.rendering import print_document, print_table, say
from gpufence_cli.report.prometheus import Prometheus
from gpufence_cli.report.totals import Row, Span, Totals, add_up, find_gaps

MAX_DAYS = 400
_MAX_GAPS_SHOWN = 10


def read_period(start: str, end: str) -> Span:
    now = int(datetime.now(UTC).timestamp())
    period = Span(_read_time("--from", start, now), min(_read_time("--to", end, now), now))
    if period.start >= period.end:
        raise InputError("--from must be in the past, and before --to. A date means the midnight at its start")
    if period.end - period.start > MAX_DAYS * 86400:
        raise InputError(f"the period is longer than the limit of {MAX_DAYS} days")
    return period


def _read_time(flag: str, text: str, now: int) -> int:
    if text == "now":
        return now
    if ago := re.fullmatch(r"(?:now)?-?([0-9]{1,5})([mhdw])", text):
        return now - int(ago[1]) * {"m": 60, "h": 3600, "d": 86400, "w": 604800}[ago[2]]
    try:
        moment = datetime.fromisoformat(text)
    except ValueError as error:
        spellings = "2026-03-01, 2026-03-01T09:00+01:00, or a time ago such as 7d"
        raise InputError(f"{flag}: {quoted(text)} is not a time: write {spellings}") from error
    return int(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())


def run_report(
    prometheus: Prometheus, period: Span, *, by: str, only: Mapping[str, str], output: Format | Literal["csv"]
) -> None:
    totals = add_up(prometheus, period, by=by, only=only)
    start, end = map(_shown, period)
    if not totals.scrape_seconds:
        raise UnhealthyError(f"no gpufence metrics from {start} to {end}. Does this Prometheus scrape the agents?")
    found = find_gaps(prometheus, period, scrape_seconds=totals.scrape_seconds)
    gaps = [{"from": _shown(span.start), "to": _shown(span.end), "gpus": gpus or "all"} for span, gpus in found.items()]

    if output == "csv":
        _print_csv(totals, by)
    elif output == "table":
        say(f"From {start} to {end}. Energy is an estimate.")
        headings = [by.upper(), "GPU-HOURS", "GRANTED GiB-HOURS", "USED GiB-HOURS", "kWh"]
        print_table(headings, _lines(totals, digits=3), right=range(1, 5))
    else:
        print_document({"from": start, "to": end, **_document(totals, by), "gaps": gaps}, output)
        return
    if totals.simulated:
        complain("this includes simulated GPUs", prefix="note")
    for gap in gaps[:_MAX_GAPS_SHOWN]:
        which = "any GPU" if gap["gpus"] == "all" else listed(gap["gpus"], most=3)
        complain(f"no data for {which} from {gap['from']} to {gap['to']}", prefix="gap")
    if len(gaps) > _MAX_GAPS_SHOWN:
        complain(f"{len(gaps) - _MAX_GAPS_SHOWN} more, which -o json lists", prefix="gap")


def _shown(seconds: int) -> str:
    return timestamp(datetime.fromtimestamp(seconds, UTC))


def _document(totals: Totals, by: str) -> Json:
    fields = dict(zip(asdict(Row()), ("gpuHours", "grantedGibHours", "usedGibHours", "kwh"), strict=True))
    rows = [
        {by: name or None, **{fields[field]: round(amount, 6) for field, amount in asdict(row).items()}}
        for name, row in sorted(totals.rows.items())
    ]
    shared = {f"{name}Kwh": round(kwh, 6) for name, kwh in totals.shared_kwh.items()}
    return {"by": by, "simulated": totals.simulated, "rows": rows, **shared}


def _lines(totals: Totals, *, digits: int) -> list[list[str]]:
    lines = [
        [name or "(none)", *(f"{amount:.{digits}f}" for amount in astuple(row))]
        for name, row in sorted(totals.rows.items())
    ]
    return lines + [[f"({name})", "", "", "", f"{kwh:.{digits}f}"] for name, kwh in totals.shared_kwh.items()]


def _print_csv(totals: Totals, by: str) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n", quoting=csv.QUOTE_ALL)
    writer.writerow([by, *asdict(Row())])
    for name, *amounts in _lines(totals, digits=6):
        # A spreadsheet would run these as formulas, or turn a name such as 007 into a number.
        is_not_text = re.match(r"\s*[=+\-@\d.]", name)
        writer.writerow([f"'{printable(name)}" if is_not_text else printable(name), *amounts])
