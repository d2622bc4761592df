"""Models together with gangs and loans, through the pure functions, from real pods."""

from datetime import UTC, datetime
from functools import partial

import pytest

from devtools.pool import Pool
from gpufence.admission.decision import Context, decide
from gpufence.admission.fleet import Fleet, KnownNode
from gpufence.admission.models import find_models
from gpufence.admission.sentences import describe
from gpufence.api import names
from gpufence.kube.objects import labels_of
from gpufence.quota.ledger import Reservation
from gpufence.quota.model_choice import ModelChooser
from gpufence.quota.models import label_keys_of
from gpufence.quota.policy import lenders_of, policy_for
from gpufence.quota.reserving import Create
from gpufence.requests.consumers import pod_consumer
from tests.builders import GPU, SETTINGS, container, context, mutated, pod, usage
from tests.lines import ENDS, gang
from tests.models import PRODUCT, model, wants
from tests.pools import PREEMPTIBLE, member
from tests.virtual import Cluster

LOAN = {"annotations": PREEMPTIBLE}
STORED = {"uid": "1", "creationTimestamp": "2027-01-01T00:00:00Z"}


class Teams(Pool):
    """Each team is given as its quota and its models."""

    def __init__(self, **teams):
        super().__init__({name: member(gpus) | {"models": models} for name, (gpus, *models) in teams.items()})

    def context(self, name):
        lenders = lenders_of(self.projects[name], self.projects.values())
        return Context(name, policy_for(self.projects[name], None), SETTINGS, user="alice", lenders=lenders)

    def create(self, name, team, gpus=1, **fields):
        self.now += 1
        body = mutated(pod(container(gpus=gpus), name=name, namespace=team, **ENDS, **fields), self.context(team))
        body["metadata"] |= {"uid": name, "creationTimestamp": datetime.fromtimestamp(self.now, UTC).isoformat()}
        self.put(name, pod_consumer(body, SETTINGS))
        self.serve()

    def end(self, name):
        self.put(name, None)
        self.serve()

    def where(self, name):
        found = self.pods[name]
        return None if found.is_waiting else (found.shape.lender, dict(found.node_selector).get(PRODUCT))

    def _release(self, grant, *, lender):
        super()._release(grant, lender=lender)
        if grant.pin:
            found = self.pods[grant.name]
            shape = found.shape._replace(basis=found.shape.basis.pinned_to(grant.pin))
            found = found._replace(shape=shape, node_selector=found.node_selector or grant.pin.selector)
            keys = label_keys_of(each for project in self.projects.values() for each in project.models)
            self.put(grant.name, found.as_of(self.now, node=None, node_ready=True, model_keys=keys))


@pytest.mark.parametrize(("own", "lender"), [([model("l4")], "a"), ([], "")])
def test_the_replacement_in_a_gang_on_loan_gets_the_gangs_model(own, lender):
    teams = Teams(a=(8, model("h100")), b=(1, *own))
    for name in ("g0", "g1", "g2"):
        teams.create(name, "b", **gang(3, "g", **PREEMPTIBLE))
    teams.end("g1")
    teams.create("g3", "b", **gang(3, "g", **PREEMPTIBLE))
    assert (teams.where("g0"), teams.where("g3")) == (("a", "H100"), (lender, "H100"))


def test_a_lender_without_models_lifts_no_cap_on_a_model():
    teams = Teams(a=(8,), b=(1, model("h100", gpus=1), model("l4")))
    teams.create("own", "b")
    teams.create("any", "b", **LOAN)
    teams.create("choosy", "b", annotations=PREEMPTIBLE | wants("h100")["annotations"])
    assert (teams.where("any"), teams.where("choosy")) == (("a", "L4"), None)


def test_a_loan_does_not_move_home_to_another_model_of_the_same_name():
    teams = Teams(a=(4, model("h100")), b=(1, {"name": "h100", "nodeSelector": {"pool": "small"}}))
    teams.create("own", "b")
    teams.create("loan", "b", **LOAN)
    teams.end("own")
    assert teams.where("loan") == ("a", "H100")


def test_room_on_a_model_is_kept_for_the_pod_that_it_was_made_for():
    teams = Teams(a=(2, model("l4", gpus=1), model("h100", gpus=1)), b=(1,))
    teams.create("own", "b")
    teams.create("on-h100", "b", nodeSelector={PRODUCT: "H100"}, **LOAN)
    teams.create("on-l4", "b", **LOAN)
    teams.create("any", "a")
    teams.create("choosy", "a", **wants("h100"))
    assert len(teams.preempt("a").wanted) == 2
    teams.end("on-h100")
    teams.end("on-l4")
    assert (teams.where("any"), teams.where("choosy")) == (("", "L4"), ("", "H100"))


@pytest.mark.parametrize(
    ("theirs", "fields", "is_admitted"),
    [(model("h100"), {}, True), (model("h100", gpus=2), {}, False), (model("h100"), wants("l4")["annotations"], False)],
)
def test_a_pod_beyond_its_own_quota_is_admitted_only_if_a_lenders_model_could_hold_it(theirs, fields, is_admitted):
    teams, large = Teams(a=(8, theirs), b=(1, model("l4"))), pod(container(gpus=4), annotations=PREEMPTIBLE | fields)
    assert (not decide(large, teams.context("b")).verdict.refusals) == is_admitted


def test_a_model_without_nodes_is_used_if_the_quota_on_the_others_is_too_small():
    fleet = Fleet([KnownNode("n", {PRODUCT: "A100", names.SHARING_LABEL: "none", "zone": "z"}, {GPU: 8}, {})])
    known = context(models=[model("a100", gpus=2), model("h100")])._replace(reach_of=fleet.reach_of)
    chosen = [decide(pod(container(gpus=gpus), nodeSelector={"zone": "z"}), known).grant.models for gpus in (2, 4)]
    assert [[each.name for each in models] for models in chosen] == [["a100"], ["h100"]]


def whole_gpus_only_on_h100(**quota):
    nodes = [
        KnownNode(name, {PRODUCT: name, names.SHARING_LABEL: sharing}, {GPU: 8}, {})
        for name, sharing in (("L4", "mps"), ("H100", "none"))
    ]
    known = context(whenFull="Wait", models=[model("l4"), model("h100", **quota)])
    return known._replace(reach_of=Fleet(nodes).reach_of)


def test_a_pod_too_large_for_the_only_model_that_suits_it_is_not_put_on_another():
    (refusal,) = decide(pod(container(gpus=4)), whole_gpus_only_on_h100(gpus=2)).verdict.refusals
    assert "gpus of model h100: asked 4, the whole quota is 2" in describe(refusal)


def test_a_gang_too_large_for_the_only_model_that_suits_it_is_warned_and_waits_for_that():
    known = whole_gpus_only_on_h100(gpus=2)
    member = pod(container(gpus=2), **gang(2, "g"))
    assert "a gang of 2 such pods can never fit" in str(decide(member, known).verdict.warnings)
    member["metadata"] |= STORED
    waiting = pod_consumer(mutated(member, known), SETTINGS)
    chooser = ModelChooser(known.project, partial(find_models, reach_of=known.reach_of), {})
    assert [each.name for each in chooser.at_home([waiting] * 2, usage(4, 4), beside=())] == ["h100"]


@pytest.mark.parametrize("stored", [[["second"], ["first"]], [["second", "first"]]], ids=["in turn", "together"])
@pytest.mark.parametrize("fields", [{}, gang(2, "g")], ids=["pods", "a gang, which has no effect"])
def test_under_refuse_a_pod_is_released_on_the_model_that_it_was_admitted_for(clock, stored, fields):
    """Otherwise it takes the room of one that is stored later, and its own room admits one pod too many."""
    cluster, models = Cluster(clock), [model("l4", gpus=1), model("h100", gpus=1)]
    cluster.add_project(models=models)
    replica, bodies = cluster.start_replica().replica, {}
    judged = replica.policies.context("dev")._replace(user="alice")
    for name in ("first", "second"):
        body = bodies[name] = mutated(pod(name=name, **fields), judged)
        body["metadata"]["uid"] = name
        charge, *others = decide(body, judged, mutated=True).grant.charges
        create = Create(Reservation(name, "dev", name, charge, "alice"), gated=True, other_charges=tuple(others))
        assert clock.finish(replica.writer.reserve(judged.project, create)) == []
    for together in stored:
        for name in together:
            cluster.store.save("pods", bodies[name])
        clock.advance(0.3)
    got = {name: labels_of(cluster.store.find("pods", name, "dev")).get(names.MODEL_LABEL) for name in bodies}
    assert got == {"first": "l4", "second": "h100"}
