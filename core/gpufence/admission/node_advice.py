"""What the known nodes mean for a pod: why none can take it, or what will not work on those that can.

Each sentence must be true of the nodes that it speaks of, and each cure must be one that would work.
"""

from collections.abc import Iterator, Sequence

from gpufence.admission.fleet import KnownNode, Reach
from gpufence.admission.placement import (
    asks_for_several_units,
    candidates,
    containers_with_own_shm,
    is_large_enough,
    modes_of_one_unit,
    units_of,
)
from gpufence.admission.whole_gpus import selector_name
from gpufence.api import names
from gpufence.kube.objects import Pod
from gpufence.quantities import format_mib
from gpufence.quota.policy import Project
from gpufence.refusals import Refusal, SeveralUnits
from gpufence.requests.grants import Grant
from gpufence.requests.placement import Placement
from gpufence.settings import Settings
from gpufence.text import counted, listed, quoted

_NODES = {"none": "unshared", "mps": "MPS", "time-slicing": "time-sliced", "mig": "MIG", None: "unlabelled"}
_EXCLUSIVE = f'{names.EXCLUSIVE_ANNOTATION}: "true"'
_ASK_AN_ADMIN = "Ask a platform admin."
_ASK_FOR_WHOLE = f"Ask for a whole GPU ({_EXCLUSIVE})."


def why_nowhere(pod: Pod, grant: Grant, project: Project, reach: Reach | None) -> str | None:
    """Why no known node could take a placed pod, however much room it had."""
    if reach is None or grant.placement is None or pod["spec"].get("nodeName"):
        return None
    if any(not node.has_failed for node in candidates(pod, grant, reach)):
        return None
    return _Nowhere(pod, grant, grant.placement, project, reach).explain()


class _Nowhere:
    """Narrows the nodes down, one condition after another, and explains the first that leaves none."""

    def __init__(self, pod: Pod, grant: Grant, placement: Placement, project: Project, reach: Reach) -> None:
        self._pod, self._grant, self._placement, self._project = pod, grant, placement, project
        self._units = units_of(grant)
        self._offered = sorted({name for node in reach.every for name, count in node.units.items() if count})
        self._every, self._selected, self._usable = (
            [node for node in nodes if all(map(node.units.get, self._units))] for nodes in reach
        )
        self._that_it_may_use = " that it may use" if len(self._usable) < len(self._every) else ""

    def explain(self) -> str:
        if not self._every:
            missing = [name for name in self._units if name not in self._offered] or list(self._units)
            if self._offered == [names.GPU_CLASS]:
                return "the nodes hand out their GPUs through DRA. Have the project's allocation set to DRA."
            others = [name for name in self._offered if name != names.GPU_CLASS]
            cure = f"Ask for one of {listed(others, most=5)}." if others else self._about_autoscalers()
            return f"no node offers {' with '.join(missing[:3])}. {cure}"
        if not self._selected:
            return f"no GPU node matches its {selector_name(self._pod)}. {self._about_autoscalers()}"
        if not self._usable:
            return "every node that could has a taint that it does not tolerate. Add a toleration."
        if not (nodes := [node for node in self._usable if self._placement.allows(node.sharing)]):
            return self._wrong_sharing()
        if self._placement.needs_hard_limits and not (nodes := [node for node in nodes if node.has_hard_limits]):
            return f"its project has hardMemoryLimit, and no node{self._that_it_may_use} can set one. {_ASK_AN_ADMIN}"
        for resource, count in self._units.items():
            if (most := max(node.units[resource] for node in nodes)) < count:
                return self._too_few(resource, count, most)
            nodes = [node for node in nodes if node.units[resource] >= count]
        if not any(is_large_enough(node, self._placement) for node in nodes):
            return self._too_small(max(node.share_mib or 0 for node in nodes))
        return "every node that could has a failed GPU. Ask a platform admin."

    def _about_autoscalers(self) -> str:
        if self._placement.allows("none"):
            return "An autoscaler may yet add one."
        return f"An autoscaler may yet add one. If that node will not share its GPUs, the pod needs {_EXCLUSIVE}."

    def _wrong_sharing(self) -> str:
        kinds = " and ".join(sorted({_NODES[node.sharing] for node in self._usable}))
        if len(self._selected) < len(self._every):
            nodes = f"its {selector_name(self._pod)} allows only {kinds} nodes"
        elif len(self._usable) < len(self._every):
            nodes = f"it tolerates only {kinds} nodes"
        else:
            nodes = f"there are only {kinds} nodes"
        if self._grant.exclusive:
            return f"it is exclusive, and {nodes}. Ask for one GPU, with annotation {names.MEMORY_ANNOTATION} alone."
        if asks_for_several_units(self._grant) and any(node.sharing not in ("none", None) for node in self._usable):
            return f"a container asks for several shares, which the device plugin fails, and {nodes}. Ask for one."
        needs = "it must run under MPS" if self._placement.only_mps else "it must run on a shared GPU"
        if self._could_be_whole():
            return f"{needs}, and {nodes}. {_ASK_FOR_WHOLE}"
        return f"{needs}, and {nodes}. Ask a platform admin for such a node, or to change the project."

    def _too_few(self, resource: str, count: int, most: int) -> str:
        if self._grant.exclusive:
            lack = f"no unshared node{self._that_it_may_use} has {counted(count, 'GPU')}"
        else:
            kind = "" if self._placement.allows("none") else "suitable "
            lack = f"no {kind}node{self._that_it_may_use} has {count} of {resource}"
        return f"{lack}: the most is {most}. Ask for fewer."

    def _too_small(self, largest_mib: int) -> str:
        unit = "GPU" if self._grant.exclusive else "share"
        text = (
            f"it asks for {format_mib(self._placement.memory_mib)}, and the largest {unit}{self._that_it_may_use} is "
            f"{format_mib(largest_mib)}. Ask for that or less (annotation {names.MEMORY_ANNOTATION})"
        )
        return f"{text}, or for a whole GPU ({_EXCLUSIVE})." if self._could_be_whole() else f"{text}."

    def _could_be_whole(self) -> bool:
        if self._grant.exclusive or self._project.forbids_whole_gpus:
            return False
        return any(node.sharing == "none" and is_large_enough(node, self._placement) for node in self._usable)


def several_units_refusals(
    pod: Pod, grant: Grant, project: Project, reach: Reach | None, settings: Settings
) -> Iterator[Refusal]:
    """Where affinity cannot keep such a pod away: it would fail on its node, and its controller would try for ever."""
    if grant.placement is None or not asks_for_several_units(grant):
        return
    names_its_node = bool(pod["spec"].get("nodeName"))
    if names_its_node:
        modes = {node.sharing for node in (reach.selected if reach else ())}
    else:
        modes = {"mps"} if grant.placement.only_mps else set()
    if modes.intersection(modes_of_one_unit(settings)):
        yield SeveralUnits(project=project.name, names_its_node=names_its_node)


def node_warnings(pod: Pod, grant: Grant, project: Project, reach: Reach | None) -> Iterator[str]:
    if why := why_nowhere(pod, grant, project, reach):
        among = " of the models that it may use" if project.models else ""
        yield f"no known node{among} can take this pod, so it may stay Pending: {why}"
    nodes = candidates(pod, grant, reach)
    if grant.exclusive:
        if shared := [node for node in nodes if node.sharing in ("mps", "time-slicing")]:
            yield f"it is exclusive, but its nodeName is a {_NODES[shared[0].sharing]} node, so it gets only a share."
        elif grant.placement and (small := [node for node in nodes if not is_large_enough(node, grant.placement)]):
            asked, there = format_mib(grant.placement.memory_mib), format_mib(small[0].share_mib or 0)
            yield f"it asks for {asked}, but its node's GPUs have only {there}."
        return
    under_mps = [node for node in nodes if node.sharing == "mps" or node.is_gke_mps]
    may_meet_mps = under_mps or (not nodes and grant.placement is not None and grant.placement.allows("mps"))
    for name in containers_with_own_shm(pod, grant) if may_meet_mps else ():
        yield (
            f"container {quoted(name)} mounts its own /dev/shm, and CUDA then fails on a node that runs MPS. "
            f"Remove that mount, or ask for a whole GPU ({_EXCLUSIVE})."
        )
    if any(node.is_gke_mps for node in nodes) and not pod["spec"].get("hostIPC"):
        yield "on GKE, a pod can use MPS only with hostIPC: true."
    yield from _thread_warnings(grant, under_mps, everywhere=len(under_mps) == len(nodes))


def _thread_warnings(grant: Grant, under_mps: Sequence[KnownNode], *, everywhere: bool) -> Iterator[str]:
    shares = {node.share_threads for node in under_mps if node.share_threads}
    for container in grant.containers:
        if (least := min(shares, default=container.node_threads)) and container.threads > least:
            where = "" if (everywhere and len(shares) <= 1) or container.node_threads else " on some nodes"
            asks = "asks for" if container.request.threads else "gets by default"
            yield (
                f"container {quoted(container.request.name)} {asks} {container.threads}% of threads, and a share "
                f"has only {least}%{where}. It is charged for all: "
                f"ask for {least} (annotation {names.THREADS_ANNOTATION})."
            )
