"""The file of `--rates`: a price for each GPU model per whole-GPU hour, and perhaps one for a kWh."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import yaml

from gpufence.documents import read_file
from gpufence.errors import InputError
from gpufence.text import quoted

MAX_RATES = 1000
_FORM = "write one model and its price on each line, with a colon and a space between them, such as H100: 4.10"
_SYMBOLS = {"$": r"\$|[A-Z]{2}D", "€": "€|EUR", "£": "£|GBP", "¥": "¥|JPY|CNY"}
_ENERGY_WORDS = {"kwh", "kw", "mwh", "wh", "energy", "electricity", "power"}
_OTHER_PERIODS = {"second", "minute", "day", "week", "month", "monthly", "year"}
_CURRENCY = r"[$€£¥]|[A-Z]{3}"
_PRICE = re.compile(
    rf"(?P<before>{_CURRENCY})?\s*(?P<number>[0-9]{{1,12}}(?:[.,][0-9]{{0,20}})?|[.][0-9]{{1,20}})\s*"
    rf"(?P<after>{_CURRENCY})?\s*(?:(?:/|per\s)\s*(?P<unit>\w+))?"
)


class Rate(NamedTuple):
    """One line of the file."""

    name: str
    price: float
    place: str


@dataclass
class Rates:
    """A model has the rate whose words are all in its name. Of several, that with all the others' words counts."""

    by_words: dict[frozenset[str], Rate] = field(default_factory=dict)
    per_kwh: float | None = None
    currency: str = ""

    def rate_of(self, model: str) -> Rate | None:
        matching = sorted((words for words in self.by_words if words <= _words_in(model)), key=len, reverse=True)
        if not matching:
            return None
        best = self.by_words[matching[0]]
        for words in matching[1:]:
            if not words < matching[0] and (other := self.by_words[words]).price != best.price:
                raise InputError(
                    f"{other.place}: both {quoted(best.name)} and {quoted(other.name)} match {quoted(model)}. "
                    "Give that model a line of its own"
                )
        return best


def read_rates(path: Path) -> Rates:
    rates = Rates()
    for place, name, text in _lines_of(path):
        words = _words_in(name)
        if words == {"currency"}:
            _note_currency(rates, text.upper(), place)
            continue
        is_energy = bool(words & _ENERGY_WORDS)
        if is_energy and not {"kwh"} <= words <= {"kwh", "per", "price", "energy"}:
            raise InputError(f"{place}: {quoted(name)}: write the price of energy as kWh: 0.25, in the same currency")
        if words & _OTHER_PERIODS:
            raise InputError(f"{place}: {quoted(name)}: give the price per hour")
        rate = Rate(name, _price_in(text, rates, place, ("kwh",) if is_energy else ("h", "hr", "hour")), place)
        earlier = rates.by_words.setdefault(frozenset({"kwh"}) if is_energy else words, rate)
        if earlier.price != rate.price:
            raise InputError(f"{place}: {quoted(name)} has another price at {earlier.place}")
    if energy := rates.by_words.pop(frozenset({"kwh"}), None):
        rates.per_kwh = energy.price
    if not rates.by_words:
        raise InputError(f"{path}: it has no price for any model: {_FORM}")
    return rates


def _lines_of(path: Path) -> Iterator[tuple[str, str, str]]:
    """As they were typed, since YAML would read 010 as 8, and 1:30 as 90."""
    for document in read_file(path):
        if not isinstance(document.root, yaml.MappingNode):
            raise document.error((), _FORM)
        if len(document.root.value) > MAX_RATES:
            raise InputError(f"{path}: more than the limit of {MAX_RATES} rates")
        for key, value in document.root.value:
            place = f"{path}:{key.start_mark.line + 1}"
            if not isinstance(value, yaml.ScalarNode) or not _words_in(key.value):
                raise InputError(f"{place}: {quoted(key.value)}: {_FORM}")
            yield place, key.value, value.value.strip()


def _price_in(text: str, rates: Rates, place: str, units: tuple[str, ...]) -> float:
    if (found := _PRICE.fullmatch(text)) is None:
        raise InputError(f"{place}: {quoted(text)} is not a price: write a number such as 4.10")
    number = found["number"]
    if re.fullmatch("[1-9][0-9]{0,2},[0-9]{3}", number):
        raise InputError(f"{place}: write {number} as {number.replace(',', '')} or as {number.replace(',', '.')}")
    if found["unit"] and found["unit"].lower() not in units:
        raise InputError(f"{place}: {quoted(text)}: give the price per {'kWh' if 'kwh' in units else 'hour'}")
    for currency in filter(None, (found["before"], found["after"])):
        _note_currency(rates, currency, place)
    return float(number.replace(",", "."))


def _note_currency(rates: Rates, currency: str, place: str) -> None:
    if not re.fullmatch(r"[^\W\d]{1,20}|[$€£¥]", currency):
        raise InputError(f"{place}: {quoted(currency)} is not a currency: write one such as EUR")
    shorter, longer = sorted((rates.currency or currency, currency), key=len)
    if not re.fullmatch(_SYMBOLS.get(shorter, shorter), longer):
        raise InputError(f"{place}: the prices are in both {rates.currency} and {currency}: use one currency")
    rates.currency = longer


def _words_in(name: str) -> frozenset[str]:
    return frozenset(re.findall(r"[^\W_]+", name.casefold()))
