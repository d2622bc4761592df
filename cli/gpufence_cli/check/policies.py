"""Laying the projects, configs and namespaces in files over a World."""

from dataclasses import replace

from pydantic import BaseModel

from gpufence.api import names
from gpufence.api.specs import ConfigSpec, Count, ProjectSpec, TotalMib
from gpufence.kube.objects import labels_of
from gpufence.quota.policy import Project
from gpufence_cli.check.manifests import CONFIG, NAMESPACE, PROJECT, Manifest
from gpufence_cli.cluster_state import ClusterState


class _Used(BaseModel):
    gpus: Count = 0
    exclusiveGpus: Count = 0
    memory: TotalMib = 0
    threadPercentage: Count = 0
    pods: Count = 0


class _Status(BaseModel):
    used: _Used | None = None
    ledger: str = ""


def add_policy(state: ClusterState, manifest: Manifest) -> None:
    if manifest.kind == PROJECT:
        state.projects[manifest.name] = read_project(state, manifest)
        # One from `kubectl get -o yaml` says what is in use.
        manifest.document.validate(_Status, manifest.body.get("status") or {}, (*manifest.path, "status"))
        state.bodies.setdefault(manifest.name, manifest.body)
    elif manifest.kind == CONFIG:
        state.configs[manifest.namespace(state.default_namespace)] = read_config(manifest)
    elif manifest.kind == NAMESPACE:
        state.labels[manifest.name] = state.labels.get(manifest.name, {}) | labels_of(manifest.body)
    else:
        return
    state.changed()


def read_project(state: ClusterState, manifest: Manifest) -> Project:
    spec = manifest.document.validate(ProjectSpec, _spec(manifest), (*manifest.path, "spec"))
    if known := state.projects.get(manifest.name):
        return replace(known, spec=spec)
    # Projects that are applied together are as old as their order.
    created = manifest.body["metadata"].get("creationTimestamp") or f"9999-{len(state.projects):09}"
    return Project(name=manifest.name, spec=spec, created=str(created))


def read_config(manifest: Manifest) -> ConfigSpec:
    if manifest.name != names.CONFIG_NAME:
        raise manifest.document.error((*manifest.path, "metadata", "name"), 'an MPSConfig must be named "default"')
    return manifest.document.validate(ConfigSpec, _spec(manifest), (*manifest.path, "spec"))


def _spec(manifest: Manifest) -> object:
    return _without_nulls(manifest.body.get("spec") or {})


def _without_nulls(value: object) -> object:
    """The API server drops a field that is left empty."""
    if isinstance(value, dict):
        return {key: _without_nulls(child) for key, child in value.items() if child is not None}
    return value
