"""Following a message's advice must help."""

import pytest

from gpufence.admission.decision import decide
from gpufence.admission.fleet import Fleet, KnownNode
from gpufence.admission.policy_edits import decide_config, decide_project
from gpufence.admission.sentences import describe, describe_in_audit
from gpufence.admission.workloads import decide_workload
from gpufence.api import names
from gpufence.api.specs import ConfigSpec
from gpufence.quota.headroom import InUse
from gpufence.quota.policy import Project
from gpufence.refusals import LineFull
from gpufence_cli.run import in_flags
from tests.builders import GPU, container, context, pod, project, usage, workload
from tests.lines import gang
from tests.pools import member


def refusal_of(body, known):
    (refusal,) = decide(body, known).verdict.refusals
    return describe(refusal)


@pytest.mark.parametrize(
    ("memory", "where"), [("12Gi", "the namespace's MPSConfig."), ("20Gi", "the GPUProject and the namespace's")]
)
def test_a_refusal_names_every_ceiling_that_would_have_to_be_raised(memory, where):
    known = context(perContainer={"memory": "16Gi"}, config={"max": {"memory": "8Gi"}})
    assert f"raised in {where}" in refusal_of(pod(memory=memory), known)


def test_a_percentage_is_suggested_as_yaml_needs_it():
    assert 'write "25"' in refusal_of(pod(threads="25%"), context())


def test_run_gives_advice_in_its_own_flags():
    said = in_flags(refusal_of(pod(), context(quota={"gpus": 2, "memory": "8Gi"})))
    assert "State it, such as with --memory 2Gi, or" in said


def test_only_resources_that_a_pod_can_ask_for_are_suggested():
    nodes = [KnownNode("a", {}, {GPU: 1}, {}), KnownNode("b", {}, {names.GPU_CLASS: 1}, {})]
    known = context()._replace(reach_of=Fleet(nodes).reach_of)
    warnings = decide(pod(container(resource="nvidia.com/mig-1g.5gb")), known).verdict.warnings
    assert f"Ask for one of {GPU}." in str(warnings)


def test_in_audit_a_suggested_command_ends_the_warning():
    assert describe_in_audit(LineFull(project="vision", namespace="dev", pods=9)).endswith("gpufence queue -n dev")


@pytest.mark.parametrize(("gpus", "words"), [(2, "can never fit"), (3, "They will wait together")])
def test_a_gang_gets_one_warning_about_quota(gpus, words):
    job = workload("Job", pod(**gang(3)), parallelism=3)
    known = context(whenFull="Wait", quota={"gpus": gpus})
    (warning,) = decide_workload(job, known, in_use=InUse(usage(1))).verdict.warnings
    assert words in warning


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ({}, {"namespaceSelector": {}}, "matches every namespace"),
        (member(8), member(8) | {"whenFull": "Refuse"}, "will be evicted"),
    ],
)
def test_an_edit_to_a_project_that_reaches_other_teams_says_so(old, new, words):
    before, after = (Project.from_object(project(**spec)) for spec in (old, new))
    assert words in str(decide_project(after, old=before, others=[], exempt=frozenset()).warnings)


def test_a_maximum_of_0_is_said_to_set_no_limit():
    config = ConfigSpec.model_validate({"max": {"gpus": 0}})
    verdict = decide_config(config, old=None, project=context().project, namespace="dev")
    assert "spec.max.gpus: 0 sets no limit" in str(verdict.warnings)
