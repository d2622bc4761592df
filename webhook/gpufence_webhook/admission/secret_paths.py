"""Telling the API server from anyone else who can reach our port.

A review can reserve quota, and its answer tells a project's use. The API server has no credentials to show us, short
of flags that managed clusters do not offer. But only it and the cluster's admins can read the two webhook
configurations, so the paths in them are secrets, and a replica serves those paths and no others.

When a call fails, the API server quotes its whole URL to the user, unless the webhook fails open. So those that fail
closed have a second, exposed path, which proves nothing without a ticket (see tickets.py).

The replicas write the paths themselves, since a chart that is rendered without the cluster cannot keep a secret. An
exposed path still lets its holder send us work. So a replica replaces the paths when a call to it is given up, soon
after it starts (an outage may just have ended), and every few minutes.
"""

import asyncio
import copy
import hashlib
import math
import re
import secrets
import time
from collections.abc import Callable
from functools import partial
from typing import Literal
from urllib.parse import urlsplit

from gpufence.api import names
from gpufence.https import authority_expiry
from gpufence.kube.client import Api
from gpufence.kube.controller import Controller
from gpufence.kube.errors import ApiError
from gpufence.kube.informer import Informer
from gpufence.kube.objects import Json, labels_of
from gpufence.kube.pods import LIVE_PODS, grace_end_of, is_stuck
from gpufence_webhook.cache.shared_read import SharedRead

Phase = Literal["mutate", "validate"]

_COLLECTIONS: dict[Phase, str] = {
    "mutate": names.MUTATING_WEBHOOKS_PATH,
    "validate": names.VALIDATING_WEBHOOKS_PATH,
}
_FIELD_MANAGER = "gpufence-paths"
_SECRET_PATH = re.compile(r"/(mutate|validate)/(exposed/)?[0-9a-f]{32}")
# The chart's webhooks that fail closed. By name, so that one whose failurePolicy an admin changes keeps working.
_EXPOSED: dict[Phase, set[str]] = {
    "mutate": {"copies", "unmutated-pods", "unmutated-claims", "unmutated-allocations"},
    "validate": {"pods", "unlabelled-pods", "ephemeral-containers", "claims"},
}
_REPLICAS = {"labelSelector": "app.kubernetes.io/name=gpufence,app.kubernetes.io/component=webhook", **LIVE_PODS}
# Its replicas serve only /mutate and /validate.
_RELEASED_VERSION = "0.1.0"
# By then the Service leads here. A path that is written while calls still fail would be given away at once.
_FIRST_ROTATION_SECONDS = 15
_ROTATION_SECONDS = 600
# For API servers that have not heard of the new path yet.
_OLD_PATH_SECONDS = 10
_MIN_PATH_AGE_SECONDS = 5
_RETRY_SECONDS = 1.0
_LOOKUP_PAUSE_SECONDS = 0.25


class SecretPaths:
    """The paths that this replica serves, and the controller that replaces them."""

    def __init__(self, api: Api, *, namespace: str) -> None:
        self._api = api
        self._namespace = namespace
        self._served_until: dict[Phase, dict[str, float]] = {phase: {} for phase in _COLLECTIONS}
        self._rotate_at = dict.fromkeys(_COLLECTIONS, math.inf)
        self._changed_at = dict.fromkeys(_COLLECTIONS, -math.inf)
        self._controller = Controller("secret paths", self._reconcile, max_backoff_seconds=_RETRY_SECONDS)
        self._look_up = SharedRead(self._read_paths)
        self._looked_up_at = -math.inf
        self.informers: dict[Phase, Informer[Json]] = {
            phase: Informer(
                api,
                collection,
                convert=dict,
                on_change=partial(self._configuration_changed, phase),
                params={"fieldSelector": f"metadata.name={names.WEBHOOKS_NAME}"},
            )
            for phase, collection in _COLLECTIONS.items()
        }

    async def is_served(self, phase: Phase, path: str) -> bool:
        could_be_new = path == f"/{phase}" or bool(_SECRET_PATH.fullmatch(path))
        return await self._any_path(phase, lambda each: each == path) if could_be_new else path in self._known(phase)

    async def any_secret(self, phase: Phase, matches: Callable[[str], bool]) -> bool:
        """Whether a path matches that is served, and not exposed."""
        return await self._any_path(phase, lambda path: not is_exposed(path) and matches(path))

    async def _any_path(self, phase: Phase, matches: Callable[[str], bool]) -> bool:
        if any(map(matches, self._known(phase))):
            return True
        # The API server, or another replica, may have heard of a new path before we have. By the time of the read,
        # the informer may have brought that path, and a later one too.
        return any(map(matches, await self._look_up(phase) | self._known(phase)))

    def _known(self, phase: Phase) -> set[str]:
        now = time.monotonic()
        return {path for path, until in self._served_until[phase].items() if now < until}

    def note_given_up(self, phase: Phase) -> None:
        """The API server has stopped waiting for an answer, and may be quoting the path to a user."""
        self._rotate_at[phase] = min(self._rotate_at[phase], time.monotonic())
        self._controller.queue.add(phase)

    @property
    def ca_expires_at(self) -> float | None:
        webhooks = self.informers["mutate"].records.get(names.WEBHOOKS_NAME, {}).get("webhooks")
        return authority_expiry(webhooks[0]["clientConfig"].get("caBundle", "")) if webhooks else None

    async def keep_secret(self) -> None:
        """Runs on every replica. Each write is guarded by resourceVersion."""
        self._rotate_at = dict.fromkeys(_COLLECTIONS, time.monotonic() + _FIRST_ROTATION_SECONDS)
        for phase in _COLLECTIONS:
            self._controller.queue.add(phase)
        await self._controller.run()

    async def _reconcile(self, phase: Phase) -> float | None:
        # Without a configuration, admission is switched off, and stays so.
        if (body := self.informers[phase].records.get(names.WEBHOOKS_NAME)) is None:
            return None
        is_due = self._seconds_until_due(phase) <= 0
        if is_due or not _is_secret(body, phase):
            released = await self._released_replicas_remain(paths_are_theirs=_paths_in(body) == {f"/{phase}"})
            path = f"/{phase}" if released else f"/{phase}/{secrets.token_hex(16)}"
            if (wanted := _with_path(body, phase, path)) != body:
                body = await self._write(phase, wanted)
        if is_due:
            self._rotate_at[phase] = time.monotonic() + _ROTATION_SECONDS
        # Helm 4 applies on the server, and would refuse to upgrade or roll back a field that we manage.
        managers = body["metadata"].get("managedFields", [])
        if (others := [each for each in managers if each["manager"] != _FIELD_MANAGER]) != managers:
            await self._write(phase, {**body, "metadata": {**body["metadata"], "managedFields": others or [{}]}})
        # No informer tells when the last replica of 0.1.0 has gone.
        return self._seconds_until_due(phase) if _is_secret(body, phase) else _RETRY_SECONDS

    def _seconds_until_due(self, phase: Phase) -> float:
        """Whoever wrote a path, it stays long enough for every replica and API server to hear of it."""
        return max(self._rotate_at[phase], self._changed_at[phase] + _MIN_PATH_AGE_SECONDS) - time.monotonic()

    async def _released_replicas_remain(self, *, paths_are_theirs: bool) -> bool:
        listed = await self._api.items(f"/api/v1/namespaces/{self._namespace}/pods", _REPLICAS)
        pods = [pod for pod in listed if not is_stuck(grace_end_of(pod), node_ready=True, now=self._api.clock.now())]
        if any(labels_of(pod).get("app.kubernetes.io/version") == _RELEASED_VERSION for pod in pods):
            return True
        # The label is the chart's, and a pinned tag can keep the released image under a later chart.
        containers = (each for pod in pods for each in pod["spec"]["containers"] if each["name"] == "webhook")
        return paths_are_theirs and len({each["image"] for each in containers}) > 1

    async def _write(self, phase: Phase, body: Json) -> Json:
        location, params = f"{_COLLECTIONS[phase]}/{names.WEBHOOKS_NAME}", {"fieldManager": _FIELD_MANAGER}
        stored = await self._api.request("PUT", location, body, params=params)
        self.informers[phase].offer(stored)
        return stored

    async def _read_paths(self, phase: Phase) -> set[str]:
        # Anyone can cause this read, so it is paced.
        await asyncio.sleep(max(0, self._looked_up_at + _LOOKUP_PAUSE_SECONDS - time.monotonic()))
        self._looked_up_at = time.monotonic()
        try:
            body = await self._api.get(f"{_COLLECTIONS[phase]}/{names.WEBHOOKS_NAME}")
        except ApiError as error:
            # A rollback to the released chart takes away our right to look, and then brings back its paths.
            return {f"/{phase}"} if error.status == 403 else set()
        self.informers[phase].offer(body)
        return _paths_in(body)

    def _configuration_changed(self, phase: Phase, old: Json | None, new: Json | None) -> None:
        now, before = time.monotonic(), self._served_until[phase]
        if _paths_in(old or {}) != _paths_in(new or {}):
            self._changed_at[phase] = now
        fading = {path: min(until, now + _OLD_PATH_SECONDS) for path, until in before.items() if until > now}
        self._served_until[phase] = fading | dict.fromkeys(_paths_in(new or {}), math.inf)
        self._controller.queue.add(phase)


def is_exposed(path: str) -> bool:
    return "/exposed/" in path


def _paths_in(configuration: Json) -> set[str]:
    """A webhook is reached through a Service, or by URL when it runs outside the cluster."""
    clients = (webhook["clientConfig"] for webhook in configuration.get("webhooks", ()))
    return {urlsplit(each["url"]).path if "url" in each else each["service"].get("path", "") for each in clients}


def _is_secret(configuration: Json, phase: Phase) -> bool:
    """Whether each webhook has the path that it should, of one secret."""
    secret = [path for path in _paths_in(configuration) if _SECRET_PATH.fullmatch(path) and not is_exposed(path)]
    return any(_with_path(configuration, phase, path) == configuration for path in secret)


def _with_path(configuration: Json, phase: Phase, path: str) -> Json:
    # The chart derives it in the same way.
    exposed = path if path == f"/{phase}" else f"/{phase}/exposed/{hashlib.sha256(path.encode()).hexdigest()[:32]}"
    configuration = copy.deepcopy(configuration)
    for webhook in configuration.get("webhooks", ()):
        client, own = webhook["clientConfig"], exposed if webhook["name"].partition(".")[0] in _EXPOSED[phase] else path
        if "url" in client:
            client["url"] = urlsplit(client["url"])._replace(path=own).geturl()
        else:
            client["service"]["path"] = own
    return configuration
