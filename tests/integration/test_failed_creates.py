"""Under Refuse, creates that fail after we have admitted them must not lock a project out."""

from collections import Counter

import pytest

from devtools.local.rest import path_of
from devtools.waiting import wait_for
from tests.builders import container, workload
from tests.ledgers import read_ledger
from tests.lines import events_of, wait_for_released
from tests.other_webhooks import refusing
from tests.teams import in_parallel

REPLICAS = 2


def add_resource_quota(team, hard):
    metadata = {"name": "native", "namespace": team.namespace}
    quota = team.rest.create(
        {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": metadata, "spec": {"hard": hard}}
    )
    wait_for(lambda: team.rest.get(path_of(quota.checked()))["status"].get("used"))


def teammates_statuses(team, count, **fields):
    statuses = []
    for _ in range(count):
        response = team.create(**fields)
        statuses.append(response.status)
        if response.ok:
            team.rest.delete(path_of(response.body)).checked()
    return statuses


def test_jobs_that_retry_against_a_resource_quota_cost_no_teammate_a_refusal(new_team, rest):
    team = new_team(namespaces=2, quota={"gpus": 8})
    add_resource_quota(team, {"requests.cpu": "100"})
    for kind in ("Job", "Job", "Deployment"):
        rest.create(workload(kind, team.pod(container(gpus=8)))).checked()
    wait_for(lambda: events_of(team, "FailedCreate"))
    with_cpu = container() | {"resources": {"limits": {"nvidia.com/gpu": 1, "cpu": 1}}}
    for _ in range(2):
        wait_for(lambda: read_ledger(team).get("provisional"))
        assert teammates_statuses(team, 1, namespace=team.namespaces[1]) == [201]
        wait_for(lambda: read_ledger(team).get("provisional"))
        admitted = team.create(with_cpu).checked()
        wait_for_released(team, 1)
        rest.delete(path_of(admitted)).checked()
    rest.delete(f"/api/v1/namespaces/{team.namespace}").checked()


def test_jobs_that_another_webhook_refuses_cost_a_teammate_one_refusal_at_most(new_team, rest):
    team = new_team(namespaces=2, quota={"gpus": 8})
    with refusing(rest, team.namespace, "CREATE", "pods"):
        wait_for(lambda: not team.create(dry_run=True).ok)
        job = rest.create(workload("Job", team.pod(container(gpus=8)))).checked()
        wait_for(lambda: read_ledger(team)["reservations"])
        statuses = teammates_statuses(team, 6, namespace=team.namespaces[1])
        rest.delete(path_of(job)).checked()
    assert statuses[1:] == [201] * 5
    rest.delete(f"/api/v1/namespaces/{team.namespace}").checked()


@pytest.mark.alone
@pytest.mark.parametrize("failing", [0, 40])
def test_200_creates_behind_a_resource_quota_admit_exactly_50(new_team, failing):
    team = new_team(quota={"gpus": 50})
    add_resource_quota(team, {"requests.cpu": "1000"})
    with_cpu = container() | {"resources": {"limits": {"nvidia.com/gpu": 1, "cpu": 1}}}
    answers = in_parallel(lambda n: team.create(container() if n < failing else with_cpu), range(200), 200)
    statuses = Counter(each.status for each in answers)
    if failing:
        # Each round of failures takes its two seconds, and the creates behind the last may have run out of time.
        while team.create(with_cpu).ok:
            statuses[201] += 1
    assert statuses[201] == 50 if failing else statuses == {201: 50, 403: 150}
    wait_for_released(team, 50)
