"""The projects, configs and namespaces that manifests are judged by: a cluster's, with those in files laid over."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from gpufence import names
from gpufence.admission.asks import labels_of
from gpufence.admission.decision import Context
from gpufence.admission.fleet import KnownNode, known_node
from gpufence.kube.client import Api
from gpufence.names import Json
from gpufence.ownership import Ownership
from gpufence.policy import Project, policy_for
from gpufence.resources import ConfigSpec, ProjectSpec
from gpufence.settings import Settings
from gpufence.usage import Usage
from gpufence_cli.check.manifests import Manifest
from gpufence_cli.cluster import if_allowed, installed_settings

PROJECT = (names.GROUP, "GPUProject")
CONFIG = (names.GROUP, "MPSConfig")
NAMESPACE = ("", "Namespace")


@dataclass(kw_only=True)
class World:
    settings: Settings
    default_namespace: str
    projects: dict[str, Project] = field(default_factory=dict)
    used: dict[str, Usage] = field(default_factory=dict)
    configs: dict[str, ConfigSpec] = field(default_factory=dict)
    labels: dict[str, dict[str, str]] = field(default_factory=dict)
    nodes: list[KnownNode] | None = None

    def context(self, namespace: str) -> Context:
        labels = {**self.labels.get(namespace, {}), "kubernetes.io/metadata.name": namespace}
        owner = Ownership(self.projects.values(), exempt=self.settings.exempt).owner(namespace, labels)
        policy = policy_for(owner, self.configs.get(namespace)) if owner else None
        return Context(namespace, policy, self.settings, self.nodes)

    def add(self, manifest: Manifest) -> None:
        if manifest.kind == PROJECT:
            self.projects[manifest.name] = self.read_project(manifest)
        elif manifest.kind == CONFIG:
            self.configs[manifest.namespace(self.default_namespace)] = read_config(manifest)
        elif manifest.kind == NAMESPACE:
            self.labels[manifest.name] = self.labels.get(manifest.name, {}) | labels_of(manifest.body)

    def read_project(self, manifest: Manifest) -> Project:
        spec = manifest.document.validate(ProjectSpec, _spec(manifest), (*manifest.path, "spec"))
        if known := self.projects.get(manifest.name):
            return replace(known, spec=spec)
        # Projects that are applied together are as old as their order.
        created = manifest.body["metadata"].get("creationTimestamp") or f"9999-{len(self.projects):09}"
        return Project(name=manifest.name, spec=spec, created=str(created))

    def add_stored_project(self, body: Json) -> None:
        project = Project.from_object(body)
        self.projects[project.name] = project
        self.used[project.name] = Usage.from_json(body.get("status", {}).get("used", {}))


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


async def read_world(api: Api, manifests: Iterable[Manifest]) -> World:
    world = World(settings=await installed_settings(api), default_namespace=api.namespace)
    for body in await api.items(names.PROJECTS_PATH):
        world.add_stored_project(body)
    if (nodes := await if_allowed(api.items("/api/v1/nodes"))) is not None:
        world.nodes = [known_node(node, world.settings) for node in nodes]

    async def read(namespace: str) -> None:
        body = await if_allowed(api.find(f"/api/v1/namespaces/{namespace}"))
        world.labels[namespace] = labels_of(body or {})
        if config := await api.find(names.config_path(namespace)):
            world.configs[namespace] = ConfigSpec.model_validate(config.get("spec") or {})

    await asyncio.gather(*map(read, {manifest.namespace(api.namespace) for manifest in manifests}))
    return world
