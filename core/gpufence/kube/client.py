"""Requests to the API server. The official client's generated models are never loaded."""

import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp
import orjson
from kubernetes.aio.utils.retry import on_retry_after_error, retry_after_backoff, retry_after_seconds

from gpufence.kube.clock import ServerClock
from gpufence.kube.credentials import Access, load_access
from gpufence.kube.errors import ApiError
from gpufence.kube.objects import Json
from gpufence.kube.parsing import parse_json
from gpufence.kube.proxies import proxy_for

Params = Mapping[str, str]

_FIRST_PAGE_ITEMS = 250
_MAX_PAGE_ITEMS = 2000
# Parsed, a page can take 17 times its size.
_MAX_PAGE_BYTES = 4 * 2**20
_REQUEST_SECONDS = 30
_WATCH_SECONDS = 60
_CONNECT_SECONDS = 5


@dataclass(frozen=True, kw_only=True)
class Credentials:
    """How to reach the API server, for a client other than this one."""

    server: str
    authorization: str | None
    ca_path: str | None
    certificate_path: str | None
    key_path: str | None
    verify: bool


class Api:
    """A connection to the API server. Every failure is an ApiError."""

    def __init__(self, access: Access, session: aiohttp.ClientSession) -> None:
        self._access = access
        self._proxy = proxy_for(access.configuration.host, access.configuration.proxy)
        self._session = session
        self.namespace = access.namespace
        """That of the kubeconfig context, or of the pod."""
        self.clock = ServerClock()
        self.on_warning: Callable[[str], None] = lambda warning: None

    async def credentials(self) -> Credentials:
        configuration = self._access.configuration
        return Credentials(
            server=configuration.host,
            authorization=await self._access.authorization(),
            ca_path=configuration.ssl_ca_cert,
            certificate_path=configuration.cert_file,
            key_path=configuration.key_file,
            verify=configuration.verify_ssl,
        )

    async def get(self, path: str, params: Params | None = None) -> Any:
        return await self.request("GET", path, params=params)

    async def find(self, path: str) -> Any | None:
        try:
            return await self.get(path)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def patch(self, path: str, body: Json, *, strategic: bool = False) -> Json:
        content_type = f"application/{'strategic-' if strategic else ''}merge-patch+json"
        return await self.request("PATCH", path, body, content_type=content_type)

    async def request(
        self,
        method: str,
        path: str,
        body: Json | None = None,
        *,
        params: Params | None = None,
        content_type: str = "application/json",
        seconds: float = _REQUEST_SECONDS,
    ) -> Json:
        async with self._open(method, path, body, params, content_type, seconds) as response:
            document: Json = parse_json(await response.read())
            return document

    async def text(self, path: str) -> str:
        async with self._open("GET", path, None, None, "application/json", _REQUEST_SECONDS) as response:
            return await response.text(errors="replace")

    async def pages(self, path: str, params: Params | None = None) -> AsyncIterator[Json]:
        """A consistent list, a few MiB at a time.

        The API server limits a page by its number of objects, and anyone can make theirs large. So a page that turns
        out too large is abandoned, and asked for again with fewer.
        """
        query, limit = dict(params or {}), _FIRST_PAGE_ITEMS
        while True:
            page, size = await self._page(path, query, limit)
            if page is None:
                limit = max(1, limit // 8)
                continue
            yield page
            if not (token := page["metadata"].get("continue")):
                return
            query["continue"] = token
            if count := len(page["items"] or ()):
                limit = max(1, min(count * _MAX_PAGE_BYTES // (2 * size), _MAX_PAGE_ITEMS))

    async def _page(self, path: str, query: Params, limit: int) -> tuple[Json | None, int]:
        """The page and its size in bytes. None if it is too large, and has more than one object."""
        data, query = bytearray(), {**query, "limit": str(limit)}
        async with self._open("GET", path, None, query, "application/json", _REQUEST_SECONDS) as response:
            async for chunk in response.content.iter_any():
                data += chunk
                if len(data) > _MAX_PAGE_BYTES and limit > 1:
                    return None, len(data)
            return parse_json(data), len(data)

    async def each(self, path: str, params: Params | None = None) -> AsyncIterator[Any]:
        """For lists of what any user can make, such as pods: keep only what you need of each."""
        async for page in self.pages(path, params):
            for item in page["items"] or ():
                yield item

    async def items(self, path: str, params: Params | None = None) -> list[Any]:
        return [item async for item in self.each(path, params)]

    async def watch(self, path: str, params: Params, *, since: int) -> AsyncGenerator[Json, None]:
        """Events for about a minute. The bound also uncovers a connection that died silently."""
        query = {
            **params,
            "watch": "true",
            "resourceVersion": str(since),
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(_WATCH_SECONDS),
        }
        async with self._open("GET", path, None, query, "application/json", _WATCH_SECONDS + 10) as response:
            pending = b""
            async for chunk in response.content.iter_any():
                *lines, pending = (pending + chunk).split(b"\n")
                for line in lines:
                    event = parse_json(line)
                    if event["type"] == "ERROR":
                        raise ApiError(event["object"].get("code", 500), event["object"].get("message", ""))
                    yield event

    @asynccontextmanager
    async def _open(
        self, method: str, path: str, body: Json | None, params: Params | None, content_type: str, seconds: float
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        send = partial(self._send, method, path, body, params, content_type, seconds)
        try:
            try:
                response = await send()
            except ApiError as error:
                if error.status != 401 or self._access.plugin is None:
                    raise
                self._access.plugin.forget()
                response = await send()
            async with response:
                yield response
        except (aiohttp.ClientError, TimeoutError, orjson.JSONDecodeError) as error:
            # A proxy's address may hold a password.
            cause = re.sub(r"//[^/@\s]*@", "//", str(error)) or "no answer in time"
            raise ApiError(0, f"cannot reach the cluster at {self._access.configuration.host}: {cause}") from error

    async def _send(
        self, method: str, path: str, body: Json | None, params: Params | None, content_type: str, seconds: float
    ) -> aiohttp.ClientResponse:
        """Wait whenever the server is too busy and says for how long, but not beyond `seconds`."""
        configuration, headers = self._access.configuration, {"Content-Type": content_type}
        if authorization := await self._access.authorization():
            headers["Authorization"] = authorization
        deadline = time.monotonic() + seconds

        async def attempt() -> aiohttp.ClientResponse:
            response = await self._session.request(
                method,
                configuration.host + path,
                params=params,
                data=None if body is None else orjson.dumps(body),
                headers=headers,
                proxy=self._proxy,
                server_hostname=configuration.tls_server_name,
                timeout=aiohttp.ClientTimeout(max(0.1, deadline - time.monotonic()), sock_connect=_CONNECT_SECONDS),
            )
            return await self._checked(response, path)

        response: aiohttp.ClientResponse = await on_retry_after_error(
            retry_after_backoff(), partial(_is_worth_waiting, deadline=deadline), attempt
        )
        return response

    async def _checked(self, response: aiohttp.ClientResponse, path: str) -> aiohttp.ClientResponse:
        if date := response.headers.get("Date"):
            self.clock.observe(date)
        for warning in response.headers.getall("Warning", ()):
            self.on_warning(re.sub(r"\\(.)", r"\1", warning.partition(' "')[2].removesuffix('"')))
        if response.status < 400:
            return response
        async with response:
            message = await response.text(errors="replace")
        # A proxy or gateway may answer with anything but a Status.
        with suppress(ValueError, KeyError, TypeError):
            message = orjson.loads(message)["message"]
        raise ApiError(response.status, str(message).strip(), path=path, headers=response.headers)


def _is_worth_waiting(error: Exception, *, deadline: float) -> bool:
    # A refused eviction is a 429 too, and its caller has other pods to try.
    if not isinstance(error, ApiError) or error.status != 429 or "disruption budget" in str(error):
        return False
    pause: float | None = retry_after_seconds(error)
    return pause is not None and time.monotonic() + pause < deadline


@asynccontextmanager
async def connect(*, kubeconfig: Path | None = None, context: str | None = None) -> AsyncIterator[Api]:
    access = await load_access(kubeconfig, context)
    # Without trust_env, which would also read ~/.netrc.
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(ssl=access.tls),
        headers=[("User-Agent", "gpufence"), ("Accept", "application/json"), *access.headers],
    ) as session:
        yield Api(access, session)
