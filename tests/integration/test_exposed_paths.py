"""When a call fails, the API server quotes its path to the user. That path is of no use to them."""

import base64
import itertools
import json
import re
from contextlib import contextmanager
from dataclasses import replace

import pytest

from devtools.local.rest import path_of
from devtools.waiting import wait_for
from gpufence.admission.quota_view import query_pod
from gpufence.api import names
from tests.builders import container, project, workload
from tests.claims import claim, using, whole
from tests.ledgers import read_ledger
from tests.reviews import CONFIGURATIONS, exposed_path, path_in_use, post, review, stored_pod_review
from tests.teams import bind, in_parallel, new_namespace

DRA = True
UNPROVEN = "gpufence_admission_unproven_total"
FORGERIES = 10
_RESULT = {"request": "r0", "driver": "gpu.nvidia.com", "pool": "node", "device": "gpu-0"}
ALLOCATED = {"status": {"allocation": {"devices": {"results": [_RESULT]}}}}
UID = "00000000-0000-4000-8000-000000000000"


def review_of(body, **request):
    return review(body, kind={"kind": body["kind"], "group": body["apiVersion"].rpartition("/")[0]}, **request)


def user_info_of(rest):
    return rest.request("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", {}).checked()["status"]["userInfo"]


def account_in(team, rest):
    """A login with a credential ID. The others here are static tokens, which have none."""
    bind(rest, f"system:serviceaccount:{team.namespace}:default", "edit", team.namespace)
    request = {"apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest", "spec": {}}
    issued = rest.request("POST", f"/api/v1/namespaces/{team.namespace}/serviceaccounts/default/token", request)
    return replace(rest, headers={"Authorization": f"Bearer {issued.checked()['status']['token']}"})


def forgeries(team):
    """A review of each sort that would reserve quota, or tell of the project, if the API server had sent it."""
    too_large = team.pod(container(gpus=100))
    # With the ticket that a dry run has shown to another user.
    too_large["metadata"]["annotations"] = team.create(dry_run=True).checked()["metadata"]["annotations"]
    by_use = {"uid": UID, "labels": {names.METERING_LABEL: "in-use"}}
    unallocated = claim(whole(), namespace=team.namespace, metadata=by_use)
    return [
        review(query_pod(team.namespace), dryRun=True),
        stored_pod_review(team, "forged"),
        review(team.create(dry_run=True).checked(), userInfo={"username": "admin"}),
        review(too_large, dryRun=True),
        review(team.pod(container(gpus=100))),
        review_of(claim(whole(), namespace=team.namespace, metadata={"uid": UID})),
        review_of(claim(whole(count=30), namespace=team.namespace, template=True)),
        review_of(unallocated, subResource="status", operation="UPDATE", oldObject=unallocated),
        review_of(workload("Deployment", team.pod(container(gpus=100)))),
        review_of(project("rival", team.namespaces)),
    ]


def assert_useless(installation, team, forged, path):
    for response in in_parallel(lambda body: post(installation, path(), body), forged):
        assert (response.status, team.name in response.data.decode()) == (200, False), response.data
        patch = json.loads(base64.b64decode(response.json()["response"].get("patch", "W10=")))
        assert [each for each in patch if each["op"] != "remove"] == []
    assert read_ledger(team)["reservations"] == []


def test_a_path_that_an_outage_gave_away_tells_nothing_and_changes_nothing(installation, new_team):
    team = new_team(quota={"gpus": 2, "exclusiveGpus": 2})
    forged = forgeries(team)
    installation.webhooks[0].process.kill()
    (leaked,) = re.findall(r"https://[^/]+(/[^?]+)", team.create().message)
    installation.webhooks[0].restart()
    assert_useless(installation, team, forged, lambda: leaked)
    assert team.create().ok


@pytest.mark.parametrize("phase", CONFIGURATIONS)
def test_nor_does_that_of_any_webhook_that_fails_closed(installation, new_team, rest, phase):
    team = new_team(quota={"gpus": 2, "exclusiveGpus": 2})
    assert_useless(installation, team, forgeries(team), lambda: exposed_path(rest, phase))


def subresource_forgeries(team):
    debugged = team.pod(ephemeralContainers=[container("debug", gpus=None, env={names.DEVICES_VARIABLE: "all"})])
    unallocated = claim(whole(), namespace=team.namespace, metadata={"uid": UID})
    return [
        review(debugged, subResource="ephemeralcontainers", operation="UPDATE", oldObject=team.pod()),
        review_of(unallocated | ALLOCATED, subResource="status", operation="UPDATE", oldObject=unallocated),
    ]


@pytest.mark.parametrize("dry_run", [False, True])
def test_no_answer_tells_whether_a_namespace_is_enforced_or_has_a_project(installation, new_team, rest, dry_run):
    enforced, audited = new_team(), new_team(mode="Audit")
    forged = [*subresource_forgeries(enforced), review(enforced.pod()), stored_pod_review(enforced, "forged")]

    def answer(namespace, body, phase):
        return post(installation, exposed_path(rest, phase), body.replace(enforced.namespace, namespace).encode()).data

    def answers(namespace):
        bodies = (json.dumps({"request": each["request"] | {"dryRun": dry_run}}) for each in forged)
        return in_parallel(lambda call: answer(namespace, *call), itertools.product(bodies, CONFIGURATIONS))

    first, *others = in_parallel(answers, [enforced.namespace, audited.namespace, new_namespace(rest)])
    assert others == [first, first]


def test_a_stranger_adds_to_one_counter_and_to_no_log(installation, new_team, rest):
    team, webhook = new_team(), installation.webhooks[0]
    broken = team.pod(containers=["no container"])
    # The first is a dry run without a GPU, which needs no proof.
    forged = [*forgeries(team)[1:], *subresource_forgeries(team), review(broken)]
    counters = ("gpufence_admission_decisions_total", "gpufence_internal_errors_total", UNPROVEN)
    decisions, errors, unproven = map(webhook.metric, counters)
    in_parallel(lambda body: post(installation, exposed_path(rest, "validate"), body), forged)
    assert list(map(webhook.metric, counters)) == [decisions, errors, unproven + len(forged)]
    assert team.namespace not in webhook.process.log.read_text()


def test_the_same_reviews_do_their_work_on_the_secret_paths(installation, new_team, rest):
    """Or the tests above would prove nothing."""
    for number in range(FORGERIES):
        team = new_team(quota={"gpus": 2, "exclusiveGpus": 2})
        body = forgeries(team)[number]
        answers = [post(installation, path_in_use(rest, phase), body).json()["response"] for phase in CONFIGURATIONS]
        said = [str(answer) + base64.b64decode(answer.get("patch", "")).decode() for answer in answers]
        assert team.name in str(said) or read_ledger(team)["reservations"], body


def test_a_reader_cannot_use_a_stored_ticket_with_what_they_can_see_of_its_creator(installation, new_team, rest):
    team = new_team()
    creator = account_in(team, rest)
    user_info, stored = user_info_of(creator), creator.create(team.pod()).checked()
    stored["metadata"] |= {"name": "forged", "uid": UID}

    def reserves(user_info):
        post(installation, exposed_path(rest, "validate"), review(stored, userInfo=user_info))
        return UID in str(read_ledger(team)["reservations"])

    assert not reserves({key: user_info[key] for key in ("username", "uid", "groups")})
    assert reserves(user_info)


@pytest.mark.parametrize("is_deleted", [False, True])
@pytest.mark.parametrize("verb", ["create", "apply"])
@pytest.mark.parametrize("when_full", ["Refuse", "Wait"])
@pytest.mark.parametrize("kind", ["Pod", "ResourceClaim"])
def test_nor_with_all_that_is_known_of_a_creator_whose_login_has_no_id(
    installation, new_team, rest, kind, when_full, verb, is_deleted
):
    team = new_team(quota={"gpus": 5, "exclusiveGpus": 5}, whenFull=when_full)
    user_info = user_info_of(rest)
    assert "extra" not in user_info
    body = team.pod() if kind == "Pod" else claim(whole(), namespace=team.namespace)
    stored = getattr(rest, verb)(body).checked()
    assert "selfLink" not in stored["metadata"]
    if is_deleted:
        rest.delete(path_of(stored)).checked()
    # What would have it wait, and so reserve nothing.
    stored["spec"].pop("schedulingGates", None)
    stored["metadata"]["labels"].pop(names.METERING_LABEL, None)
    stored["metadata"] |= {"name": "forged", "uid": UID}
    response = post(installation, exposed_path(rest, "validate"), review_of(stored, userInfo=user_info))
    assert (response.json()["response"]["allowed"], team.name in response.data.decode()) == (False, False)
    assert UID not in str(read_ledger(team)["reservations"])


def test_only_a_ticket_that_readers_could_use_costs_a_write(new_team, rest):
    team, events = new_team(), f"/api/v1/namespaces/{names.DEFAULT_NAMESPACE}/events?fieldSelector=reason=TicketSpent"
    before = len(rest.items(events))
    team.create().checked()
    account_in(team, rest).apply(team.pod()).checked()
    assert len(rest.items(events)) == before
    rest.apply(team.pod()).checked()
    assert len(rest.items(events)) == before + 1


def test_a_pod_that_fits_into_etcd_only_without_its_managed_fields_is_admitted(new_team):
    """The API server would drop them, and validate it a second time."""
    team = new_team()
    team.create(container(env={f"V{n:04}{'x' * 900}": "1" for n in range(950)})).checked()
    team.delete_pods()


def test_a_pod_that_is_none_of_ours_gets_no_ticket(new_team, rest):
    team = new_team()
    nic = rest.create(claim({"deviceClassName": "nic.example.com"}, namespace=team.namespace)).checked()
    assert "annotations" not in nic["metadata"] | team.create(**using(nic)).checked()["metadata"]


def test_nor_is_one_stopped_that_only_looks_like_ours_to_the_api_server(new_team):
    overridden = container(gpus=None)
    overridden["env"] = [{"name": names.DEVICES_VARIABLE, "value": value} for value in ("all", "void")]
    assert "annotations" not in new_team().create(overridden).checked()["metadata"]


def test_nor_a_cpu_pod_with_the_records_of_a_gpu_pod(new_team):
    team = new_team()
    labels = dict.fromkeys([names.PROJECT_LABEL, names.LENDER_LABEL, names.MODEL_LABEL, names.CONVERTED_LABEL], "x")
    annotations = dict.fromkeys([*names.RECORD_ANNOTATIONS, names.TICKET_ANNOTATION], "x")
    team.create(container(gpus=None), labels=labels, annotations=annotations).checked()
    labels[names.TICKET_LABEL] = "true"
    stored = team.create(container(gpus=None), labels=labels, annotations=annotations).checked()
    assert names.TICKET_ANNOTATION not in stored["metadata"]["annotations"]


@contextmanager
def calls_failing(rest, hook, phase="mutate"):
    """The API server distrusts our certificate, for one webhook alone."""
    location = CONFIGURATIONS[phase]

    def trust(bundle):
        webhooks = [{"name": f"{hook}.gpufence.dev", "clientConfig": {"caBundle": bundle}}]
        rest.request("PATCH", location, {"webhooks": webhooks}, kind="strategic-merge-patch+json").checked()

    ours = rest.get(location)["webhooks"][0]["clientConfig"]["caBundle"]
    trust(None)
    try:
        yield
    finally:
        trust(ours)


def first_failure(attempt):
    (response,) = wait_for(lambda: [each for each in [attempt()] if not each.ok])
    return response


@pytest.mark.parametrize("hook", ["pods", "claims"])
def test_an_object_whose_mutation_alone_fails_is_to_be_tried_again(new_team, rest, hook):
    team = new_team(quota={"gpus": 5, "exclusiveGpus": 5})
    # Unless mutation adds its limit, the API server finds this pod invalid.
    only_a_request = team.pod(container(gpus=None, resources={"requests": {"nvidia.com/gpu": "1"}}))
    body = only_a_request if hook == "pods" else claim(whole(), namespace=team.namespace)
    with calls_failing(rest, hook):
        response = first_failure(lambda: rest.create(body, dry_run=True))
        assert (response.status, "try again" in response.message) == (503, True)
    wait_for(lambda: rest.create(body).ok)


def copy_of(stored):
    metadata = {key: stored["metadata"].get(key) for key in ("namespace", "labels", "annotations")}
    return {key: stored[key] for key in ("apiVersion", "kind", "spec")} | {"metadata": metadata | {"name": "copy"}}


@pytest.mark.parametrize("hook", ["pods", "claims"])
@pytest.mark.parametrize("mode", ["Enforce", "Audit"])
def test_a_copy_with_its_authors_own_ticket_does_not_get_past_a_failed_mutation(new_team, rest, hook, mode):
    team = new_team(quota={"gpus": 5, "exclusiveGpus": 5}, mode=mode)
    body = team.pod() if hook == "pods" else claim(whole(), namespace=team.namespace)
    rest = account_in(team, rest)
    copy = copy_of(rest.create(body).checked())
    assert names.TICKET_ANNOTATION in copy["metadata"]["annotations"]
    # An author can make the call fail: escaped, this is too large to review. It is cleared before validation.
    padding = {"message": "<" * 1_500_000} if hook == "pods" else {"reservedFor": [{"name": "<" * 1_500_000}]}
    assert rest.create(copy | {"status": padding}).status >= 500
    with calls_failing(team.rest, hook):
        first_failure(lambda: rest.create(copy, dry_run=True))
        assert [rest.create(copy).status, rest.apply(copy).status] == [503, 503]
        del copy["metadata"]["labels"][names.TICKET_LABEL]
        assert rest.create(copy).status == 503
    wait_for(lambda: rest.create(copy).ok)


@pytest.mark.parametrize(("subresource", "reserved_for"), [("", ["default"]), ("other", [])])
def test_with_their_own_ticket_nobody_reserves_in_a_colleagues_name(
    installation, new_team, rest, subresource, reserved_for
):
    team = new_team(quota={"gpus": 5, "exclusiveGpus": 5})
    author = account_in(team, rest)
    body = author.create(claim(whole(), namespace=team.namespace)).checked()
    body["metadata"] |= {"name": "forged", "uid": UID}
    body["metadata"]["annotations"][names.USER_ANNOTATION] = "bob"
    forged = review_of(body, userInfo=user_info_of(author), subResource=subresource)
    post(installation, exposed_path(rest, "validate"), forged)
    users = [each[4] for each in read_ledger(team)["reservations"] if each[0] == UID]
    assert [user.rpartition(":")[2] for user in users] == reserved_for


@pytest.mark.parametrize("dry_run", [False, True])
def test_no_answer_depends_on_the_quota(installation, new_team, rest, dry_run):
    team = new_team(quota={"gpus": 7, "exclusiveGpus": 7})

    def answers(count):
        unallocated = claim(whole(count=count), namespace=team.namespace, metadata={"uid": UID})
        for body in (
            review(team.pod(container(gpus=count)), dryRun=dry_run),
            review_of(unallocated, dryRun=dry_run),
            review_of(unallocated, subResource="status", operation="UPDATE", dryRun=dry_run),
        ):
            yield from (post(installation, exposed_path(rest, phase), body).json() for phase in CONFIGURATIONS)

    within, beyond = in_parallel(list, [answers(7), answers(8)])
    assert within == beyond


def test_a_claim_gets_no_device_unless_mutation_has_reserved_it(new_team, rest):
    team = new_team(quota={"gpus": 1000}, whenFull="Wait")

    def allocate():
        path = path_of(rest.create(claim(whole(), namespace=team.namespace)).checked())
        # Its author can store what mutation would leave on the write.
        rest.patch(path, {"metadata": {"annotations": {names.TICKET_ANNOTATION: "0" * 16}}}).checked()
        return rest.patch(f"{path}/status", ALLOCATED)

    with calls_failing(rest, "allocations"):
        response = first_failure(allocate)
        assert (response.status, "try again" in response.message) == (503, True)
    wait_for(lambda: allocate().ok)


def test_an_allocation_is_judged_by_the_stored_claim_and_one_that_conflicts_takes_no_quota(new_team, rest):
    team = new_team(quota={"gpus": 4}, whenFull="Wait")
    first, second = (rest.create(claim(whole(count=3), namespace=team.namespace)).checked() for _ in range(2))
    rest.patch(path_of(first), {"metadata": {"labels": {"a": "b"}}}).checked()
    # The API server tries a write against its cache first.
    wait_for(lambda: "a" in rest.get(f"{path_of(first)}?resourceVersion=0")["metadata"]["labels"])
    assert rest.request("PUT", f"{path_of(first)}/status", first | ALLOCATED).status == 409
    assert read_ledger(team)["reservations"] == []
    rest.patch(f"{path_of(first)}/status", ALLOCATED).checked()
    # The API server ignores a spec in a write to the status, but only after mutation.
    smaller = {"spec": claim(whole(count=1))["spec"]}
    assert "in use 3 of 4" in rest.patch(f"{path_of(second)}/status", ALLOCATED | smaller).message


def test_a_forged_model_label_does_not_get_past_a_failed_mutation(new_team, rest):
    team = new_team()
    with calls_failing(rest, "pods"):
        first_failure(lambda: team.create(dry_run=True))
        assert team.create(container(gpus=None), labels={names.MODEL_LABEL: "h100"}).status == 503
    wait_for(lambda: team.create().ok)


@pytest.mark.parametrize(("mode", "status"), [("Enforce", 403), ("Audit", 200)])
def test_an_ephemeral_container_gets_no_devices_unless_a_secret_path_has_admitted_it(new_team, rest, mode, status):
    team = new_team(mode=mode)

    def debug(query=""):
        path = path_of(team.create(container(gpus=None)).checked())
        added = [container("debug", gpus=None, env={names.DEVICES_VARIABLE: "all"})]
        return rest.patch(f"{path}/ephemeralcontainers{query}", {"spec": {"ephemeralContainers": added}})

    for response in (debug(), debug("?dryRun=All")):
        assert (response.status, 'container "debug" sets' in f"{response.body} {response.warnings}") == (status, True)
    with calls_failing(rest, "judge-ephemeral-containers", "validate"):
        wait_for(lambda: (probe := debug("?dryRun=All")).ok and not probe.warnings)
        assert debug().status == 503
    wait_for(lambda: debug().status == status)


def test_the_metadata_in_an_allocation_gets_it_past_no_webhook(new_team, rest):
    team = new_team(quota={"gpus": 1}, whenFull="Wait")
    team.create().checked()
    team.wait_for_use(gpus=1)
    stored = rest.apply(claim(whole(), namespace=team.namespace)).checked()
    path, consumers = f"{path_of(stored)}/status", [{"resource": "pods", "name": "any", "uid": UID}]
    as_its_own = {"metadata": {"annotations": {names.POD_UID_ANNOTATION: UID}}}
    assert rest.patch(path, as_its_own | {"status": ALLOCATED["status"] | {"reservedFor": consumers}}).status == 403
    del stored["metadata"]["annotations"][names.TICKET_ANNOTATION]
    with calls_failing(rest, "allocations"):
        wait_for(lambda: rest.patch(f"{path}?dryRun=All", ALLOCATED).status == 503)
        assert rest.request("PUT", path, stored | ALLOCATED).status == 503
