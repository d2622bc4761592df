import pytest

from gpufence_pipelines.readiness import Readiness

CREATED, NOW = "2026-01-01T12:00:00Z", 1767268800 + 600


def pod(ready_since=None):
    ready = {"type": "Ready", "status": str(bool(ready_since)), "lastTransitionTime": ready_since or CREATED}
    return {"metadata": {"uid": "a", "creationTimestamp": CREATED}, "status": {"conditions": [ready]}}


def test_a_new_controller_takes_the_time_from_the_pod():
    assert Readiness().seconds_ready("service", [pod("2026-01-01T12:09:00Z")], now=NOW) == [59]


@pytest.mark.parametrize("by_the_nodes_clock", ["2026-01-01T15:10:00Z", "2026-01-01T09:10:00Z"])
def test_a_node_whose_clock_is_hours_out_neither_stalls_nor_skips_the_warm_up(by_the_nodes_clock):
    readiness = Readiness()
    assert readiness.seconds_ready("service", [pod()], now=NOW - 1) == []
    readiness.seconds_ready("service", [pod(by_the_nodes_clock)], now=NOW)
    assert readiness.seconds_ready("service", [pod(by_the_nodes_clock)], now=NOW + 30) in ([30], [31])
