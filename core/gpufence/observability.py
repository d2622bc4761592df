"""Logs, metrics and probes, the same in every long-running process."""

import logging
import ssl
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import structlog
from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, ProcessCollector, generate_latest

from gpufence.bugs import INTERNAL_ERRORS
from gpufence.errors import UnhealthyError
from gpufence.kube.controller import RETRIES


def configure_logging() -> None:
    """One JSON object a line on standard error, for libraries' warnings too."""
    stamps: list[structlog.typing.Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso", utc=True),
        structlog.processors.format_exc_info,
    ]
    renderer = structlog.processors.JSONRenderer()
    structlog.configure(
        processors=[*stamps, renderer],
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )
    handler = logging.StreamHandler()
    handler.setFormatter(structlog.stdlib.ProcessorFormatter(processor=renderer, foreign_pre_chain=stamps))
    handler.addFilter(lambda record: not _is_hang_up(record))
    logging.basicConfig(handlers=[handler], level=logging.WARNING)


def _is_hang_up(record: logging.LogRecord) -> bool:
    """uvloop reports it as a fatal error when a caller has given up during a stall, and closed its TLS connection."""
    cause = str(record.exc_info[1]) if record.exc_info else ""
    return record.getMessage().startswith("Fatal error on SSL protocol") and cause.endswith("the handler is closed")


async def listen(runner: web.AppRunner, host: str | None, port: int, *, tls: ssl.SSLContext | None = None) -> None:
    try:
        await web.TCPSite(runner, host, port, ssl_context=tls, backlog=1024).start()
    except OSError as error:
        raise UnhealthyError(f"cannot listen on {host or ''}:{port}: {error.strerror}") from error


@asynccontextmanager
async def serve_probes(
    *, host: str | None, port: int, registry: CollectorRegistry, is_ready: Callable[[], bool]
) -> AsyncIterator[None]:
    """Serve /metrics, /healthz and /readyz."""
    ProcessCollector(registry=registry)
    registry.register(INTERNAL_ERRORS)
    registry.register(RETRIES)

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(registry), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def healthz(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(_: web.Request) -> web.Response:
        return web.Response(text="ok\n") if is_ready() else web.Response(status=503, text="not ready\n")

    app = web.Application()
    app.add_routes([web.get("/metrics", metrics), web.get("/healthz", healthz), web.get("/readyz", readyz)])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await listen(runner, host, port)
        yield
    finally:
        await runner.cleanup()
