"""What a pod or template asks for, before any policy is applied.

A workload's update is judged only if it changes its GpuRequest.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

from gpufence import quantities
from gpufence.api import names
from gpufence.kube.objects import Container, Pod, annotations_of, containers_of, variable_of
from gpufence.refusals import MAX_MESSAGES, DeviceVariable, IndirectLimit, Malformed, Refusal, UnknownContainer
from gpufence.requests.pod_claims import ClaimUse, caps_by_container, recorded_uses
from gpufence.settings import Settings
from gpufence.text import quoted

NO_DEVICES = ("", "void", "none")
PLUGIN_VARIABLES = (names.DEVICES_VARIABLE, names.PIPE_VARIABLE)
HARD_LIMIT_VARIABLES = (names.HARD_LIMIT_VARIABLE, names.SOFT_LIMIT_VARIABLE)


class Units(NamedTuple):
    """How many of one GPU resource a container requests."""

    resource: str
    number: int
    size_mib: int
    """0 unless the resource is sized by its name."""


class Stated(NamedTuple):
    """An amount that the pod gives itself, and where."""

    amount: int
    source: str

    @property
    def is_annotation(self) -> bool:
        return self.source.startswith("annotation")


class ContainerRequest(NamedTuple):
    """The GPU units and amounts that one container requests."""

    name: str
    role: str
    """init, sidecar or app."""
    units: tuple[Units, ...]
    memory_mib: Stated | None
    threads: Stated | None

    @property
    def shareable_gpus(self) -> int:
        return sum(units.number for units in self.units if not units.size_mib)


class GpuRequest(NamedTuple):
    """All that a pod requests of GPUs, and whatever in that cannot be accepted."""

    containers: tuple[ContainerRequest, ...]
    """Those that use a GPU, in the order they start."""
    exclusive: bool
    problems: tuple[Refusal, ...]
    claims: tuple[ClaimUse, ...] = ()
    claim_caps: tuple[tuple[str, int], ...] = ()
    """The containers that use those claims, each with its cap in MiB."""

    @property
    def uses_gpus(self) -> bool:
        return bool(self.containers) or any(use.gpus for use in self.claims)


class _Amount(NamedTuple):
    """The places where a pod can state one amount."""

    container_prefix: str
    annotation: str
    variable: str
    parse_annotation: Callable[[str], int]
    parse_variable: Callable[[str], int]
    least: int
    least_text: str


_MEMORY = _Amount(
    names.CONTAINER_MEMORY_PREFIX,
    names.MEMORY_ANNOTATION,
    names.MEMORY_VARIABLE,
    quantities.parse_memory_mib,
    quantities.parse_mps_memory_mib,
    quantities.MIN_CONTAINER_MIB,
    "512Mi",
)
_THREADS = _Amount(
    names.CONTAINER_THREADS_PREFIX,
    names.THREADS_ANNOTATION,
    names.THREADS_VARIABLE,
    quantities.parse_percentage,
    quantities.parse_percentage,
    1,
    "1",
)


def read_request(pod: Pod, settings: Settings, claims: tuple[ClaimUse, ...] | None = None) -> GpuRequest:
    """Without `claims`, they are those that the pod records."""
    claims = recorded_uses(pod) if claims is None else claims
    annotations = annotations_of(pod)
    problems: list[Refusal] = []
    declared_exclusive = _declared_exclusive(annotations, problems)
    containers = []
    for field, _, container in containers_of(pod):
        units = _read_units(container, settings, problems)
        if not units:
            problems.extend(device_variable_problems(container))
            continue
        role = "app"
        if field == "initContainers":
            role = "sidecar" if container.get("restartPolicy") == "Always" else "init"
        memory = threads = None
        is_shareable = any(not each.size_mib for each in units)
        if is_shareable and declared_exclusive:
            # The least size of its GPUs. Its variables are about to be removed.
            memory = _read_stated(_MEMORY, {"name": container.get("name", "")}, annotations, problems)
        elif is_shareable:
            memory = _read_stated(_MEMORY, container, annotations, problems)
            threads = _read_stated(_THREADS, container, annotations, problems)
        containers.append(ContainerRequest(container.get("name", ""), role, units, memory, threads))
    problems.extend(islice(_unknown_container_problems(pod, annotations), MAX_MESSAGES))
    exclusive = _implies_exclusive(containers) if declared_exclusive is None else declared_exclusive
    distinct = tuple(dict.fromkeys(problems))[:MAX_MESSAGES]
    return GpuRequest(tuple(containers), exclusive, distinct, claims, caps_by_container(pod, claims))


def device_variable_problems(container: Container) -> list[Refusal]:
    """For a container that asks for no GPU."""
    entry = variable_of(container, names.DEVICES_VARIABLE)
    if entry is None or (not entry.get("valueFrom") and (entry.get("value") or "") in NO_DEVICES):
        return []
    return [DeviceVariable(container=container.get("name", ""))]


def _declared_exclusive(annotations: dict[str, str], problems: list[Refusal]) -> bool | None:
    value = annotations.get(names.EXCLUSIVE_ANNOTATION)
    if value is not None and value not in ("true", "false"):
        problem = f'{quoted(value)} is not valid: write "true" or "false"'
        problems.append(Malformed(container=None, source=f"annotation {names.EXCLUSIVE_ANNOTATION}", problem=problem))
    return None if value is None else value == "true"


def _implies_exclusive(containers: list[ContainerRequest]) -> bool:
    several_whole = any(
        units.number > 1 and not units.size_mib and not names.is_always_shared(units.resource)
        for container in containers
        for units in container.units
    )
    return several_whole and not any(container.memory_mib or container.threads for container in containers)


def _read_units(container: Container, settings: Settings, problems: list[Refusal]) -> tuple[Units, ...]:
    resources = container.get("resources") or {}
    counts: dict[str, Units] = {}
    for section, amounts in (("requests", resources.get("requests")), ("limits", resources.get("limits"))):
        for resource, text in (amounts or {}).items():
            size_mib = settings.unit_mib(resource)
            if size_mib is None:
                continue
            try:
                number = quantities.parse_count(str(text))
            except quantities.QuantityError as error:
                source = f"resources.{section}[{resource}]"
                problems.append(Malformed(container=container.get("name", ""), source=source, problem=str(error)))
                continue
            number = min(number, quantities.MAX_UNITS)
            if number and (resource not in counts or number > counts[resource].number):
                counts[resource] = Units(resource, number, size_mib)
    return tuple(sorted(counts.values()))


def _read_stated(
    kind: _Amount, container: Container, annotations: dict[str, str], problems: list[Refusal]
) -> Stated | None:
    """An unusable value is a problem, and reads as an amount of 0."""
    name = container.get("name", "")
    entry = variable_of(container, kind.variable)
    indirect = entry is not None and bool(entry.get("valueFrom") or "$(" in (entry.get("value") or ""))
    if indirect:
        problems.append(IndirectLimit(container=name, variable=kind.variable, annotation=kind.annotation))

    key = next((key for key in (kind.container_prefix + name, kind.annotation) if key in annotations), None)
    if key is not None:
        source, text, parse = f"annotation {key}", annotations[key], kind.parse_annotation
    elif entry is not None:
        source, text, parse = f"variable {kind.variable}", entry.get("value") or "", kind.parse_variable
        if indirect:
            return Stated(0, source)
    else:
        return None

    try:
        amount = parse(text)
        if amount < kind.least:
            raise quantities.QuantityError(f"{quoted(text)} is too little: ask for at least {kind.least_text}")
        if amount > quantities.MAX_CONTAINER_MIB:
            raise quantities.QuantityError(f"{quoted(text)} is more than any GPU has")
    except quantities.QuantityError as error:
        problems.append(Malformed(container=name, source=source, problem=str(error)))
        amount = 0
    return Stated(amount, source)


def _unknown_container_problems(pod: Pod, annotations: dict[str, str]) -> Iterator[Refusal]:
    keys = [key for key in annotations if key.startswith(names.CONTAINER_PREFIXES)]
    if not keys:
        return
    known = dict.fromkeys(container.get("name", "") for _, _, container in containers_of(pod))
    for key in keys:
        if key.partition("/")[2] not in known:
            yield UnknownContainer(annotation=key, containers=tuple(known))
