"""Reading a pipeline's services from the cluster, and scaling them."""

import asyncio
from collections.abc import Callable, Mapping
from typing import NamedTuple

from gpufence.admission.decision import Context
from gpufence.admission.fleet import known_node
from gpufence.api import names
from gpufence.api.statuses import ProjectStatus, project_status_of
from gpufence.inventory import Inventory
from gpufence.kube.client import Api
from gpufence.kube.informer import Informer
from gpufence.kube.objects import Json, Pod
from gpufence.kube.pods import LIVE_PODS, grace_end_of, is_stuck
from gpufence.kube.selectors import as_query
from gpufence.quota.codec import decode_ledger
from gpufence.quota.policy import Project, config_of, policy_for
from gpufence.quota.usage import Usage, total
from gpufence.requests.consumers import basis_of
from gpufence.requests.pods import read_request
from gpufence.settings import Settings
from gpufence_pipelines.errors import InvalidService, NotFound
from gpufence_pipelines.holds import Holds
from gpufence_pipelines.observed import Observed, ObservedService
from gpufence_pipelines.readiness import Readiness
from gpufence_pipelines.resource import Pipeline, Service, Target, pipelines_path


class ProjectRecord(NamedTuple):
    """Enough of a GPUProject to tell which pipelines a change concerns."""

    uid: str
    generation: int
    namespaces: list[str]
    use: object
    """Only to tell that it has changed."""


class Cluster:
    """The API server, as the pipelines' controller uses it."""

    def __init__(self, api: Api, settings: Settings) -> None:
        self.api = api
        self._settings = settings
        self.holds = Holds(api, namespace=settings.namespace)
        self._readiness = Readiness()
        self._projects: Mapping[str, ProjectRecord] = {}

    def watch_projects(
        self, on_change: Callable[[ProjectRecord | None, ProjectRecord | None], None]
    ) -> Informer[ProjectRecord]:
        informer = Informer(self.api, names.PROJECTS_PATH, convert=_project_record, on_change=on_change)
        self._projects = informer.records
        return informer

    async def pipeline(self, namespace: str, name: str) -> Pipeline:
        if (body := await self.api.find(f"{pipelines_path(namespace)}/{name}")) is None:
            raise NotFound(f"namespace {namespace} has no GPUPipeline {name}")
        return Pipeline.from_object(body)

    async def observe(self, pipeline: Pipeline) -> Observed:
        (context, status), holds = await asyncio.gather(self._context(pipeline.namespace), self.holds.on(pipeline))

        async def observe(spec: Service) -> ObservedService:
            workload = await self.api.find(_target_path(pipeline, spec.target))
            pods = await self._pods_of(workload) if workload else []
            own = [hold for hold in holds if hold.service == spec.name]
            charged = total([await self._charge_of(pod, context) for pod in pods])
            ready = self._readiness.seconds_ready(_target_path(pipeline, spec.target), pods, now=self.api.clock.now())
            return ObservedService(
                spec=spec,
                context=context,
                workload=workload,
                pods=pods,
                holds=own,
                charged=charged,
                seconds_ready=ready,
            )

        services = {each.spec.name: each for each in await asyncio.gather(*map(observe, pipeline.spec.services))}
        return Observed(pipeline=pipeline, context=context, project_status=status, services=services)

    async def check_ownership(self, pipeline: Pipeline) -> None:
        """A policy refuses a second owner, but two can be saved at once. The older one then has the target."""
        own = {service.target: service.name for service in pipeline.spec.services}
        for body in await self.api.items(pipelines_path(pipeline.namespace)):
            for service in Pipeline.from_object(body).spec.services if _age(body) < _age(pipeline.body) else ():
                if service.target in own:
                    raise InvalidService(
                        f"service {own[service.target]}: its target belongs to pipeline {body['metadata']['name']}"
                    )

    async def scale(self, pipeline: Pipeline, target: Target, replicas: int) -> None:
        await self.api.patch(f"{_target_path(pipeline, target)}/scale", {"spec": {"replicas": replicas}})

    async def gpus_of(self, observed: Observed) -> list[Json]:
        """The GPUs that its pods are on. Other tenants appear only in the sums."""
        owners = {pod["metadata"]["uid"]: name for name, service in observed.services.items() for pod in service.pods}
        nodes = {pod["spec"].get("nodeName") for service in observed.services.values() for pod in service.pods}
        gpus = []
        for name in sorted(filter(None, nodes)):
            node = await self.api.find(f"/api/v1/nodes/{name}")
            if node is None or (inventory := Inventory.if_readable(node)) is None:
                continue
            stale = bool(inventory.staleness(node))
            for gpu in inventory.gpus:
                ours = (each for each in gpu.containers if each.pod_uid in owners)
                if holders := [
                    {"service": owners[e.pod_uid], "grantedBytes": e.granted_bytes, "usedBytes": e.used_bytes}
                    for e in ours
                ]:
                    about = {"node": name, "uuid": gpu.uuid, "model": gpu.model, "simulated": bool(inventory.simulated)}
                    readings = {
                        "health": gpu.health.status,
                        "temperatureCelsius": gpu.health.temperature_celsius,
                        "memory": gpu.memory.model_dump(by_alias=True, exclude_none=True),
                    }
                    gpus.append(about | ({"health": "unknown"} if stale else readings) | {"holders": holders})
        return gpus

    async def _context(self, namespace: str) -> tuple[Context, ProjectStatus]:
        owner = next((name for name, project in self._projects.items() if namespace in project.namespaces), None)
        body = await self.api.find(f"{names.PROJECTS_PATH}/{owner}") if owner else None
        if body is None:
            return Context(namespace, None, self._settings), {}
        config = await self.api.find(names.config_path(namespace))
        policy = policy_for(Project.from_object(body), config_of(config))
        return Context(namespace, policy, self._settings), project_status_of(body)

    async def _charge_of(self, pod: Pod, context: Context) -> Usage:
        basis = basis_of(pod, read_request(pod, self._settings))
        if (name := pod["spec"].get("nodeName")) and (node := await self.api.find(f"/api/v1/nodes/{name}")):
            basis = basis.on_node(known_node(node, self._settings).share)
        return basis.charge(context.project)

    async def _pods_of(self, workload: Json) -> list[Pod]:
        path = f"/api/v1/namespaces/{workload['metadata']['namespace']}/pods"
        now = self.api.clock.now()
        return [
            pod
            async for pod in self.api.each(path, {"labelSelector": as_query(workload["spec"]["selector"]), **LIVE_PODS})
            # One that is stuck Terminating has given back its quota, and must not hold up every transition.
            if _descends_from(pod, workload) and not is_stuck(grace_end_of(pod), node_ready=True, now=now)
        ]


def _project_record(body: Json) -> ProjectRecord:
    metadata, status = body["metadata"], project_status_of(body)
    ledger = decode_ledger(status.get("ledger", ""))
    use = status.get("used"), status.get("holds"), ledger.users if ledger else None
    return ProjectRecord(metadata["uid"], metadata["generation"], status.get("namespaces", []), use)


def _descends_from(pod: Pod, workload: Json) -> bool:
    """Another workload's pods may match the same selector."""
    metadata, name = pod["metadata"], workload["metadata"]["name"]
    template_hash = metadata.get("labels", {}).get("pod-template-hash")
    owner = ("ReplicaSet", f"{name}-{template_hash}") if workload["kind"] == "Deployment" else ("StatefulSet", name)
    return any((each["kind"], each["name"]) == owner for each in metadata.get("ownerReferences", ()))


def _target_path(pipeline: Pipeline, target: Target) -> str:
    return f"/apis/apps/v1/namespaces/{pipeline.namespace}/{target.kind.lower()}s/{target.name}"


def _age(body: Json) -> tuple[str, str]:
    return body["metadata"]["creationTimestamp"], body["metadata"]["name"]
