"""Which of a pod's variables an update gets put back."""

import jsonpatch
import pytest

from gpufence.admission.updates import pod_operations
from gpufence.api import names
from gpufence.settings import Settings
from tests.builders import MEMORY, SETTINGS, THREADS, container, context, mutated, pod, variables


def updated(written, change, settings=SETTINGS, **fields):
    """Return the variables as they were stored, and as they are after an update that sets some."""
    stored = mutated(pod(container(env=written), **fields), context(settings=settings))
    again = stored | {"spec": stored["spec"] | {"containers": [container(env=variables(stored) | change)]}}
    patched = jsonpatch.apply_patch(again, list(pod_operations(again, stored, settings, model_keys=set())))
    return variables(stored), variables(patched)


def test_an_amount_that_was_lowered_to_gkes_share_can_be_applied_again():
    before, after = updated({MEMORY: "0=2500M"}, {MEMORY: "0=2500M"}, Settings(device_plugin="GKE"))
    assert (before[MEMORY], after) == ("0=2048M", before)


def test_a_limit_that_was_removed_from_an_exclusive_pod_can_be_applied_again():
    before, after = updated({THREADS: "10"}, {THREADS: "10"}, annotations={names.EXCLUSIVE_ANNOTATION: "true"})
    assert (THREADS in before, after) == (False, before)


@pytest.mark.parametrize(("written", "change"), [({MEMORY: "0=2G"}, {THREADS: "10"}), ({}, {MEMORY: "0=2G"})])
def test_a_new_limit_is_left_in_for_kubernetes_to_refuse(written, change):
    before, after = updated(written, change)
    assert after == before | change
