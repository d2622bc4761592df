"""Stretches of time, in whole seconds since the epoch."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import NamedTuple

from gpufence.errors import InputError
from gpufence.kube.conditions import timestamp
from gpufence.text import quoted

DAY = 86400
MAX_DAYS = 400


class Span(NamedTuple):
    """A stretch of time."""

    start: int
    end: int

    @property
    def seconds(self) -> int:
        return self.end - self.start

    @property
    def range(self) -> str:
        """Without its first instant, which belongs to the span before."""
        return f"[{self.seconds * 1000 - 1}ms]"

    def days(self) -> Iterator["Span"]:
        return self.pieces(DAY)

    def pieces(self, seconds: int) -> Iterator["Span"]:
        return (Span(start, min(start + seconds, self.end)) for start in range(self.start, self.end, seconds))


def read_period(start: str, end: str) -> Span:
    now = int(datetime.now(UTC).timestamp())
    period = Span(_read_time("--from", start, now), min(_read_time("--to", end, now), now))
    if period.start >= period.end:
        raise InputError("--from must be in the past, and before --to. A date means the midnight at its start")
    if period.seconds > MAX_DAYS * DAY:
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


def format_time(seconds: int) -> str:
    return timestamp(datetime.fromtimestamp(seconds, UTC))
