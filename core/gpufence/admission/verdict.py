"""The outcome of judging any object."""

from typing import NamedTuple

from gpufence.refusals import Refusal


class Verdict(NamedTuple):
    """An object is admitted if it has no refusals."""

    refusals: tuple[Refusal, ...] = ()
    warnings: tuple[str, ...] = ()
