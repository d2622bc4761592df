"""The node affinity that makes a grant real. A node without our labels stays eligible, except under MPS."""

from collections.abc import Iterator
from typing import NamedTuple

from gpufence import names
from gpufence.admission.grants import Grant
from gpufence.names import Json
from gpufence.policy import Project

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


def _expression(key: str, operator: str, *values: str) -> Json:
    return {"key": key, "operator": operator, "values": list(values)} if values else {"key": key, "operator": operator}


NOT_FAILED = _expression(names.HEALTH_LABEL, "NotIn", "failed")
_ONLY_MPS = _expression(names.SHARING_LABEL, "In", "mps")
_SHARING_OF_CAPPED = {"Shared": _expression(names.SHARING_LABEL, "NotIn", "none"), "MPS": _ONLY_MPS}
_SIZE_UNKNOWN = _expression(names.SHARE_MEMORY_LABEL, "DoesNotExist")
_PREFER_MPS = {"weight": 100, "preference": {"matchExpressions": [_ONLY_MPS]}}


class Placement(NamedTuple):
    sharing: Json | None = None
    """An expression on the sharing label."""
    memory_mib: int = 0
    """What one unit must be able to get."""
    prefers_mps: bool = False


def placement_of(grant: Grant, project: Project) -> Placement:
    if grant.exclusive:
        return exclusive_placement(
            also_mig=any(units.size_mib for each in grant.containers for units in each.ask.units)
        )
    if grant.capped:
        return capped_placement(project, max(container.memory_mib for container in grant.containers))
    return Placement()


def exclusive_placement(*, also_mig: bool = False) -> Placement:
    shared = ("mps", "time-slicing") if also_mig else ("mps", "time-slicing", "mig")
    return Placement(_expression(names.SHARING_LABEL, "NotIn", *shared))


def capped_placement(project: Project, memory_mib: int = 0) -> Placement:
    run_on = project.spec.capped_pods_run_on
    return Placement(_SHARING_OF_CAPPED.get(run_on), memory_mib, prefers_mps=run_on == "Shared")


def node_affinity_of(pod: Json) -> Json:
    return ((pod.get("spec") or {}).get("affinity") or {}).get("nodeAffinity") or {}


def affinity_operations(pod: Json, placement: Placement) -> Iterator[Json]:
    if pod["spec"].get("nodeName"):
        return
    own = node_affinity_of(pod)
    terms = own[REQUIRED].get("nodeSelectorTerms") or [] if own.get(REQUIRED) is not None else [None]
    wanted = own | {REQUIRED: {"nodeSelectorTerms": [each for term in terms for each in _narrowed(term, placement)]}}
    if placement.prefers_mps and _PREFER_MPS not in (preferred := own.get(PREFERRED) or []):
        wanted[PREFERRED] = [*preferred, _PREFER_MPS]
    if wanted == own:
        return
    if pod["spec"].get("affinity"):
        yield {"op": "add", "path": "/spec/affinity/nodeAffinity", "value": wanted}
    else:
        yield {"op": "add", "path": "/spec/affinity", "value": {"nodeAffinity": wanted}}


def _narrowed(term: Json | None, placement: Placement) -> list[Json]:
    """Terms are alternatives, so ours go into each of the user's. "Large enough or unknown" makes two of one."""
    if term is not None and not (term.get("matchExpressions") or term.get("matchFields")):
        # An empty term matches no node, and must go on doing so.
        return [term]
    own = (term or {}).get("matchExpressions") or []
    expressions = [*own, *(each for each in (NOT_FAILED, placement.sharing) if each and each not in own)]
    large_enough = _expression(names.SHARE_MEMORY_LABEL, "Gt", str(placement.memory_mib - 1))
    if not placement.memory_mib or large_enough in own or _SIZE_UNKNOWN in own:
        return [{**(term or {}), "matchExpressions": expressions}]
    return [{**(term or {}), "matchExpressions": [*expressions, size]} for size in (large_enough, _SIZE_UNKNOWN)]
