"""Gather, check, print."""

import asyncio

from gpufence.errors import UnhealthyError
from gpufence.inventory import Inventory
from gpufence.kube.client import Api
from gpufence.kube.objects import Pod
from gpufence.requests.consumers import may_strand_a_claim
from gpufence.requests.pods import read_request
from gpufence_cli.cluster import VIEWER_HINT, live_pods, require
from gpufence_cli.cluster_state import read_claims, read_cluster_state
from gpufence_cli.doctor import ledgers, nodes, pods
from gpufence_cli.doctor.checks import Facts, Outcome
from gpufence_cli.doctor.ledgers import LEDGER, open_reservations, reservations_outcome
from gpufence_cli.doctor.probes import probe_nodes
from gpufence_cli.doctor.waiting import check_waiting
from gpufence_cli.doctor.webhook import check_webhook
from gpufence_cli.failures import REFUSED, complain
from gpufence_cli.options import Format
from gpufence_cli.rendering import is_for_programs, print_document, say

_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red", "skipped": None}
_MAX_DETAILS_SHOWN = 8
_SETTLE_SECONDS = 1.0


async def run_doctor(api: Api, *, probe: bool, output: Format) -> int:
    facts = await _gather(api)
    outcomes = [
        *await check_webhook(api, facts.state.settings),
        *(check.run(facts) for check in (*nodes.CHECKS, *pods.CHECKS, *ledgers.CHECKS)),
        nodes.hard_limits_outcome(facts),
        *await check_waiting(api, facts),
        *await _check_ledgers(api, facts),
    ]
    if probe:
        outcomes += await probe_nodes(
            api, [node for node in facts.nodes if node.sharing == "mps"], facts.state.settings
        )

    simulated = any(each and each.simulated for each in map(Inventory.if_readable, facts.state.node_bodies or ()))
    if not is_for_programs(output):
        _print(outcomes)
        if simulated:
            complain("some of these GPUs are simulated", prefix="note")
    else:
        print_document({"checks": [outcome._asdict() for outcome in outcomes], "simulated": simulated}, output)
    return REFUSED if any(outcome.status == "failed" for outcome in outcomes) else 0


async def _check_ledgers(api: Api, facts: Facts) -> list[Outcome]:
    """Pods and ledgers are read at different moments, and every create has a reservation for a moment. So only what
    is still the same at a second look counts."""
    ledger, reserved = LEDGER.run(facts), open_reservations(facts)
    if ledger.status == "ok" and not reserved:
        return [reservations_outcome([]), ledger]
    await asyncio.sleep(_SETTLE_SECONDS)
    later = await _gather(api)
    drift = [line for line in LEDGER.run(later).details if line in ledger.details]
    return [
        reservations_outcome([line for pod, line in open_reservations(later).items() if pod in reserved]),
        ledger._replace(details=drift) if drift else Outcome(ledger.check, "ok", []),
    ]


async def _gather(api: Api) -> Facts:
    state = await read_cluster_state(api, namespaces=None)
    if state.answers or state.node_bodies is None:
        raise UnhealthyError(f"you may not list GPUProjects and Nodes. {VIEWER_HINT}")

    def concerns_us(pod: Pod) -> bool:
        request = read_request(pod, state.settings)
        is_ours = request.uses_gpus or request.problems or may_strand_a_claim(pod)
        return bool(is_ours) and pod["metadata"]["namespace"] not in state.settings.exempt

    found = await require(live_pods(api, "/api/v1/pods", keep=concerns_us), "pods in every namespace")
    return Facts(state, found, await read_claims(api))


def _print(outcomes: list[Outcome]) -> None:
    for outcome in outcomes:
        say(f"{outcome.status:<8}{outcome.check}", colour=_COLOURS[outcome.status])
        for line in outcome.details[:_MAX_DETAILS_SHOWN]:
            say(f"          {line}")
        if (more := len(outcome.details) - _MAX_DETAILS_SHOWN) > 0:
            say(f"          and {more} more, which -o json lists")
        if outcome.fix:
            say(f"          Fix: {outcome.fix}")
