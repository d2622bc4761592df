"""The queue between the informers and a controller.

It holds keys, not events: a key says only that something is worth a look, and the controller reads the rest from the
caches. So any number of changes to one object cost one look, and none can be handled out of order. Two things must
stay true. A key is never handed out twice at once. And a key that is added while it is out is handed out again.
"""

import asyncio
import time
from collections.abc import Hashable
from typing import Generic, NamedTuple, TypeVar

Key = TypeVar("Key", bound=Hashable)


class _Delay(NamedTuple):
    until: float
    timer: asyncio.TimerHandle


class WorkQueue(Generic[Key]):
    """Keys that are due, in the order they became so."""

    def __init__(self) -> None:
        self._ready: asyncio.Queue[Key] = asyncio.Queue()
        self._due: set[Key] = set()
        self._out: set[Key] = set()
        self._delays: dict[Key, _Delay] = {}

    def add(self, key: Key, *, after: float = 0) -> None:
        """Of several requests for one key, the earliest counts, and the look that follows answers them all."""
        if key in self._due:
            return
        until, delay = time.monotonic() + after, self._delays.get(key)
        if delay is not None:
            if after > 0 and delay.until <= until:
                return
            self._delays.pop(key).timer.cancel()
        if after > 0:
            self._delays[key] = _Delay(until, asyncio.get_running_loop().call_later(after, self.add, key))
            return
        self._due.add(key)
        if key not in self._out:
            self._ready.put_nowait(key)

    async def get(self) -> Key:
        """Wait for a key. The caller must hand it back with `done`."""
        key = await self._ready.get()
        self._due.remove(key)
        self._out.add(key)
        return key

    def done(self, key: Key) -> None:
        self._out.remove(key)
        if key in self._due:
            self._ready.put_nowait(key)
