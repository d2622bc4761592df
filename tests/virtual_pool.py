"""A lender and a borrower, on virtual time."""

from gpufence.api import names
from gpufence.kube.conditions import find_condition
from tests.pools import PREEMPTIBLE, member
from tests.virtual import Cluster

PATCH = "PATCH", "/api/v1/namespaces/home/pods/loan"
PAIR = {names.GANG_ANNOTATION: "g", names.GANG_SIZE_ANNOTATION: "2"}


class Pool(Cluster):
    """The borrower's own quota is full."""

    def __init__(self, clock, gpus=2):
        super().__init__(clock)
        self.add_project("home", ["home"], **member(1))
        self.add_project("lender", ["lender"], **member(gpus))
        self.leader = self.start_replica()
        self.api = self.leader.api
        self.add_waiting_pod("own", namespace="home")
        clock.advance(2)

    def borrow(self, name="loan", gpus=2):
        self.add_waiting_pod(name, namespace="home", gpus=gpus, annotations=PREEMPTIBLE)
        self.clock.advance(2)

    def borrow_as_a_gang(self, *members):
        for name in members:
            self.add_waiting_pod(name, namespace="home", annotations=PREEMPTIBLE | PAIR)
        self.clock.advance(2)

    def is_evicted(self):
        return "deletionTimestamp" in self.store.find("pods", "loan", "home")["metadata"]


def is_blocked(cluster, project):
    return bool(find_condition(cluster.store.find("gpuprojects", project), "PreemptionBlocked"))


def evicted(cluster):
    return sorted(
        pod["metadata"]["name"] for pod in cluster.store.all("pods") if "deletionTimestamp" in pod["metadata"]
    )
