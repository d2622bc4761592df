"""Kubernetes objects."""

from collections.abc import Iterator
from typing import Any

Json = dict[str, Any]


def containers_of(pod: Json) -> Iterator[tuple[str, int, Json]]:
    """Init and app containers, each with its list's name and its index there."""
    spec = pod.get("spec") or {}
    for field in ("initContainers", "containers"):
        for index, container in enumerate(spec.get(field) or ()):
            yield field, index, container


def annotations_of(body: Json) -> dict[str, str]:
    return (body.get("metadata") or {}).get("annotations") or {}


def labels_of(body: Json) -> dict[str, str]:
    return (body.get("metadata") or {}).get("labels") or {}


def variable_of(container: Json, name: str) -> Json | None:
    """The entry that takes effect: of duplicates, the last."""
    for entry in reversed(container.get("env") or ()):
        if entry.get("name") == name:
            return dict(entry)
    return None
