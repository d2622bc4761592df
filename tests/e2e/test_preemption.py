"""A loan that is taken back from a real container."""

import time

from devtools.local.rest import path_of
from devtools.waiting import wait_for
from gpufence.kube.conditions import find_condition
from gpufence.requests.preemption import lender_of
from tests.builders import workload
from tests.lines import ENDS, released
from tests.pools import PREEMPTIBLE, new_pool, wait_for_loans
from tests.running import logs, running_pod, shell

GRACE = 8
IGNORE = {"rules": [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}]}


def test_a_preempted_container_gets_its_full_grace_period_and_its_job_resumes(admin, release, rest, node, new_team):
    release.install()
    lender, borrower = new_pool(new_team, 1, 1)
    # It takes the borrower's quota, and no GPU.
    borrower.create(nodeSelector={"no-such": "node"}, **ENDS).checked()
    borrower.wait_for_use(gpus=1)
    stubborn = shell("trap 'echo saving' TERM; echo started; while true; do sleep 1 & wait; done")
    template = borrower.pod(stubborn, annotations=PREEMPTIBLE, terminationGracePeriodSeconds=GRACE)
    job = rest.create(workload("Job", template, backoffLimit=0, podFailurePolicy=IGNORE)).checked()
    first = running_pod(borrower, "job")
    assert (lender_of(first), logs(admin, first)) == (lender.name, "started\n")

    began, own = time.monotonic(), lender.create(shell(), **ENDS).checked()
    wait_for(lambda: "saving" in logs(admin, first))
    wait_for(lambda: released(lender))
    # The deadline is rounded down to a second.
    assert time.monotonic() - began > GRACE - 1
    running_pod(lender)
    wait_for_loans(lender, 0)

    rest.delete(path_of(own)).checked()
    assert running_pod(borrower, "job")["metadata"]["uid"] != first["metadata"]["uid"]
    assert not find_condition(rest.get(path_of(job)), "Failed")
    rest.delete(f"{path_of(job)}?propagationPolicy=Background").checked()
    for team in (lender, borrower):
        wait_for(lambda team=team: team.delete_pods() or not team.pods())
