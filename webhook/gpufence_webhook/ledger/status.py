"""A GPUProject's status: the ledger, and the same for people."""

from collections.abc import Iterator, Mapping
from datetime import UTC, datetime

from gpufence.admission.dra import DraSupport
from gpufence.api.statuses import HoldStatus, ModelStatus, ProjectStatus
from gpufence.kube.conditions import condition, timestamp
from gpufence.quota.codec import encode_ledger
from gpufence.quota.headroom import InUse, headroom, overdrawn
from gpufence.quota.holds import held_by_user
from gpufence.quota.ledger import Ledger
from gpufence.quota.preemption import FINDING
from gpufence.quota.usage import NOTHING, total
from gpufence.settings import Settings
from gpufence.text import counted, listed
from gpufence_webhook.cache.policies import StoredProject

_MAX_NAMED = 10


def project_status(
    stored: StoredProject,
    ledger: Ledger,
    *,
    lost: Mapping[str, str],
    blocked: str | None,
    settings: Settings,
    dra: DraSupport,
) -> ProjectStatus:
    """`lost` maps each namespace that the project wants but does not have to the project that has it."""
    body = stored.body
    if ledger.namespaces:
        message = f"Counting {counted(len(ledger.namespaces), 'namespace')}."
        conditions = [condition(body, "Ready", status="True", reason="Counted", message=message)]
    else:
        message = "No namespace belongs to this project."
        conditions = [condition(body, "Ready", status="False", reason="NoNamespaces", message=message)]
    if lost:
        named = [f'"{namespace}" belongs to project "{owner}"' for namespace, owner in sorted(lost.items())]
        more = f"; and {len(named) - _MAX_NAMED} more" if len(named) > _MAX_NAMED else ""
        message = f"Namespace {'; '.join(named[:_MAX_NAMED])}{more}."
        conditions.append(condition(body, "NamespaceConflict", status="True", reason="OwnedElsewhere", message=message))
    if over := overdrawn(headroom(stored.project, None, InUse(ledger.used.plus(ledger.lent)))):
        message = f"Over quota on {', '.join(over)}. Running pods are left alone."
        conditions.append(condition(body, "OverQuota", status="True", reason="UsedAboveQuota", message=message))
    if blocked:
        conditions.append(condition(body, FINDING, status="True", reason=FINDING, message=blocked))
    if stored.project.uses_dra and (lack := dra.lack(for_shares=True)):
        message = f"This project has allocation: DRA, but {lack}."
        conditions.append(condition(body, "CannotAllocate", status="True", reason="DraUnavailable", message=message))
    if ignored := stored.project.ignored_fields:
        message = f"This release of gpufence ignores {listed(ignored)}."
        conditions.append(condition(body, "UnknownFields", status="True", reason="UnknownFields", message=message))
    status: ProjectStatus = {
        "observedGeneration": ledger.generation,
        "mode": settings.mode_of(stored.project.spec.mode),
        "namespaces": sorted(ledger.namespaces),
        "used": ledger.used.to_json(),
        "uncappedPods": ledger.uncapped_pods,
        "conditions": [each | {"observedGeneration": ledger.generation} for each in conditions],
        "ledger": encode_ledger(ledger),
    }
    if ledger.line.pods or stored.project.waits:
        status["waitingPods"] = ledger.line.pods
    if stored.project.pool or ledger.lent != NOTHING or ledger.borrowed:
        status["lent"], status["borrowed"] = ledger.lent.to_json(), total(ledger.borrowed.values()).to_json()
    if stored.project.models:
        status["models"] = [_model_status(model.name, ledger) for model in stored.project.models]
    if ledger.holds:
        status["holds"] = list(_holds(ledger, stored.project.spec.hold_after_stop))
    return status


def _model_status(name: str, ledger: Ledger) -> ModelStatus:
    status: ModelStatus = {"name": name, "used": ledger.used.of_model(name).to_json()}
    if (lent := ledger.lent.of_model(name)) != NOTHING:
        status["lent"] = lent.to_json()
    return status


def _holds(ledger: Ledger, seconds: int) -> Iterator[HoldStatus]:
    latest = {hold.user: hold.since for hold in ledger.holds}
    for user, held in sorted(held_by_user(ledger.holds).items()):
        yield {
            "user": user,
            "held": held.to_json(),
            "until": timestamp(datetime.fromtimestamp(latest[user] + seconds, UTC)),
        }
