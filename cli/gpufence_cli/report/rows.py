"""The lines of a report: sums, priced and in their order."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from gpufence.text import listed, quoted
from gpufence_cli.report.rates import Rates
from gpufence_cli.report.totals import Sums, Totals, sum_of

ORDERS = {"idle": "idle_whole_gpu_hours", "unused-memory": "unused_gib_hours", "cost": "cost"}
_OWN_AMOUNTS = (
    "gpu_hours",
    "granted_gib_hours",
    "used_gib_hours",
    "kwh",
    "whole_gpu_hours",
    "borrowed_whole_gpu_hours",
)
_WASTE = ("utilization_percent", "measured_gpu_hours", "idle_whole_gpu_hours", "unused_gib_hours")
AMOUNTS = (*_OWN_AMOUNTS, *_WASTE)

Amounts = dict[str, float | None]
"""None is unknown. One that is absent does not apply."""


class Rows(NamedTuple):
    """All of a report's lines."""

    keyed: dict[tuple[str, ...], Amounts]
    shared: dict[str, Amounts]
    """Idle and unattributed energy."""
    total: Amounts


def rows_of(totals: Totals, rates: Rates | None, *, order: str) -> Rows:
    keyed = {names: _amounts(parts.items(), rates) for names, parts in sorted(totals.rows.items())}
    if order in ORDERS:
        keyed = dict(sorted(keyed.items(), key=lambda row: -(row[1][ORDERS[order]] or 0)))
    shared: dict[str, Amounts] = {name: {"kwh": kwh} for name, kwh in totals.shared_kwh.items()}
    if rates and rates.per_kwh is not None:
        for name, kwh in totals.shared_kwh.items():
            shared[name]["cost"] = kwh * rates.per_kwh
    everything = [*_parts_of(totals), ("", Sums(kwh=sum(totals.shared_kwh.values())))]
    return Rows(keyed, shared, _amounts(everything, rates))


def prices_used(totals: Totals, rates: Rates) -> Mapping[str, float | None]:
    """By model, for those that were held."""
    models = sorted({model for model, sums in _parts_of(totals) if sums.whole_gpu_hours or sums.gpu_hours})
    return {model: rate.price if (rate := rates.rate_of(model)) else None for model in models}


def shortfalls(totals: Totals, rates: Rates | None) -> Iterator[str]:
    """Say why some amounts are unknown."""
    if hours := sum(sums.gpu_hours_without_share for _, sums in _parts_of(totals)):
        yield f"{hours:.2f} GPU-hours have no share of a GPU, and so no price: agents report that from 0.2.0 on"
    if (
        unpriced := [quoted(model) for model, price in prices_used(totals, rates).items() if price is None]
        if rates
        else []
    ):
        yield f"no rate for {listed(unpriced, most=50)}, so those rows and the total have no cost"


def _parts_of(totals: Totals) -> Iterator[tuple[str, Sums]]:
    return (part for parts in totals.rows.values() for part in parts.items())


def _amounts(parts: Iterable[tuple[str, Sums]], rates: Rates | None) -> Amounts:
    parts = list(parts)
    sums = sum_of(each for _, each in parts)
    amounts: Amounts = {name: getattr(sums, name) for name in AMOUNTS}
    if any(each.gpu_hours_without_share for _, each in parts):
        amounts["whole_gpu_hours"] = None
    if not sums.measured_gpu_hours:
        amounts["idle_whole_gpu_hours"] = None
    if rates:
        costs = [_cost(model, each, rates) for model, each in parts]
        amounts["cost"] = None if None in costs else sum(filter(None, costs))
    return amounts


def _cost(model: str, sums: Sums, rates: Rates) -> float | None:
    rate = rates.rate_of(model)
    if sums.gpu_hours_without_share or (sums.whole_gpu_hours and rate is None):
        return None
    return sums.whole_gpu_hours * (rate.price if rate else 0) + sums.kwh * (rates.per_kwh or 0)
