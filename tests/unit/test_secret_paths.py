"""Replicas that replace the webhook's paths, and the tickets that are signed with them, on virtual time."""

import itertools
import json
from types import SimpleNamespace

import jsonpatch
import pytest

from gpufence.api import names
from gpufence.kube.clock import ServerClock
from gpufence_webhook.admission.reviews import Answer, parse_review
from gpufence_webhook.admission.secret_paths import SecretPaths
from gpufence_webhook.admission.tickets import Tickets
from tests.builders import pod
from tests.memory_api import Connection, Store
from tests.reviews import review

KIND = "mutatingwebhookconfigurations"
SERVICE_ACCOUNT = {"authentication.kubernetes.io/credential-id": ["JTI=1"]}


@pytest.fixture
def store(clock):
    store = Store()
    write_path(store, "0")
    return store


def write_path(store, digit):
    body, path = store.find(KIND, "gpufence") or {"metadata": {"name": "gpufence"}}, f"/mutate/{digit * 32}"
    store.save(KIND, body | {"webhooks": [{"name": "pods.gpufence.dev", "clientConfig": {"service": {"path": path}}}]})
    return path


def start(clock, store):
    api = Connection(store)
    paths = SecretPaths(api, namespace="ours")
    clock.start(paths.informers["mutate"].run())
    clock.advance(0.1)
    return api, paths


def test_a_path_that_comes_and_goes_while_it_is_looked_up_is_served(clock, store):
    _, paths = start(clock, store)
    assert not clock.finish(paths.is_served("mutate", f"/mutate/{'f' * 32}"))
    served = clock.start(paths.is_served("mutate", f"/mutate/{'1' * 32}"))
    clock.advance(0.1)
    write_path(store, "1")
    write_path(store, "2")
    assert clock.finish(served)


def test_replicas_that_are_due_together_leave_each_path_in_place_for_some_seconds(clock, store):
    written_at = []
    store.after_write = lambda: written_at.append(clock.loop.time())
    for _, paths in [start(clock, store), start(clock, store)]:
        clock.start(paths.keep_secret())
    clock.advance(60)
    assert len(written_at) == 2
    assert all(later - earlier >= 5 for earlier, later in itertools.pairwise(written_at))


def ticketed(path, tickets=None, *, operation="Update", extra=SERVICE_ACCOUNT):
    body = pod(namespace="default")
    body["metadata"]["managedFields"] = [{"operation": operation}]
    asked = parse_review(json.dumps(review(body, userInfo={"username": "alice", "extra": extra})).encode())
    patch = (tickets or Tickets(Connection(None), None, namespace="ours")).issue(Answer(), asked, path=path).patch
    return asked._replace(body=jsonpatch.apply_patch(asked.body, patch))


async def has_ticket(asked, paths, api=None):
    tickets = Tickets(api, paths, namespace="ours")
    return (ticket := await tickets.signed_ticket(asked)) is not None and await tickets.spend(ticket, asked)


def tickets_on(clock, version):
    async def get(path):
        assert path == "/version"
        return {"gitVersion": version}

    tickets = Tickets(SimpleNamespace(get=get, clock=ServerClock()), None, namespace="ours")
    clock.start(tickets.follow_version())
    clock.advance(0.1)
    return tickets


@pytest.mark.parametrize(
    ("version", "operation", "is_hidden"),
    [
        ("v1.30.3", "Update", True),
        ("v1.37.1-eks-1", "Update", True),
        ("v1.37.1", "Apply", False),
        ("v1.38.0", "Update", False),
        ("", "Update", False),
    ],
)
def test_without_a_credential_id_a_ticket_is_never_stored_or_else_good_for_one_object(
    clock, store, version, operation, is_hidden
):
    replicas = [start(clock, store), start(clock, store)]
    asked = ticketed(f"/mutate/{'0' * 32}", tickets_on(clock, version), operation=operation, extra={})
    metadata = asked.body["metadata"]
    assert ("selfLink" in metadata, "annotations" in metadata) == (is_hidden, not is_hidden)
    assert [clock.finish(has_ticket(asked, paths, api)) for api, paths in replicas] == [True, is_hidden]


def test_a_ticket_expires_long_before_the_event_that_says_it_is_spent(clock, store):
    (api, paths), asked = start(clock, store), ticketed(f"/mutate/{'0' * 32}", extra={})
    clock.advance(300)
    assert not clock.finish(has_ticket(asked, paths, api))


def test_a_spent_ticket_is_no_good_with_another_nonce_or_none(clock, store):
    (api, paths), asked = start(clock, store), ticketed(f"/mutate/{'0' * 32}", extra={})
    annotations = asked.body["metadata"]["annotations"]
    signature = annotations[names.TICKET_ANNOTATION][:32]
    for nonce in ("", "f" * 24):
        annotations[names.TICKET_ANNOTATION] = signature + nonce
        assert not clock.finish(has_ticket(asked, paths, api))


@pytest.mark.parametrize(
    "change",
    [{"namespace": "other"}, {"user_info": {"username": "bob"}}, {"dry_run": True}, {"kind": "Deployment"}],
    ids=str,
)
def test_a_ticket_is_for_one_users_creates_of_one_kind_in_one_namespace(clock, store, change):
    (_, paths), asked = start(clock, store), ticketed(f"/mutate/{'0' * 32}")
    assert clock.finish(has_ticket(asked, paths))
    assert not clock.finish(has_ticket(asked._replace(**change), paths))


def test_a_ticket_outlives_its_path_by_some_seconds_and_can_come_before_the_news_of_it(clock, store):
    (_, paths), old = start(clock, store), ticketed(f"/mutate/{'0' * 32}")
    unwatched = SecretPaths(Connection(store), namespace="ours")
    assert clock.finish(has_ticket(ticketed(write_path(store, "1")), unwatched))
    clock.advance(5)
    assert clock.finish(has_ticket(old, paths))
    clock.advance(10)
    assert not clock.finish(has_ticket(old, paths))


def test_a_ticket_cannot_be_signed_with_an_exposed_path_or_one_that_is_not_served(clock, store):
    body, exposed = store.find(KIND, "gpufence"), f"/mutate/exposed/{'e' * 32}"
    hook = {"name": "unmutated-pods.gpufence.dev", "clientConfig": {"service": {"path": exposed}}}
    store.save(KIND, body | {"webhooks": [*body["webhooks"], hook]})
    _, paths = start(clock, store)
    assert clock.finish(paths.is_served("mutate", exposed))
    assert not any(clock.finish(has_ticket(ticketed(path), paths)) for path in (exposed, "/mutate"))
