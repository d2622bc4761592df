"""A list-and-watch cache that keeps a small record per object, and tells its subscribers of each change.

Its records must never go back in time, and must reflect every change up to `version`: the ledger's stamps rest on that.

kopf's indexes will not do: they fill after admission starts, keep deleted objects after a relist, and take
quadratic time to build. And an object that kopf's own watch cannot parse ends the process.
"""

import asyncio
import random
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, aclosing, contextmanager, suppress
from typing import Any, Generic, TypeVar

import structlog

from gpufence.bugs import contained, report_bug
from gpufence.kube.client import Api, Params
from gpufence.kube.errors import ApiError
from gpufence.kube.objects import Body, Json

Record = TypeVar("Record")
_Listener = TypeVar("_Listener")
Listener = Callable[[Record | None, Record | None], None]
"""Given the old record and the new one."""

_MAX_BACKOFF_SECONDS = 2.0
_ABSENT_KIND_SECONDS = 60
_SHORTEST_WATCH_SECONDS = 1
log = structlog.get_logger()


def version_of(body: Body) -> int:
    return int(body["metadata"]["resourceVersion"])


@contextmanager
def listening(listeners: list[_Listener], listener: _Listener) -> Iterator[None]:
    listeners.append(listener)
    try:
        yield
    finally:
        listeners.remove(listener)


def _key(body: Body) -> str:
    metadata = body["metadata"]
    return f"{metadata['namespace']}/{metadata['name']}" if "namespace" in metadata else str(metadata["name"])


class Informer(Generic[Record]):
    """The objects of one kind. `convert` makes a record of each, or returns None for one of no interest.

    An error in that, or in a listener, concerns only that object. The others go on.
    """

    def __init__(
        self,
        api: Api,
        path: str,
        *,
        convert: Callable[[Any], Record | None],
        on_change: Listener[Record] | None = None,
        params: Params | None = None,
        optional: bool = False,
    ) -> None:
        """`optional` is for a kind that the cluster may not have. It then counts as having no objects."""
        self._optional = optional
        self.is_served = True
        self._api = api
        self._path = path
        self._convert = convert
        self._listeners = [on_change] if on_change else []
        self._params = params or {}
        self._ahead: dict[str, int] = {}
        self._relist_waiters: list[asyncio.Future[None]] = []
        self._watching: asyncio.Timeout | None = None
        self._heard_at = time.monotonic()
        self.records: dict[str, Record] = {}
        self.version = 0
        """The records reflect every change up to this resourceVersion."""
        self.synced = asyncio.Event()

    @property
    def age_seconds(self) -> float:
        """Since the API server was last heard from. A quiet but healthy watch stays under about a minute."""
        return time.monotonic() - self._heard_at

    def subscription(self, listener: Listener[Record]) -> AbstractContextManager[None]:
        """The listener hears of changes from now on, and not of the records that are there already."""
        return listening(self._listeners, listener)

    async def relist(self) -> None:
        """Return once a consistent list that began after this call has replaced the records."""
        waiter = asyncio.get_running_loop().create_future()
        self._relist_waiters.append(waiter)
        if self._watching is not None and not self._watching.expired():
            self._watching.reschedule(0)
        await waiter

    def offer(self, body: Body) -> None:
        """Take a newer copy of a known object, from a write or a read, ahead of the watch."""
        key, version = _key(body), version_of(body)
        if key in self.records and version > max(self.version, self._ahead.get(key, 0)):
            self._ahead[key] = version
            self._set(key, self._record_of(body))

    def convert_again(self, body: Body) -> None:
        """For a record that depends on the time too. `body` must be the one that it was made from."""
        self._set(_key(body), self._record_of(body))

    async def run(self) -> None:
        """Outlasts any API outage, and any error of our own."""
        needs_list, failures = True, 0
        while True:
            try:
                if needs_list or self._relist_waiters:
                    await self._list()
                    needs_list = False
                else:
                    await self._watch()
                    # Not after a list: a watch that keeps failing would then have the server list without a pause.
                    failures = 0
                continue
            except ApiError as error:
                if self._optional and error.status == 404:
                    await self._wait_for_the_kind()
                    needs_list = True
                    continue
                # Besides 410 Gone, a 504 says that our version is ahead of the server's, as after an etcd restore.
                needs_list = needs_list or error.status in (410, 504)
                if not failures or error.status == 410:
                    log.warning("watch interrupted", path=self._path, status=error.status, error=str(error))
            except Exception as error:
                needs_list = True
                report_bug("cache", error, path=self._path)
            failures += 1
            await asyncio.sleep(min(0.05 * 2 ** min(failures, 8), _MAX_BACKOFF_SECONDS) * random.uniform(0.5, 1))

    async def _list(self) -> None:
        waiters = list(self._relist_waiters)
        listed: dict[str, Record] = {}
        async for page in self._api.pages(self._path, self._params):
            version = version_of(page)
            for body in page["items"] or ():
                if (record := self._record_of(body)) is not None:
                    listed[_key(body)] = record
        self.is_served = True
        self._replace_all(listed, version, waiters)

    async def _wait_for_the_kind(self) -> None:
        self.is_served = False
        self._replace_all({}, 0, list(self._relist_waiters))
        with suppress(TimeoutError):
            # relist() ends this as it would a watch.
            async with asyncio.timeout(_ABSENT_KIND_SECONDS) as self._watching:
                await asyncio.Event().wait()
        self._watching = None

    def _replace_all(self, listed: dict[str, Record], version: int, waiters: list[asyncio.Future[None]]) -> None:
        self.version, self._heard_at = version, time.monotonic()
        self._ahead.clear()
        for key in self.records.keys() | listed.keys():
            self._set(key, listed.get(key))
        self.synced.set()
        for waiter in waiters:
            self._relist_waiters.remove(waiter)
            if not waiter.done():
                waiter.set_result(None)

    async def _watch(self) -> None:
        began, version = time.monotonic(), self.version
        try:
            async with (
                asyncio.timeout(None) as self._watching,
                aclosing(self._api.watch(self._path, self._params, since=self.version)) as events,
            ):
                async for event in events:
                    self._apply(event["type"], event["object"])
            if self.version == version and time.monotonic() - began < _SHORTEST_WATCH_SECONDS:
                raise ApiError(0, "the watch ended at once")
            self._heard_at = time.monotonic()
        except TimeoutError:
            pass  # relist() ended the watch.
        finally:
            self._watching = None

    def _apply(self, event_type: str, body: Json) -> None:
        version = version_of(body)
        self.version, self._heard_at = max(self.version, version), time.monotonic()
        if event_type == "BOOKMARK":
            return
        key = _key(body)
        if event_type == "DELETED":
            # Its last state may hold news, and may be all that we ever see of it.
            self._ahead.pop(key, None)
            self._set(key, self._record_of(body))
            self._set(key, None)
        elif version > self._ahead.get(key, 0):
            self._ahead.pop(key, None)
            self._set(key, self._record_of(body))

    def _record_of(self, body: Body) -> Record | None:
        try:
            return self._convert(body)
        except Exception as error:
            report_bug("cache", error, path=self._path, key=_key(body))
            return self.records.get(_key(body))

    def _set(self, key: str, record: Record | None) -> None:
        old = self.records.get(key)
        if old == record:
            return
        if record is None:
            del self.records[key]
        else:
            self.records[key] = record
        for listener in self._listeners:
            with contained("cache", path=self._path, key=key):
                listener(old, record)
