"""Kubernetes' rules for label selectors, node affinity and tolerations."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Final, NamedTuple

from gpufence.kube.objects import Body, Json, PodSpec

REQUIRED: Final = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED: Final = "preferredDuringSchedulingIgnoredDuringExecution"
_AS_QUERY = {
    "In": "{key} in ({values})",
    "NotIn": "{key} notin ({values})",
    "Exists": "{key}",
    "DoesNotExist": "!{key}",
}


class Taint(NamedTuple):
    """What keeps pods off a node unless they tolerate it."""

    key: str
    value: str
    effect: str


def requirement_holds(labels: Mapping[str, str], *, key: str, operator: str, values: Sequence[str]) -> bool:
    value = labels.get(key)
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


def as_query(selector: Json) -> str:
    """Return a label selector as the labelSelector of a list."""
    terms = [f"{key}={value}" for key, value in selector.get("matchLabels", {}).items()]
    for each in selector.get("matchExpressions", ()):
        terms.append(_AS_QUERY[each["operator"]].format(key=each["key"], values=",".join(each.get("values", ()))))
    return ",".join(terms)


def selects(spec: PodSpec, node_name: str, labels: Mapping[str, str]) -> bool:
    """Whether a pod's nodeName, nodeSelector and required node affinity all allow a node."""

    def matches(term: Json) -> bool:
        expressions, fields = term.get("matchExpressions") or (), term.get("matchFields") or ()
        if not expressions and not fields:
            return False
        return _all_hold(expressions, labels) and _all_hold(fields, {"metadata.name": node_name})

    required = ((spec.get("affinity") or {}).get("nodeAffinity") or {}).get(REQUIRED)
    return (
        spec.get("nodeName") in (None, "", node_name)
        and (spec.get("nodeSelector") or {}).items() <= labels.items()
        and (required is None or any(map(matches, required.get("nodeSelectorTerms") or ())))
    )


def could_select(spec: Body, labels: Mapping[str, str]) -> bool:
    """Whether a pod's nodeSelector and affinity allow some node with these labels, whatever others it has."""

    def could_match(term: Json) -> bool:
        return _all_hold((each for each in term.get("matchExpressions") or () if each["key"] in labels), labels)

    selector, terms = spec.get("nodeSelector") or {}, required_terms(spec)
    agrees = all(selector.get(key, value) == value for key, value in labels.items())
    return agrees and (not terms or any(map(could_match, terms)))


def required_terms(spec: Body) -> list[Json]:
    required = ((spec.get("affinity") or {}).get("nodeAffinity") or {}).get(REQUIRED) or {}
    return list(required.get("nodeSelectorTerms") or ())


def tolerates(spec: PodSpec, taints: Iterable[Taint]) -> bool:
    def is_tolerated(taint: Taint) -> bool:
        return any(
            each.get("effect") in (None, "", taint.effect)
            and each.get("key") in (None, "", taint.key)
            and (each.get("operator") == "Exists" or (each.get("value") or "") == taint.value)
            for each in spec.get("tolerations") or ()
        )

    # NoSchedule is for the scheduler, which a pod with a nodeName never meets.
    return all(is_tolerated(each) for each in taints if each.effect == "NoExecute" or not spec.get("nodeName"))


def _all_hold(expressions: Iterable[Json], labels: Mapping[str, str]) -> bool:
    return all(
        requirement_holds(labels, key=each["key"], operator=each["operator"], values=each.get("values") or ())
        for each in expressions
    )
