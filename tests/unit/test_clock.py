"""Deadlines that the API server set are judged by its clock, not ours."""

import time
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest

from gpufence.kube.clock import ServerClock


def date_header(**skew):
    return format_datetime(datetime.now(UTC) + timedelta(**skew), usegmt=True)


@pytest.mark.parametrize("hours", [-3, 0, 3])
def test_it_follows_the_api_servers_date_and_no_step_of_our_own_clock(monkeypatch, hours):
    clock, real = ServerClock(), time.time()
    clock.observe(date_header(hours=hours))
    monkeypatch.setattr(time, "time", lambda: real + 10**6)
    assert clock.now() == pytest.approx(real + hours * 3600, abs=3)
