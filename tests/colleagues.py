"""People and programs that edit each other's workloads, and their edits."""

from contextlib import contextmanager

from devtools.local.rest import path_of
from devtools.waiting import wait_for
from gpufence.api import names
from tests.builders import container, workload
from tests.other_webhooks import refusing
from tests.teams import bind

RESTORER = "system:serviceaccount:backup:restorer"
AUTOSCALER = "system:serviceaccount:keda:keda-operator"
CREATOR = names.CREATOR_ANNOTATION
ONLY_BOBS = [{"name": "bob", "expression": "request.userInfo.username == 'bob'"}]
SCALABLE = ["Deployment", "StatefulSet", "ReplicaSet", "ReplicationController"]


def containers(**fields):
    return {"template": {"spec": {"containers": [container(**fields)]}}}


def annotations(values):
    return {"template": {"metadata": {"annotations": values}}}


RESTART = annotations({"kubectl.kubernetes.io/restartedAt": "2027-01-01T00:00:00Z"})
MINE = containers(image="mine")
OTHER_WORK = [
    MINE,
    containers(command=["mine"]),
    containers(env={"SCRIPT": "mine"}),
    {"template": {"spec": {"volumes": [{"name": "code", "configMap": {"name": "mine"}}]}}},
    {"template": {"spec": {"initContainers": [container("mine", gpus=None)]}}},
]
# Who edits one of alice's workloads, and who answers for it afterwards.
EDITS = [
    *(("bob", "Deployment", change, "bob") for change in OTHER_WORK),
    ("bob", "Deployment", {"replicas": 3}, "bob"),
    ("bob", "Deployment", containers(gpus=2), "bob"),
    ("bob", "Deployment", annotations({names.MEMORY_ANNOTATION: "8Gi"}), "bob"),
    ("bob", "Deployment", annotations({names.MEMORY_ANNOTATION: None}), "bob"),
    ("bob", "Deployment", annotations({f"{names.CONTAINER_MEMORY_PREFIX}main": "8Gi"}), "bob"),
    ("bob", "Deployment", annotations({names.THREADS_ANNOTATION: "100"}), "bob"),
    ("bob", "Deployment", annotations({names.EXCLUSIVE_ANNOTATION: "true"}), "bob"),
    ("bob", "Deployment", containers(resource="nvidia.com/gpu.shared"), "bob"),
    ("bob", "Deployment", containers(ports=[{"containerPort": 80}]), "bob"),
    ("bob", "Deployment", containers(stdin=True), "bob"),
    ("bob", "Deployment", containers(securityContext={"runAsUser": 1001}), "bob"),
    ("bob", "Deployment", {"template": {"spec": {"serviceAccountName": "mine"}}}, "bob"),
    ("bob", "CronJob", {"concurrencyPolicy": "Replace"}, "bob"),
    ("bob", "Job", {"parallelism": 3}, "bob"),
    ("bob", "CronJob", {"schedule": "0 0 2 1 *"}, "bob"),
    ("bob", "CronJob", {"jobTemplate": {"spec": containers(image="mine")}}, "bob"),
    ("bob", "DaemonSet", {"template": {"spec": {"tolerations": [{"operator": "Exists"}]}}}, "bob"),
    ("bob", "Deployment", annotations({"sidecar.example.com/image": "mine"}), "bob"),
    ("bob", "Deployment", {"strategy": {"rollingUpdate": {"maxSurge": "100%"}}}, "bob"),
    ("bob", "Job", {"suspend": True, "parallelism": 50}, "bob"),
    ("bob", "CronJob", {"jobTemplate": {"spec": {"completions": 1000}}}, "bob"),
    ("autoscaler", "Deployment", annotations({"reloader.example.com/checksum": "2"}), "alice"),
    ("restorer", "Deployment", containers(image="from-the-backup"), "alice"),
    ("restorer", "Deployment", containers(image="new") | {"replicas": 3}, "alice"),
    ("local", "Deployment", {"replicas": 3}, "default"),
    ("autoscaler", "Deployment", containers(image="mine"), "keda-operator"),
    ("bob", "Deployment", RESTART, "alice"),
    ("bob", "Deployment", {"replicas": 1}, "alice"),
    ("bob", "Deployment", annotations({names.MEMORY_ANNOTATION: "1Gi"}), "alice"),
    ("bob", "Deployment", {"template": {"spec": {"nodeSelector": {"pool": "b"}}}}, "alice"),
    ("bob", "Job", {"suspend": True}, "alice"),
    ("bob", "Job", {"parallelism": 1}, "alice"),
    ("bob", "Deployment", {"strategy": {"type": "Recreate", "rollingUpdate": None}}, "alice"),
    ("bob", "Deployment", {"strategy": {"rollingUpdate": {"maxSurge": 1}}}, "alice"),
    ("bob", "Deployment", {"template": {"metadata": {"labels": {"a": "b"}}}}, "alice"),
    ("bob", "Deployment", containers(resources={"limits": {"nvidia.com/gpu": "1", "cpu": "4"}}), "alice"),
    ("autoscaler", "Deployment", {"replicas": 3}, "alice"),
    ("restorer", "Deployment", {"replicas": 3}, "alice"),
]


def bind_accounts(team, rest):
    local = f"system:serviceaccount:{team.namespace}:default"
    names = {"alice": "alice", "bob": "bob", "autoscaler": AUTOSCALER, "restorer": RESTORER, "local": local}
    return {key: bind(rest, name, "edit", team.namespace) for key, name in names.items()}


def one_of_alices(team, accounts, kind, **spec):
    two = {"Deployment": {"replicas": 2}, "Job": {"parallelism": 2}}.get(kind, {})
    return path_of(accounts["alice"].create(workload(kind, team.pod(memory="4Gi"), **two | spec)).checked())


def scale(account, path, replicas):
    return account.patch(f"{path}/scale", {"spec": {"replicas": replicas}})


def members(new_team, **spec):
    team = new_team(**spec)
    return team, *(bind(team.rest, name, "edit", team.namespace) for name in ("alice", "bob"))


def creator(rest, path):
    return rest.get(path)["metadata"].get("annotations", {}).get(CREATOR, "-").rpartition(":")[2]


def users(team):
    return sorted(pod["metadata"].get("annotations", {}).get(names.USER_ANNOTATION, "-") for pod in team.live_pods())


def replace_pods(team):
    team.rest.delete(f"/api/v1/namespaces/{team.namespace}/pods?gracePeriodSeconds=0").checked()


def replica_sets(team):
    return team.rest.items(f"/apis/apps/v1/namespaces/{team.namespace}/replicasets")


def has_settled(team, path):
    """Whether the only Deployment of a team has all its pods."""
    deployment, sets = team.rest.get(path), replica_sets(team)
    is_seen = deployment["status"].get("observedGeneration") == deployment["metadata"]["generation"]
    return is_seen and sets and len(users(team)) == sum(each["spec"]["replicas"] for each in sets)


def in_a_rollout(new_team, editor):
    """No pod gets ready here, so it stays in it."""
    team, alice, bob = members(new_team, quota={"gpus": 20})
    path = path_of(alice.create(workload("Deployment", team.pod(), replicas=1)).checked())
    wait_for(lambda: has_settled(team, path))
    {"alice": alice, "bob": bob}[editor].patch(path, {"spec": MINE}).checked()
    wait_for(lambda: len(users(team)) == 2 and has_settled(team, path))
    return team, path, alice, bob


def scale_in_vain(account, path, replicas):
    """A scale that names a version conflicts with its own record, and leaves that behind."""

    def leaves_its_record():
        wanted = account.get(f"{path}/scale") | {"spec": {"replicas": replicas}}
        assert account.request("PUT", f"{path}/scale", wanted).status == 409
        return names.SCALE_UP_ANNOTATION in account.get(path)["metadata"]["annotations"]

    wait_for(leaves_its_record)


@contextmanager
def kubernetes_behind(team):
    """The Deployment controller cannot resize the team's ReplicaSets."""
    with refusing(team.rest, team.namespace, "UPDATE", "replicasets", "apps"):
        one = path_of({"apiVersion": "apps/v1", "kind": "ReplicaSet"} | replica_sets(team)[0])
        wait_for(lambda: not team.rest.patch(f"{one}?dryRun=All", {}).ok)
        yield
