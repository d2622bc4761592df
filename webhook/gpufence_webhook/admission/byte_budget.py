"""A bound on the large reviews that are in memory at once."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary

# Nearly every real review is smaller than this, and so never waits for an odd one.
SMALL_BYTES = 32 * 2**10
# The rest of the real ones are smaller than this. They never wait for another namespace's huge one.
_HUGE_BYTES = 512 * 2**10
# Parsed, a review can take 17 times its size.
_BUDGET_BYTES = 2 * 2**20


class NoRoomError(Exception):
    """A review's turn has not come in time."""


class ByteBudget:
    """Makes large reviews take turns. No namespace can take all the room, or more than one place in a queue for it."""

    def __init__(self) -> None:
        self._for_large, self._for_huge = _Room(_BUDGET_BYTES), _Room(_BUDGET_BYTES)
        self._by_namespace: WeakValueDictionary[str, _Room] = WeakValueDictionary()

    @asynccontextmanager
    async def room_for(self, size: int, *, namespace: str, deadline: float) -> AsyncIterator[None]:
        own = self._by_namespace.setdefault(namespace, _Room(_BUDGET_BYTES // 2))
        shared = self._for_huge if size > _HUGE_BYTES else self._for_large
        async with own.taken(size, deadline=deadline), shared.taken(size, deadline=deadline):
            yield


class _Room:
    def __init__(self, size: int) -> None:
        self._size = size
        self._taken = 0
        self._turn = asyncio.Lock()
        self._freed = asyncio.Event()

    @asynccontextmanager
    async def taken(self, size: int, *, deadline: float) -> AsyncIterator[None]:
        """In order of arrival. One that is larger than the whole room goes alone."""
        try:
            async with asyncio.timeout_at(deadline), self._turn:
                while self._taken and self._taken + size > self._size:
                    self._freed.clear()
                    await self._freed.wait()
                self._taken += size
        except TimeoutError as error:
            raise NoRoomError from error
        try:
            yield
        finally:
            self._taken -= size
            self._freed.set()
