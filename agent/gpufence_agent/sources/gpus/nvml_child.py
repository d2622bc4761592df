"""The process in which NVML runs. For each line of container IDs that it reads, it writes a pickled Sample or error."""

import os
import pickle
import signal
import sys
from contextlib import closing
from pathlib import Path
from typing import BinaryIO

from gpufence_agent.sources.gpus.nvml import Nvml
from gpufence_agent.sources.gpus.readings import GpusUnavailableError


def _send(channel: BinaryIO, message: object) -> None:
    payload = pickle.dumps(message)
    channel.write(len(payload).to_bytes(4) + payload)
    channel.flush()


def main() -> None:
    # The agent decides when we stop, also on Ctrl-C.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # NVML prints warnings on standard output, which must not reach the channel.
    channel = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    driver_root = os.environ.get("GPUFENCE_DRIVER_ROOT")
    cgroup_root = Path(os.environ.get("GPUFENCE_CGROUP_ROOT", "/sys/fs/cgroup"))
    try:
        with closing(Nvml(driver_root=Path(driver_root) if driver_root else None, cgroup_root=cgroup_root)) as nvml:
            for line in sys.stdin:
                _send(channel, nvml.sample(line.split()))
    except GpusUnavailableError as error:
        _send(channel, error)


if __name__ == "__main__":
    main()
