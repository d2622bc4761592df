"""What claims are charged, and how pods' counts become claims."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpufence.admission.claims import decide_claim
from gpufence.admission.decision import decide
from gpufence.admission.dra import DraSupport
from gpufence.admission.fleet import Fleet, KnownNode
from gpufence.admission.patch import build_patch, tampering_refusals
from gpufence.admission.sentences import describe
from gpufence.api import names
from gpufence.quota.dimensions import GPUS, MEMORY
from gpufence.requests.claims import claim_record, read_claim
from gpufence.requests.pod_claims import MAX_RECORDED, recorded_uses
from gpufence.requests.templates import Template, templates_named_by
from tests.builders import GPU, QUOTA, container, context, mutated, pod, usage, variables
from tests.claims import claim, selectors, share, whole

SHAREABLE = "device.allowMultipleAllocations"
PROFILE = "device.attributes['gpu.nvidia.com'].profile"
HARD, SOFT = names.HARD_LIMIT_VARIABLE, names.SOFT_LIMIT_VARIABLE
DRA = context(allocation="DRA", quota={"gpus": 64})


def mig(*expressions):
    return {"deviceClassName": names.MIG_CLASS, **selectors(*expressions)}


@pytest.mark.parametrize(
    ("requests", "charge"),
    [
        ([whole()], usage(1, 1)),
        ([whole(count=3), share("4Gi")], usage(4, 3, 4096)),
        ([share("4G", key="gpu.nvidia.com/memory", count=2)], usage(2, 0, 2 * 3815)),
        ([share("4Gi", f"device.driver == 'gpu.nvidia.com' &&\n {SHAREABLE} == true")], usage(1, 0, 4096)),
        ([whole(capacity={"requests": {"memory": "4Gi"}})], usage(1, 1)),
        ([whole(**selectors(SHAREABLE))], usage(1, 1)),
        ([share("4Gi", f"{SHAREABLE} || true")], usage(1, 1)),
        ([share("4Gi", f"!(true && {SHAREABLE} && true)")], usage(1, 1)),
        ([share("4Gi", f"{SHAREABLE} == false")], usage(1, 1)),
        ([share("4Gi", f"device.driver != 'a && {SHAREABLE} && b'")], usage(1, 1)),
        ([share("4Gi", f"true // && {SHAREABLE}")], usage(1, 1)),
        ([share("0")], usage(1, 1)),
        ([[share("4Gi"), share("2Gi", count=3), whole()]], usage(3, 1, 6144)),
        ([[{"deviceClassName": "nic.example.com"}, whole()], {"deviceClassName": "nic.example.com"}], usage(1, 1)),
        ([mig(f'{PROFILE} == "3g.40gb"')], usage(1, 0, 40 * 1024)),
        ([mig(f"{PROFILE} != '1g.10gb'")], usage(1, 1)),
        ([mig(f"{PROFILE} == '1g.10gb' || true")], usage(1, 1)),
        ([{"deviceClassName": "vfio.gpu.nvidia.com"}], usage(1, 1)),
    ],
)
def test_a_claim_is_charged_the_most_that_it_can_get(requests, charge):
    assert read_claim(claim(*requests)).charge == read_claim(claim(*requests, template=True)).charge == charge


def opaque(driver="gpu.nvidia.com", **parameters):
    return {"config": [{"opaque": {"driver": driver, "parameters": parameters}}]}


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (claim(whole(allocationMode="All")), "allocationMode: All"),
        (claim(whole(adminAccess=True)), "adminAccess"),
        (claim(share("1Gi"), **opaque(sharing={"strategy": "MPS"})), "a sharing configuration"),
        (claim(share("1Gi"), **opaque("other.example.com", sharing={"a": 1})), None),
        (claim({"deviceClassName": "nic.example.com", "allocationMode": "All"}), None),
        (claim(share("17Gi")), "memory: asked 17Gi, limit 16Gi"),
        (claim(share("1Mi")), "at least 512Mi"),
        (claim(whole()), "allows no exclusive GPUs"),
        (claim(share("1Gi", count=9)), "the whole quota is 8"),
    ],
)
def test_what_cannot_be_bounded_or_is_over_a_limit_is_refused(body, words):
    _, verdict = decide_claim(body, context(perContainer={"memory": "16Gi"}))
    assert [words in describe(each) for each in verdict.refusals] == ([True] if words else [])


@pytest.mark.parametrize(
    "template", [Template(1, False, 2048), Template(3, False, 700), Template(2, True, 0), Template(1, True, 9)]
)
def test_a_template_of_ours_is_what_its_name_says(template):
    assert Template.named(template.name) == template
    assert read_claim(template.body()).charge == template.use("x").charge


def claimed(body):
    """Each container's templates, with the request where it uses only part of a claim."""
    templates = {each["name"]: each["resourceClaimTemplateName"] for each in body["spec"]["resourceClaims"]}
    return {
        each["name"]: [
            "/".join(filter(None, (templates[use["name"]].removeprefix("gpufence-"), use.get("request"))))
            for use in each["resources"]["claims"]
        ]
        for each in body["spec"].get("initContainers", []) + body["spec"]["containers"]
    }


def sized(**memory):
    return {"annotations": {f"memory.gpufence.dev/{name}": amount for name, amount in memory.items()}}


SIDECAR = container("side", restartPolicy="Always")


@pytest.mark.parametrize(
    ("body", "claims", "charge"),
    [
        (pod(memory="2Gi", threads=25), {"main": ["1-share-2048mi"]}, usage(1, 0, 2048)),
        (pod(container(env={names.MEMORY_VARIABLE: "0=3G"})), {"main": ["1-share-3072mi"]}, usage(1, 0, 3072)),
        (pod(), {"main": ["1-whole"]}, usage(1, 1)),
        (pod(container(gpus=4)), {"main": ["4-whole"]}, usage(4, 4)),
        (pod(container(gpus=2), memory="1Gi"), {"main": ["2-share-1024mi"]}, usage(2, 0, 2048)),
        (
            pod(memory="60Gi", annotations={names.EXCLUSIVE_ANNOTATION: "true"}),
            {"main": ["1-whole-61440mi"]},
            usage(1, 1),
        ),
        (
            pod(container(gpus=2), initContainers=[container("init")], **sized(main="1Gi", init="1Gi")),
            {"init": ["2-share-1024mi/gpu-0"], "main": ["2-share-1024mi"]},
            usage(2, 0, 2048),
        ),
        (
            pod(initContainers=[SIDECAR, container("init")], **sized(main="1Gi", side="2Gi", init="4Gi")),
            {"side": ["1-share-2048mi"], "init": ["1-share-4096mi"], "main": ["1-share-4096mi"]},
            usage(2, 0, 6144),
        ),
        (
            pod(initContainers=[container("init", gpus=3)]),
            {"init": ["1-whole", "2-whole"], "main": ["1-whole"]},
            usage(3, 3),
        ),
    ],
)
def test_counts_become_claims(body, claims, charge):
    stored = mutated(body, DRA)
    assert claimed(stored) == claims
    assert decide(stored, DRA, mutated=True).grant.charge == charge.plus(usage(pods=1))
    assert (GPU not in str(stored["spec"]), variables(stored)) == (True, {QUOTA: "64"})


CONTAINERS = st.lists(
    st.tuples(st.sampled_from(["app", "init", "sidecar"]), st.integers(0, 3), st.sampled_from([None, "1Gi", "5Gi"])),
    max_size=4,
)


@given(CONTAINERS, st.booleans())
def test_a_converted_pod_passes_validation_is_not_changed_again_and_has_all_that_it_asked(shapes, hard):
    policy = context(allocation="DRA", hardMemoryLimit=hard, quota={"gpus": 64})
    lists, memory = {"containers": [container()], "initContainers": []}, {}
    for number, (role, gpus, amount) in enumerate(shapes):
        more = {"restartPolicy": "Always"} if role == "sidecar" else {}
        lists["containers" if role == "app" else "initContainers"].append(container(f"c{number}", gpus=gpus, **more))
        memory |= {f"c{number}": amount} if amount and gpus else {}
    body = pod(**lists, **sized(**memory))
    stored = mutated(body, policy)
    grant, verdict = decide(stored, policy, mutated=True)
    assert (verdict.refusals, list(tampering_refusals(stored, grant, policy))) == ((), [])
    again = policy._replace(claims=recorded_uses(stored))
    assert build_patch(stored, decide(stored, again).grant, again) == []
    with_units = decide(body, context(quota={"gpus": 64})).grant.charge
    assert (grant.charge[GPUS] >= with_units[GPUS], grant.charge[MEMORY] >= with_units[MEMORY]) == (True, True)


@pytest.mark.parametrize(
    ("support", "fields", "words"),
    [
        ((False, False, False, False), {}, "needs Kubernetes 1.34"),
        ((True, False, False, False), {}, "no DeviceClass gpu.nvidia.com"),
        ((True, True, True, False), {"memory": "1Gi"}, "DRAConsumableCapacity"),
        ((True, True, True, False), {}, None),
        ((True, True, False, False), {"memory": "1Gi"}, None),
        ((True, True, True, True), {"nodeName": "a"}, "Use a nodeSelector"),
    ],
)
def test_a_refusal_says_what_the_cluster_lacks(support, fields, words):
    verdict = decide(pod(**fields), DRA._replace(dra=DraSupport(*support))).verdict
    assert [words in describe(each) for each in verdict.refusals] == ([True] if words else [])


def test_threads_are_not_required_under_dra_and_a_pod_that_states_them_is_told():
    policy = context(allocation="DRA", quota={"gpus": 8, "threadPercentage": 100})
    assert decide(pod(memory="1Gi"), policy).verdict == ((), ())
    assert "neither capped nor charged" in decide(pod(memory="1Gi", threads=50), policy).verdict.warnings[0]
    assert [each.reason for each in decide(pod(threads=50), policy).verdict.refusals] == ["ExclusiveNotAllowed"]


@pytest.mark.parametrize("allocation", ["DevicePlugin", "DRA"])
def test_only_the_project_decides_the_hard_limits_variables(allocation):
    own = container(env={HARD: "80000", SOFT: "80000"})
    own["env"] += own["env"]
    hard, plain = (context(allocation=allocation, hardMemoryLimit=each) for each in (True, False))
    stored = mutated(pod(own, memory="2Gi"), hard)
    assert {HARD: "2048", SOFT: "0"}.items() <= variables(stored).items()
    assert names.HARD_LIMITS_LABEL in str(stored["spec"]["affinity"])
    for other in (mutated(pod(own, memory="2Gi"), plain), mutated(pod(own), hard)):
        assert (variables(other).keys() & {HARD, SOFT}, names.HARD_LIMITS_LABEL in str(other)) == (set(), False)

    next(each for each in stored["spec"]["containers"][0]["env"] if each["name"] == HARD)["value"] = "80000"
    assert list(tampering_refusals(stored, decide(stored, hard, mutated=True).grant, hard))


def test_a_pod_makes_gpufence_keep_no_more_templates_than_it_can_record():
    entries = [{"name": f"c{n}", "resourceClaimTemplateName": f"gpufence-1-share-{512 + n}mi"} for n in range(5000)]
    assert len(templates_named_by(pod(resourceClaims=entries))) == MAX_RECORDED


def test_a_stored_claim_that_cannot_be_read_is_no_error():
    assert claim_record(claim(share("-1Gi"))) is None


def test_a_copy_that_asks_for_more_than_its_claim_has_is_told():
    copy = mutated(pod(memory="2Gi"), DRA)
    assert decide(copy, DRA).verdict.warnings == ()
    copy["metadata"]["annotations"][names.MEMORY_ANNOTATION] = "16Gi"
    assert "has no effect" in decide(copy, DRA).verdict.warnings[0]


@pytest.mark.parametrize(("labels", "reasons"), [({}, ["NoHardLimit"]), ({names.HARD_LIMITS_LABEL: "true"}, [])])
def test_a_pod_cannot_name_a_node_that_has_no_hard_limits(labels, reasons):
    fleet = Fleet([KnownNode("a", labels, {GPU: 4}, {})])
    policy = context(hardMemoryLimit=True)._replace(reach_of=fleet.reach_of)
    assert [each.reason for each in decide(pod(memory="1Gi", nodeName="a"), policy).verdict.refusals] == reasons
