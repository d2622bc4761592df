from gpufence.quota.expiry import Expiry
from gpufence.quota.ledger import Reservation
from gpufence.quota.pace import Pace
from tests.builders import usage

RESERVATION = Reservation("uid", "dev", "pod", usage(gpus=1))


def test_a_reservation_expires_after_a_minute_and_two_absent_reads_some_seconds_apart():
    expiry = Expiry(Pace())
    assert expiry.overdue([RESERVATION], now=100) == expiry.overdue([RESERVATION], now=159) == []
    assert expiry.overdue([RESERVATION], now=160) == [RESERVATION]
    expiry.note_absent(RESERVATION, now=160)
    expiry.note_absent(RESERVATION, now=161)
    assert not expiry.expired
    expiry.note_absent(RESERVATION, now=163)
    assert expiry.expired == {"uid"}
