"""The outcome of judging any object."""

from typing import NamedTuple

# Of refusals, and of warnings. A pod can have any number of faults, and the API server drops warnings beyond 4 KiB.
MAX_MESSAGES = 10


class Refusal(NamedTuple):
    reason: str
    """One of a few fixed words, for metrics and logs."""
    message: str


class Verdict(NamedTuple):
    refusals: tuple[Refusal, ...] = ()
    warnings: tuple[str, ...] = ()
