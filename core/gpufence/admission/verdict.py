"""The outcome of judging any object."""

from typing import NamedTuple


class Refusal(NamedTuple):
    reason: str
    """One of a few fixed words, for metrics and logs."""
    message: str


class Verdict(NamedTuple):
    refusals: tuple[Refusal, ...] = ()
    warnings: tuple[str, ...] = ()
