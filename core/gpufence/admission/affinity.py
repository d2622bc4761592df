"""A placement, written as node affinity, and taken out again.

Three rules keep other tools working. Each of the user's terms stays one term, because Karpenter tries them in order.
Every expression is a NotIn, which holds on a node that has none of our labels yet, so that an autoscaler can add one
(but for `cappedPodsRunOn: MPS` and `hardMemoryLimit`). And our expressions come last in a term, beginning with
NOT_FAILED, so that a copy of a pod can have them replaced.
"""

import math
from collections.abc import Iterator

from gpufence.api import names
from gpufence.kube.objects import Json, Pod, containers_of, variable_of
from gpufence.kube.selectors import PREFERRED, REQUIRED
from gpufence.requests.placement import Placement

# Keeps the list short. Larger sizes are still told apart by `smaller_shares_mib`.
_MAX_LISTED_GIB = 512


def _not_in(key: str, *values: object) -> Json:
    return {"key": key, "operator": "NotIn", "values": list(map(str, values))}


def _avoiding(sharing: str) -> Json:
    # The lightest weight, since Karpenter heeds only the heaviest preference, and that should be the user's.
    return {"weight": 1, "preference": {"matchExpressions": [_not_in(names.SHARING_LABEL, sharing)]}}


NOT_FAILED = _not_in(names.HEALTH_LABEL, "failed")
_ONLY_MPS = {"key": names.SHARING_LABEL, "operator": "In", "values": ["mps"]}
_OUR_KEYS = (
    names.HARD_LIMITS_LABEL,
    names.SHARING_LABEL,
    names.SHARE_MEMORY_LABEL,
    names.SHARE_GIB_LABEL,
    names.SHARE_THREADS_LABEL,
)
# Pods from 0.1.0 have the last of these preferences, and each term a second time with this expression.
_OUR_PREFERENCES = (
    _avoiding("time-slicing"),
    _avoiding("mps"),
    {"weight": 100, "preference": {"matchExpressions": [_ONLY_MPS]}},
)
_SIZE_UNKNOWN = {"key": names.SHARE_MEMORY_LABEL, "operator": "DoesNotExist"}


def node_affinity_of(pod: Pod) -> Json:
    return ((pod.get("spec") or {}).get("affinity") or {}).get("nodeAffinity") or {}


def own_node_affinity(pod: Pod) -> Json:
    """Without what gpufence added, if this pod has been through mutation or is a copy of one that has."""
    affinity = node_affinity_of(pod)
    if not affinity or not any(variable_of(each, names.QUOTA_VARIABLE) for _, _, each in containers_of(pod)):
        return affinity
    own = {key: value for key, value in affinity.items() if key not in (REQUIRED, PREFERRED)}
    if affinity.get(REQUIRED) is not None and (terms := _own_terms(affinity[REQUIRED])) is not None:
        own[REQUIRED] = {"nodeSelectorTerms": terms}
    if preferred := [each for each in affinity.get(PREFERRED) or () if each not in _OUR_PREFERENCES]:
        own[PREFERRED] = preferred
    return own


def _own_terms(required: Json) -> list[Json] | None:
    """None if the user had none, and so every node will do."""
    terms: list[Json] = []
    for term in required.get("nodeSelectorTerms") or ():
        expressions = term.get("matchExpressions") or []
        if NOT_FAILED not in expressions:
            terms.append(term)
            continue
        start = len(expressions) - 1 - expressions[::-1].index(NOT_FAILED)
        kept = [*expressions[:start], *(each for each in expressions[start + 1 :] if each["key"] not in _OUR_KEYS)]
        own = {key: value for key, value in (term | {"matchExpressions": kept}).items() if value}
        if not own:
            return None
        if not (_SIZE_UNKNOWN in expressions[start:] and terms[-1:] == [own]):
            terms.append(own)
    return terms


def where_unplaced(pod: Pod) -> Pod | None:
    """Return a mutated pod with only the terms that lack our expressions. None if all have them."""
    required = node_affinity_of(pod).get(REQUIRED)
    if required is None:
        return pod
    terms = required.get("nodeSelectorTerms") or ()
    if not (bare := [term for term in terms if NOT_FAILED not in (term.get("matchExpressions") or ())]):
        return None
    return {**pod, "spec": {**pod["spec"], "affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": bare}}}}}


def placed_node_affinity(pod: Pod, placement: Placement | None) -> Json:
    """Without a placement, or with a nodeName, the pod is left with its own affinity."""
    own = own_node_affinity(pod)
    return own if placement is None or pod["spec"].get("nodeName") else _with_placement(own, placement)


def affinity_operations(pod: Pod, placement: Placement | None) -> Iterator[Json]:
    wanted = placed_node_affinity(pod, placement)
    if wanted == node_affinity_of(pod):
        return
    if not wanted:
        yield {"op": "remove", "path": "/spec/affinity/nodeAffinity"}
    elif pod["spec"].get("affinity"):
        yield {"op": "add", "path": "/spec/affinity/nodeAffinity", "value": wanted}
    else:
        yield {"op": "add", "path": "/spec/affinity", "value": {"nodeAffinity": wanted}}


def _with_placement(own: Json, placement: Placement) -> Json:
    ours = list(_expressions(placement))
    if own.get(REQUIRED) is None:
        terms = [{"matchExpressions": ours}]
    else:
        terms = [_narrowed(term, ours) for term in own[REQUIRED].get("nodeSelectorTerms") or ()]
    wanted = own | {REQUIRED: {"nodeSelectorTerms": terms}}
    if placement.avoided and (preference := _avoiding(placement.avoided)) not in (own.get(PREFERRED) or ()):
        wanted[PREFERRED] = [*(own.get(PREFERRED) or ()), preference]
    return wanted


def _narrowed(term: Json, ours: list[Json]) -> Json:
    if not (term.get("matchExpressions") or term.get("matchFields")):
        # An empty term matches no node, and must go on doing so.
        return term
    return term | {"matchExpressions": [*(term.get("matchExpressions") or ()), *ours]}


def _expressions(placement: Placement) -> Iterator[Json]:
    yield NOT_FAILED
    if placement.only_mps:
        yield _ONLY_MPS
    elif placement.barred or placement.memory_mib or placement.smaller_thread_shares:
        yield _not_in(names.SHARING_LABEL, *placement.barred, names.SHARING_PENDING)
    if placement.needs_hard_limits:
        yield {"key": names.HARD_LIMITS_LABEL, "operator": "In", "values": ["true"]}
    # "Greater than" would be shorter, but fails on a node that has no label yet.
    round_off = math.ceil if placement.rounds_up else math.floor
    if gib := min(round_off(placement.memory_mib / 1024), _MAX_LISTED_GIB):
        yield _not_in(names.SHARE_GIB_LABEL, *range(gib))
    if placement.smaller_shares_mib:
        yield _not_in(names.SHARE_MEMORY_LABEL, *placement.smaller_shares_mib)
    if placement.smaller_thread_shares:
        yield _not_in(names.SHARE_THREADS_LABEL, *placement.smaller_thread_shares)


def rules_out_by_gib(memory_mib: int, node_gib: int | None) -> bool:
    return node_gib is not None and node_gib < min(memory_mib // 1024, _MAX_LISTED_GIB)
