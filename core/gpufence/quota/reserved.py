"""Open reservations as people see them: the quota that is taken by pods which no list shows yet."""

from itertools import chain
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
    is_loan: bool = False
    """For another project's pods, which are still gated."""


def reserved_in(ledger: Ledger | None, project: Project) -> list[Reserved]:
    if ledger is None:
        return []
    own = ((reservation, amounts, False) for reservation, amounts in Batch(ledger, project).reserved)
    groups: dict[tuple[str, str, bool], Reserved] = {}
    for reservation, amounts, is_loan in chain(own, ((loan, loan.charge, True) for loan in ledger.loans)):
        key = reservation.namespace, reservation.user, is_loan
        group = groups.get(key, Reserved(NOTHING, reservation.namespace, reservation.user, reservation.name, is_loan))
        groups[key] = group._replace(amounts=group.amounts.plus(amounts))
    return list(groups.values())
