"""A project with namespaces of its own, on a real API server."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

from devtools.waiting import wait_for
from gpufence.api import names
from gpufence.quota.dimensions import GPUS
from gpufence.quota.policy import NO_LIMITS
from gpufence.quota.usage import NOTHING, Usage
from gpufence.requests.grants import resolve
from gpufence.requests.pods import read_request
from tests import builders

# A cluster that is given with --kubeconfig may hold those of an earlier run.
_numbers = itertools.count(10**9 + int(time.time()) % 10**6 * 1000)


def new_namespace(rest, labels=None):
    name = f"space-{next(_numbers)}"
    rest.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}).checked()
    # Sooner than the controller would, which backs off for a long time after an outage.
    rest.create({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default", "namespace": name}})
    return name


def bind(rest, user, role, namespace=None):
    """Returns once the binding is in force."""
    kind = "RoleBinding" if namespace else "ClusterRoleBinding"
    metadata = {"name": f"{user}-{role}"} | ({"namespace": namespace} if namespace else {})
    subjects, reference = [{"kind": "User", "name": user}], {"kind": "ClusterRole", "name": role}
    body = {"apiVersion": "rbac.authorization.k8s.io/v1", "kind": kind, "metadata": metadata}
    rest.apply(
        body | {"subjects": subjects, "roleRef": reference | {"apiGroup": "rbac.authorization.k8s.io"}}
    ).checked()
    path = names.config_path(namespace or "default")
    wait_for(lambda: rest.acting_as(user).request("GET", path).status != 403)
    return rest.acting_as(user)


def in_parallel(work, items, workers=32):
    with ThreadPoolExecutor(workers) as pool:
        return list(pool.map(work, items))


class Team:
    def __init__(self, rest, *, namespaces=1, config=None, wait=True, **spec):
        self.rest = rest
        self.name = f"team-{next(_numbers)}"
        self.namespaces = [new_namespace(rest) for _ in range(namespaces)] if type(namespaces) is int else namespaces
        self.namespace = self.namespaces[0] if self.namespaces else None
        self.path = f"{names.PROJECTS_PATH}/{self.name}"
        self.body = builders.project(self.name, self.namespaces, **spec)
        rest.create(self.body).checked()
        if wait:
            self.wait_until_counted()
        if config is not None:
            self.configure(**config)

    def configure(self, **spec):
        generation = self.rest.apply(builders.config(self.namespace, **spec)).checked()["metadata"]["generation"]
        wait_for(lambda: self.config_status().get("observedGeneration") == generation)

    def edit(self, **spec):
        self.rest.patch(self.path, {"spec": spec}).checked()

    def wait_until_counted(self):
        def counted():
            body = self.rest.get(self.path)
            return body.get("status", {}).get("observedGeneration") == body["metadata"]["generation"]

        wait_for(counted, "the project's status")

    def status(self):
        return self.rest.get(self.path).get("status", {})

    def config_status(self):
        return self.rest.get(names.config_path(self.namespace)).get("status", {})

    def pod(self, *containers, **fields):
        return builders.pod(*containers, **{"namespace": self.namespace} | fields)

    def create(self, *containers, dry_run=False, **fields):
        return self.rest.create(self.pod(*containers, **fields), dry_run=dry_run)

    def pods(self):
        return [pod for name in self.namespaces for pod in self.rest.items(f"/api/v1/namespaces/{name}/pods")]

    def live_pods(self):
        return [pod for pod in self.pods() if pod["status"]["phase"] not in ("Succeeded", "Failed")]

    def delete_pods(self):
        for name in self.namespaces:
            self.rest.delete(f"/api/v1/namespaces/{name}/pods").checked()

    def wait_for_use(self, seconds=60, **amounts):
        def reached():
            return amounts.items() <= self.status().get("used", {}).items()

        try:
            wait_for(reached, seconds=seconds)
        except TimeoutError:
            assert self.status().get("used") == amounts

    def recount(self):
        total = NOTHING
        for pod in self.live_pods():
            total = total.plus(resolve(read_request(pod, builders.SETTINGS), NO_LIMITS).charge)
        return total

    def assert_exact(self, seconds=100):
        """Never above the quota; the status equals a fresh recount; and the whole quota can be used again."""
        quota = self.rest.get(self.path)["spec"]["quota"]["gpus"]
        assert self.recount()[GPUS] <= quota
        # A reservation whose pod was never stored takes about a minute to expire, and a pod may be waiting for that.
        wait_for(
            lambda: Usage.from_json(self.status().get("used", {})) == self.recount(),
            "use to equal a recount",
            seconds=max(60, seconds),
        )
        self.delete_pods()
        whole = builders.container(gpus=quota)
        wait_for(lambda: self.create(whole, dry_run=True).ok, "the whole quota to be free", seconds=seconds, pause=0.5)
        statuses = in_parallel(lambda _: self.create().status, range(quota + 2))
        assert sorted(statuses) == [201] * quota + [403] * 2
        self.delete_pods()
