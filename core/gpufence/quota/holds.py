"""Keeping an ended pod's quota for its user's next pod."""

from collections.abc import Iterable
from typing import NamedTuple

from gpufence.quota.usage import NOTHING, Usage


class Hold(NamedTuple):
    """The quota of a pod that has ended, kept for its user."""

    user: str
    charge: Usage
    since: float
    """When the pod ended, in seconds since the epoch."""


class Change(NamedTuple):
    """A pod that began, or with `ended_at`, one that ended."""

    user: str
    charge: Usage
    ended_at: float | None


def updated_holds(holds: Iterable[Hold], changes: Iterable[Change], *, ended_after: float) -> tuple[Hold, ...]:
    """A new pod uses up its user's holds, oldest first, so that the two are never counted side by side."""
    kept = [hold for hold in holds if hold.since > ended_after]
    # The end of a pod that is stuck Terminating has no version of its own, and so may be given more than once.
    known = {(hold.user, hold.since) for hold in kept}
    for user, charge, ended_at in changes:
        if ended_at is None:
            for index, hold in enumerate(kept):
                if hold.user == user:
                    kept[index], charge = hold._replace(charge=hold.charge.beyond(charge)), charge.beyond(hold.charge)
            kept = [hold for hold in kept if hold.charge.of_model("") != NOTHING]
        elif user and ended_at > ended_after and (user, ended_at) not in known:
            kept.append(Hold(user, charge, ended_at))
    return tuple(kept)


def held_by_user(holds: Iterable[Hold]) -> dict[str, Usage]:
    held: dict[str, Usage] = {}
    for hold in holds:
        held[hold.user] = held.get(hold.user, NOTHING).plus(hold.charge)
    return held
