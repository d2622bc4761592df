"""Steady creates and deletes against one project, with a check after each create that its quota still holds."""

import random
import threading
from collections import Counter
from contextlib import contextmanager

from devtools.local.rest import path_of
from devtools.waiting import wait_for
from gpufence.kube.pods import has_ended
from tests.teams import in_parallel


class Churn:
    def __init__(self, team):
        self.team = team
        self.statuses = Counter()
        self.messages = set()
        self.most_live = 0
        self._lock = threading.Lock()

    def wait_for_creates(self, count=10, seconds=90):
        goal = self.statuses[201] + count
        wait_for(lambda: self.statuses[201] >= goal, f"{count} more pods to be admitted", seconds=seconds)

    def spread_to(self, webhooks):
        """The API server keeps its few connections, which may all lead to other replicas. A burst opens more."""

        def all_take_part():
            if all(each.metric("gpufence_admission_decisions_total") > 10 for each in webhooks):
                return True
            in_parallel(lambda _: self.team.create(), range(32))
            return False

        wait_for(all_take_part, "every replica to judge some pods")

    def work(self, seed, stop, pause, fields):
        rest, chance = self.team.rest, random.Random(seed)
        while not stop.is_set():
            response = self.team.create(**fields)
            listed = rest.request("GET", f"/api/v1/namespaces/{self.team.namespace}/pods")
            # A real kubelet reports that a deleted pod has ended a moment before the pod goes.
            pods = [pod for pod in listed.body["items"] if not has_ended(pod)] if listed.ok else []
            with self._lock:
                self.statuses[response.status] += 1
                self.messages.add(response.message)
                self.most_live = max(self.most_live, len(pods))
            if pods and (response.status == 403 or len(pods) > 20):
                rest.delete(path_of({"apiVersion": "v1", "kind": "Pod"} | chance.choice(pods)))
            stop.wait(0.2 if response.status >= 500 else pause)


@contextmanager
def churn(team, workers=6, pause=0, **fields):
    load, stop = Churn(team), threading.Event()
    quota = team.body["spec"]["quota"]["gpus"]
    threads = [threading.Thread(target=load.work, args=(seed, stop, pause, fields)) for seed in range(workers)]
    for thread in threads:
        thread.start()
    try:
        load.wait_for_creates()
        yield load
        load.wait_for_creates()
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    assert load.most_live <= quota
    assert 409 not in load.statuses
    assert not [message for message in load.messages if "has been modified" in message]
