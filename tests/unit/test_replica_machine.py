"""Two real replicas against failed creates, lagging watches, partitions, crashes and a namespace that moves.

test_ledger_machine.py explores the pure rules further, since a step there costs far less.
"""

import pytest

from gpufence.quota import expiry
from gpufence.quota import recount as recounting
from gpufence.quota.consumer_index import ConsumerIndex
from gpufence.quota.reserving import Reserver
from gpufence_webhook.controllers.accountant import Accountant
from tests.replicas import Replicas, explore


def test_real_replicas_never_undercount_and_end_exact():
    explore(Replicas, 200)


async def never_expire(accountant, key):
    return None


@pytest.mark.parametrize(
    ("owner", "name", "without_the_rule"),
    [
        (Reserver, "result", lambda reserver: reserver._ledger),
        (ConsumerIndex, "has_seen", lambda index, reservation: False),
        (recounting, "_take_over", lambda gained, view, others: (set(), [])),
        (expiry, "RESERVATION_SECONDS", 0),
        (Accountant, "_expire", never_expire),
        (Accountant, "_pod_changed", lambda accountant, namespace, **news: None),
    ],
    ids=["1 reserve", "2 retire", "5 hand over", "6 not too soon", "6 expire", "8 release"],
)
def test_the_machine_notices_a_missing_rule(monkeypatch, owner, name, without_the_rule):
    monkeypatch.setattr(owner, name, without_the_rule)
    with pytest.raises(AssertionError):
        explore(Replicas, 300)
