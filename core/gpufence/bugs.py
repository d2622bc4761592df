"""Keeping a bug of ours to the one object or round that met it.

A process that ends on an odd object meets it again after its restart, and so does every other replica. So each loop
and handler catches what it did not expect, and makes it visible: a traceback in the log, and a metric.
"""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, get_args

import structlog
from prometheus_client import Counter

Component = Literal["admission", "cache", "ledger", "controller", "agent"]

INTERNAL_ERRORS = Counter(
    "gpufence_internal_errors_total",
    f"Bugs of gpufence's own, each with a traceback in the log. component is one of {', '.join(get_args(Component))}.",
    ["component"],
    registry=None,
)
# An alert on the increase would miss the first error of a series that did not exist before.
for _component in get_args(Component):
    INTERNAL_ERRORS.labels(_component)

log = structlog.get_logger()


def report_bug(component: Component, error: Exception, **about: object) -> None:
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    INTERNAL_ERRORS.labels(component).inc()
    # The error's own text is left out: it could quote a pod, and with it a secret.
    frames = "".join(traceback.format_tb(error.__traceback__))
    trace = f"Traceback (most recent call last):\n{frames}{type(error).__name__}"
    log.error("internal error", component=component, exception=trace, **about)


@contextmanager
def contained(component: Component, **about: object) -> Iterator[None]:
    """Report an unexpected error in the block, and go on after it."""
    try:
        yield
    except Exception as error:
        report_bug(component, error, **about)
