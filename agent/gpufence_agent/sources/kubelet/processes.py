"""Whose a host process is, from its cgroup."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

# Not anchored on "kubepods": from a private cgroup namespace a path reads /../../pod<uid>/<id>.
_POD_UID = re.compile(r"pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12})")
_CONTAINER_ID = re.compile(r"(?<![0-9a-f])[0-9a-f]{64}(?![0-9a-f])")
# The kernel cuts a process's name to 15 characters.
_MPS_SERVER_NAME = "nvidia-cuda-mps"


class ProcessOwner(NamedTuple):
    """The container that a process runs in."""

    pod_uid: str = ""
    """Empty for a process of the host itself."""
    runtime_id: str = ""
    is_mps_server: bool = False


def parse_cgroup(text: str) -> tuple[str, str]:
    """The pod UID and container ID, innermost first because a node may itself be a container."""
    for line in text.splitlines():
        if pods := list(_POD_UID.finditer(line)):
            containers = _CONTAINER_ID.findall(line, pods[-1].end())
            return pods[-1][1].replace("_", "-"), containers[-1] if containers else ""
    return "", ""


def find_owners(pids: Iterable[int], *, proc: Path = Path("/proc")) -> dict[int, ProcessOwner]:
    """Read afresh each time, since PIDs are reused. A process that cannot be seen is left out."""
    owners = {}
    for pid in pids:
        try:
            pod_uid, runtime_id = parse_cgroup((proc / f"{pid}/cgroup").read_text(errors="replace"))
            name = (proc / f"{pid}/comm").read_text(errors="replace").strip()
        except OSError:
            continue
        owners[pid] = ProcessOwner(pod_uid, runtime_id, is_mps_server=name == _MPS_SERVER_NAME)
    return owners
