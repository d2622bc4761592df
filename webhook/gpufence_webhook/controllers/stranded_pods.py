"""Pending pods that were placed before their node existed, and that it turns out not to suit.

A plain pod for a pool with no node is admitted as a share, and kept off unshared nodes. If the autoscaler then adds
just such a node, the pod would wait for good, since its affinity cannot change. It has never run, so it is evicted for
its workload to make one that gets a whole GPU. Where that is not safe or would not help, it gets an Event.
"""

from typing import cast

import structlog

from gpufence.admission.decision import Context, decide
from gpufence.admission.fleet import KnownNode, constraints_of
from gpufence.admission.stranded import can_take, is_worth_replacing, waits_for_a_node
from gpufence.admission.workloads import TEMPLATE_PATHS, group_and_kind, resource_of, workload_path
from gpufence.api import names
from gpufence.kube.client import Api
from gpufence.kube.controller import Controller
from gpufence.kube.events import post_event
from gpufence.kube.eviction import evict
from gpufence.kube.informer import Informer
from gpufence.kube.objects import Pod, PodSpec, controller_of
from gpufence.quota.consumers import Consumer
from gpufence_webhook.cache.nodes import NodeCache, NodeState, is_another_kind
from gpufence_webhook.cache.policies import PolicyCache

# For the scheduler to act first, and for the other replicas to hear of the node.
_SETTLE_SECONDS = 3
_CAUSE = "This pod was admitted for a shared GPU, and the node that has come for it hands out whole ones."
_ADVICE = f'Create it again. For a whole GPU, annotate it {names.EXCLUSIVE_ANNOTATION}: "true".'
log = structlog.get_logger()


class StrandedPods:
    """A controller whose keys are those of the pod informer."""

    def __init__(self, api: Api, policies: PolicyCache, nodes: NodeCache, pods: Informer[Consumer]) -> None:
        self._api = api
        self._policies = policies
        self._nodes = nodes
        self._pods = pods
        self._controller = Controller("stranded pods", self._reconcile, max_backoff_seconds=60)

    async def run(self) -> None:
        self._look_at_all()
        with self._nodes.informer.subscription(self._node_changed), self._pods.subscription(self._pod_changed):
            await self._controller.run()

    def _look_at_all(self) -> None:
        for pod in self._pods.records.values():
            self._pod_changed(None, pod)

    def _node_changed(self, old: NodeState | None, new: NodeState | None) -> None:
        if new and new.known.sharing == "none" and is_another_kind(old, new):
            self._look_at_all()

    def _pod_changed(self, _: Consumer | None, new: Consumer | None) -> None:
        if new is not None and _awaits_a_share(new):
            self._controller.queue.add(f"{new.namespace}/{new.name}", after=_SETTLE_SECONDS)

    async def _reconcile(self, key: str) -> None:
        record = self._pods.records.get(key)
        if record is None or not _awaits_a_share(record):
            return
        context = self._policies.context(record.namespace)._replace(reach_of=self._nodes.reach_of)
        later = [state.known for state in self._nodes.states.values() if state.created >= int(record.created)]
        unshared = [node for node in later if node.sharing == "none" and not node.has_failed]
        if not unshared or context.project is None or context.audit:
            return
        reference = record.reference
        pod = await self._api.find(reference.path)
        if pod is None or pod["metadata"]["uid"] != record.uid or not self._is_stranded(pod, context, unshared):
            return
        replaced = await self._would_be_replaced(pod, context)
        message = f"{_CAUSE} {'It is evicted, and its replacement will get one.' if replaced else _ADVICE}"
        await post_event(self._api, reference, reason="GPUNoNode", message=message, identity=f"no node/{replaced}")
        if replaced:
            # Only while it is as it was read, and so has no node.
            await evict(self._api, reference, resource_version=pod["metadata"]["resourceVersion"])
            log.info("evicted a stranded pod", namespace=record.namespace, name=record.name)

    def _is_stranded(self, pod: Pod, context: Context, unshared: list[KnownNode]) -> bool:
        grant = decide(pod, context, mutated=True).grant
        if not waits_for_a_node(pod) or any(can_take(node, pod["spec"], grant) for node in self._nodes.known):
            return False
        return any(can_take(node, cast(PodSpec, constraints_of(pod)), grant) for node in unshared)

    async def _would_be_replaced(self, pod: Pod, context: Context) -> bool:
        owner = controller_of(pod)
        if owner is None or group_and_kind(owner) not in TEMPLATE_PATHS:
            return False
        workload = await self._api.find(workload_path(context.namespace, resource_of(owner["kind"]), owner["name"]))
        if workload is None or workload["metadata"]["uid"] != owner["uid"]:
            return False
        return is_worth_replacing(workload, context)


def _awaits_a_share(pod: Consumer) -> bool:
    return pod.is_charged and not pod.node and pod.grace_end is None and pod.shape.basis.shares > 0
