"""The checks on the projects' ledgers."""

from collections import defaultdict
from collections.abc import Iterator

from gpufence.api.statuses import project_status_of
from gpufence.quota.codec import is_of_later_format
from gpufence.quota.consumer_index import ConsumerIndex
from gpufence_cli.doctor.checks import Check, Facts, Outcome, outcome_of
from gpufence_cli.rendering import format_amounts
from gpufence_cli.views.reservations import describe_reservation, reservation_entry


def _ledger_drift(facts: Facts) -> Iterator[str]:
    state, consumers, owned = facts.state, ConsumerIndex(), defaultdict(list)
    for pod in facts.pods:
        consumers.observe(None, state.as_counted(pod), now=0)
    for claim in facts.claims:
        consumers.observe_claim(None, claim, now=0)
    for namespace in state.labels:
        owned[state.context(namespace).project_name].append(namespace)
    for name, body in state.bodies.items():
        counted_now = consumers.tally(owned[name], state.projects[name], lenders=state.projects).used.to_json()
        if (stated := project_status_of(body).get("used", {})) != counted_now:
            shown, actual = (format_amounts(each) or "nothing" for each in (stated, counted_now))
            yield f"project {name} shows {shown}, and its pods add up to {actual}"


def _later_ledgers(facts: Facts) -> Iterator[str]:
    for name, body in facts.state.bodies.items():
        if is_of_later_format(project_status_of(body).get("ledger", "")):
            yield f"project {name} admits nothing: its ledger was written by a later release"


def open_reservations(facts: Facts) -> dict[tuple[str, str], str]:
    """Lines, by the namespace and name of the oldest pod that each is about."""
    return {
        (reserved.namespace, reserved.oldest_pod): describe_reservation(reservation_entry(name, reserved))
        for name in facts.state.bodies
        for reserved in facts.state.reserved_in(name)
    }


def reservations_outcome(lines: list[str]) -> Outcome:
    fix = (
        "Something refuses these pods after gpufence has admitted them, such as a ResourceQuota or another webhook. "
        "See `kubectl get events -n NAMESPACE`. Each reservation expires after about a minute. "
        "If the pod exists and is gated, something refuses its release: see its Events."
    )
    return outcome_of("Reservations without a pod", lines, "warning", fix)


LEDGER = Check(
    "Ledgers against a recount",
    _ledger_drift,
    "failed",
    "Pods that come and go can cause this. If it stays, restart the webhook's pods, which recounts.",
)
CHECKS = (
    Check(
        "Ledger formats",
        _later_ledgers,
        "failed",
        "Finish the upgrade. After a rollback, wait until that release's pods have been gone for a minute, and run: "
        """kubectl patch gpuproject NAME --subresource=status --type=merge -p '{"status":{"ledger":null}}'""",
    ),
)
