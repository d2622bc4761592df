"""Adding up what pods are charged."""

from collections.abc import Iterable, Iterator, Mapping
from functools import reduce
from typing import Any

from gpufence.quota.dimensions import DIMENSIONS, Dimension, amounts_from_json, amounts_to_json


class Usage:
    """An amount for each dimension, and 0 for one that it does not name. It never changes."""

    __slots__ = ("_amounts", "_hash")

    def __init__(self, amounts: Mapping[Dimension, int]) -> None:
        self._amounts = {dimension: amount for dimension, amount in amounts.items() if amount}
        self._hash: int | None = None

    def __getitem__(self, dimension: Dimension) -> int:
        return self._amounts.get(dimension, 0)

    def __iter__(self) -> Iterator[Dimension]:
        return iter(self._amounts)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Usage) and self._amounts == other._amounts

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(frozenset(self._amounts.items()))
        return self._hash

    def __repr__(self) -> str:
        return f"Usage({self._amounts})"

    def plus(self, other: "Usage") -> "Usage":
        if not self._amounts:
            return other
        if not other._amounts:
            return self
        sums = dict(self._amounts)
        for dimension, amount in other._amounts.items():
            sums[dimension] = sums.get(dimension, 0) + amount
        return Usage(sums)

    def beyond(self, other: "Usage") -> "Usage":
        """Return by how much each amount is above the other's."""
        if not other._amounts:
            return self
        return Usage({dimension: max(0, amount - other[dimension]) for dimension, amount in self._amounts.items()})

    def largest(self, other: "Usage") -> "Usage":
        """Return the larger of the two amounts in each dimension."""
        return self.plus(other.beyond(self))

    def times(self, count: int) -> "Usage":
        if count == 1:
            return self
        return Usage({dimension: amount * count for dimension, amount in self._amounts.items()})

    def on_model(self, model: str) -> "Usage":
        """Return these amounts as that model's alone, to be added to them."""
        return Usage({Dimension(each.resource, model): self[each] for each in DIMENSIONS})

    def of_model(self, model: str) -> "Usage":
        """The reverse: return that model's part, as plain amounts. For "", all but the models' parts."""
        return Usage({each: self[Dimension(each.resource, model)] for each in DIMENSIONS})

    def is_within(self, limits: Mapping[Dimension, int]) -> bool:
        return all(self[dimension] <= limit for dimension, limit in limits.items())

    def to_json(self) -> dict[str, Any]:
        return amounts_to_json({dimension: self[dimension] for dimension in DIMENSIONS})

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> "Usage":
        return cls(amounts_from_json(document))


NOTHING = Usage({})


def total(usages: Iterable[Usage]) -> Usage:
    return reduce(Usage.plus, usages, NOTHING)
