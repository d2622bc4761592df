"""What a stored pod is charged, for as long as it lives.

A pod that went through mutation carries its grant, and is charged that. One that has no cap on an amount (it is older
than the installation or the limit, or was admitted in Audit) is still charged for it, wherever its project limits that
amount. The figure never comes from an MPSConfig: a namespace's own admin could then discount running pods.

A pod on a node that does not share its GPUs is charged whole ones, whatever it asked for.

In a project that lists models, the same is also charged to the model that it was pinned to, or else to its node's.
"""

from typing import NamedTuple

from gpufence.quantities import MAX_CONTAINER_MIB, MIN_CONTAINER_MIB
from gpufence.quota.dimensions import EXCLUSIVE_GPUS, GPUS, MEMORY, THREADS, Dimension
from gpufence.quota.models import NO_LABELS, GpuModel, Labels, model_named
from gpufence.quota.policy import Project
from gpufence.quota.usage import NOTHING, Usage

_ALL_THREADS = 100


class NodeShare(NamedTuple):
    """What one GPU unit is on a node. An amount is 0 where it is not known."""

    is_whole_gpu: bool
    memory_mib: int
    threads: int


class ChargeBasis(NamedTuple):
    """All that a stored pod's charge depends on, besides its project. Its size does not grow with the pod's."""

    stated: Usage
    """The charge for its GPUs, and for the amounts that it states."""
    shares: int
    """Its GPUs that are charged neither as whole ones nor as MIG instances."""
    gpus_without_memory: int
    gpus_without_threads: int
    mutated: bool
    on_unshared_node: bool = False
    share_mib: int = 0
    """The most memory that one unit can get on its node. 0 if that is not known, or does not matter."""
    share_threads: int = 0
    model: str = ""
    """The one that it was pinned to."""
    node_labels: Labels = NO_LABELS
    """Those that its node has or must have, of the labels that any project's models go by."""
    named_claims: Usage = NOTHING
    """They are charged to the project by themselves, but only a pod has a model."""

    def on_node(self, node: NodeShare | None) -> "ChargeBasis":
        if node is None or not self.shares:
            return self
        return self._replace(
            on_unshared_node=node.is_whole_gpu,
            share_mib=node.memory_mib if self.gpus_without_memory else 0,
            share_threads=node.threads if self.gpus_without_threads else 0,
        )

    def charge(self, project: Project | None) -> Usage:
        if project is None:
            return self.stated
        whole = self.shares if self._holds_whole_gpus(project) else 0
        own = self.stated.plus(self._for_lack_of_caps(project)).plus(Usage({EXCLUSIVE_GPUS: whole}))
        if model := self.model_in(project):
            return own.plus(own.plus(self.named_claims).on_model(model.name))
        return own

    def pinned_to(self, model: GpuModel | None) -> "ChargeBasis":
        return self._replace(model=model.name, node_labels=model.selector) if model else self

    def model_in(self, project: Project) -> GpuModel | None:
        if not project.models:
            return None
        # The name may be that of another project's model, or of one that has changed since.
        pinned = model_named(self.model, project.models)
        if pinned and not pinned.contradicts(self.node_labels):
            return pinned
        return next((model for model in project.models if model.selector <= self.node_labels), None)

    def is_uncapped(self, project: Project | None) -> bool:
        """Whether it lacks a limit that a new pod would get."""
        return not self.mutated or (project is not None and self._for_lack_of_caps(project) != NOTHING)

    def _holds_whole_gpus(self, project: Project) -> bool:
        return self.on_unshared_node and not project.puts_shares_on_whole_gpus

    def _for_lack_of_caps(self, project: Project) -> Usage:
        # A whole GPU has no caps. But where the project allows none, it must weigh on the quota that there is.
        model = self.model_in(project)
        if self._holds_whole_gpus(project) and not project.forbids_whole_gpus_on(model):
            return NOTHING
        memory_mib = self.gpus_without_memory * _uncapped_memory_mib(project, model, self.share_mib)
        threads = self.gpus_without_threads * _uncapped_threads(project, self.share_threads)
        return Usage({MEMORY: memory_mib, THREADS: threads})


def _uncapped_memory_mib(project: Project, model: GpuModel | None, share_mib: int) -> int:
    """For one GPU: the project's ceiling, else what its node gives it, else an even part of the quota."""
    spec = project.spec
    if not spec.per_container.memory and MEMORY not in project.limited:
        return 0
    if model and (models_mib := project.quota.get(Dimension(MEMORY.resource, model.name))):
        even_part = models_mib // (project.quota.get(Dimension(GPUS.resource, model.name)) or spec.quota.gpus)
    elif spec.quota.memory:
        even_part = spec.quota.memory // spec.quota.gpus
    else:
        even_part = spec.per_user.memory // (spec.per_user.gpus or 1)
    return min(spec.per_container.memory or share_mib or max(even_part, MIN_CONTAINER_MIB), MAX_CONTAINER_MIB)


def _uncapped_threads(project: Project, share_threads: int) -> int:
    spec = project.spec
    if THREADS in project.limited:
        return spec.per_container.thread_percentage or min(share_threads or _ALL_THREADS, _ALL_THREADS)
    return spec.per_container.thread_percentage
