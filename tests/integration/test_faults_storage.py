"""Pods that reach etcd late, never, or before gpufence."""

import signal
import time

import pytest

from devtools.waiting import wait_for
from gpufence.quota.expiry import RESERVATION_SECONDS
from tests.builders import pod
from tests.churn import churn
from tests.ledgers import edit_ledger, read_ledger, reservation
from tests.teams import new_namespace

REPLICAS = 2


def test_pods_older_than_the_install_are_charged_their_projects_ceiling(installation, new_team, rest):
    for kind in ("mutating", "validating"):
        rest.delete(f"/apis/admissionregistration.k8s.io/v1/{kind}webhookconfigurations/gpufence").checked()
    namespace = new_namespace(rest)
    for _ in range(3):
        wait_for(lambda: rest.create(pod(namespace=namespace)).ok)
    installation.start_webhooks(2)
    team = new_team(namespaces=[namespace], quota={"gpus": 4}, perContainer={"memory": "2Gi"})
    assert [team.create().status for _ in range(2)] == [201, 403]
    team.wait_for_use(gpus=4, memory="8Gi")
    assert team.status()["uncappedPods"] == 3


@pytest.mark.long
def test_reservations_outlast_a_stalled_etcd_and_a_failed_create_and_then_expire(cluster, installation, new_team, rest):
    poisoned, failed, busy = new_team(), new_team(quota={"gpus": 1}), new_team(quota={"gpus": 15})
    # 0.1.0 stored such names from forged reviews.
    edit_ledger(poisoned, reservations=[reservation(poisoned, name) for name in ("a/b", "", "fine")])
    # Kubernetes' own quota is checked after every webhook. With a nodeName, a pod cannot be gated against that.
    metadata = {"name": "none", "namespace": failed.namespace}
    rest.create({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": metadata, "spec": {"hard": {"pods": 0}}})
    quota = f"/api/v1/namespaces/{failed.namespace}/resourcequotas/none"
    wait_for(lambda: rest.get(quota)["status"].get("used"))
    wait_for(lambda: not failed.create(dry_run=True).ok)
    began = time.monotonic()
    assert "exceeded quota: none" in failed.create(nodeName="any").message
    rest.delete(quota).checked()
    assert "GPU quota" in failed.create(nodeName="any").message
    wait_for(lambda: installation.webhooks[0].metric("gpufence_project_reservations", project=failed.name) == 1)

    with churn(busy) as load:
        cluster.processes["etcd"].send(signal.SIGSTOP)
        try:
            # The API server gives up on a create after 34 s, and etcd may store it after that.
            wait_for(lambda: time.monotonic() > began + 40, pause=0.5)
        finally:
            cluster.processes["etcd"].send(signal.SIGCONT)
    assert max(load.statuses) >= 500

    wait_for(lambda: failed.create(dry_run=True, nodeName="any").ok, seconds=120, pause=0.5)
    assert time.monotonic() - began > RESERVATION_SECONDS
    wait_for(lambda: read_ledger(poisoned)["reservations"] == [])
    failed.assert_exact()
    busy.assert_exact()
