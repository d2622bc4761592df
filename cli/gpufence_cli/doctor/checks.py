"""The checks on what a cluster holds. Pure: each yields one line per problem."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from gpufence.admission.decision import Context, Decision, decide
from gpufence.admission.fleet import KnownNode
from gpufence.admission.models import project_warnings
from gpufence.admission.node_advice import why_nowhere
from gpufence.admission.placement import candidates, capped_placement, mounts_own_shm, suits
from gpufence.admission.sentences import describe
from gpufence.admission.stranded import as_created_again, waits_for_a_node, why_no_node
from gpufence.admission.unmetered import is_unmetered_device
from gpufence.api import names
from gpufence.api.statuses import project_status_of
from gpufence.inventory import Inventory
from gpufence.kube.objects import Container, Pod, annotations_of, containers_of, labels_of
from gpufence.quantities import format_mib
from gpufence.quota.claim_index import Claim
from gpufence.quota.codec import decode_ledger, is_of_later_format
from gpufence.quota.consumer_index import ConsumerIndex
from gpufence.quota.headroom import InUse, headroom, overdrawn
from gpufence.quota.usage import Usage
from gpufence.requests.pods import read_request
from gpufence.text import counted, quoted
from gpufence_cli.cluster_state import ClusterState
from gpufence_cli.rendering import format_amounts
from gpufence_cli.views.reservations import describe_reservation, reservation_entry

Status = Literal["ok", "warning", "failed", "skipped"]


class Outcome(NamedTuple):
    """The result of one check."""

    check: str
    status: Status
    details: list[str]
    fix: str = ""


@dataclass(frozen=True)
class Facts:
    """All that the checks look at."""

    state: ClusterState
    pods: list[Pod]
    """The live ones outside exempt namespaces that ask for a GPU, or would be refused."""
    claims: list[Claim]

    @cached_property
    def nodes(self) -> list[KnownNode]:
        return self.state.nodes or []

    @cached_property
    def mps_nodes(self) -> set[str]:
        return {node.name for node in self.nodes if node.labels.get(names.SHARING_LABEL) == "mps"}

    @cached_property
    def verdicts(self) -> list[tuple[Pod, Context, Decision]]:
        """On each pod, if its controller were to create it again."""
        judged = []
        for pod in map(as_created_again, self.pods):
            user = annotations_of(pod).get(names.USER_ANNOTATION)
            context = self.state.context(pod["metadata"]["namespace"])._replace(user=user)
            judged.append((pod, context, decide(pod, context)))
        return judged

    def gpu_containers_on_mps(self) -> Iterator[tuple[Pod, Container]]:
        for pod in self.pods:
            if pod["spec"].get("nodeName") in self.mps_nodes:
                asking = {each.name for each in read_request(pod, self.state.settings).containers}
                yield from ((pod, each) for _, _, each in containers_of(pod) if each["name"] in asking)


class Check(NamedTuple):
    """One thing that can be wrong, how much that matters, and its cure."""

    title: str
    problems: Callable[[Facts], Iterator[str]]
    severity: Status
    fix: str

    def run(self, facts: Facts) -> Outcome:
        return outcome_of(self.title, list(self.problems(facts)), self.severity, self.fix)


def outcome_of(title: str, problems: list[str], severity: Status, fix: str) -> Outcome:
    return Outcome(title, severity, problems, fix) if problems else Outcome(title, "ok", [])


def _name(pod: Pod) -> str:
    return f"{pod['metadata']['namespace']}/{pod['metadata']['name']}"


def _missing_agents(facts: Facts) -> Iterator[str]:
    gpu_nodes = {node.name for node in facts.nodes}
    for node in facts.state.node_bodies or ():
        name, inventory = node["metadata"]["name"], Inventory.if_readable(node)
        if inventory is None and name in gpu_nodes:
            yield f"{name} has no agent"
        elif inventory and (why := inventory.staleness(node)):
            paused = [
                key for key, value in labels_of(node).items() if key == names.PAUSE_LABEL or "paused-for" in value
            ]
            yield f"{name} is stale: {why}" + (f" (it has the label {paused[0]})" if paused else "")
        elif inventory and inventory.fault:
            yield f"{name}: {' '.join(inventory.notes or inventory.fault.reasons)}"


def _unhealthy_gpus(facts: Facts) -> Iterator[str]:
    for node in facts.state.node_bodies or ():
        inventory = Inventory.if_readable(node)
        for gpu in inventory.gpus if inventory and not inventory.staleness(node) else ():
            if gpu.health.status != "healthy":
                yield f"{node['metadata']['name']}: {gpu.uuid} is {gpu.health.status} ({', '.join(gpu.health.reasons)})"


def _no_mps(facts: Facts) -> Iterator[str]:
    if not facts.mps_nodes and not any(node.has_hard_limits for node in facts.nodes):
        yield "no node runs MPS, so memory and thread limits hold nowhere"


def _cannot_allocate(facts: Facts) -> Iterator[str]:
    dra = facts.state.dra
    for name, project in facts.state.projects.items():
        if project.uses_dra and dra and (lack := dra.lack(for_shares=True)):
            yield f"project {name} has allocation: DRA, but {lack}"
        elif project.uses_dra and dra and not dra.has_gpus:
            yield f"project {name} has allocation: DRA, but no node publishes a GPU in a ResourceSlice"


def hard_limits_outcome(facts: Facts) -> Outcome:
    title, able = "Hard memory limits", sum(node.has_hard_limits for node in facts.nodes)
    projects = facts.state.projects.items()
    if not able:
        lacking = [
            f"project {name} has hardMemoryLimit, and no node can set one"
            for name, each in projects
            if each.spec.hard_memory_limit
        ]
        return outcome_of(title, lacking, "failed", "It needs driver R615, cgroup v2 and container toolkit 1.20.1.")
    where = f"{able} of {counted(len(facts.nodes), 'GPU node')} can"
    could = [
        f"project {name} could set hardMemoryLimit: {where}"
        for name, each in projects
        if not each.spec.hard_memory_limit
    ]
    return Outcome(title, "ok", could)


def _models_without_nodes(facts: Facts) -> Iterator[str]:
    for name, project in facts.state.projects.items():
        yield from (f"project {name}: {each}" for each in project_warnings(project, facts.nodes))


def _unmetered_devices(facts: Facts) -> Iterator[str]:
    offered = Counter(
        name
        for node in facts.state.node_bodies or ()
        for name, amount in ((node.get("status") or {}).get("allocatable") or {}).items()
        if amount != "0" and is_unmetered_device(name, facts.state.settings)
    )
    yield from (f"{name} is on {counted(nodes, 'node')}" for name, nodes in sorted(offered.items()))


def _oversized_defaults(facts: Facts) -> Iterator[str]:
    shareable = [node for node in facts.nodes if any(map(node.units.get, facts.state.settings.shareable_resources))]
    largest: dict[str, int | None] = {}
    for namespace in sorted(facts.state.labels):
        if (policy := facts.state.context(namespace).policy) is None:
            continue
        if (run_on := policy.project.spec.capped_pods_run_on) not in largest:
            sizes = [
                node.share_mib or 0
                for node in shareable
                if not node.has_failed and suits(node, capped_placement(policy.project))
            ]
            largest[run_on] = max(sizes) if sizes and all(sizes) else None
        if (most := largest[run_on]) and (default := policy.limits.default_memory_mib) > most:
            yield f"{namespace} defaults to {format_mib(default)}, and the largest share is {format_mib(most)}"


def _unassigned_namespaces(facts: Facts) -> Iterator[str]:
    counts: defaultdict[str, int] = defaultdict(int)
    for pod in facts.pods:
        namespace = pod["metadata"]["namespace"]
        if facts.state.context(namespace).policy is None and read_request(pod, facts.state.settings).uses_gpus:
            counts[namespace] += 1
    yield from (f"{namespace} has {counted(count, 'GPU pod')}" for namespace, count in sorted(counts.items()))


def _would_be_refused(facts: Facts) -> Iterator[str]:
    for pod, _, decision in facts.verdicts:
        for refusal in decision.verdict.refusals[:1]:
            if refusal.reason != "NoProject":
                yield f"{_name(pod)}: {describe(refusal).splitlines()[0]}"
    for name, body in facts.state.bodies.items():
        project, status = facts.state.projects[name], project_status_of(body)
        ledger = decode_ledger(status.get("ledger", ""))
        in_use = ledger.used if ledger else Usage.from_json(status.get("used", {}))
        if over := overdrawn(headroom(project, None, InUse(in_use))):
            yield f"project {name} is over its quota of {', '.join(over)}"
        for user, used in ledger.users.items() if ledger else ():
            if over := overdrawn(headroom(project, user, InUse(user=used))):
                yield f"user {quoted(user)} in project {name} is over their limit of {', '.join(over)}"


def _would_be_stranded(facts: Facts) -> Iterator[str]:
    for stored, (pod, context, (grant, verdict)) in zip(facts.pods, facts.verdicts, strict=True):
        if context.project and context.reach_of and not verdict.refusals and not waits_for_a_node(stored):
            reach = context.reach_of(pod)
            # A failed node has a check of its own, and is no matter of policy.
            if not candidates(pod, grant, reach) and (why := why_nowhere(pod, grant, context.project, reach)):
                yield f"{_name(pod)}: {why}"


def _stranded(facts: Facts) -> Iterator[str]:
    for pod in filter(waits_for_a_node, facts.pods):
        context = facts.state.context(pod["metadata"]["namespace"])
        reach = context.reach_of(pod) if context.reach_of else None
        if why := why_no_node(pod, context, reach=reach, nodes=facts.nodes):
            yield f"{_name(pod)}: {why}"


def _mixed_uids(facts: Facts) -> Iterator[str]:
    by_node: defaultdict[str, dict[object, str]] = defaultdict(dict)
    for pod, container in facts.gpu_containers_on_mps():
        contexts = (each.get("securityContext") or {} for each in (container, pod["spec"]))
        uid = next((each["runAsUser"] for each in contexts if "runAsUser" in each), "that of its image")
        by_node[pod["spec"]["nodeName"]].setdefault(uid, _name(pod))
    for node, clients in sorted(by_node.items()):
        if len(clients) > 1:
            yield f"{node}: {'; '.join(f'{pod} has UID {uid}' for uid, pod in clients.items())}"


def _own_shared_memory(facts: Facts) -> Iterator[str]:
    for pod, container in facts.gpu_containers_on_mps():
        if mounts_own_shm(container):
            yield f"{_name(pod)}, container {container['name']}"


def _ledger_drift(facts: Facts) -> Iterator[str]:
    state, consumers, owned = facts.state, ConsumerIndex(), defaultdict(list)
    for pod in facts.pods:
        consumers.observe(None, state.as_counted(pod), now=0)
    for claim in facts.claims:
        consumers.observe_claim(None, claim, now=0)
    for namespace in state.labels:
        owned[state.context(namespace).project_name].append(namespace)
    for name, body in state.bodies.items():
        counted_now = consumers.tally(owned[name], state.projects[name], lenders=state.projects).used.to_json()
        if (stated := project_status_of(body).get("used", {})) != counted_now:
            shown, actual = (format_amounts(each) or "nothing" for each in (stated, counted_now))
            yield f"project {name} shows {shown}, and its pods add up to {actual}"


def _later_ledgers(facts: Facts) -> Iterator[str]:
    for name, body in facts.state.bodies.items():
        if is_of_later_format(project_status_of(body).get("ledger", "")):
            yield f"project {name} admits nothing: its ledger was written by a later release"


def open_reservations(facts: Facts) -> dict[tuple[str, str], str]:
    """Lines, by the namespace and name of the oldest pod that each is about."""
    return {
        (reserved.namespace, reserved.oldest_pod): describe_reservation(reservation_entry(name, reserved))
        for name in facts.state.bodies
        for reserved in facts.state.reserved_in(name)
    }


def reservations_outcome(lines: list[str]) -> Outcome:
    fix = (
        "Something refuses these pods after gpufence has admitted them, such as a ResourceQuota or another webhook. "
        "See `kubectl get events -n NAMESPACE`. Each reservation expires after about a minute. "
        "If the pod exists and is gated, something refuses its release: see the webhook's log."
    )
    return outcome_of("Reservations without a pod", lines, "warning", fix)


LEDGER = Check(
    "Ledgers against a recount",
    _ledger_drift,
    "failed",
    "Pods that come and go can cause this. If it stays, restart the webhook's pods, which recounts.",
)
CHECKS = (
    Check(
        "Agents on GPU nodes",
        _missing_agents,
        "failed",
        "See the agent's pod there. Without one, give the node a label from the chart's agent.gpuNodeLabels.",
    ),
    Check(
        "GPU health",
        _unhealthy_gpus,
        "warning",
        "Check the cooling of a hot GPU. For other reasons, see nvidia-smi -q there: most need a GPU reset.",
    ),
    Check(
        "Nodes that run MPS",
        _no_mps,
        "warning",
        "Turn on MPS sharing in NVIDIA's device plugin: see deploy/mps-device-plugin-config.yaml.",
    ),
    Check(
        "What allocation: DRA needs",
        _cannot_allocate,
        "failed",
        "Install what is missing, or take allocation out of that project.",
    ),
    Check(
        "Models against the nodes' labels",
        _models_without_nodes,
        "warning",
        "Correct that model's nodeSelector, unless its node pool is scaled to zero.",
    ),
    Check(
        "Devices that no quota counts",
        _unmetered_devices,
        "warning",
        "If one is an NVIDIA GPU, add it to the chart's shareableResources or sizedResources. Otherwise limit it with "
        "a ResourceQuota.",
    ),
    Check(
        "Defaults against the nodes' shares",
        _oversized_defaults,
        "failed",
        "Lower defaults.memory in that namespace's MPSConfig, or share GPUs fewer ways.",
    ),
    Check(
        "GPU pods outside any project",
        _unassigned_namespaces,
        "warning",
        "Add each to a GPUProject, or to the chart's exemptNamespaces.",
    ),
    Check(
        "What Enforce would refuse among running pods",
        _would_be_refused,
        "warning",
        "Change these pods or raise the limits, before they are next created.",
    ),
    Check(
        "What Enforce would leave without a node",
        _would_be_stranded,
        "warning",
        "Change these pods or their project, before they are next created.",
    ),
    Check(
        "Pending pods that no node can take",
        _stranded,
        "warning",
        "Change each as it says and create it again, unless an autoscaler is adding a node for it.",
    ),
    Check(
        "UIDs of MPS clients",
        _mixed_uids,
        "warning",
        "An MPS server serves one UID at a time, and the others wait. Give them one runAsUser.",
    ),
    Check(
        "/dev/shm of MPS clients",
        _own_shared_memory,
        "warning",
        "Remove that mount: MPS clients must share /dev/shm with the daemon.",
    ),
    Check(
        "Ledger formats",
        _later_ledgers,
        "failed",
        "Finish the upgrade. After a rollback, wait until that release's pods have been gone for a minute, and run: "
        """kubectl patch gpuproject NAME --subresource=status --type=merge -p '{"status":{"ledger":null}}'""",
    ),
)
