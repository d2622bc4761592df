"""Running a reconcile function over a work queue.

Every recurring job of the webhook and of the pipelines is such a function. It takes a key, compares what the caches
show with what should be, and closes the gap. It does not loop, sleep or catch what it did not expect: a failure is
logged, counted and retried here, and never reaches another key or admission.
"""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Generic

import structlog
from prometheus_client import Counter

from gpufence.bugs import Component, report_bug
from gpufence.errors import UnreadableError
from gpufence.kube.errors import ApiError
from gpufence.kube.work_queue import Key, WorkQueue

RETRIES = Counter(
    "gpufence_reconcile_retries_total",
    "Times that a controller failed on one key, and will try it again. Conflicts with other writers count too.",
    ["controller"],
    registry=None,
)
_FIRST_BACKOFF_SECONDS = 0.1
log = structlog.get_logger()


class Controller(Generic[Key]):
    """`reconcile` returns the seconds until its key needs another look, or None if only a change can bring that.

    `pause_seconds` is the least time between two looks at one key.
    """

    def __init__(
        self,
        name: str,
        reconcile: Callable[[Key], Awaitable[float | None]],
        *,
        queue: WorkQueue[Key] | None = None,
        workers: int = 1,
        pause_seconds: float = 0,
        max_backoff_seconds: float = 5,
        component: Component = "controller",
    ) -> None:
        self.queue: WorkQueue[Key] = queue or WorkQueue()
        self._name = name
        self._reconcile = reconcile
        self._workers = asyncio.Semaphore(workers)
        self._pause_seconds = pause_seconds
        self._max_backoff_seconds = max_backoff_seconds
        self._component = component
        self._backoffs: dict[Key, float] = {}
        RETRIES.labels(name)

    async def run(self) -> None:
        """Runs until it is cancelled."""
        async with asyncio.TaskGroup() as group:
            while True:
                await self._workers.acquire()
                key = await self.queue.get()
                # As a callback, since a task that is cancelled before it starts runs none of its own code.
                group.create_task(self._process(key)).add_done_callback(partial(self._hand_back, key))

    async def _process(self, key: Key) -> None:
        try:
            again = await self._reconcile(key)
            self._backoffs.pop(key, None)
        except Exception as error:
            again = self._note_failure(key, error)
        finally:
            self._workers.release()
        if again is not None:
            self.queue.add(key, after=again)
        if self._pause_seconds:
            await asyncio.sleep(self._pause_seconds)

    def _hand_back(self, key: Key, _: asyncio.Task[None]) -> None:
        self.queue.done(key)

    def _note_failure(self, key: Key, error: Exception) -> float:
        """Return the seconds to wait, which double while a key keeps failing."""
        RETRIES.labels(self._name).inc()
        if not isinstance(error, ApiError | UnreadableError):
            report_bug(self._component, error, controller=self._name, key=str(key))
        elif not (isinstance(error, ApiError) and error.status == 409):
            log.warning("will try again", controller=self._name, key=str(key), error=str(error))
        backoff = self._backoffs.get(key, _FIRST_BACKOFF_SECONDS)
        self._backoffs[key] = min(2 * backoff, self._max_backoff_seconds)
        return backoff
