"""NVML under a deadline. A stuck call cannot be cancelled, but the process that made it can be abandoned."""

import asyncio
import pickle
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import Sequence
from contextlib import suppress

from gpufence_agent.sources.gpus.readings import GpusHungError, GpusUnavailableError, Sample

# Without persistence mode, starting NVML first initialises every GPU.
_START_FACTOR = 3
_EXIT_SECONDS = 2.0


class NvmlProcess:
    """NVML in a child process, which can be abandoned when the driver hangs."""

    def __init__(self, *, deadline_seconds: float) -> None:
        self._deadline_seconds = deadline_seconds
        self._child: Process | None = None
        self._abandoned = False

    async def sample(self, containers: Sequence[str] = ()) -> Sample:
        deadline = self._deadline_seconds
        if self._child is not None and self._abandoned and self._child.returncode is None:
            # It is in uninterruptible sleep. Another child would only join it there.
            raise GpusHungError("an earlier NVML call is still stuck in the driver")
        if self._child is None or self._child.returncode is not None:
            command = (sys.executable, "-P", "-m", "gpufence_agent.sources.gpus.nvml_child")
            self._child = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE)
            self._abandoned = False
            deadline *= _START_FACTOR
        try:
            async with asyncio.timeout(deadline):
                answer = await _ask(self._child, containers)
        except TimeoutError:
            await self._abandon(self._child)
            raise GpusHungError(f"NVML did not answer within {deadline:g} s") from None
        except (asyncio.IncompleteReadError, ConnectionError):
            await self._abandon(self._child)
            raise GpusHungError(f"the NVML process ended with status {self._child.returncode}") from None
        if isinstance(answer, GpusUnavailableError):
            raise answer
        return answer

    async def aclose(self) -> None:
        """End of input makes the child shut NVML down, which frees the driver for an upgrade."""
        if (child := self._child) is not None and child.stdin is not None:
            child.stdin.close()
            if not await _exited(child):
                await self._abandon(child)

    async def _abandon(self, child: Process) -> None:
        self._abandoned = True
        with suppress(ProcessLookupError):
            child.kill()
        await _exited(child)


async def _ask(child: Process, containers: Sequence[str]) -> Sample | GpusUnavailableError:
    assert child.stdin is not None and child.stdout is not None
    child.stdin.write(f"{' '.join(containers)}\n".encode())
    size = int.from_bytes(await child.stdout.readexactly(4))
    answer: Sample | GpusUnavailableError = pickle.loads(await child.stdout.readexactly(size))
    return answer


async def _exited(child: Process) -> bool:
    with suppress(TimeoutError):
        await asyncio.wait_for(child.wait(), _EXIT_SECONDS)
    return child.returncode is not None
