"""What pods are charged, and the quotas that the charges are held to."""

import operator
from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

from gpufence.api.names import Json
from gpufence.quantities import format_mib, parse_memory_mib

FIELDS = ("gpus", "exclusiveGpus", "memory", "threadPercentage", "pods")


class Usage(NamedTuple):
    gpus: int = 0
    exclusive_gpus: int = 0
    memory_mib: int = 0
    threads: int = 0
    pods: int = 0

    def plus(self, other: "Usage") -> "Usage":
        return Usage._make(map(operator.add, self, other))

    def beyond(self, other: "Usage") -> "Usage":
        """By how much each amount is above the other's."""
        return Usage._make(max(0, mine - theirs) for mine, theirs in zip(self, other, strict=True))

    def largest(self, other: "Usage") -> "Usage":
        return Usage._make(map(max, self, other))

    def times(self, count: int) -> "Usage":
        return Usage._make(amount * count for amount in self)

    def amount_of(self, field: str) -> int:
        return self[FIELDS.index(field)]

    def to_json(self) -> Json:
        return amounts_to_json(self)

    @classmethod
    def from_json(cls, document: Json) -> "Usage":
        return cls._make(amount or 0 for amount in Quota.from_json(document))


NOTHING = Usage()


def total(usages: Iterable[Usage]) -> Usage:
    return reduce(Usage.plus, usages, NOTHING)


class Reserved(NamedTuple):
    """One user's open reservations in one namespace. Without names, those of namespaces that the reader may not see."""

    amounts: Usage
    namespace: str = ""
    user: str = ""
    oldest_pod: str = ""


class Excess(NamedTuple):
    """One amount that does not fit."""

    field: str
    asked: int
    used: int
    limit: int
    user: str | None = None
    """Set if the limit is that user's own."""
    held: int = 0
    """The part of `used` that is kept for users whose pods have ended."""
    reserved: int = 0
    """The part of `used` that is kept for admitted pods that have not been seen yet."""

    @property
    def free(self) -> int:
        return max(0, self.limit - self.used)

    def __str__(self) -> str:
        asked, used, limit = (format_amount(self.field, amount) for amount in (self.asked, self.used, self.limit))
        text = f"{self.field}: asked {asked}, in use {used} of {limit}"
        if self.held:
            text += f" ({format_amount(self.field, self.held)} of it held for users whose pods ended)"
        if self.reserved:
            text += f" ({format_amount(self.field, self.reserved)} of it reserved for pods that do not exist yet)"
        return text


class Quota(NamedTuple):
    """Limits on a Usage. None is no limit, and 0 allows nothing."""

    gpus: int | None = None
    exclusive_gpus: int | None = None
    memory_mib: int | None = None
    threads: int | None = None
    pods: int | None = None

    def excess(self, *, asked: Usage, used: Usage = NOTHING) -> list[Excess]:
        return [
            Excess(field, wanted, held, limit)
            for field, wanted, held, limit in zip(FIELDS, asked, used, self, strict=True)
            if wanted and limit is not None and held + wanted > limit
        ]

    def to_json(self) -> Json:
        return amounts_to_json(self)

    @classmethod
    def from_json(cls, document: Json) -> "Quota":
        memory = document.get("memory")
        document = {**document, "memory": None if memory is None else parse_memory_mib(str(memory))}
        return cls._make(document.get(field) for field in FIELDS)


def format_amount(field: str, amount: int) -> str:
    return format_mib(amount) if field == "memory" else str(amount)


def amounts_to_json(amounts: Usage | Quota) -> Json:
    return {
        field: format_mib(amount) if field == "memory" else amount
        for field, amount in zip(FIELDS, amounts, strict=True)
        if amount is not None
    }
