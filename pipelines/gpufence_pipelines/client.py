"""The Python client.

async with PipelineClient(url, namespace="studio", name="video", ca_file="ca.crt") as client:
    async with client.use_service("image") as ready:
        ...
"""

import asyncio
import ssl
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self
from urllib.parse import quote

import aiohttp

from gpufence.kube.objects import Json
from gpufence_pipelines.errors import PipelineError, Unavailable

_OWN_TOKEN = Path("/var/run/secrets/kubernetes.io/serviceaccount/token")
_CONNECT_SECONDS = 10


@dataclass(frozen=True)
class ReadyService:
    """A service that is running, and is held for the caller."""

    name: str
    lost: asyncio.Event = field(default_factory=asyncio.Event)
    """Set if the hold ends early: it could not be renewed, or the service was stopped by force."""

    def __bool__(self) -> bool:
        return not self.lost.is_set()


class PipelineClient:
    """Failures are raised by name, from gpufence_pipelines.errors. Without a token, the pod's own is used."""

    def __init__(
        self, url: str, *, namespace: str, name: str, token: str | None = None, ca_file: str | Path | None = None
    ) -> None:
        if not url.startswith("https://"):
            raise ValueError("the URL must begin with https://, since a token is sent")
        self._root = f"{url.rstrip('/')}/namespaces/{_segment(namespace)}/pipelines/{_segment(name)}/gpu"
        self._token = token
        self._tls = ssl.create_default_context(cafile=ca_file)

    async def __aenter__(self) -> Self:
        # A transition takes as long as its services' own timeouts allow.
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS)
        self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=self._tls, limit=0), timeout=timeout)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def status(self) -> Json:
        return await self._call("GET", "status")

    async def prepare_phase(self, phase: str | int, *, force: bool = False, lock_timeout: int = 300) -> Json:
        return await self._call("POST", f"prepare-phase/{_segment(phase)}", force=force, lockTimeout=lock_timeout)

    async def ensure_service(self, service: str, *, force: bool = False) -> Json:
        return await self._call("POST", f"services/{_segment(service)}/ensure", force=force)

    async def stop_service(self, service: str, *, force: bool = False) -> Json:
        return await self._call("POST", f"services/{_segment(service)}/stop", force=force)

    @asynccontextmanager
    async def use_service(self, service: str, *, ttl: int = 60, force: bool = False) -> AsyncIterator[ReadyService]:
        """Ensures the service, and holds it until the block ends. If this process dies, the hold lasts `ttl` s more."""
        answer = await self._call("POST", f"services/{_segment(service)}/hold", ttl=ttl, force=force)
        path, ready = f"holds/{_segment(answer['hold']['id'])}", ReadyService(service)
        renewing = asyncio.create_task(self._renew(path, ready, ttl))
        try:
            yield ready
        finally:
            renewing.cancel()
            with suppress(PipelineError, TimeoutError):
                await asyncio.wait_for(self._call("DELETE", path), _CONNECT_SECONDS)

    async def _renew(self, path: str, ready: ReadyService, ttl: int) -> None:
        expires_at = time.monotonic() + ttl
        while time.monotonic() < expires_at:
            await asyncio.sleep(ttl / 4)
            began = time.monotonic()
            try:
                await asyncio.wait_for(self._call("PUT", path), ttl / 4)
                expires_at = began + ttl
            except (Unavailable, TimeoutError):
                continue
            except PipelineError:
                break
        ready.lost.set()

    async def _call(self, method: str, path: str, **query: object) -> Json:
        # Read each time, because the kubelet rotates it.
        headers = {"Authorization": f"Bearer {self._token or _OWN_TOKEN.read_text().strip()}"}
        params = {name: str(value).lower() for name, value in query.items()}
        try:
            async with self._session.request(
                method, f"{self._root}/{path}", params=params, headers=headers
            ) as response:
                document: Json = await response.json()
        except aiohttp.ClientError as error:
            raise Unavailable(f"cannot reach the pipeline controller: {error}") from error
        if not response.ok:
            raise PipelineError.from_json(document)
        return document


def _segment(value: str | int) -> str:
    return quote(str(value), safe="")
