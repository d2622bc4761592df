"""`gpufence pods`: who holds what, granted against used."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime

from gpufence.admission.fleet import Reach, constraints_of
from gpufence.admission.stranded import waits_for_a_node, why_no_node
from gpufence.api import names
from gpufence.errors import UnhealthyError
from gpufence.inventory import Inventory
from gpufence.kube.client import Api
from gpufence.kube.objects import Json, Node, Pod, annotations_of, gates_of, labels_of
from gpufence.quantities import MIB, format_duration
from gpufence.quota.claim_index import Claim, ClaimIndex
from gpufence.quota.dimensions import MEMORY
from gpufence.quota.gangs import FINDING
from gpufence.quota.usage import NOTHING
from gpufence.requests.consumers import may_strand_a_claim
from gpufence.requests.models import pinned_model
from gpufence.requests.pods import read_request
from gpufence.requests.preemption import is_preemptible, lender_of
from gpufence.text import counted, quoted
from gpufence_cli.cluster import if_allowed, live_pods
from gpufence_cli.cluster_state import ClusterState, ask_reach, read_claims, read_cluster_state
from gpufence_cli.failures import complain
from gpufence_cli.lines import read_lines
from gpufence_cli.options import Format, Target
from gpufence_cli.rendering import gib, is_for_programs, percent, print_document, say, short_uuid
from gpufence_cli.tables import Cell, Coloured, print_table
from gpufence_cli.views.reservations import (
    claim_entry,
    print_claims,
    print_holds,
    print_reservations,
    reservation_entry,
)

_HEADINGS = (
    "NAMESPACE",
    "NAME",
    "PROJECT",
    "LENDER",
    "USER",
    "STATUS",
    "NODE",
    "MODEL",
    "GPUS",
    "SINCE",
    "GRANTED",
    "USED",
    "UTIL",
    "CAP HELD BY",
    "FINDINGS",
)
_NARROW = ("NAME", "LENDER", "USER", "STATUS", "GRANTED", "USED", "UTIL", "FINDINGS")
_REMARKS = {"noNode": "NoNode", "uncapped": "Uncapped"}
_MAX_REASONS_SHOWN = 5


@dataclass
class _Measured:
    uuids: list[str] = field(default_factory=list)
    used: list[int | None] = field(default_factory=list)
    utilization: list[int | None] = field(default_factory=list)
    granted: list[int | None] = field(default_factory=list)
    held_by: dict[str, str] = field(default_factory=dict)
    idle_seconds: float = 0
    findings: set[str] = field(default_factory=set)
    simulated: bool = False
    stale: bool = False


async def show_pods(api: Api, target: Target, *, project: str | None, user: str | None, output: Format) -> None:
    hidden = []
    everywhere = target.all_namespaces or (bool(project or user) and not target.namespace)
    state = await read_cluster_state(api, namespaces=None if everywhere else [api.namespace])
    measured = await _from_events(api) if state.node_bodies is None else _from_nodes(state.node_bodies)

    def uses_gpus(pod: Pod) -> bool:
        return pod["metadata"]["uid"] in measured or read_request(pod, state.settings).uses_gpus

    def matters(pod: Pod) -> bool:
        return uses_gpus(pod) or may_strand_a_claim(pod)

    path = "/api/v1/pods"
    pods = await if_allowed(live_pods(api, path, keep=matters)) if everywhere else None
    if pods is None:
        if everywhere:
            hidden.append("pods in other namespaces")
        path = f"/api/v1/namespaces/{api.namespace}/pods"
        pods = await if_allowed(live_pods(api, path, keep=matters))
    if pods is None:
        raise UnhealthyError(f"you may not list pods in namespace {api.namespace}: name one of yours with -n")
    if project and not state.answers and project not in state.projects:
        raise UnhealthyError(f"there is no project {quoted(project)}: see `gpufence projects`")
    if state.node_bodies is None:
        hidden.append("GPU UUIDs and measured use")

    if any(names.RELEASED_AT_ANNOTATION in annotations_of(pod) and waits_for_a_node(pod) for pod in pods):
        for member in (await read_lines(api, state, path)).in_late_gangs():
            measured[member.uid].findings.add(FINDING)
    stranded = await _stranded(api, pods, state)
    entries = [
        entry | {"noNode": stranded.get(pod["metadata"]["uid"])}
        for pod in filter(uses_gpus, pods)
        if (entry := _entry(pod, measured.get(pod["metadata"]["uid"]), state))
    ]
    entries = [
        each
        for each in entries
        if (project is None or project in (each["project"], each["lender"])) and user in (None, each["user"])
    ]
    shown = {project} if project else state.bodies if everywhere else {state.context(api.namespace).project_name}
    holds = [
        {"project": name, **hold}
        for name in sorted(shown)
        for hold in state.bodies.get(name, {}).get("status", {}).get("holds", ())
        if user in (None, hold["user"])
    ]
    reservations = [
        reservation_entry(name, reserved)
        for name in sorted(shown)
        for reserved in state.reserved_in(name)
        if user in (None, reserved.user)
    ]
    found = await read_claims(api, None if everywhere and not hidden else api.namespace)
    claims = [
        claim_entry(state.context(claim.namespace).project_name, claim)
        for claim in _charged_by_themselves(found, pods, state)
    ]
    claims = [each for each in claims if project in (None, each["project"]) and user in (None, each["user"])]
    if not is_for_programs(output):
        whose = "".join(f" of {kind} {quoted(name)}" for kind, name in (("user", user), ("project", project)) if name)
        where = whose if everywhere and not hidden else f"{whose} in namespace {api.namespace}"
        _print(entries, holds, reservations, where=where, wide=output == "wide")
        print_claims(claims)
    else:
        print_document(
            {"pods": entries, "claims": claims, "holds": holds, "reservations": reservations, "hidden": hidden}, output
        )
    if hidden:
        complain(f"{'; '.join(hidden)}. The ClusterRole gpufence-viewer shows them.", prefix="hidden")


async def _stranded(api: Api, pods: list[Pod], state: ClusterState) -> dict[str, str | None]:
    """Why no node can take each Pending pod, by its UID."""
    asked: dict[str, Reach | None] = {}
    reasons = {}
    for pod in filter(waits_for_a_node, pods):
        context = state.context(pod["metadata"]["namespace"])
        if state.nodes is not None:
            reach = context.reach_of(pod) if context.reach_of else None
        else:
            if (key := repr(constraints := constraints_of(pod))) not in asked:
                asked[key] = await ask_reach(api, context.namespace, constraints)
            reach = asked[key]
        reasons[pod["metadata"]["uid"]] = why_no_node(pod, context, reach=reach, nodes=state.nodes)
    return reasons


def _from_nodes(nodes: Iterable[Node]) -> dict[str, _Measured]:
    measured: defaultdict[str, _Measured] = defaultdict(_Measured)
    for node in nodes:
        if (inventory := Inventory.if_readable(node)) is None:
            continue
        stale = bool(inventory.staleness(node))
        for gpu in inventory.gpus:
            for container in gpu.containers:
                pod = measured[container.pod_uid]
                pod.uuids.append(container.mig_uuid or gpu.uuid)
                pod.used.append(None if stale else container.used_bytes)
                pod.utilization.append(None if stale else container.utilization)
                pod.granted.append(container.granted_bytes)
                # On several GPUs, the weakest hold counts.
                if container.held_by and not stale and pod.held_by.get(container.name) != "nothing":
                    pod.held_by[container.name] = container.held_by
                pod.simulated, pod.stale = bool(inventory.simulated), stale
                if container.idle_since and not stale:
                    pod.idle_seconds = max(
                        pod.idle_seconds, (inventory.observed_at - container.idle_since).total_seconds()
                    )
        for finding in () if stale else inventory.findings or ():
            measured[finding.pod_uid].findings.add(finding.kind)
    return measured


async def _from_events(api: Api) -> dict[str, _Measured]:
    """Findings of the last hour or so, for someone who may not read Nodes."""
    events = await if_allowed(
        api.items(f"/api/v1/namespaces/{api.namespace}/events", {"fieldSelector": "source=gpufence,type=Warning"})
    )
    measured: defaultdict[str, _Measured] = defaultdict(_Measured)
    for event in events or ():
        kind = "GpuGone" if event["reason"] == "GPUGone" else event["reason"].removeprefix("GPU")
        # These can be told from the pods themselves.
        if kind not in (FINDING, "NoNode", "Preempted"):
            measured[event["involvedObject"].get("uid", "")].findings.add(kind)
    return measured


def _charged_by_themselves(claims: list[Claim], pods: list[Pod], state: ClusterState) -> list[Claim]:
    index = ClaimIndex()
    for pod in pods:
        index.observe_pod(None, state.as_counted(pod))
    return [claim for claim in claims if claim.is_charged and index.is_charged_by_itself(claim)]


def _entry(pod: Pod, measured: _Measured | None, state: ClusterState) -> Json | None:
    metadata = pod["metadata"]
    if metadata["namespace"] in state.settings.exempt:
        return None
    measured, context = measured or _Measured(), state.context(metadata["namespace"])
    policy = context.policy
    record = state.as_counted(pod)
    basis = record.shape.basis if record else None
    charge = basis.charge(context.project) if basis and record and record.is_charged else NOTHING
    granted_bytes = None
    if basis and basis.mutated:
        granted_bytes = _total(measured.granted) or basis.stated[MEMORY] * MIB or None
    busy = _total(measured.utilization)
    idle = policy is not None and 0 < policy.project.spec.idle.after <= measured.idle_seconds
    return {
        "namespace": metadata["namespace"],
        "name": metadata["name"],
        "project": policy.project.name if policy else labels_of(pod).get(names.PROJECT_LABEL),
        "lender": lender_of(pod) or None,
        "model": pinned_model(pod) or None,
        "preemptible": is_preemptible(pod),
        "user": annotations_of(pod).get(names.USER_ANNOTATION),
        "status": _status_of(pod),
        "node": pod["spec"].get("nodeName"),
        "gpuUuids": list(dict.fromkeys(measured.uuids)),
        "since": pod["status"].get("startTime") or metadata["creationTimestamp"],
        "charge": charge.to_json(),
        "uncapped": basis is None or basis.is_uncapped(context.project),
        "grantedBytes": granted_bytes,
        "usedBytes": _total(measured.used),
        "utilizationPercent": None if busy is None else busy // len(measured.utilization),
        "capHeldBy": measured.held_by,
        "findings": sorted(measured.findings | ({"Idle"} if idle else set())),
        "stale": measured.stale,
        "simulated": measured.simulated,
    }


def _status_of(pod: Pod) -> str | None:
    if "deletionTimestamp" in pod["metadata"]:
        return "Preempted" if names.PREEMPTED_AT_ANNOTATION in annotations_of(pod) else "Terminating"
    return "Waiting" if names.QUOTA_GATE in gates_of(pod) else pod["status"].get("phase")


def _total(amounts: list[int | None]) -> int | None:
    return None if not amounts or None in amounts else sum(amount or 0 for amount in amounts)


def _print(entries: list[Json], holds: list[Json], reservations: list[Json], *, where: str, wide: bool) -> None:
    if entries:
        narrow = (*_NARROW, "NAMESPACE") if len({each["namespace"] for each in entries}) > 1 else _NARROW
        right = ("SINCE", "GRANTED", "USED", "UTIL")
        print_table(_HEADINGS, list(map(_row, entries)), right=right, only=narrow, wide=wide)
    else:
        complain(f"no GPU pods{where}", prefix="none")
    for entry in [each for each in entries if each["noNode"]][:_MAX_REASONS_SHOWN]:
        say(f"No node can take {entry['namespace']}/{entry['name']}: {entry['noNode']}")
    if waiting := [entry["namespace"] for entry in entries if entry["status"] == "Waiting"]:
        say(f"Waiting for quota, and not charged: {counted(len(waiting), 'pod')}. See: gpufence queue -n {waiting[0]}")
    print_holds(holds)
    print_reservations(reservations)
    if any(entry["simulated"] for entry in entries):
        complain("some of these GPUs are simulated", prefix="note")


def _granted(entry: Json) -> str:
    """What has no cap is shown by its charge, so that a table adds up to the quota in use."""
    charge = entry["charge"]
    if entry["grantedBytes"]:
        return gib(entry["grantedBytes"])
    if charge["exclusiveGpus"]:
        return counted(charge["exclusiveGpus"], "GPU")
    return "-" if charge["memory"] == "0" else f"({charge['memory']})"


def _row(entry: Json) -> list[Cell]:
    age = datetime.now(UTC) - datetime.fromisoformat(entry["since"])
    remarks = [*entry["findings"], *(word for key, word in _REMARKS.items() if entry[key])]
    return [
        *(entry[key] or "-" for key in ("namespace", "name", "project", "lender", "user", "status", "node", "model")),
        ",".join(map(short_uuid, entry["gpuUuids"])) or str(entry["charge"]["gpus"] or "-"),
        format_duration(age.total_seconds()),
        _granted(entry),
        "stale" if entry["stale"] else gib(entry["usedBytes"]),
        percent(entry["utilizationPercent"]),
        ",".join(sorted(set(entry["capHeldBy"].values()))) or "-",
        Coloured(",".join(remarks) or "-", "yellow" if remarks else None),
    ]
