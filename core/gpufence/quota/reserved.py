"""Open reservations as people see them: the quota that is taken by pods which no list shows yet."""

from typing import NamedTuple

from gpufence.quota.codec import EncodedUsage
from gpufence.quota.ledger import Batch, Ledger
from gpufence.quota.policy import Project
from gpufence.quota.usage import NOTHING


class Reserved(NamedTuple):
    """One user's open reservations in one namespace. Without names, those of namespaces that the reader may not see."""

    amounts: EncodedUsage
    namespace: str = ""
    user: str = ""
    oldest_pod: str = ""


def reserved_in(ledger: Ledger | None, project: Project) -> list[Reserved]:
    groups: dict[tuple[str, str], Reserved] = {}
    for reservation, amounts in Batch(ledger, project).reserved if ledger else ():
        key = reservation.namespace, reservation.user
        group = groups.get(key, Reserved(NOTHING, *key, oldest_pod=reservation.name))
        groups[key] = group._replace(amounts=group.amounts.plus(amounts))
    return list(groups.values())
