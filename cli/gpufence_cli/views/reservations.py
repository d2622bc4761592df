"""Quota that is taken, but by no pod that a project's list would show: claims, holds, reservations and loans."""

from collections.abc import Iterable

from gpufence.admission.quota_view import Loan
from gpufence.kube.objects import Json
from gpufence.quota.claim_index import Claim
from gpufence.quota.dimensions import PODS
from gpufence.quota.reserved import Reserved
from gpufence.text import counted
from gpufence_cli.rendering import format_amounts, say


def claim_entry(project: str, claim: Claim) -> Json:
    about = {"project": project or None, "namespace": claim.namespace, "name": claim.name, "user": claim.user or None}
    return about | {"charge": claim.charge.to_json()}


def print_claims(entries: Iterable[Json]) -> None:
    for each in entries:
        whose = f" of {each['user']}" if each["user"] else ""
        say(f"Claim {each['namespace']}/{each['name']}{whose} is charged by itself: {format_amounts(each['charge'])}")


def print_holds(holds: Iterable[Json]) -> None:
    for hold in holds:
        amounts = format_amounts(hold["held"] | {"pods": 0})
        say(f"Project {hold['project']}: held for {hold['user']} until {hold['until']}: {amounts}")


def reservation_entry(project: str, reserved: Reserved) -> Json:
    names = {"namespace": reserved.namespace, "user": reserved.user, "oldestPod": reserved.oldest_pod}
    return {
        "project": project,
        **{key: name or None for key, name in names.items()},
        "reserved": reserved.amounts.to_json(),
        "loan": reserved.is_loan,
    }


def describe_reservation(entry: Json) -> str:
    amounts = format_amounts(entry["reserved"] | {"pods": 0})
    reserved = "reserved as a loan" if entry["loan"] else "reserved"
    if entry["namespace"] is None:
        return f"Project {entry['project']}: {reserved} in other namespaces: {amounts}"
    pods = f"{entry['namespace']}/{entry['oldestPod']}"
    if entry["user"]:
        pods = f"{entry['user']}'s {pods}"
    if entry["reserved"]["pods"] > 1:
        pods += f" and {entry['reserved']['pods'] - 1} more"
    return f"Project {entry['project']}: {reserved} for {pods}: {amounts}"


def print_reservations(entries: list[Json]) -> None:
    for entry in entries:
        say(describe_reservation(entry))
    if not all(entry["loan"] for entry in entries):
        say("Reserved pods are being created. If that failed, their quota is free again in about a minute.")


def loan_entry(loan: Loan) -> Json:
    return {"lender": loan.lender, "borrower": loan.borrower, "amounts": loan.amounts.to_json()}


def print_loans(loans: Iterable[Loan]) -> None:
    for lender, borrower, amounts in loans:
        shown = format_amounts(amounts.to_json() | {"pods": 0})
        say(f"Project {borrower} has {counted(amounts[PODS], 'pod')} on the quota of {lender}: {shown}")
