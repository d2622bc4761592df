"""Running kopf so that it uses only our credentials, outlasts API outages and drains before it stops."""

import asyncio
import itertools
import os
import signal
from datetime import UTC, datetime, timedelta
from typing import Any

import kopf

from gpufence.kube.client import Api

# Time for Service endpoints to drop this replica, and for clients to leave their open connections.
DRAIN_SECONDS = 3.0
_LOGIN_LIFETIME = timedelta(minutes=5)


async def run_operator(
    api: Api, registry: kopf.OperatorRegistry, settings: kopf.OperatorSettings, *, draining: asyncio.Event
) -> None:
    """Return a few seconds after SIGTERM or SIGINT, which set `draining` at once."""
    loop = asyncio.get_running_loop()
    stop = asyncio.Event()
    settings.posting.enabled = False
    settings.scanning.disabled = True
    settings.networking.error_backoffs = itertools.repeat(1.0)
    settings.watching.server_timeout = 300
    settings.watching.client_timeout = 310

    def drain() -> None:
        draining.set()
        loop.call_later(DRAIN_SECONDS, stop.set)

    @kopf.on.login(registry=registry)
    async def login(**_: Any) -> kopf.ConnectionInfo:
        credentials = await api.credentials()
        scheme, _space, token = (credentials.authorization or "").partition(" ")
        return kopf.ConnectionInfo(
            server=credentials.server,
            ca_path=credentials.ca_path,
            insecure=not credentials.verify,
            certificate_path=credentials.certificate_path,
            private_key_path=credentials.key_path,
            scheme=scheme or None,
            token=token or None,
            # Service account tokens rotate, so ask for the current one now and then.
            expiration=datetime.now(UTC) + _LOGIN_LIFETIME,
        )

    ours = asyncio.all_tasks()
    # kopf would otherwise make its identity from the user's name, and the image's UID has none.
    os.environ.setdefault("POD_ID", "gpufence")
    tasks = await kopf.spawn_tasks(
        registry=registry, settings=settings, standalone=True, clusterwide=True, stop_flag=stop
    )
    # In place of the handlers that kopf has just installed, which would close the listener at once.
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, drain)
    await kopf.run_tasks(tasks, ignored=ours)
