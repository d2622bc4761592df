"""Finding a container's cgroup, on which the driver keeps its memory limit. Standard library only."""

import os
import re
from collections.abc import Collection
from pathlib import Path

_CONTAINER_ID = re.compile(r"(?<![0-9a-f])[0-9a-f]{64}(?![0-9a-f])")


class Cgroups:
    """The host's cgroup tree, wherever it is mounted."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._folders: dict[str, Path] = {}

    @property
    def is_v2(self) -> bool:
        return (self._root / "cgroup.controllers").exists()

    def of(self, runtime_ids: Collection[str]) -> dict[str, Path]:
        """Leaves out those that have none."""
        self._folders = {each: folder for each, folder in self._folders.items() if each in runtime_ids}
        missing = set(runtime_ids).difference(self._folders)
        for parent, folders, _ in os.walk(self._root) if missing else ():
            # CRI-O's monitor has a cgroup with the container's ID too.
            for name in (name for name in folders if "conmon" not in name):
                if (match := _CONTAINER_ID.search(name)) and match[0] in missing:
                    self._folders.setdefault(match[0], Path(parent, name))
        return self._folders
