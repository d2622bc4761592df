"""Reading users' YAML and JSON files, with stated limits, and with a file and line for every complaint."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from gpufence.errors import InputError
from gpufence.text import quoted

MAX_BYTES = 16 * 2**20
MAX_VALUES = 1_000_000
MAX_DEPTH = 100

_CAUSES = {
    rb"^ *\t": "Indent with spaces, not tabs",
    "\N{NO-BREAK SPACE}".encode(): "It has a no-break space, as text from a web page may: type an ordinary one",
    rb"^```": "Remove the ``` lines around it",
    rb"^\s*//": "Neither JSON nor YAML has // comments",
}

FieldPath = tuple[str | int, ...]
ModelT = TypeVar("ModelT", bound=BaseModel)


class _Loader(yaml.CSafeLoader):
    pass


# Kubernetes reads these as plain strings.
for _tag in ("timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


@dataclass(frozen=True)
class Document:
    """One parsed YAML or JSON document, which can say where each of its values is in the file."""

    source: str
    value: Any
    origin: yaml.Node | bytes
    """Where lines are looked up: the YAML tree, or the text of a JSON file."""

    def place(self, path: FieldPath = ()) -> str:
        """file:line of a field, or of the nearest thing around it."""
        node = self.root
        line = node.start_mark.line if node else 0
        for step in path:
            if isinstance(node, yaml.MappingNode) and (pairs := [p for p in node.value if p[0].value == step]):
                line, node = pairs[-1][0].start_mark.line, pairs[-1][1]
            elif isinstance(node, yaml.SequenceNode) and isinstance(step, int) and step < len(node.value):
                node = node.value[step]
                line = node.start_mark.line
            else:
                break
        return f"{self.source}:{line + 1}"

    def error(self, path: FieldPath, message: str) -> InputError:
        return InputError(": ".join(filter(None, (self.place(path), format_path(path), message))))

    def validate(self, model: type[ModelT], value: object, path: FieldPath = ()) -> ModelT:
        try:
            return model.model_validate(value)
        except ValidationError as error:
            complaints = (self.error((*path, *each["loc"]), _explain(each)) for each in error.errors()[:10])
            raise InputError("\n".join(map(str, complaints))) from error

    @cached_property
    def root(self) -> yaml.Node | None:
        """The YAML tree, which has each value as it was typed."""
        if isinstance(self.origin, yaml.Node):
            return self.origin
        try:
            node: yaml.Node | None = yaml.compose(self.origin, _Loader)
        except yaml.YAMLError:
            return None
        return node


def format_path(path: Sequence[str | int]) -> str:
    steps = (f".{step}" if isinstance(step, str) and step.isidentifier() else f"[{step}]" for step in path)
    return "".join(steps).removeprefix(".")


def read_file(path: Path) -> list[Document]:
    try:
        with path.open("rb") as stream:
            return read_stream(stream, source=str(path))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error


def read_stream(stream: BinaryIO, *, source: str) -> list[Document]:
    """Every document that is not empty."""
    data = stream.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise InputError(f"{source}: larger than the limit of {MAX_BYTES // 2**20} MiB")
    try:
        # libyaml reads JSON too, except for the surrogate pairs that JSON writers use for emoji.
        return [_json_document(data, source)]
    except (ValueError, RecursionError):
        pass
    try:
        _check_size(data, source)
        return [document for document in _yaml_documents(data, source) if document.value is not None]
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        begun = f" ({error.context}, line {error.context_mark.line + 1})" if error.context_mark else ""
        line = mark.line + 1 if mark else 1
        problem = f"{error.problem}{begun}{_likely_cause(data, line)}"
        raise InputError(f"{source}:{line}: not valid YAML: {problem}") from error
    except yaml.reader.ReaderError as error:
        line = data[: error.position].count(b"\n") + 1
        raise InputError(f"{source}:{line}: not UTF-8 or UTF-16 text ({error.reason}): save it as UTF-8") from error


def _likely_cause(data: bytes, line: int) -> str:
    """For the faults that cannot be seen, or that come from pasting. The parser may notice one a line late."""
    near = b"\n".join(data.splitlines()[max(0, line - 2) : line])
    return next((f". {advice}" for sign, advice in _CAUSES.items() if re.search(sign, near, re.M)), "")


def _json_document(data: bytes, source: str) -> Document:
    """Raises ValueError for anything that the YAML reader should take, or can complain about with a line."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(mapping := dict(pairs)) != len(pairs):
            raise ValueError("repeated key")
        return mapping

    value = json.loads(data, object_pairs_hook=without_repeats)
    level, values = [value], 0
    for _ in range(MAX_DEPTH):
        values += len(level)
        nested = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        level = [child for children in nested for child in children]
    if level or values > MAX_VALUES:
        raise ValueError("past a limit")
    return Document(source, value, data)


def _check_size(data: bytes, source: str) -> None:
    """Measure the file as if its aliases were expanded, without expanding them."""
    values, depth_reached = 0, 0
    anchored: dict[str, tuple[int, int]] = {}
    enclosing: list[tuple[str | None, int, int]] = []
    for event in yaml.parse(data, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            enclosing.append((event.anchor, values, depth_reached))
            values, depth_reached = values + 1, len(enclosing)
            if event.anchor:
                # Until it closes, an alias to it would make it contain itself.
                anchored[event.anchor] = (MAX_VALUES, 0)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before, depth_before = enclosing.pop()
            if anchor:
                anchored[anchor] = (values - values_before, depth_reached - len(enclosing))
            depth_reached = max(depth_reached, depth_before)
        elif isinstance(event, yaml.AliasEvent):
            size, height = anchored.get(event.anchor or "", (1, 0))
            values, depth_reached = values + size, max(depth_reached, len(enclosing) + height)
        else:
            values += 1
        if values > MAX_VALUES or depth_reached > MAX_DEPTH:
            limit = f"{MAX_VALUES:,} values" if values > MAX_VALUES else f"{MAX_DEPTH} levels of nesting"
            line = event.start_mark.line + 1 if event.start_mark else 1
            raise InputError(f"{source}:{line}: past the limit of {limit}, counting aliases")


def _yaml_documents(data: bytes, source: str) -> Iterator[Document]:
    loader = _Loader(data)
    while loader.check_node() and (node := loader.get_node()):
        _check_keys(node, source)
        try:
            yield Document(source, loader.construct_document(node), node)
        except (ValueError, KeyError) as error:
            raise InputError(f"{source}:{node.start_mark.line + 1}: this document has a bad value: {error}") from error


def _check_keys(node: yaml.Node, source: str) -> None:
    """A key with two values usually means a missing `---`, and would silently drop the first object."""
    if isinstance(node, yaml.SequenceNode):
        for child in node.value:
            _check_keys(child, source)
    elif isinstance(node, yaml.MappingNode):
        earlier: dict[str, tuple[int, object]] = {}
        for key, child in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise InputError(f"{source}:{line}: not a plain key. If this is a {{{{ template }}}}, render it first")
            first_line, first_value = earlier.setdefault(key.value, (line, child.value))
            if first_value != child.value and key.value != "<<":
                hint = ". Is a --- missing?" if key.value in ("apiVersion", "kind", "metadata") else ""
                raise InputError(f"{source}:{line}: key {quoted(key.value)} is also on line {first_line}{hint}")
            _check_keys(child, source)


def _explain(error: ErrorDetails) -> str:
    value = error["input"]
    match error["type"]:
        case "value_error":
            return str(error["ctx"]["error"])
        case "extra_forbidden":
            return "unknown field"
        case "missing":
            return "required"
        case "string_type" if value is None:
            return "is empty"
        case "string_type" if isinstance(value, bool | int | float):
            return f'must be a string: write "{json.dumps(value)}", with the quotes'
        case "string_pattern_mismatch" if any(str(step).startswith("namespace") for step in error["loc"]):
            return f"{quoted(value)} is not a namespace name: use lower-case letters, digits and dashes"
        case "model_type" | "dict_type":
            return "must be a mapping of fields"
        case "list_type" | "tuple_type":
            return "must be a list"
    return f"{quoted(value)}: {error['msg']}"
