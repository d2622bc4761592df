"""What a scale-up's record passes on, and what it does not."""

import pytest

from gpufence.admission.scale_ups import ScaleUp, key_of, new_creator, new_creator_under
from gpufence.api import names


def stored(uid, replicas, *, creator="alice", image="hers", scale_up=None):
    annotations = {names.CREATOR_ANNOTATION: creator} | ({names.SCALE_UP_ANNOTATION: scale_up.text} if scale_up else {})
    return {
        "metadata": {"uid": uid, "annotations": annotations},
        "spec": {"replicas": replicas, "template": {"image": image}},
    }


BOBS = ScaleUp(5, 0, "deployment", {key_of(stored("deployment", 2)): 2, key_of(stored("old", 1)): 1}, "bob")


@pytest.mark.parametrize("person", ["bob", "Bob von Example", "EXAMPLE\\bob", "a=1, b\nc", "-"])
@pytest.mark.parametrize("sizes", [{}, BOBS.sizes])
def test_any_name_is_read_back_whole(person, sizes):
    scale_up = BOBS._replace(person=person, sizes=sizes)
    assert ScaleUp.on(stored("deployment", 2, scale_up=scale_up)) == scale_up


@pytest.mark.parametrize(
    ("uid", "replicas", "image", "taken_by"),
    [
        ("deployment", 5, "hers", "bob"),
        ("deployment", 2, "hers", None),
        ("deployment", 6, "hers", None),
        ("deployment", 5, "other", None),
        ("old", 5, "hers", None),
    ],
    ids=["carried out", "refused", "an autoscaler's size", "other work", "a copy on a ReplicaSet"],
)
def test_a_workload_is_taken_over_only_by_the_scale_that_was_asked_for(uid, replicas, image, taken_by):
    assert new_creator(stored(uid, replicas, image=image, scale_up=BOBS)) == taken_by


@pytest.mark.parametrize(
    ("deployment", "replica_set", "taken_by"),
    [
        (stored("deployment", 5, scale_up=BOBS), stored("old", 3), "bob"),
        (stored("deployment", 4, creator="bob", scale_up=BOBS._replace(replicas=None)), stored("old", 3), "bob"),
        (stored("deployment", 9, creator="bob", scale_up=BOBS), stored("old", 3), None),
        (stored("deployment", 5, scale_up=BOBS), stored("old", 1), None),
        (stored("deployment", 5, scale_up=BOBS), stored("old", 3, image="other"), None),
        (stored("deployment", 5, scale_up=BOBS), stored("adopted since", 3), None),
        (stored("deployment", 2, scale_up=BOBS), stored("old", 2), None),
    ],
    ids=[
        "grown",
        "scaled down since",
        "an autoscaler's size",
        "not grown",
        "other work",
        "not listed",
        "grown by a rollout alone",
    ],
)
def test_a_replica_set_is_taken_over_only_once_that_scale_has_grown_it(deployment, replica_set, taken_by):
    assert new_creator_under(deployment, replica_set) == taken_by
