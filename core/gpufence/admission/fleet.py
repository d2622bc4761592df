"""Whether any known node could ever take a pod, and if none, why. Room and taints are the scheduler's to report."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

from gpufence import names
from gpufence.admission.asks import labels_of
from gpufence.admission.grants import Grant
from gpufence.admission.placement import NOT_FAILED, REQUIRED, Placement, node_affinity_of
from gpufence.inventory import Inventory
from gpufence.names import Json
from gpufence.quantities import format_mib, parse_count
from gpufence.settings import Settings

# Each is tried on every node, while other pods wait for their answers.
_MAX_AFFINITY_EXPRESSIONS = 100
_MAX_AFFINITY_VALUES = 2000


class KnownNode(NamedTuple):
    name: str
    labels: Mapping[str, str]
    units: Mapping[str, int]
    """Allocatable, by GPU resource."""
    free: Mapping[str, int]
    """Less those that its inventory lists as given out."""

    @property
    def share_mib(self) -> int | None:
        return share_mib_of(self.labels)


class _Test(NamedTuple):
    passes: Callable[[KnownNode], bool]
    explain: Callable[[list[KnownNode]], str]
    """Given the nodes that passed the tests before it."""


def share_mib_of(labels: Mapping[str, str]) -> int | None:
    """The most memory that one unit can get on a node, if its agent has said."""
    text = labels.get(names.SHARE_MEMORY_LABEL, "")
    return int(text) if text.isdecimal() else None


def known_node(node: Json, settings: Settings, inventory: Inventory | None = None) -> KnownNode:
    allocatable = (node.get("status") or {}).get("allocatable") or {}
    units = {name: parse_count(text) for name, text in allocatable.items() if settings.unit_mib(name) is not None}
    free = Counter(units)
    shareable = max(settings.shareable_resources, key=free.__getitem__, default="")
    for gpu in inventory.gpus if inventory else ():
        resources = {mig.uuid: f"nvidia.com/mig-{mig.profile}" for mig in gpu.mig_devices}
        for holder in gpu.containers:
            resource = resources.get(holder.mig_uuid or "", "")
            free[resource if resource in units else shareable] -= 1 if holder.units is None else holder.units
    return KnownNode(node["metadata"]["name"], labels_of(node), units, {name: max(0, free[name]) for name in units})


def suits(node: KnownNode, placement: Placement) -> bool:
    return all(_holds(each, node.labels) for each in (NOT_FAILED, placement.sharing) if each)


def nowhere_warnings(pod: Json, grant: Grant, placement: Placement, nodes: Collection[KnownNode]) -> Iterator[str]:
    if pod["spec"].get("nodeName") or _is_too_large_to_try(pod):
        return
    tests = list(_tests(pod, grant, placement))
    if any(all(test.passes(node) for test in tests) for node in nodes):
        return
    left = list(nodes)
    for test in tests:
        if not (passed := list(filter(test.passes, left))):
            yield f"no known node can take this pod, so it may stay Pending: {test.explain(left)}"
            return
        left = passed


def _is_too_large_to_try(pod: Json) -> bool:
    terms = (node_affinity_of(pod).get(REQUIRED) or {}).get("nodeSelectorTerms") or ()
    expressions = [
        each for term in terms for key in ("matchExpressions", "matchFields") for each in term.get(key) or ()
    ]
    values = sum(len(each.get("values") or ()) for each in expressions)
    return max(len(terms), len(expressions)) > _MAX_AFFINITY_EXPRESSIONS or values > _MAX_AFFINITY_VALUES


def _tests(pod: Json, grant: Grant, placement: Placement) -> Iterator[_Test]:
    for resource, count in _counts(grant).items():
        yield _resource_test(resource, count)
    # On reinvocation the affinity holds our own expressions too, and they have their own explanations.
    mismatch = "no GPU node matches its nodeSelector and affinity. Loosen them."
    yield _Test(lambda node: _selects(pod, node, skip=f"{names.GROUP}/"), lambda _: mismatch)
    yield _Test(
        lambda node: _holds(NOT_FAILED, node.labels),
        lambda _: "every node that could has a failed GPU. Ask a platform admin.",
    )
    if sharing := placement.sharing:
        yield _Test(lambda node: _holds(sharing, node.labels), lambda _: _sharing_advice(grant, sharing))
    yield _Test(
        lambda node: node.share_mib is None or node.share_mib >= placement.memory_mib,
        lambda nodes: _size_advice(placement.memory_mib, max(node.share_mib or 0 for node in nodes)),
    )
    yield _Test(lambda node: _selects(pod, node), lambda _: mismatch)


def _counts(grant: Grant) -> Counter[str]:
    together: Counter[str] = Counter()
    alone: Counter[str] = Counter()
    for container in grant.containers:
        for units in container.ask.units:
            if container.ask.role == "init":
                alone[units.resource] = max(alone[units.resource], units.number)
            else:
                together[units.resource] += units.number
    return together | alone


def _resource_test(resource: str, count: int) -> _Test:
    def explain(nodes: list[KnownNode]) -> str:
        if most := max((node.units.get(resource, 0) for node in nodes), default=0):
            return f"it asks for {count} of {resource}, and no node has more than {most}. Ask for fewer."
        offered = sorted({name for node in nodes for name, units in node.units.items() if units})
        advice = f"Ask for one of {', '.join(offered[:5])}." if offered else "An autoscaler may yet add one."
        return f"no node offers {resource}. {advice}"

    return _Test(lambda node: node.units.get(resource, 0) >= count, explain)


def _sharing_advice(grant: Grant, sharing: Json) -> str:
    if grant.exclusive:
        return (
            f"it is exclusive, and every node shares its GPUs. Ask for a share (annotation {names.MEMORY_ANNOTATION})."
        )
    missing = "runs MPS" if sharing["operator"] == "In" else "shares its GPUs"
    return (
        f'it is capped, and no node {missing}. Ask for a whole GPU ({names.EXCLUSIVE_ANNOTATION}: "true"), or have the '
        "project's cappedPodsRunOn changed."
    )


def _size_advice(asked_mib: int, largest_mib: int) -> str:
    return (
        f"it asks for {format_mib(asked_mib)}, and the largest share is {format_mib(largest_mib)}. Ask for that or "
        f'less (annotation {names.MEMORY_ANNOTATION}), or for a whole GPU ({names.EXCLUSIVE_ANNOTATION}: "true").'
    )


def _selects(pod: Json, node: KnownNode, *, skip: str | None = None) -> bool:
    def matches(term: Json) -> bool:
        labels, fields = term.get("matchExpressions") or (), term.get("matchFields") or ()
        return (
            bool(labels or fields)
            and all((skip and each["key"].startswith(skip)) or _holds(each, node.labels) for each in labels)
            and all(_holds(each, {"metadata.name": node.name}) for each in fields)
        )

    required = node_affinity_of(pod).get(REQUIRED)
    return (pod["spec"].get("nodeSelector") or {}).items() <= node.labels.items() and (
        required is None or any(map(matches, required.get("nodeSelectorTerms") or ()))
    )


def _holds(expression: Json, labels: Mapping[str, str]) -> bool:
    value, values, operator = labels.get(expression["key"]), expression.get("values") or [], str(expression["operator"])
    match operator:
        case "In" | "NotIn":
            return (value in values) == (operator == "In")
        case "Exists" | "DoesNotExist":
            return (value is not None) == (operator == "Exists")
        case _:
            try:
                difference = int(value or "") - int(values[0])
            except (ValueError, IndexError):
                return False
            return difference > 0 if operator == "Gt" else difference < 0
