"""Finding the pods inside any object, and the signs of a GPU that no decision covers."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from gpufence.admission.unmetered import is_unmetered_device
from gpufence.documents import FieldPath
from gpufence.kube.objects import Json, Pod
from gpufence.settings import Settings

_NAMED_IN_TEXT = re.compile(r"nvidia\.com/[\w.-]+")


class Template(NamedTuple):
    """A pod or pod template, and where it is in its object."""

    path: FieldPath
    spec_path: FieldPath
    pod: Pod


class Unjudged(NamedTuple):
    """A GPU request outside any pod template."""

    path: FieldPath
    resource: str
    amount: object


def search(value: object, settings: Settings, path: FieldPath = ()) -> Iterator[Template | Unjudged]:
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from search(item, settings, (*path, index))
    elif isinstance(value, dict):
        if _is_pod_spec(value.get("spec")):
            yield Template(path, (*path, "spec"), _unchecked_pod(value.get("metadata"), value["spec"]))
            yield from _beside_containers(value["spec"], settings, (*path, "spec"))
        elif _is_pod_spec(value):
            # KServe and others put a pod's annotations beside its containers.
            metadata = value.get("metadata") or {"annotations": value.get("annotations")}
            yield Template(path, path, _unchecked_pod(metadata, value))
            yield from _beside_containers(value, settings, path)
        else:
            for key, child in value.items():
                if path and path[-1] in ("limits", "requests") and _is_gpu_like(str(key), settings):
                    yield Unjudged((*path, key), key, child)
                elif key == "podSpecPatch" and (named := _NAMED_IN_TEXT.search(str(child))):
                    yield Unjudged((*path, key), named[0], None)
                else:
                    yield from search(child, settings, (*path, key))


def _unchecked_pod(metadata: Any, spec: Any) -> Pod:
    """Its shape is checked before it is judged."""
    return {"metadata": metadata, "spec": spec}


def _beside_containers(spec: Json, settings: Settings, path: FieldPath) -> Iterator[Template | Unjudged]:
    rest = {key: value for key, value in spec.items() if key not in ("containers", "initContainers")}
    return search(rest, settings, path)


def _is_pod_spec(value: object) -> bool:
    containers = value.get("containers") if isinstance(value, dict) else None
    return isinstance(containers, list) and bool(containers) and all(isinstance(each, dict) for each in containers)


def _is_gpu_like(resource: str, settings: Settings) -> bool:
    return settings.unit_mib(resource) is not None or is_unmetered_device(resource, settings)
