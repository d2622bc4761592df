"""One live read for many concurrent requests."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=str)
Result = TypeVar("Result")


class SharedRead(Generic[Key, Result]):
    """Callers never join a read that is already under way, since it may predate what they need to see."""

    def __init__(self, read: Callable[[Key], Awaitable[Result]]) -> None:
        self._read = read
        self._next: dict[Key, asyncio.Task[Result]] = {}
        self._running: dict[Key, asyncio.Task[Result]] = {}

    async def __call__(self, key: Key) -> Result:
        if key not in self._next:
            self._next[key] = asyncio.create_task(self._run(key))
            # Every caller may have given up by the time it fails.
            self._next[key].add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(self._next[key])

    async def _run(self, key: Key) -> Result:
        if running := self._running.get(key):
            await asyncio.wait([running])
        self._running[key] = self._next.pop(key)
        try:
            return await self._read(key)
        finally:
            del self._running[key]
