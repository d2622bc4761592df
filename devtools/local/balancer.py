"""What a Service does for the webhook's replicas: each new connection goes to the next one that is ready.

python -m devtools.local.balancer PORT BACKEND_PORT:METRICS_PORT...
"""

import asyncio
import itertools
import sys
from contextlib import suppress

import uvloop

from devtools.local.processes import fetch


async def _pipe(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        while chunk := await reader.read(2**16):
            writer.write(chunk)
            await writer.drain()
    writer.close()


async def balance(port: int, metrics_ports: dict[int, int]) -> None:
    ready = dict.fromkeys(metrics_ports, True)
    turns = itertools.count()

    async def probe(backend: int) -> None:
        while True:
            url = f"http://127.0.0.1:{metrics_ports[backend]}/readyz"
            ready[backend] = bool(await asyncio.to_thread(fetch, url))
            await asyncio.sleep(0.2)

    async def forward(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        backends, turn = list(ready), next(turns) % len(ready)
        for backend in sorted(backends[turn:] + backends[:turn], key=lambda backend: not ready[backend]):
            with suppress(OSError):
                their_reader, their_writer = await asyncio.open_connection("127.0.0.1", backend)
                await asyncio.gather(_pipe(reader, their_writer), _pipe(their_reader, writer))
                return
        writer.close()

    async with await asyncio.start_server(forward, "127.0.0.1", port, backlog=1024):
        await asyncio.gather(*map(probe, ready))


if __name__ == "__main__":
    pairs = (argument.split(":") for argument in sys.argv[2:])
    uvloop.run(balance(int(sys.argv[1]), {int(backend): int(metrics) for backend, metrics in pairs}))
