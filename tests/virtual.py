"""Real replicas of the webhook, less their servers, on virtual time."""

import asyncio
import itertools
import random
from contextlib import contextmanager
from unittest.mock import patch

import looptime
from structlog.testing import capture_logs

from gpufence.api.names import PROJECT_LABEL, QUOTA_GATE, USER_ANNOTATION
from gpufence.kube.objects import gates_of
from gpufence.kube.pods import has_ended
from gpufence.quota.codec import decode_ledger
from gpufence.quota.ledger import Reservation
from gpufence.quota.reserving import Create
from gpufence.requests.consumers import pod_consumer
from gpufence_webhook.replica import Replica
from tests.builders import SETTINGS, container, pod, project
from tests.memory_api import Connection, Store


@contextmanager
def virtual_time():
    """A loop on which waiting takes no time. time.monotonic follows it, and like a real clock never stands still."""
    loop, readings = looptime.new_event_loop(start=1000, noop_cycles=0), itertools.count()
    with (
        patch("time.monotonic", lambda: loop.time() + next(readings) * 1e-10),
        patch("gpufence.kube.informer.random", random.Random(0)),
        capture_logs() as logs,
        asyncio.Runner(loop_factory=lambda: loop) as runner,
    ):
        yield Clock(runner, logs)


class Clock:
    def __init__(self, runner, logs):
        self.loop, self._logs = runner.get_loop(), logs

    @property
    def bugs(self):
        return [line["exception"] for line in self._logs if line["event"] == "internal error"]

    def start(self, work):
        return self.loop.create_task(work)

    def finish(self, work):
        return self.loop.run_until_complete(work)

    def advance(self, seconds):
        self.finish(asyncio.sleep(seconds))

    def seconds_until(self, condition, *, at_most=300, step=0.01):
        began = self.loop.time()
        while not condition():
            assert self.loop.time() - began < at_most, "it never happened"
            self.advance(step)
        return self.loop.time() - began


class Process:
    """One replica, with a connection of its own."""

    def __init__(self, cluster, identity):
        self.api, self.replica = Connection(cluster.store), None
        self._task = cluster.clock.start(self._run(identity))
        cluster.clock.advance(0.1)

    async def _run(self, identity):
        async with asyncio.TaskGroup() as tasks:
            self.replica = Replica(self.api, SETTINGS, tasks, identity=identity)
            tasks.create_task(self.replica.run_caches())
            self._election = tasks.create_task(self.replica.stand_for_election())

    @property
    def leads(self):
        return self.replica.election.epoch is not None

    def stop(self):
        """As the webhook drains: the Lease first, and then the rest."""
        self._election.cancel()
        self._election.add_done_callback(lambda _: self._task.cancel())

    def crash(self):
        self.api.cut_off()
        self.stop()

    async def reserve(self, body, controller=""):
        """What does not fit, as validation would be told."""
        consumer = pod_consumer(body, SETTINGS)
        reservation = Reservation(*consumer[:3], consumer.shape.basis.stated, consumer.shape.user)
        owner = self.replica.policies.context(consumer.namespace).project
        async with asyncio.timeout(8):
            return await self.replica.writer.reserve(owner, Create(reservation, consumer.is_waiting, controller))


class Cluster:
    def __init__(self, clock):
        self.clock, self.store, self._numbers = clock, Store(), itertools.count()
        self.store.save("validatingwebhookconfigurations", {"metadata": {"name": "gpufence"}})

    def add_project(self, name="vision", namespaces=("dev",), **spec):
        self.store.save("gpuprojects", project(name, namespaces, **spec))

    def edit_project(self, name, **spec):
        body = self.store.find("gpuprojects", name)
        self.store.save("gpuprojects", body | {"spec": body["spec"] | spec})

    def start_replica(self):
        return Process(self, f"replica-{next(self._numbers)}")

    def new_pod(self, name=None, *, gpus=1, user="alice", **fields):
        """Not stored yet."""
        body = pod(container(gpus=gpus), name=name, annotations={USER_ANNOTATION: user}, **fields)
        body["metadata"]["uid"] = f"pod-uid-{next(self._numbers)}"
        return body

    def add_waiting_pod(self, name=None, *, annotations=None, **fields):
        """As mutation leaves one under Wait."""
        gate = {"schedulingGates": [{"name": QUOTA_GATE}], "restartPolicy": "Never"}
        body = self.new_pod(name, labels={PROJECT_LABEL: "vision"}, **gate | fields)
        body["metadata"]["annotations"] |= annotations or {}
        return self.store.save("pods", body)

    def released(self):
        pods = self.store.all("pods")
        return sorted(pod["metadata"]["name"] for pod in pods if QUOTA_GATE not in gates_of(pod) and not has_ended(pod))

    def ledger(self, name="vision"):
        return decode_ledger(self.store.find("gpuprojects", name).get("status", {}).get("ledger", ""))
