"""Finding the Kubernetes objects in files, folders and standard input."""

import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from gpufence.admission.workloads import TEMPLATE_PATHS, group_and_kind
from gpufence.api import names
from gpufence.api.specs import NamespaceName
from gpufence.documents import Document, FieldPath, read_file, read_stream
from gpufence.errors import InputError
from gpufence.kube.objects import Json
from gpufence.text import quoted

PROJECT = (names.GROUP, "GPUProject")
CONFIG = (names.GROUP, "MPSConfig")
NAMESPACE = ("", "Namespace")

_SUFFIXES = (".yaml", ".yml", ".json")
_MAX_KEPT_BYTES = 64 * 2**10
_KNOWN_KINDS = {(group, kind.lower()): kind for group, kind in (("", "Pod"), PROJECT, CONFIG, *TEMPLATE_PATHS)}


class _Identity(BaseModel):
    name: str | None = None
    generateName: str | None = None
    namespace: NamespaceName | None = None
    labels: dict[str, str | None] | None = None


class _Header(BaseModel):
    apiVersion: str
    kind: str
    metadata: _Identity | None = None


class Manifest(NamedTuple):
    """One object in a user's file."""

    document: Document
    path: FieldPath
    body: Json

    @property
    def kind(self) -> tuple[str, str]:
        return group_and_kind(self.body)

    @property
    def name(self) -> str:
        metadata = self.body["metadata"]
        return str(metadata.get("name") or metadata.get("generateName") or "")

    def namespace(self, default: str) -> str:
        return str(self.body["metadata"].get("namespace") or default)


class Source:
    """One file's objects. A large file is read again each time, so that a folder is never in memory whole."""

    def __init__(self, file: Path, *, in_folder: bool) -> None:
        self._file = file
        self._in_folder = in_folder
        self._kept: list[Manifest] | None = None

    def manifests(self) -> list[Manifest]:
        if self._kept is not None:
            return self._kept
        is_stdin = str(self._file) == "-"
        documents = read_stream(sys.stdin.buffer, source="stdin") if is_stdin else read_file(self._file)
        # A folder also holds values files and the like.
        objects = [each for each in documents if not self._in_folder or _looks_like_an_object(each.value)]
        manifests = [found for each in objects for found in _objects(each, (), each.value)]
        if is_stdin or not self._file.is_file() or self._file.stat().st_size <= _MAX_KEPT_BYTES:
            self._kept = manifests
        return manifests


class Reading(NamedTuple):
    """What was found in the user's files."""

    sources: list[Source]
    """Those that hold any object."""
    errors: list[InputError]
    policies: dict[int, Manifest]
    """The projects, configs and namespaces, by their places among all the objects."""
    namespaces: list[str | None]
    """That of each object. It is None where the object gives none, and empty if its kind has none."""

    def manifests(self) -> Iterator[Manifest]:
        for source in self.sources:
            yield from source.manifests()

    def add(self, source: Source) -> None:
        manifests = source.manifests()
        for manifest in manifests:
            if manifest.kind in (NAMESPACE, PROJECT, CONFIG):
                self.policies[len(self.namespaces)] = manifest
            self.namespaces.append("" if manifest.kind in (NAMESPACE, PROJECT) else manifest.namespace("") or None)
        if manifests:
            self.sources.append(source)


def read_manifests(paths: Sequence[Path]) -> Reading:
    """One broken file does not hide the others."""
    reading = Reading([], [], {}, [])
    for path in dict.fromkeys(paths):
        files = _files_in(path) if str(path) != "-" and path.is_dir() else [path]
        before = len(reading.sources) + len(reading.errors)
        for file in files:
            try:
                reading.add(Source(file, in_folder=file != path))
            except InputError as error:
                reading.errors.append(error)
        if len(reading.sources) + len(reading.errors) == before:
            reading.errors.append(InputError(f"{'stdin' if str(path) == '-' else path}: holds no Kubernetes object"))
    return reading


def _files_in(folder: Path) -> list[Path]:
    return sorted(
        file
        for file in folder.rglob("*")
        if file.suffix.lower() in _SUFFIXES
        and file.is_file()
        and not any(part.startswith(".") for part in file.relative_to(folder).parts)
    )


def _looks_like_an_object(value: object) -> bool:
    if isinstance(value, list):
        return any(map(_looks_like_an_object, value))
    return isinstance(value, dict) and ("apiVersion" in value) + ("kind" in value) + ("spec" in value) >= 2


def _objects(document: Document, path: FieldPath, value: object) -> Iterator[Manifest]:
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _objects(document, (*path, index), item)
    elif not isinstance(value, dict):
        raise document.error(path, "not a Kubernetes object: expected apiVersion, kind and metadata")
    elif str(value.get("kind")).endswith("List") and "items" in value:
        # The API server leaves the type off the items of a PodList and the like.
        implied = {"apiVersion": value.get("apiVersion"), "kind": str(value["kind"]).removesuffix("List")}
        items = value["items"] or []
        if implied["kind"] and isinstance(items, list):
            items = [implied | item if isinstance(item, dict) else item for item in items]
        yield from _objects(document, (*path, "items"), items)
    else:
        document.validate(_Header, value, path)
        manifest = Manifest(document, path, value | {"metadata": value.get("metadata") or {}})
        _check_identity(manifest)
        yield manifest


def _check_identity(manifest: Manifest) -> None:
    """A misspelt kind would otherwise be taken for a custom resource, and judged as one."""
    (group, kind), error, path = manifest.kind, manifest.document.error, manifest.path
    meant = _KNOWN_KINDS.get((group, kind.lower()), kind)
    if kind != meant or not re.fullmatch("[A-Za-z][-A-Za-z0-9]*", kind):
        hint = f": write {meant}" if kind != meant else ""
        raise error((*path, "kind"), f"{quoted(kind)} is not a kind{hint}")
    if (group, kind.lower()) in _KNOWN_KINDS and not re.fullmatch("[a-z0-9][-.a-z0-9]{0,252}", manifest.name):
        raise error(
            (*path, "metadata", "name"),
            f"{quoted(manifest.name)} is not a name: use lower-case letters, digits and dashes",
        )
