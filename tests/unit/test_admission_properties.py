from hypothesis import assume, given, settings
from hypothesis import strategies as st

from gpufence.admission.decision import decide
from gpufence.admission.patch import build_patch, tampering_refusals
from gpufence.api import names
from gpufence.quota.dimensions import GPUS
from gpufence.quota.usage import NOTHING
from gpufence.requests.consumers import pod_consumer
from tests.builders import GPU, MEMORY, QUOTA, SETTINGS, THREADS, container, context, mutated, pod

RESOURCES = (GPU, "nvidia.com/gpu.shared", "nvidia.com/mig-1g.5gb", "nvidia.com/gpumem")
ENV = st.lists(
    st.sampled_from(
        [
            {"name": MEMORY, "value": "0=1G"},
            {"name": MEMORY, "value": "0=600M,1=3G"},
            {"name": THREADS, "value": "10"},
            {"name": QUOTA, "value": "999"},
            {"name": names.PIPE_VARIABLE, "value": "/tmp"},
            {"name": names.DEVICES_VARIABLE, "value": "void"},
            {"name": "OTHER", "value": "$(GPU_QUOTA)"},
        ]
    ),
    max_size=4,
)
TERMS = st.lists(
    st.sampled_from(
        [
            {},
            {"matchExpressions": [{"key": "zone", "operator": "In", "values": ["a"]}]},
            {"matchExpressions": [{"key": names.SHARE_MEMORY_LABEL, "operator": "Gt", "values": ["1000"]}]},
            {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n"]}]},
        ]
    ),
    max_size=2,
)


@st.composite
def containers(draw, name):
    section = draw(st.sampled_from(["limits", "requests"]))
    counts = draw(st.dictionaries(st.sampled_from(RESOURCES), st.integers(0, 3).map(str), max_size=2))
    return container(name, gpus=None) | {"resources": {section: counts}, "env": [dict(each) for each in draw(ENV)]}


@st.composite
def pods(draw):
    apps = [draw(containers(f"app{n}")) for n in range(draw(st.integers(1, 3)))]
    role = st.sampled_from([{}, {"restartPolicy": "Always"}])
    inits = [draw(containers(f"init{n}")) | draw(role) for n in range(draw(st.integers(0, 3)))]
    optional = {
        names.MEMORY_ANNOTATION: st.sampled_from(["2G", "1.5Gi"]),
        names.THREADS_ANNOTATION: st.just("20"),
        f"{names.CONTAINER_MEMORY_PREFIX}app0": st.just("4Gi"),
        names.EXCLUSIVE_ANNOTATION: st.sampled_from(["true", "false"]),
        names.USER_ANNOTATION: st.just("forged"),
    }
    labels = draw(st.sampled_from([None, {names.PROJECT_LABEL: "forged"}, {"app": "x"}]))
    body = pod(
        *apps,
        name="p",
        initContainers=inits,
        labels=labels,
        annotations=draw(st.fixed_dictionaries({}, optional=optional)),
    )
    if terms := draw(TERMS):
        required = {"nodeSelectorTerms": [dict(term) for term in terms]}
        body["spec"]["affinity"] = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}
    return body


CONTEXTS = st.builds(
    context,
    quota=st.just({"gpus": 100, "exclusiveGpus": 100}),
    perContainer=st.sampled_from([{}, {"memory": "8Gi"}, {"threadPercentage": 50}]),
    config=st.sampled_from([None, {"defaults": {"memory": "2Gi", "threadPercentage": 25}}]),
    mode=st.sampled_from(["Enforce", "Enforce", "Audit"]),
    cappedPodsRunOn=st.sampled_from(["Shared", "MPS", "Any"]),
)


def admitted(body, policy):
    assume(not decide(body, policy).verdict.refusals)
    return mutated(body, policy)


@settings(max_examples=300)
@given(pods(), CONTEXTS)
def test_mutating_twice_equals_mutating_once(body, policy):
    once = admitted(body, policy)
    assert build_patch(once, decide(once, policy).grant, policy) == []


@settings(max_examples=300)
@given(pods(), CONTEXTS)
def test_validation_accepts_whatever_mutation_emits_at_the_same_charge(body, policy):
    once = admitted(body, policy)
    grant, verdict = decide(once, policy)
    assert not verdict.refusals
    assert not list(tampering_refusals(once, grant, policy))
    assert grant.charge == decide(body, policy).grant.charge


@given(pods(), CONTEXTS, CONTEXTS)
def test_a_later_edit_changes_a_mutated_pods_charge_only_by_a_limit_that_it_has_no_cap_for(body, policy, later):
    assume(not policy.audit)
    once = admitted(body, policy)
    once["metadata"]["uid"] = "u"
    assume(record := pod_consumer(once, SETTINGS))
    basis, granted = record.shape.basis, decide(body, policy).grant.charge
    assert (basis.charge(policy.project), basis.is_uncapped(policy.project)) == (granted, False)
    # Only a limit that the pod has no cap for can add to it.
    assert granted.beyond(basis.charge(later.project)) == NOTHING
    assert basis.is_uncapped(later.project) == (basis.charge(later.project) != granted)
    if all(each.memory_mib and each.threads for each in decide(body, policy).grant.containers):
        assert basis.charge(later.project) == granted


def effective_request(body, resource):
    """The formula of Kubernetes' documentation on sidecar containers."""

    def count(each):
        return max(int(section.get(resource, 0)) for section in each["resources"].values())

    inits = body["spec"]["initContainers"]
    sidecars = [count(each) if each.get("restartPolicy") else 0 for each in inits]
    steady = sum(map(count, body["spec"]["containers"])) + sum(sidecars)
    return max([steady, *(count(each) + sum(sidecars[:index]) for index, each in enumerate(inits))])


@settings(max_examples=300)
@given(pods(), CONTEXTS)
def test_the_charge_agrees_with_the_effective_request(body, policy):
    assert decide(body, policy).grant.charge[GPUS] == sum(effective_request(body, each) for each in RESOURCES[:3])
