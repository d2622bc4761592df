"""An API server in memory, for tests on virtual time. It keeps what the ledger rests on: versions, conflicts, watches.

The integration tests run the same code against the real one.
"""

import asyncio
import itertools
import re

import orjson

from gpufence.kube.client import Api
from gpufence.kube.clock import ServerClock
from gpufence.kube.errors import ApiError

_PATH = re.compile(r"/apis?(?:/[^/]+)?/v1\w*(?:/namespaces/([^/]+)(?=/))?/([^/]+)(?:/([^/]+))?(/status|/eviction)?")


def _copy(body):
    return orjson.loads(orjson.dumps(body))


def _patched(pod, patch):
    """Only the patches that gpufence makes to pods."""
    if patch["metadata"].get("uid", pod["metadata"]["uid"]) != pod["metadata"]["uid"]:
        raise ApiError(422, "metadata.uid: field is immutable")
    for field in ("annotations", "labels"):
        merged = pod["metadata"].get(field, {}) | (patch["metadata"].get(field) or {})
        pod["metadata"][field] = {key: value for key, value in merged.items() if value is not None}
    pod["metadata"]["resourceVersion"] = patch["metadata"].get("resourceVersion", pod["metadata"]["resourceVersion"])
    for gate in patch.get("spec", {}).get("schedulingGates", ()):
        pod["spec"]["schedulingGates"] = [
            each for each in pod["spec"]["schedulingGates"] if each["name"] != gate["name"]
        ]
    return pod | {"status": pod.get("status", {}) | patch.get("status", {})}


class Store:
    def __init__(self):
        self.objects, self.events, self.compacted = {}, [], 0
        self.changed = asyncio.Event()
        self.protected = set()
        self.after_write = lambda: None
        self._uids = itertools.count()

    def find(self, resource, name, namespace=None):
        return _copy(self.objects.get((resource, namespace, name)))

    def all(self, resource):
        return [body for key, body in self.objects.items() if key[0] == resource]

    def save(self, resource, body):
        body = _copy(body)
        metadata = body["metadata"]
        key = resource, metadata.get("namespace"), metadata["name"]
        old = self.objects.get(key)
        if old is None:
            metadata.setdefault("uid", f"uid-{next(self._uids)}")
            metadata |= {"generation": 1, "creationTimestamp": "2026-01-01T00:00:00Z"}
        elif metadata["resourceVersion"] != old["metadata"]["resourceVersion"]:
            raise ApiError(409, "conflict")
        elif body.get("spec") != old.get("spec"):
            metadata["generation"] += 1
        self.objects[key] = body
        self._record(resource, "MODIFIED" if old else "ADDED", body)
        return _copy(body)

    def delete(self, resource, name, namespace=None):
        self._record(resource, "DELETED", _copy(self.objects.pop((resource, namespace, name))))

    def evict(self, pod, eviction, *, is_dry_run):
        """It only begins the deletion."""
        if pod is None or pod["metadata"]["uid"] != eviction["deleteOptions"]["preconditions"]["uid"]:
            raise ApiError(404, "not found")
        if pod["metadata"]["name"] in self.protected:
            raise ApiError(429, "a disruption budget")
        if not is_dry_run:
            self.save("pods", pod | {"metadata": pod["metadata"] | {"deletionTimestamp": "2100-01-01T00:00:00Z"}})
        return {}

    def wake_watches(self):
        self.changed.set()
        self.changed = asyncio.Event()

    def _record(self, resource, kind, body):
        body["metadata"]["resourceVersion"] = str(len(self.events) + 1)
        self.events.append((resource, kind, body))
        self.wake_watches()
        self.after_write()


class Connection(Api):
    """One process's view of the store. It can be cut off, and its watches can fall behind."""

    def __init__(self, store):
        self.store, self.clock, self.calls = store, ServerClock(), []
        self.is_cut_off, self.lagging, self.failing = False, set(), {}
        self.latency_seconds = 0.001
        self.patches_go_through = asyncio.Event()
        self.patches_go_through.set()

    def lag(self, *resources):
        self.lagging = set(resources)
        self.store.wake_watches()

    def cut_off(self, is_cut_off=True):
        self.is_cut_off = is_cut_off
        self.store.wake_watches()

    async def _travel(self):
        await asyncio.sleep(self.latency_seconds)
        if self.is_cut_off:
            await asyncio.sleep(1)
            raise ApiError(0, "cut off")

    async def request(self, method, path, body=None, params=None, **_):
        await self._travel()
        self.calls.append((method, path))
        if (method, path) in self.failing:
            raise ApiError(self.failing[method, path], f"{path} is failing")
        namespace, resource, name, status = _PATH.fullmatch(path).groups()
        if method == "PATCH":
            await self.patches_go_through.wait()
        old = self.store.find(resource, name or body["metadata"]["name"], namespace)
        if status == "/eviction":
            answer = self.store.evict(old, body, is_dry_run=bool(params))
        elif method == "POST":
            if old:
                raise ApiError(409, "exists")
            answer = self.store.save(resource, body | {"metadata": body["metadata"] | {"namespace": namespace}})
        elif old is None:
            raise ApiError(404, "not found")
        elif method == "PUT":
            answer = self.store.save(resource, old | body if status else body)
        elif method == "PATCH":
            answer = _patched(old, body) if params else self.store.save(resource, _patched(old, body))
        else:
            assert method == "GET"
            answer = old
        # The answer can be lost after the write has been made.
        await self._travel()
        return answer

    async def pages(self, path, params=None):
        await self._travel()
        self.calls.append(("LIST", path))
        version, items = len(self.store.events), _copy(self.store.all(_PATH.fullmatch(path)[2]))
        await self._travel()
        yield {"metadata": {"resourceVersion": str(version)}, "items": items}

    async def watch(self, path, params, *, since):
        wanted = _PATH.fullmatch(path)[2]
        while True:
            changed = self.store.changed
            if self.is_cut_off:
                await self._travel()
            while since < len(self.store.events) and wanted not in self.lagging:
                if since < self.store.compacted:
                    raise ApiError(410, "too old")
                resource, kind, body = self.store.events[since]
                since += 1
                if resource == wanted:
                    yield {"type": kind, "object": _copy(body)}
            await changed.wait()
