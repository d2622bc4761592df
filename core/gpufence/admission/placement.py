"""Where a grant is real: the rules that give a pod its placement, and that fit its variables to those nodes.

A cap holds only on a node that shares its GPUs, and a whole GPU is one only on a node that does not. The stock
scheduler knows neither, so a placement tells it. It must stay right on nodes that are not known yet, since the nodes
change while a pod waits.
"""

from collections.abc import Iterable, Iterator

from gpufence.admission.affinity import rules_out_by_gib, where_unplaced
from gpufence.admission.fleet import KnownNode, Reach, ReachOf
from gpufence.api import names
from gpufence.kube.objects import Container, Pod, annotations_of, labels_of
from gpufence.quantities import format_mib
from gpufence.quota.dimensions import GPUS
from gpufence.quota.policy import Project
from gpufence.requests.grants import ContainerGrant, Grant, effective_request
from gpufence.requests.placement import Placement
from gpufence.settings import Settings

_SHARED = ("mps", "time-slicing")
_KUEUE_GROUP_LABEL = "kueue.x-k8s.io/pod-group-name"
_KUEUE_HASH_ANNOTATION = "kueue.x-k8s.io/role-hash"
# GKE divides a GPU among 2 to 48 clients.
_GKE_THREAD_SHARES = sorted({100 // clients for clients in range(2, 49)})


def exclusive_placement(memory_mib: int = 0, *, also_mig: bool = False) -> Placement:
    return Placement(barred=_SHARED if also_mig else (*_SHARED, "mig"), memory_mib=memory_mib)


def capped_placement(project: Project, memory_mib: int = 0) -> Placement:
    run_on = project.spec.capped_pods_run_on
    return Placement(
        barred=("none",) if run_on != "Any" or project.limits_whole_gpus else (),
        only_mps=run_on == "MPS",
        memory_mib=memory_mib,
        needs_hard_limits=project.spec.hard_memory_limit,
        avoided="time-slicing" if run_on == "Shared" else "",
    )


def placement_of(pod: Pod, grant: Grant, project: Project, settings: Settings) -> Placement:
    """By the pod and its project alone."""
    caps = (*(each.memory_mib for each in grant.containers), *dict(grant.claim_caps).values())
    needs_hard_limits = project.spec.hard_memory_limit and any(caps)
    return _for_its_units(pod, grant, project, settings)._replace(needs_hard_limits=needs_hard_limits)


def _for_its_units(pod: Pod, grant: Grant, project: Project, settings: Settings) -> Placement:
    shareable = [each for each in grant.containers if each.request.shareable_gpus]
    if grant.exclusive:
        also_mig = any(units.size_mib for each in grant.containers for units in each.request.units)
        return exclusive_placement(_annotated_mib(shareable), also_mig=also_mig)
    if not shareable:
        return Placement()
    if not grant.capped:
        placement = Placement(barred=("none",) if project.limits_whole_gpus else ())
    elif _awaits_kueues_hash(pod):
        placement = capped_placement(project, _annotated_mib(shareable))
    else:
        placement = capped_placement(project, max(each.memory_mib for each in shareable))
    if asks_for_several_units(grant):
        placement = placement._replace(barred=(*placement.barred, *modes_of_one_unit(settings)))
    if containers_with_own_shm(pod, grant) and not placement.only_mps:
        placement = placement._replace(avoided="mps")
    return placement


def fitted_to_nodes(pod: Pod, grant: Grant, reach: Reach | None, settings: Settings) -> Grant:
    """Add to a placed grant what depends on the nodes that are known."""
    placement, every = grant.placement, reach.every if reach else ()
    if placement is None:
        return grant
    suitable = candidates(pod, grant, reach)
    gke_nodes = [node for node in suitable if node.is_gke_mps]
    # With no node yet, the pod's own selector can say what share it will get.
    wanted = KnownNode("", (pod.get("spec") or {}).get("nodeSelector") or {}, {}, {})
    if wanted.number_in(names.GKE_CLIENTS_LABEL) and names.GKE_SHARING_LABEL not in wanted.labels:
        wanted = wanted._replace(labels={**wanted.labels, names.GKE_SHARING_LABEL: "mps"})
    if wanted.is_gke_mps:
        gke_nodes.append(wanted)
    on_gke = settings.device_plugin == "GKE" or any(node.is_gke_mps for node in (wanted, *every))
    containers = tuple(_within_shares(each, gke_nodes) for each in grant.containers) if gke_nodes else grant.containers

    # The share of a node that is not known yet can be told only to the GiB, by its label.
    in_whole_gib = on_gke and not any(node.share_mib for node in suitable) and placement.memory_mib >= 1024
    if in_whole_gib:
        containers = tuple(each._replace(node_memory_mib=each.memory_mib // 1024 * 1024) for each in containers)

    if not _awaits_kueues_hash(pod):
        placement = placement._replace(smaller_shares_mib=_smaller_shares(placement.memory_mib, every))
        if on_gke and not grant.exclusive:
            threads = max(each.threads_in_force for each in containers)
            known_gib = {node.share_mib // 1024 for node in suitable if node.share_mib}
            placement = placement._replace(
                smaller_thread_shares=tuple(n for n in _GKE_THREAD_SHARES if n < threads),
                rounds_up=not in_whole_gib and placement.memory_mib // 1024 not in known_gib,
            )
    annotations = (*grant.added_annotations, *(pair for each in containers for pair in _stated_and_lowered(each)))
    return grant._replace(containers=containers, placement=placement, added_annotations=annotations)


def _stated_and_lowered(container: ContainerGrant) -> Iterator[tuple[str, str]]:
    """Yield annotations that keep what a variable stated, where that variable is about to be lowered."""
    name, memory, threads = container.request.name, container.request.memory_mib, container.request.threads
    if memory and not memory.is_annotation and container.memory_mib_in_force < container.memory_mib:
        yield names.CONTAINER_MEMORY_PREFIX + name, format_mib(container.memory_mib)
    if threads and not threads.is_annotation and container.threads_in_force < container.threads:
        yield names.CONTAINER_THREADS_PREFIX + name, str(container.threads)


def candidates(pod: Pod, grant: Grant, reach: Reach | None) -> list[KnownNode]:
    """The kinds of node that the pod can come to run on. Health is left out, since it passes."""
    if reach is None or grant.placement is None:
        return []
    units = units_of(grant)
    nodes = [node for node in reach.usable if all(node.units.get(name, 0) >= count for name, count in units.items())]
    # A pod with a nodeName gets no affinity.
    return nodes if pod["spec"].get("nodeName") else [node for node in nodes if suits(node, grant.placement)]


def has_lost_its_placement(pod: Pod, grant: Grant, reach_of: ReachOf | None) -> bool:
    """Whether a later webhook has opened a known node to a mutated pod, on which it would hold more than its grant."""
    placement = grant.placement
    if placement is None or reach_of is None or pod["spec"].get("nodeName") or not (unplaced := where_unplaced(pod)):
        return False
    # Constraints that are too long to try rule out no node.
    reach = reach_of(unplaced) or reach_of({"spec": {"tolerations": [{"operator": "Exists"}]}})
    return any(
        (node.sharing == "none" and not placement.allows("none"))
        or (placement.only_mps and node.sharing != "mps")
        or (placement.needs_hard_limits and not node.has_hard_limits)
        for node in candidates(pod, grant._replace(placement=Placement()), reach)
    )


def suits(node: KnownNode, placement: Placement) -> bool:
    if placement.needs_hard_limits and not node.has_hard_limits:
        return False
    return placement.allows(node.sharing) and is_large_enough(node, placement)


def is_large_enough(node: KnownNode, placement: Placement) -> bool:
    return node.share_mib is None or node.share_mib >= placement.memory_mib


def units_of(grant: Grant) -> dict[str, int]:
    """Return how many units one node must have, by resource."""
    return {name: usage[GPUS] for name, usage in effective_request(grant.containers, exclusive=False).items()}


def asks_for_several_units(grant: Grant) -> bool:
    """In one container, which is what a device plugin is asked for at a time."""
    units = (each for container in grant.containers for each in container.request.units)
    return any(each.number > 1 and not each.size_mib for each in units)


def modes_of_one_unit(settings: Settings) -> tuple[str, ...]:
    """The ways of sharing under which the device plugin fails a container that asks for several units."""
    return tuple(mode for mode in _SHARED if mode not in settings.several_units_on)


def containers_with_own_shm(pod: Pod, grant: Grant) -> list[str]:
    """An MPS client must share /dev/shm with the daemon."""
    sharers = {each.request.name for each in grant.containers if each.request.shareable_gpus and not grant.exclusive}
    spec = pod.get("spec") or {}
    return [
        container["name"]
        for container in (*(spec.get("initContainers") or ()), *(spec.get("containers") or ()))
        if container.get("name") in sharers and mounts_own_shm(container)
    ]


def mounts_own_shm(container: Container) -> bool:
    return any(mount.get("mountPath", "").rstrip("/") == "/dev/shm" for mount in container.get("volumeMounts") or ())


def _annotated_mib(containers: Iterable[ContainerGrant]) -> int:
    """Unlike a variable, an annotation is never of our own making."""
    stated = (each.request.memory_mib for each in containers)
    return max((each.amount for each in stated if each and each.is_annotation), default=0)


def _awaits_kueues_hash(pod: Pod) -> bool:
    """Kueue knows a pod group's replacements by a hash of their affinity, among other things. Until its webhook has
    taken that, ours must not depend on defaults or on the nodes. Its change to the pod then has us called again."""
    return _KUEUE_GROUP_LABEL in labels_of(pod) and _KUEUE_HASH_ANNOTATION not in annotations_of(pod)


def _smaller_shares(memory_mib: int, nodes: Iterable[KnownNode]) -> tuple[int, ...]:
    overlooked = (node for node in nodes if not rules_out_by_gib(memory_mib, node.number_in(names.SHARE_GIB_LABEL)))
    return tuple(sorted({node.share_mib for node in overlooked if node.share_mib and node.share_mib < memory_mib}))


def _within_shares(container: ContainerGrant, nodes: list[KnownNode]) -> ContainerGrant:
    """On GKE a share is nothing but the same two variables, so a larger value of ours would raise it."""
    return container._replace(
        node_memory_mib=min((node.share_mib for node in nodes if node.share_mib), default=0),
        node_threads=min((node.share_threads for node in nodes if node.share_threads), default=0),
    )
