"""Waiting for a condition, never for a time."""

import time
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")


def wait_for(probe: Callable[[], Result | None], what: str = "", *, seconds: float = 60, pause: float = 0.05) -> Result:
    """The first true result of `probe`."""
    deadline = time.monotonic() + seconds
    while not (result := probe()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds:g} s for {what or probe}; the last result was {result!r}")
        time.sleep(pause)
    return result
