"""A bound on the large reviews that are in memory at once."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

# Nearly every real review is smaller than this, and so never waits for an odd one.
_SMALL_BYTES = 32 * 2**10
# Parsed, a review can take 17 times its size.
_BUDGET_BYTES = 2 * 2**20


class ByteBudget:
    """Makes large reviews take turns."""

    def __init__(self) -> None:
        self._taken = 0
        self._turn = asyncio.Lock()
        self._freed = asyncio.Event()

    @asynccontextmanager
    async def room_for(self, size: int, *, deadline: float) -> AsyncIterator[None]:
        """In order of arrival. One that is larger than the whole budget goes alone. Raises TimeoutError."""
        if size <= _SMALL_BYTES:
            yield
            return
        async with asyncio.timeout_at(deadline), self._turn:
            while self._taken and self._taken + size > _BUDGET_BYTES:
                self._freed.clear()
                await self._freed.wait()
            self._taken += size
        try:
            yield
        finally:
            self._taken -= size
            self._freed.set()
