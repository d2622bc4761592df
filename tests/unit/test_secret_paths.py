"""Two replicas that replace the webhook's paths, on virtual time."""

import itertools

import pytest

from gpufence_webhook.admission.secret_paths import SecretPaths
from tests.memory_api import Connection, Store

KIND = "mutatingwebhookconfigurations"


@pytest.fixture
def store(clock):
    store = Store()
    write_path(store, "0")
    return store


def write_path(store, digit):
    body, path = store.find(KIND, "gpufence") or {"metadata": {"name": "gpufence"}}, f"/mutate/{digit * 32}"
    store.save(KIND, body | {"webhooks": [{"clientConfig": {"service": {"path": path}}}]})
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
