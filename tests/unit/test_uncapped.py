"""Pods without a cap, where the limit is a model's or a lender's."""

import pytest

from gpufence.admission.decision import decide
from gpufence.api import names
from gpufence.quota.charges import ChargeBasis, NodeShare
from gpufence.quota.dimensions import GPUS, MEMORY
from gpufence.quota.policy import Project
from tests.builders import container, context, pod, project, usage
from tests.models import model
from tests.pools import PREEMPTIBLE, member
from tests.virtual import Cluster

LIMITS = {"gpus": 4, "memory": "160Gi"}
HOME = member(1) | {"quota": {"gpus": 1, "exclusiveGpus": 1}}


@pytest.mark.parametrize(
    ("node", "gib"), [(None, 40), (NodeShare(True, 80 * 1024, 0), 80), (NodeShare(False, 10 * 1024, 0), 10)]
)
@pytest.mark.parametrize(
    "spec", [{"quota": LIMITS, "models": [model("h100")]}, {"quota": {"gpus": 9}, "models": [model("h100", **LIMITS)]}]
)
def test_a_models_memory_quota_charges_them_as_the_projects_does(spec, node, gib):
    owner = Project.from_object(project(**spec))
    basis = ChargeBasis(usage(gpus=1), 1, 1, 1, mutated=True).pinned_to(owner.models[0]).on_node(node)
    assert (basis.charge(owner).of_model("h100")[MEMORY], basis.is_uncapped(owner)) == (gib * 1024, True)


@pytest.mark.parametrize("lender", [member(4) | {"quota": LIMITS}, member(4, lend={"memory": "160Gi"})])
def test_a_lender_that_limits_memory_lends_only_to_pods_that_have_a_cap(clock, lender):
    cluster = Cluster(clock)
    cluster.add_project("home", ["home"], **HOME)
    cluster.add_project("lender", ["lender"], **lender)
    cluster.start_replica()
    cluster.add_waiting_pod("own", namespace="home")
    clock.advance(1)
    cluster.add_waiting_pod("uncapped", namespace="home", annotations=PREEMPTIBLE)
    cluster.add_waiting_pod("capped", namespace="home", annotations=PREEMPTIBLE | {names.MEMORY_ANNOTATION: "1Gi"})
    clock.advance(5)
    assert cluster.released() == ["capped", "own"]


@pytest.mark.parametrize("memory", [None, "1Gi"])
def test_so_one_that_could_run_only_on_such_a_loan_is_refused(memory):
    lenders = (Project.from_object(project("lender", **member(4) | {"quota": LIMITS})),)
    body = pod(container(), container("second"), memory=memory, annotations=PREEMPTIBLE)
    assert bool(decide(body, context(**HOME)._replace(lenders=lenders)).verdict.refusals) == (memory is None)


def test_a_loan_from_before_its_lenders_limit_counts_as_uncapped_there(clock):
    cluster = Cluster(clock)
    cluster.add_project("home", ["home"], **HOME)
    cluster.add_project("lender", ["lender"], **member(4))
    cluster.start_replica()
    for name in ("own", "loan"):
        mutated = [container(env={names.QUOTA_VARIABLE: "1"})]
        cluster.add_waiting_pod(name, namespace="home", annotations=PREEMPTIBLE, containers=mutated)
        clock.advance(2)
    assert (cluster.ledger("lender").lent[GPUS], cluster.ledger("lender").uncapped_pods) == (1, 0)
    cluster.edit_project("lender", quota=LIMITS)
    clock.advance(2)
    assert cluster.ledger("lender").uncapped_pods == 1
