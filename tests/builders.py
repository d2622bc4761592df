"""Objects with only what a case is about."""

import itertools

import jsonpatch

from gpufence.admission.decision import Context, decide
from gpufence.admission.patch import build_patch
from gpufence.api import names
from gpufence.api.specs import ConfigSpec
from gpufence.quota.dimensions import Dimension
from gpufence.quota.policy import Project, policy_for
from gpufence.quota.usage import Usage
from gpufence.settings import Settings

GPU = "nvidia.com/gpu"
MEMORY, THREADS, QUOTA = names.MEMORY_VARIABLE, names.THREADS_VARIABLE, names.QUOTA_VARIABLE
SETTINGS = Settings()
# Of one length, so that objects are listed in the order in which they were made.
_numbers = itertools.count(100_000)


def container(name="main", *, gpus=1, resource=GPU, env=None, section="limits", **fields):
    body = {"name": name, "image": "app", **fields}
    if gpus is not None:
        body["resources"] = {section: {resource: str(gpus)}}
    if env:
        body["env"] = [{"name": k, **(v if isinstance(v, dict) else {"value": v})} for k, v in env.items()]
    return body


def pod(*containers, name=None, namespace="dev", memory=None, threads=None, annotations=None, labels=None, **spec):
    stated = {names.MEMORY_ANNOTATION: memory, names.THREADS_ANNOTATION: threads}
    annotations = {key: str(value) for key, value in stated.items() if value is not None} | (annotations or {})
    metadata = {"name": name or f"pod-{next(_numbers)}", "namespace": namespace}
    metadata |= {key: value for key, value in (("annotations", annotations), ("labels", labels)) if value}
    spec = {"containers": list(containers) or [container()], **spec}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def workload(kind, template, *, name=None, annotations=None, **spec):
    name = name or f"{kind.lower()}-{next(_numbers)}"
    metadata = {"name": name, "namespace": template["metadata"]["namespace"], "annotations": annotations or {}}
    inner = {"annotations": template["metadata"].get("annotations", {}), "labels": {"app": name}}
    if kind in ("Job", "CronJob"):
        spec["template"] = {"metadata": inner, "spec": {"restartPolicy": "Never", **template["spec"]}}
        if kind == "CronJob":
            spec = {"schedule": "0 0 1 1 *", "jobTemplate": {"spec": spec}}
        return {"apiVersion": "batch/v1", "kind": kind, "metadata": metadata, "spec": spec}
    spec |= {"selector": {"matchLabels": {"app": name}}, "template": {"metadata": inner, "spec": template["spec"]}}
    if kind == "ReplicationController":
        return {"apiVersion": "v1", "kind": kind, "metadata": metadata, "spec": spec | {"selector": {"app": name}}}
    return {"apiVersion": "apps/v1", "kind": kind, "metadata": metadata, "spec": spec}


def project(name="vision", namespaces=("dev",), **spec):
    spec = {"namespaces": list(namespaces), "quota": {"gpus": 8}, **spec}
    return {"apiVersion": names.API_VERSION, "kind": "GPUProject", "metadata": {"name": name}, "spec": spec}


def config(namespace="dev", name="default", **spec):
    metadata = {"name": name, "namespace": namespace}
    return {"apiVersion": names.API_VERSION, "kind": "MPSConfig", "metadata": metadata, "spec": spec}


def context(*, config=None, settings=SETTINGS, **spec):
    policy = policy_for(Project.from_object(project(**spec)), ConfigSpec.model_validate(config or {}))
    return Context("dev", policy, settings, user="alice")


def mutated(body, context):
    grant, verdict = decide(body, context)
    assert context.audit or not verdict.refusals, verdict.refusals
    return jsonpatch.apply_patch(body, build_patch(body, grant, context))


def variables(body, name="main"):
    containers = body["spec"]["containers"] + body["spec"].get("initContainers", [])
    entries = next(each for each in containers if each["name"] == name).get("env", [])
    found = {entry["name"]: entry.get("value") for entry in entries}
    assert len(found) == len(entries), "a variable is there twice"
    return found


def usage(gpus=0, exclusive_gpus=0, memory_mib=0, threads=0, pods=0):
    amounts = {"gpus": gpus, "exclusiveGpus": exclusive_gpus, "memory": memory_mib, "threadPercentage": threads}
    return Usage({Dimension(resource): amount for resource, amount in (amounts | {"pods": pods}).items()})
