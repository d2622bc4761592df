"""Replicas that die, stall, stop or change certificates under load."""

import signal
import ssl

import pytest

from devtools.waiting import wait_for
from tests.churn import churn

REPLICAS = 3


def accountants(installation):
    return [webhook for webhook in installation.webhooks if webhook.metric("gpufence_accountant")]


def test_kill_9_of_a_standby_and_then_of_the_accountant(installation, new_team):
    team = new_team(quota={"gpus": 15})
    with churn(team) as load:
        (accountant,) = accountants(installation)
        standby = next(each for each in installation.webhooks if each is not accountant)
        load.spread_to(installation.webhooks)
        wait_for(lambda: any(each.metric("gpufence_ledger_conflicts_total") for each in installation.webhooks))
        standby.process.kill()
        load.wait_for_creates()
        accountant.process.kill()
        wait_for(lambda: accountants(installation), "another replica to take over")
    team.assert_exact()


def test_an_accountant_that_was_stopped_and_deposed_does_no_harm_when_it_resumes(installation, new_team):
    installation.start_webhooks(2)
    team = new_team(quota={"gpus": 15})
    with churn(team) as load:
        (stalled,) = accountants(installation)
        (other,) = (each for each in installation.webhooks if each is not stalled)
        stalled.process.send(signal.SIGSTOP)
        try:
            wait_for(lambda: other.metric("gpufence_accountant"), "the other replica to take over")
            load.wait_for_creates()
        finally:
            stalled.process.send(signal.SIGCONT)
        wait_for(lambda: accountants(installation) == [other])
    team.assert_exact()


@pytest.mark.parametrize("leads", [True, False])
def test_sigterm_with_a_second_replica_up_fails_no_request(installation, new_team, leads):
    installation.start_webhooks(2)
    team = new_team(quota={"gpus": 1000})
    with churn(team) as load:
        leaving = next(each for each in installation.webhooks if bool(each.metric("gpufence_accountant")) == leads)
        load.spread_to([leaving])
        leaving.process.send(signal.SIGTERM)
        assert leaving.process.wait() == 0
    assert set(load.statuses) == {201}, load.messages
    team.wait_for_use(pods=len(team.pods()))


def test_a_certificate_replaced_on_disk_fails_no_request(installation, new_team):
    installation.start_webhooks(1)
    team, address = new_team(quota={"gpus": 1000}), ("127.0.0.1", installation.webhooks[0].port)
    with churn(team) as load:
        for _ in range(2):
            cert, _key = installation.cluster.issue_certificate("gpufence", "127.0.0.1")
            wait_for(lambda cert=cert: ssl.get_server_certificate(address) == cert.read_text())
        cert.write_text("half a certif")
        wait_for(lambda: "keeping the previous certificate" in installation.webhooks[0].process.log.read_text())
        assert ssl.get_server_certificate(address)
    assert set(load.statuses) == {201}, load.messages
