import pytest

from gpufence import refusals
from gpufence.admission.sentences import describe
from gpufence.quota.codec import decode_ledger, encode_ledger
from gpufence.quota.consumer_index import ConsumerIndex
from gpufence.quota.consumers import State
from gpufence.quota.dimensions import GPUS, Dimension
from gpufence.quota.ledger import Reservation
from gpufence.quota.policy import Project
from gpufence.quota.usage import NOTHING, Usage
from gpufence.requests.consumers import pod_consumer
from tests.builders import SETTINGS, pod, project, usage
from tests.ledgers import FROM_RELEASE_0_1_0

H100 = Dimension(GPUS.resource, model="h100")


def test_a_released_ledger_is_read_whole_and_written_back_unchanged():
    ledger = decode_ledger(FROM_RELEASE_0_1_0)
    assert (ledger.used, ledger.reservations[0].overlap) == (usage(3, 1, 4096, 50, 3), usage(1, 0, 512, 0, 1))
    assert encode_ledger(ledger) == FROM_RELEASE_0_1_0


def test_usage_is_kept_apart_by_model():
    both = Usage({GPUS: 2, H100: 1}).plus(Usage({GPUS: 1}))
    assert (both[GPUS], both[H100], both.beyond(Usage({H100: 5}))) == (3, 1, usage(gpus=3))


def test_amounts_by_model_are_stored_and_one_that_the_format_cannot_hold_is_never_dropped_silently():
    ledger = decode_ledger(FROM_RELEASE_0_1_0)
    ledger.users["alice"] = Usage({GPUS: 2, H100: 1})
    assert decode_ledger(encode_ledger(ledger)) == ledger
    ledger.users["alice"] = Usage({Dimension("watts"): 1})
    with pytest.raises(ValueError, match="cannot hold"):
        encode_ledger(ledger)


def test_a_waiting_consumer_is_not_charged_keeps_its_reservation_and_leaves_no_hold():
    body, vision, index = pod(name="train", nodeName="a"), Project.from_object(project()), ConsumerIndex()
    body["metadata"]["uid"] = "uid"
    admitted = pod_consumer(body, SETTINGS)
    waiting, reservation = admitted._replace(state=State.WAITING), Reservation("uid", "dev", "train", usage(gpus=1))
    index.observe(None, waiting, now=0, version=1)
    assert (index.tally(["dev"], vision).used, index.has_seen(reservation)) == (NOTHING, False)
    assert index.with_namesake(reservation, vision).overlap == NOTHING
    index.observe(waiting, None, now=0, version=2)
    assert index.changes(["dev"], vision, after=0) == []

    index = ConsumerIndex()
    index.observe(None, waiting, now=0, version=1)
    index.observe(waiting, admitted, now=0, version=2)
    assert (index.tally(["dev"], vision).used[GPUS], index.has_seen(reservation)) == (1, True)


def test_every_refusal_has_a_sentence():
    assert set(refusals.Refusal.__subclasses__()) == describe.registry.keys() - {object}


@pytest.mark.parametrize(
    "selector",
    [{"matchExpressions": [{"key": "tier", "operator": "Gt", "values": ["1"]}]}, {"matchNames": ["team-*"]}],
    ids=["an operator", "a field"],
)
def test_with_a_selector_of_a_later_release_a_project_keeps_the_namespaces_that_it_has_and_gains_none(selector):
    read = Project.from_object(project(namespaceSelector=selector) | {"status": {"namespaces": ["dev", "selected"]}})
    assert (read.spec.namespace_selector, read.ignored_fields) == (None, ("spec.namespaceSelector",))
    assert read.spec.namespaces == ("dev", "selected")
