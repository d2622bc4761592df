"""The projects, configs, namespaces and nodes that a command judges by, as far as its user may see them."""

import asyncio
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import partial

from gpufence.admission.decision import Context
from gpufence.admission.dra import DraSupport, is_gpu, is_shareable_gpu
from gpufence.admission.fleet import Fleet, KnownNode, Reach, constraints_of, known_node
from gpufence.admission.models import find_models
from gpufence.admission.quota_view import ANSWER_PREFIX, STANDING_QUERY, QuotaView, query_pod, quota_view_in
from gpufence.api import names
from gpufence.api.specs import ConfigSpec
from gpufence.api.statuses import project_status_of
from gpufence.errors import UnhealthyError
from gpufence.inventory import Inventory
from gpufence.kube.client import Api
from gpufence.kube.conditions import is_ready
from gpufence.kube.errors import ApiError
from gpufence.kube.objects import Json, Node, Pod, labels_of
from gpufence.kube.pods import has_ended
from gpufence.quota.claim_index import Claim
from gpufence.quota.codec import decode_ledger
from gpufence.quota.consumers import Consumer
from gpufence.quota.headroom import InUse
from gpufence.quota.ledger import Ledger, in_use
from gpufence.quota.models import ModelFinder, allowed_by, label_keys_of
from gpufence.quota.ownership import Ownership
from gpufence.quota.policy import Policy, Project, config_of, lenders_of, policy_for
from gpufence.quota.reserved import Reserved, reserved_in
from gpufence.quota.usage import Usage
from gpufence.requests.claims import claim_record
from gpufence.requests.consumers import pod_consumer
from gpufence.settings import Settings
from gpufence_cli.cluster import if_allowed, installed_settings


@dataclass(kw_only=True)
class ClusterState:
    """What a command has read of the cluster, or of the user's policy files."""

    settings: Settings
    default_namespace: str
    read_at: float = 0
    """By the API server's clock."""
    projects: dict[str, Project] = field(default_factory=dict)
    bodies: dict[str, Json] = field(default_factory=dict)
    """The projects as they are stored."""
    configs: dict[str, ConfigSpec] = field(default_factory=dict)
    labels: dict[str, dict[str, str]] = field(default_factory=dict)
    node_bodies: list[Node] | None = None
    answers: dict[str, QuotaView | None] = field(default_factory=dict)
    """By namespace, from the webhook, for a user who may not read projects."""
    dra: DraSupport | None = None
    """Read only where a project has allocation: DRA."""
    _ownership: Ownership | None = None
    _policies: dict[str, Policy | None] = field(default_factory=dict)
    _nodes: list[KnownNode] | None = None
    _fleet: Fleet | None = None
    _node_named: dict[str, tuple[KnownNode, bool]] = field(default_factory=dict)
    _model_keys: frozenset[str] | None = None
    ask_reach: Callable[[str, Json], Reach | None] | None = None
    """For a user who may not read Nodes: given a namespace and a pod's constraints."""
    has_pod: Callable[[str, str], bool] | None = None
    """Given a namespace and a name. None without a cluster."""

    @property
    def nodes(self) -> list[KnownNode] | None:
        if self._nodes is None and self.node_bodies is not None:
            known = (known_node(node, self.settings, Inventory.if_readable(node)) for node in self.node_bodies)
            self._nodes = [node for node in known if node.units]
        return self._nodes

    def context(self, namespace: str) -> Context:
        if namespace not in self._policies:
            self._ownership = self._ownership or Ownership(self.projects.values(), exempt=self.settings.exempt)
            labels = {**self.labels.get(namespace, {}), "kubernetes.io/metadata.name": namespace}
            owner = self._ownership.owner(namespace, labels)
            self._policies[namespace] = policy_for(owner, self.configs.get(namespace)) if owner else None
        policy = self._policies[namespace]
        lenders = lenders_of(policy.project, self.projects.values()) if policy and not self.answers else None
        return Context(
            namespace, policy, self.settings, partial(self._reach_of, namespace), dra=self.dra, lenders=lenders
        )

    def ledger_of(self, project: str) -> Ledger | None:
        return decode_ledger(project_status_of(self.bodies.get(project)).get("ledger", ""))

    def _reach_of(self, namespace: str, pod: Pod) -> Reach | None:
        if self.nodes is None:
            return self.ask_reach(namespace, constraints_of(pod)) if self.ask_reach else None
        return self._reach_among_nodes(pod)

    def _reach_among_nodes(self, pod: Pod) -> Reach | None:
        self._fleet = self._fleet or Fleet(self.nodes or ())
        return self._fleet.reach_of(pod)

    @property
    def find_models(self) -> ModelFinder:
        return allowed_by if self.nodes is None else partial(find_models, reach_of=self._reach_among_nodes)

    def in_use(self, context: Context) -> InUse:
        if answer := self.answers.get(context.namespace):
            return answer.in_use
        status = project_status_of(self.bodies.get(context.project_name))
        if ledger := decode_ledger(status.get("ledger", "")):
            return in_use(ledger, context.project, context.user)
        return InUse(Usage.from_json(status.get("used") or {}))

    def reserved_in(self, project: str) -> list[Reserved]:
        for answer in self.answers.values():
            if answer and answer.project == project:
                return answer.reserved
        ledger = self.ledger_of(project)
        return reserved_in(ledger, self.projects[project]) if ledger else []

    def as_counted(self, pod: Pod) -> Consumer | None:
        """A GPU pod as the accountant counts it now. To someone who may not read Nodes, all are Ready."""
        if (record := pod_consumer(pod, self.settings)) is None:
            return None
        self._node_named = self._node_named or {
            each["metadata"]["name"]: (known_node(each, self.settings), is_ready(each))
            for each in self.node_bodies or ()
        }
        node, ready = self._node_named.get(record.node, (None, self.node_bodies is None))
        if self._model_keys is None:
            self._model_keys = label_keys_of(model for each in self.projects.values() for model in each.models)
        return record.as_of(
            self.read_at,
            node=node.share if node else None,
            node_ready=ready,
            node_labels=node.labels if node else {},
            model_keys=self._model_keys,
        )

    def quota_view(self, namespace: str, user: str) -> QuotaView:
        if self.answers:
            if answer := self.answers[namespace]:
                return answer
            raise no_answer_in(namespace)
        context = self.context(namespace)._replace(user=user)
        body, reserved = self.bodies.get(context.project_name), self.reserved_in(context.project_name)
        return quota_view_in(context, body, in_use=self.in_use(context), reserved=reserved, nodes=self.nodes)

    def changed(self) -> None:
        """Call after adding a project, config or namespace."""
        self._ownership = self._model_keys = None
        self._policies.clear()


def no_answer_in(namespace: str) -> UnhealthyError:
    return UnhealthyError(
        f"you may not create pods in namespace {namespace}, or gpufence does not check them there: "
        "name one of your project's namespaces with -n"
    )


async def own_name(api: Api) -> str:
    review = await api.request("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", {})
    return str(review["status"]["userInfo"]["username"])


async def ask_webhook(
    api: Api, namespace: str, constraints: Json | None = None, *, query: str = STANDING_QUERY
) -> QuotaView | None:
    """None if the dry run went through, or was refused by something else."""
    try:
        pod = query_pod(namespace, constraints, query=query)
        await api.request("POST", f"/api/v1/namespaces/{namespace}/pods", pod, params={"dryRun": "All"})
    except ApiError as error:
        if ANSWER_PREFIX in str(error):
            return QuotaView.model_validate_json(str(error).partition(ANSWER_PREFIX)[2])
        if error.status not in (403, 404):
            raise
    return None


async def ask_reach(api: Api, namespace: str, constraints: Json) -> Reach | None:
    try:
        view = await ask_webhook(api, namespace, constraints)
    except ApiError as error:
        # Constraints that the API server cannot even parse.
        if error.status not in (400, 422):
            raise
        return None
    return view.reach if view else None


async def has_live_pod(api: Api, namespace: str, name: str) -> bool:
    pod = await if_allowed(api.find(f"/api/v1/namespaces/{namespace}/pods/{name}")) if name else None
    return pod is not None and not has_ended(pod)


async def read_claims(api: Api, namespace: str | None = None) -> list[Claim]:
    """Return the GPU claims. There are none for someone who may not list them, or on a cluster without the API."""
    path = f"{names.DRA_PATH}{f'/namespaces/{namespace}' if namespace else ''}/resourceclaims"
    try:
        return [claim async for body in api.each(path) if (claim := claim_record(body))]
    except ApiError as error:
        if error.status not in (403, 404):
            raise
        return []


async def _read_dra_support(api: Api) -> DraSupport:
    if await api.find(names.DRA_PATH) is None:
        return DraSupport(has_api=False, has_class=False, has_gpus=False, has_shareable_gpus=False)
    slices = await api.items(f"{names.DRA_PATH}/resourceslices", {"fieldSelector": f"spec.driver={names.DRA_DRIVER}"})
    devices = [device for each in slices for device in each["spec"].get("devices") or ()]
    return DraSupport(
        has_api=True,
        has_class=await api.find(f"{names.DRA_PATH}/deviceclasses/{names.GPU_CLASS}") is not None,
        has_gpus=any(map(is_gpu, devices)),
        has_shareable_gpus=any(map(is_shareable_gpu, devices)),
    )


async def read_cluster_state(api: Api, *, namespaces: Collection[str] | None) -> ClusterState:
    """None means every namespace."""
    projects, settings, nodes = await asyncio.gather(
        if_allowed(api.items(names.PROJECTS_PATH)), installed_settings(api), if_allowed(api.items("/api/v1/nodes"))
    )
    state = ClusterState(settings=settings, default_namespace=api.namespace, read_at=api.clock.now(), node_bodies=nodes)
    if projects is None:
        state.answers = {name: await ask_webhook(api, name) for name in namespaces or [api.namespace]}
        state.settings = next((answer.settings for answer in state.answers.values() if answer), settings)
        state.dra = next((answer.dra for answer in state.answers.values() if answer), None)
        for name, answer in state.answers.items():
            if answer and (policy := answer.context().policy):
                known = state.projects.get(policy.project.name, policy.project)
                spec = known.spec.model_copy(update={"namespaces": (*known.spec.namespaces, name)})
                state.projects[known.name] = replace(known, spec=spec)
                state.bodies[known.name] = {"status": {"holds": answer.holds}}
                state.configs[name] = config_of(await api.find(names.config_path(name)))
        return state

    state.bodies = {body["metadata"]["name"]: body for body in projects}
    state.projects = {name: Project.from_object(body, now=state.read_at) for name, body in state.bodies.items()}
    if any(project.uses_dra for project in state.projects.values()):
        state.dra = await if_allowed(_read_dra_support(api))
    if namespaces is None:
        spaces, configs = await asyncio.gather(api.items("/api/v1/namespaces"), api.items(names.CONFIGS_PATH))
    else:
        spaces = [body for name in namespaces if (body := await api.find(f"/api/v1/namespaces/{name}"))]
        configs = [body for name in namespaces if (body := await api.find(names.config_path(name)))]
    state.labels = {body["metadata"]["name"]: labels_of(body) for body in spaces}
    state.configs = {body["metadata"]["namespace"]: config_of(body) for body in configs}
    return state
