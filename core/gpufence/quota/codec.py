"""The ledger as it is stored.

It is one string, which costs the API server far less to validate and track than a structure does. Replicas of two
releases share it during an upgrade, so a format never changes. What it cannot hold needs a new number, and a project
that uses nothing new must keep format 1, since 0.1.0 replaces a ledger that it cannot read.

Format 1 has optional keys, which are left out when they are empty. 0.1.0 ignores and drops them, so none may be needed
for safety. Format 2 adds loans and models: amounts may go on with a model's name and its five amounts, and a
reservation with its model.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Annotated, Literal

import orjson
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    GetPydanticSchema,
    PlainSerializer,
    PlainValidator,
    ValidationError,
)

from gpufence.kube.objects import Json
from gpufence.quota.dimensions import EXCLUSIVE_GPUS, GPUS, MEMORY, PODS, THREADS, Dimension
from gpufence.quota.holds import Hold
from gpufence.quota.ledger import NO_LINE, Ledger, LineSummary, Provisional, Reservation, Stamp
from gpufence.quota.models import GpuModel, Labels
from gpufence.quota.usage import NOTHING, Usage

_FORMATS = (1, 2)
_STORED_DIMENSIONS = (GPUS, EXCLUSIVE_GPUS, MEMORY, THREADS, PODS)
_WIDTH = len(_STORED_DIMENSIONS)


@lru_cache(maxsize=1024)
def _encode_usage(usage: Usage) -> tuple[int | str, ...]:
    if unstored := {dimension.on_any_model for dimension in usage}.difference(_STORED_DIMENSIONS):
        raise ValueError(f"a ledger cannot hold {sorted(unstored)}")
    encoded: list[int | str] = []
    for model in sorted({"", *(dimension.model for dimension in usage)}):
        encoded += (model, *(usage[Dimension(each.resource, model)] for each in _STORED_DIMENSIONS))
    return tuple(encoded[1:])


@lru_cache(maxsize=1024)
def _decode_usage(encoded: tuple[int | str, ...]) -> Usage:
    parts, amounts = ("", *encoded), {}
    for start in range(0, len(parts), _WIDTH + 1):
        model, *numbers = parts[start : start + _WIDTH + 1]
        for each, number in zip(_STORED_DIMENSIONS, numbers, strict=True):
            if not isinstance(model, str) or not isinstance(number, int):
                raise ValueError("not a model's name and its amounts")
            amounts[Dimension(each.resource, model)] = number
    return Usage(amounts)


_Amounts = Annotated[
    Usage, GetPydanticSchema(lambda _, handler: handler(tuple[int | str, ...])), AfterValidator(_decode_usage)
]
_Reservation = (
    tuple[str, str, str, _Amounts, str, _Amounts, str] | tuple[str, str, str, _Amounts, str, _Amounts, str, GpuModel]
)
_Line = tuple[int, float, tuple[tuple[str, float], ...], tuple[str, ...], _Amounts]


class _Document(BaseModel):
    model_config = ConfigDict(strict=True)

    format: Literal[1, 2]
    stamp: tuple[str, int, int]
    generation: int
    namespaces: frozenset[str]
    used: _Amounts
    uncapped: int
    reservations: tuple[_Reservation, ...]
    users: dict[str, _Amounts]
    holds: tuple[tuple[str, _Amounts, float], ...]
    provisional: tuple[tuple[_Reservation, str], ...] = ()
    missing: frozenset[str] = frozenset()
    failed: float = 0
    claims: int = 0
    line: _Line | None = None
    lent: _Amounts = NOTHING
    loans: tuple[_Reservation, ...] = ()
    borrowed: dict[str, _Amounts] = {}
    borrowing: frozenset[str] = frozenset()
    offered: frozenset[str] = frozenset()


EncodedUsage = Annotated[
    Usage,
    PlainValidator(lambda value: value if isinstance(value, Usage) else _decode_usage(tuple(value))),
    PlainSerializer(lambda usage: _encode_usage(usage)),
]
"""For a pydantic model that passes between releases too."""


def encode_ledger(ledger: Ledger) -> str:
    lending = {
        "lent": None if ledger.lent == NOTHING else ledger.lent,
        "loans": ledger.loans,
        "borrowed": ledger.borrowed,
        "borrowing": sorted(ledger.borrowing),
        "offered": sorted(ledger.offered),
    }
    document: Json = {
        "format": 2 if any(lending.values()) or _has_models(ledger) else 1,
        "stamp": ledger.stamp[:3],
        "generation": ledger.generation,
        "namespaces": sorted(ledger.namespaces),
        "used": ledger.used,
        "uncapped": ledger.uncapped_pods,
        "reservations": ledger.reservations,
        "users": ledger.users,
        "holds": ledger.holds,
    }
    optional = {
        "provisional": ledger.provisional,
        "missing": sorted(ledger.missing),
        "claims": ledger.stamp.claims_version,
        "failed": ledger.failed_at,
        "line": None if ledger.line == NO_LINE else ledger.line,
    }
    document |= {key: value for key, value in (optional | lending).items() if value}
    return orjson.dumps(document, default=_as_list).decode()


def _has_models(ledger: Ledger) -> bool:
    reservations = ledger.all_reservations
    usages = {ledger.used, ledger.line.promised, *ledger.users.values(), *(hold.charge for hold in ledger.holds)}
    usages.update(each.charge for each in reservations)
    return any(len(_encode_usage(usage)) > _WIDTH for usage in usages) or any(each.pin for each in reservations)


def _as_list(value: Usage | Labels | tuple[object, ...]) -> Sequence[object]:
    if isinstance(value, Usage):
        return _encode_usage(value)
    if isinstance(value, Reservation) and value.pin is None:
        return value[:-1]
    return sorted(value) if isinstance(value, frozenset) else tuple(value)


def decode_ledger(text: str) -> Ledger | None:
    """Return None for anything unreadable. Unless it is of a later format, the accountant then counts afresh."""
    try:
        document = _Document.model_validate_json(text)
    except ValidationError:
        return None
    provisional = (Provisional(_decode_reservation(stored), controller) for stored, controller in document.provisional)
    return Ledger(
        stamp=Stamp(*document.stamp, document.claims),
        generation=document.generation,
        namespaces=document.namespaces,
        used=document.used,
        uncapped_pods=document.uncapped,
        reservations=tuple(filter(Reservation.names_a_pod, map(_decode_reservation, document.reservations))),
        users=document.users,
        holds=tuple(Hold(*hold) for hold in document.holds),
        provisional=tuple(each for each in provisional if each.reservation.names_a_pod()),
        missing=document.missing,
        failed_at=document.failed,
        line=LineSummary(*document.line) if document.line else NO_LINE,
        lent=document.lent,
        loans=tuple(filter(Reservation.names_a_pod, map(_decode_reservation, document.loans))),
        borrowed=document.borrowed,
        borrowing=document.borrowing,
        offered=document.offered,
    )


def _decode_reservation(stored: _Reservation) -> Reservation:
    return Reservation(*stored)


def is_of_later_format(text: str) -> bool:
    """Such a ledger holds reservations that we cannot see, so writing over it could overshoot the quota."""
    try:
        document = orjson.loads(text)
    except orjson.JSONDecodeError:
        return False
    return isinstance(document, dict) and document.get("format", 1) not in _FORMATS
