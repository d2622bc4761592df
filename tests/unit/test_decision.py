import pytest

from gpufence.admission.decision import decide
from gpufence.admission.sentences import describe
from gpufence.api import names
from tests.builders import GPU, MEMORY, QUOTA, THREADS, container, context, mutated, pod, usage, variables

VISION = context(
    quota={"gpus": 8, "exclusiveGpus": 2, "memory": "64Gi", "threadPercentage": 400},
    perContainer={"gpus": 2, "memory": "16Gi", "threadPercentage": 50},
    config={"defaults": {"memory": "2Gi", "threadPercentage": 25}},
)
EXCLUSIVE = names.EXCLUSIVE_ANNOTATION
MIG = "nvidia.com/mig-1g.10gb"


@pytest.mark.parametrize(
    ("body", "charge"),
    [
        (pod(), usage(1, 0, 2048, 25, 1)),
        (pod(container(gpus=2)), usage(2, 2, 0, 0, 1)),
        (pod(container(gpus=2), memory="4Gi"), usage(2, 0, 8192, 50, 1)),
        (pod(container(gpus=2), annotations={EXCLUSIVE: "false"}), usage(2, 0, 4096, 50, 1)),
        (pod(container(gpus=2, resource="nvidia.com/gpu.shared")), usage(2, 0, 4096, 50, 1)),
        (pod(annotations={EXCLUSIVE: "true"}, memory="4Gi"), usage(1, 1, 0, 0, 1)),
        (pod(container(gpus=2, resource=MIG)), usage(2, 0, 20480, 0, 1)),
        (pod(container(gpus=3000, resource="nvidia.com/gpumem")), usage()),
        (pod(container(gpus=0)), usage()),
        (pod(initContainers=[container("setup")]), usage(1, 0, 2048, 25, 1)),
        (pod(initContainers=[container("proxy", restartPolicy="Always")]), usage(2, 0, 4096, 50, 1)),
    ],
)
def test_a_pod_is_charged(body, charge):
    grant, verdict = decide(body, VISION)
    assert (grant.charge, verdict.refusals) == (charge, ())


@pytest.mark.parametrize(
    ("body", "reason", "words"),
    [
        (pod(memory="17Gi"), "OverCeiling", "asked 17Gi, limit 16Gi"),
        (pod(threads=51), "OverCeiling", "asked 51, limit 50"),
        (pod(container(gpus=3), memory="1Gi"), "OverCeiling", "gpus: asked 3, limit 2"),
        (pod(container(env={MEMORY: "0=1G,1=20G"})), "OverCeiling", f"(variable {MEMORY})"),
        (pod(container(resource="nvidia.com/mig-3g.40gb")), "OverCeiling", "such as nvidia.com/mig-1g.10gb"),
        (pod(memory="0"), "Malformed", "at least 512Mi"),
        (pod(memory="256Mi"), "Malformed", "at least 512Mi"),
        (pod(threads=0), "Malformed", "at least 1"),
        (pod(threads=101), "Malformed", "from 1 to 100"),
        (pod(container(env={MEMORY: "2147483648"})), "Malformed", "write 0=2048M"),
        (pod(container(gpus="500m")), "Malformed", "whole number"),
        (pod(annotations={EXCLUSIVE: "yes"}), "Malformed", '"true" or "false"'),
        (pod(container("a", gpus=2), container("b")), "QuotaExceeded", "exclusiveGpus: asked 3"),
    ],
)
def test_a_pod_is_refused(body, reason, words):
    (refusal,) = decide(body, VISION).verdict.refusals
    assert refusal.reason == reason
    assert words in describe(refusal)
    assert '"vision"' in describe(refusal)


def test_a_project_that_limits_memory_has_no_exclusive_gpus_unless_it_says_so():
    (refusal,) = decide(pod(container(gpus=2)), context(quota={"gpus": 8, "memory": "8Gi"})).verdict.refusals
    assert refusal.reason == "ExclusiveNotAllowed"
    assert not decide(pod(container(gpus=2)), context()).verdict.refusals


def test_a_default_is_clamped_to_a_lowered_ceiling():
    lowered = context(perContainer={"memory": "1Gi"}, config={"defaults": {"memory": "4Gi"}, "max": {"memory": "8Gi"}})
    assert variables(mutated(pod(), lowered))[MEMORY] == "0=1024M"


def test_without_any_amount_only_the_quota_variable_is_set():
    assert variables(mutated(pod(), context())) == {QUOTA: "8"}


@pytest.mark.parametrize(
    "asked", [pod(container(gpus=2), memory="2Gi"), pod(container(env={MEMORY: "0=2G,1=2G"}))], ids=["ours", "its own"]
)
def test_the_limit_names_no_gpu_that_the_container_may_lack(asked):
    assert variables(mutated(asked, VISION))[MEMORY] == "0=2048M"


def test_a_mig_container_gets_no_mps_variables_even_if_it_sets_them():
    body = pod(container(resource=MIG, env={THREADS: "10"}))
    assert variables(mutated(body, VISION)) == {QUOTA: "8"}


def test_repeated_variables_become_one_with_the_value_that_took_effect():
    body = pod(container())
    body["spec"]["containers"][0]["env"] = [{"name": THREADS, "value": value} for value in ("100", "10")]
    assert variables(mutated(body, VISION))[THREADS] == "10"


def test_a_missing_limit_is_set_to_the_request():
    resources = mutated(pod(container(section="requests")), VISION)["spec"]["containers"][0]["resources"]
    assert resources == {"requests": {GPU: "1"}, "limits": {GPU: "1"}}
