"""An HTTPS server that loses no request to a certificate rotation or a shutdown.

kopf's own server drops its listener to reload a certificate, and refuses bodies above 1 MiB.
"""

import asyncio
import base64
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import structlog
from aiohttp import web
from cryptography import x509

from gpufence.errors import InputError
from gpufence.observability import listen

_RELOAD_SECONDS = 1.0
_FINISH_SECONDS = 10.0
# Longer than the API server keeps an idle connection, so that we never close one just as it is reused.
_KEEPALIVE_SECONDS = 300.0
log = structlog.get_logger()


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    """The command-line options of a process that serves HTTPS."""

    host: str | None
    port: int
    tls_cert: Path
    tls_key: Path
    metrics_port: int

    @property
    def identity(self) -> str:
        """A restarted container gets the same, and so takes its Lease back without waiting for it to expire."""
        return f"{socket.gethostname()}_{self.host or ''}:{self.port}"


class Certificate:
    """A key pair on disk. New connections use the latest pair that loads."""

    def __init__(self, cert_file: Path, key_file: Path) -> None:
        self._cert_file, self._key_file = cert_file, key_file
        self._loaded = b""
        self.expires_at = 0.0
        self._reload()
        self.listening_context = self._current
        self.listening_context.sni_callback = self._use_current

    async def follow(self) -> None:
        complaint = ""
        while True:
            await asyncio.sleep(_RELOAD_SECONDS)
            try:
                self._reload()
                complaint = ""
            except InputError as error:
                if str(error) != complaint:
                    log.warning("keeping the previous certificate", error=str(error))
                complaint = str(error)

    def _reload(self) -> None:
        try:
            chain = self._cert_file.read_bytes()
            if chain and chain == self._loaded:
                return
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(self._cert_file, self._key_file)
            self.expires_at = x509.load_pem_x509_certificate(chain).not_valid_after_utc.timestamp()
        except (OSError, ValueError) as error:
            raise InputError(f"cannot load {self._cert_file} with {self._key_file}: {error}") from error
        self._current, self._loaded = context, chain
        log.info("certificate loaded", file=str(self._cert_file))

    def _use_current(self, connection: ssl.SSLObject | ssl.SSLSocket, _name: str | None, _: ssl.SSLContext) -> None:
        connection.context = self._current


def authority_expiry(ca_bundle: str) -> float | None:
    """When the last CA in a webhook configuration's bundle expires. None if the system's own CAs are used."""
    if not ca_bundle:
        return None
    certificates = x509.load_pem_x509_certificates(base64.b64decode(ca_bundle))
    return max(each.not_valid_after_utc.timestamp() for each in certificates)


@asynccontextmanager
async def serve_https(
    app: web.Application, options: ServerOptions, certificate: Certificate, *, draining: asyncio.Event
) -> AsyncIterator[None]:
    """Once `draining` is set, each answer closes its connection, which moves its client to another replica."""

    async def close_when_draining(_: web.Request, response: web.StreamResponse) -> None:
        if draining.is_set():
            response.headers["Connection"] = "close"

    app.on_response_prepare.append(close_when_draining)
    runner = web.AppRunner(
        app,
        access_log=None,
        shutdown_timeout=_FINISH_SECONDS,
        keepalive_timeout=_KEEPALIVE_SECONDS,
        # A request that its caller has given up on must not go on to reserve quota.
        handler_cancellation=True,
    )
    await runner.setup()
    following = asyncio.create_task(certificate.follow())
    try:
        await listen(runner, options.host, options.port, tls=certificate.listening_context)
        yield
    finally:
        following.cancel()
        await runner.cleanup()
