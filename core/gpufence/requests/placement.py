"""Where a grant is real, as data. gpufence.admission decides it, and writes it as node affinity."""

from typing import NamedTuple


class Placement(NamedTuple):
    """Which nodes a GPU pod may go to. None may go to a node whose health is `failed`."""

    barred: tuple[str, ...] = ()
    """Ways of sharing."""
    only_mps: bool = False
    memory_mib: int = 0
    """What one unit must be able to get."""
    smaller_shares_mib: tuple[int, ...] = ()
    """Those of known nodes that are too small, and that the label in whole GiB does not rule out."""
    rounds_up: bool = False
    """Whether to rule out the shares of the same whole GiB too, since one that comes later may be smaller."""
    smaller_thread_shares: tuple[int, ...] = ()
    needs_hard_limits: bool = False
    avoided: str = ""
    """A way of sharing to use only if need be."""

    def allows(self, sharing: str | None) -> bool:
        return sharing not in self.barred and (sharing == "mps" or not self.only_mps)
