"""Read the flags, add up, print."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gpufence.errors import InputError, UnhealthyError
from gpufence.kube.objects import Json
from gpufence.text import listed, quoted
from gpufence_cli.failures import REFUSED, complain
from gpufence_cli.rendering import is_for_programs, print_document, say
from gpufence_cli.report.periods import Span, format_time
from gpufence_cli.report.printing import document_of, print_csv, print_rows
from gpufence_cli.report.prometheus import Prometheus
from gpufence_cli.report.rates import Rates
from gpufence_cli.report.rows import prices_used, rows_of, shortfalls
from gpufence_cli.report.totals import Totals, add_up

_KEYS = ("project", "user", "namespace", "model", "pod")
_MAX_GAPS_SHOWN = 10


class Question(NamedTuple):
    """What is to be reported."""

    period: Span
    by: Sequence[str]
    only: Mapping[str, str]
    rates: Rates | None
    order: str


def read_keys(flags: Sequence[str]) -> list[str]:
    keys: list[str] = []
    for key in ",".join(flags).replace(",", " ").lower().split() or ["project"]:
        if key not in _KEYS:
            raise InputError(f"--by: {quoted(key)} is not a key: choose among {', '.join(_KEYS)}")
        # Pods of different namespaces may have one name.
        keys += ("namespace", key) if key == "pod" else (key,)
    return list(dict.fromkeys(keys))


def run_report(prometheus: Prometheus, question: Question, *, output: str) -> int:
    period, by, only, rates, order = question
    if order == "cost" and rates is None:
        raise InputError("--sort cost needs --rates")
    totals = add_up(prometheus, period, by=by, only=only)
    start, end = map(format_time, period)
    if totals.coverage.is_empty:
        raise UnhealthyError(f"no gpufence metrics from {start} to {end}. Does this Prometheus scrape the agents?")
    if only and not totals.rows and output in ("table", "wide"):
        whose = " of ".join(f"{key} {quoted(name)}" for key, name in reversed(list(only.items())))
        complain(f"{whose} held no GPU from {start} to {end}", prefix="none")
        return 0
    rows = rows_of(totals, rates, order=order)
    gaps = [
        {"from": format_time(span.start), "to": format_time(span.end), "gpus": gpus or "all"}
        for span, gpus in totals.coverage.gaps(period).items()
    ]

    if is_for_programs(output):
        about = {"from": start, "to": end, "by": ",".join(by), "simulated": totals.coverage.simulated}
        print_document(about | document_of(rows, by) | _rates_document(totals, rates) | {"gaps": gaps}, output)
    elif output == "csv":
        print_csv(rows, by)
    else:
        say(f"From {start} to {end}. Energy is an estimate.")
        say("WHOLE-H is hours of a whole GPU. Memory is in GiB-hours. ? is unknown.")
        print_rows(rows, by, order=order, wide=output == "wide")
    if not is_for_programs(output):
        _tell_of_the_data(totals, gaps)
    for note in _notes_on(rates, totals) if rates else ():
        complain(note, prefix="note")
    for shortfall in shortfalls(totals, rates):
        complain(shortfall, prefix="error" if rates else "note")
    return REFUSED if rates and rows.total["cost"] is None else 0


def _rates_document(totals: Totals, rates: Rates | None) -> Json:
    if rates is None:
        return {}
    return {"rates": {"currency": rates.currency or None, "kwh": rates.per_kwh, "models": prices_used(totals, rates)}}


def _notes_on(rates: Rates, totals: Totals) -> Iterator[str]:
    prices, unit = prices_used(totals, rates), f" {rates.currency}".rstrip()
    yield from (f"{model} costs {price:g}{unit} an hour" for model, price in prices.items() if price is not None)
    yield "energy is not priced" if rates.per_kwh is None else f"a kWh costs {rates.per_kwh:g}{unit}"
    matched = set(map(rates.rate_of, totals.coverage.models.values()))
    if idle := [quoted(rate.name) for rate in rates.by_words.values() if rate not in matched]:
        yield f"no GPU has the rate of {listed(idle)}"


def _tell_of_the_data(totals: Totals, gaps: Sequence[Json]) -> None:
    if totals.coverage.simulated:
        complain("this includes simulated GPUs", prefix="note")
    for gap in gaps[:_MAX_GAPS_SHOWN]:
        which = "any GPU" if gap["gpus"] == "all" else listed(gap["gpus"], most=3)
        complain(f"no data for {which} from {gap['from']} to {gap['to']}", prefix="gap")
    if len(gaps) > _MAX_GAPS_SHOWN:
        complain(f"{len(gaps) - _MAX_GAPS_SHOWN} more, which -o json lists", prefix="gap")
