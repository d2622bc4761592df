"""The checks on the nodes, and on what the projects expect of them."""

from collections import Counter
from collections.abc import Iterator

from gpufence.admission.models import project_warnings
from gpufence.admission.placement import capped_placement, suits
from gpufence.admission.unmetered import is_unmetered_device
from gpufence.api import names
from gpufence.inventory import Inventory
from gpufence.kube.objects import labels_of
from gpufence.quantities import format_mib
from gpufence.text import counted
from gpufence_cli.doctor.checks import Check, Facts, Outcome, outcome_of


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
)
