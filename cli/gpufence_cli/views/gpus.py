"""`gpufence gpus`: each GPU and MIG device, and who holds it."""

import asyncio
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import typer

from gpufence.admission.fleet import known_node
from gpufence.errors import InputError
from gpufence.inventory import Device, Gpu, Inventory
from gpufence.kube.client import Api
from gpufence.kube.conditions import timestamp
from gpufence.kube.informer import Informer
from gpufence.kube.objects import Json, Node, Pod
from gpufence.quantities import MIB, QuantityError, parse_memory_mib
from gpufence.settings import Settings
from gpufence.text import listed
from gpufence_cli.cluster import if_allowed, installed_settings, require
from gpufence_cli.failures import REFUSED, complain
from gpufence_cli.options import Format
from gpufence_cli.rendering import bar, gib, is_for_programs, percent, print_document, say, short_uuid
from gpufence_cli.tables import Cell, Coloured, print_table

_HEADINGS = ("NODE", "GPU", "MODEL", "SHARING", "HEALTH", "USED", "UTIL", "ALLOCATED", "AVAILABLE", "HOLDERS")
_NARROW = ("NODE", "GPU", "MODEL", "HEALTH", "USED", "UTIL", "AVAILABLE")
_COLOURS = {"healthy": "green", "warning": "yellow", "unknown": "yellow", "critical": "red", "failed": "red"}
_MAX_HOLDERS_SHOWN = 3
_REDRAW_SECONDS = (1, 30)
_BOUND = {"fieldSelector": "spec.nodeName!="}


async def show_gpus(api: Api, *, fits: str | None, watch: bool, output: Format) -> int:
    try:
        wanted = None if fits is None else parse_memory_mib(fits) * MIB
    except QuantityError as error:
        raise InputError(f"--fits: {error}") from error
    nodes, settings = await require(api.items("/api/v1/nodes"), "Nodes"), await installed_settings(api)
    pods = await if_allowed(_pod_names(api))
    if pods is None:
        complain("you may not list pods, so holders are shown by their UIDs", prefix="hidden")
    show = partial(_show, settings=settings, wanted=wanted, output=output)
    if not watch:
        return REFUSED if not show(nodes, pods or {}) and wanted is not None else 0

    changed = asyncio.Event()
    watched_nodes: Informer[Any] = Informer(api, "/api/v1/nodes", convert=dict, on_change=lambda *_: changed.set())
    watched_pods = Informer(api, "/api/v1/pods", convert=_pod_name, params=_BOUND)
    async with asyncio.TaskGroup() as tasks:
        for informer in (watched_nodes, watched_pods)[: 1 if pods is None else 2]:
            tasks.create_task(informer.run())
            await informer.synced.wait()
        while True:
            changed.clear()
            if not is_for_programs(output):
                clear_screen = "\033[H\033[2J" if sys.stdout.isatty() else ""
                typer.echo(clear_screen + timestamp())
            elif output == "yaml":
                typer.echo("---")
            show(watched_nodes.records.values(), dict(watched_pods.records.values()))
            await asyncio.sleep(_REDRAW_SECONDS[0])
            # Data also goes stale when nothing changes.
            await asyncio.wait([waiting := tasks.create_task(changed.wait())], timeout=_REDRAW_SECONDS[1])
            waiting.cancel()


async def _pod_names(api: Api) -> dict[str, str]:
    return dict([_pod_name(pod) async for pod in api.each("/api/v1/pods", _BOUND)])


def _pod_name(pod: Pod) -> tuple[str, str]:
    metadata = pod["metadata"]
    return metadata["uid"], f"{metadata['namespace']}/{metadata['name']}"


def _show(
    nodes: Iterable[Node], pod_names: Mapping[str, str], *, settings: Settings, wanted: int | None, output: Format
) -> bool:
    entries = [
        entry
        for node in sorted(nodes, key=lambda node: node["metadata"]["name"])
        for entry in _entries(node, pod_names, settings)
    ]
    if wanted is not None:
        entries = [entry for entry in entries if entry.get("largestFitBytes", 0) >= wanted]
    if is_for_programs(output):
        print_document({"gpus": entries}, output)
    elif not entries:
        complain("no GPU node" if wanted is None else "no GPU has that much available to one unit", prefix="none")
    else:
        _print(entries, wide=output == "wide")
    return bool(entries)


def _entries(node: Node, pod_names: Mapping[str, str], settings: Settings) -> Iterator[Json]:
    name, inventory = node["metadata"]["name"], Inventory.if_readable(node)
    if inventory is None:
        if known_node(node, settings).units:
            yield {"node": name, "health": {"status": "unknown", "reasons": ["NoAgent"]}}
        return
    stale = inventory.staleness(node)
    shared: Json = {
        "node": name,
        "sharing": "dra" if inventory.allocation == "DRA" else inventory.sharing,
        "simulated": bool(inventory.simulated),
        "stale": stale,
    }
    if not inventory.gpus:
        yield shared | {
            "health": (
                inventory.fault.model_dump(include={"status", "reasons"})
                if inventory.fault and not stale
                else {"status": "unknown", "reasons": ["NoGpus"]}
            )
        }
    for gpu in inventory.gpus:
        health = (
            {"status": "failed" if gpu.health.status == "failed" else "unknown", "reasons": ["Stale"]}
            if stale
            else gpu.health.model_dump(mode="json", by_alias=True, exclude_none=True)
        )
        for device in (gpu, *gpu.mig_devices):
            mig_uuid = None if device is gpu else device.uuid
            holders = [
                {
                    "pod": pod_names.get(each.pod_uid, each.pod_uid),
                    "container": each.name,
                    "grantedBytes": each.granted_bytes,
                    "usedBytes": each.used_bytes,
                    "utilizationPercent": each.utilization,
                    "capHeldBy": each.held_by,
                }
                for each in gpu.containers
                if each.mig_uuid == mig_uuid
            ]
            yield shared | {
                "uuid": device.uuid,
                "parentUuid": mig_uuid and gpu.uuid,
                "model": getattr(device, "profile", gpu.model),
                "health": health,
                "memory": device.memory.model_dump(by_alias=True, exclude_none=True),
                "utilizationPercent": None if stale or mig_uuid else gpu.health.utilization_percent,
                "largestFitBytes": 0 if stale else _largest_fit(device, gpu, inventory),
                "holders": holders,
            }


def _largest_fit(device: Device, gpu: Gpu, inventory: Inventory) -> int:
    # One failed GPU keeps pods off its whole node.
    if inventory.status == "failed" or gpu.health.status == "unknown" or (device is gpu and gpu.mig_devices):
        return 0
    holders = (each for each in gpu.containers if each.mig_uuid == (None if device is gpu else device.uuid))
    if device.units is not None and sum(1 if each.units is None else each.units for each in holders) >= device.units:
        return 0
    available = device.memory.available_bytes or 0
    return min(available, inventory.share_bytes or available)


def _print(entries: list[Json], *, wide: bool) -> None:
    rows = [_row(entry, wide=wide) for entry in entries]
    print_table(_HEADINGS, rows, right=("UTIL", "ALLOCATED", "AVAILABLE"), only=_NARROW, wide=wide)
    for entry in entries:
        if not wide and not entry.get("parentUuid") and _reasons(entry):
            say(f"{entry['node']} {short_uuid(entry.get('uuid', ''))}".rstrip() + f": {_health(entry)}")
    if not wide and any(entry.get("simulated") for entry in entries):
        say("Some of these GPUs are simulated.")


def _reasons(entry: Json) -> str:
    return f"stale: {entry['stale']}" if entry.get("stale") else ", ".join(entry["health"]["reasons"])


def _health(entry: Json) -> str:
    status, reasons = entry["health"]["status"], _reasons(entry)
    return f"{status} ({reasons})" if reasons else str(status)


def _row(entry: Json, *, wide: bool) -> list[Cell]:
    status, memory = entry["health"]["status"], entry.get("memory", {})
    pods = list(dict.fromkeys(holder["pod"] for holder in entry.get("holders", ())))
    indent = "  " if entry.get("parentUuid") else ""
    model = (entry.get("model") or "-").removeprefix("NVIDIA ")
    used, total = memory.get("usedBytes"), memory.get("totalBytes")
    in_use = "-"
    if used is not None and total:
        in_use = f"{bar(used, total)} {gib(used)}/{gib(total)}" if wide else f"{gib(used)}/{gib(total)}"
    return [
        entry["node"],
        indent + short_uuid(entry.get("uuid", "-")),
        model if wide else model.removesuffix(" (simulated)"),
        entry.get("sharing") or "-",
        Coloured(_health(entry) if wide else status, _COLOURS[status]),
        in_use,
        percent(entry.get("utilizationPercent")),
        gib(memory.get("allocatedBytes")),
        "-" if entry.get("stale") else gib(memory.get("availableBytes")),
        listed(pods, most=_MAX_HOLDERS_SHOWN) or "-",
    ]
