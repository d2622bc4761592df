"""A pipeline's services as the cluster shows them at one moment. Pure."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from gpufence.admission.decision import Context, Decision, decide
from gpufence.admission.sentences import describe
from gpufence.admission.users import user_of_workload
from gpufence.admission.workloads import template_of
from gpufence.api.statuses import ProjectStatus
from gpufence.kube.conditions import find_condition, is_ready
from gpufence.kube.objects import Json, Pod
from gpufence.quota.codec import decode_ledger
from gpufence.quota.dimensions import MEMORY
from gpufence.quota.usage import Usage
from gpufence_pipelines.errors import InsufficientVRAM, InvalidService, TargetNotFound
from gpufence_pipelines.holds import Hold
from gpufence_pipelines.planner import Candidate, Footprint, Room
from gpufence_pipelines.resource import Pipeline, Service


@dataclass(frozen=True, kw_only=True)
class ObservedService:
    """One service, with its workload and pods."""

    spec: Service
    context: Context
    workload: Json | None
    pods: Sequence[Pod]
    """The live ones, those that are terminating included."""
    holds: Sequence[Hold]
    charged: Usage
    """What its pods count for in the project's ledger."""
    seconds_ready: Sequence[float]
    """For each ready pod, the longest first."""

    @property
    def target(self) -> str:
        return f"{self.spec.target.kind} {self.spec.target.name}"

    @property
    def replicas(self) -> int:
        return int(self.workload["spec"]["replicas"]) if self.workload else 0

    @cached_property
    def ready_pods(self) -> list[Pod]:
        return [pod for pod in self.pods if is_ready(pod) and "deletionTimestamp" not in pod["metadata"]]

    @property
    def is_ready(self) -> bool:
        return min(len(self.ready_pods), self.replicas) >= self.spec.replicas

    @property
    def warmup_left(self) -> float:
        if not self.is_ready:
            return 0
        return max(0, self.spec.warmup - self.seconds_ready[self.spec.replicas - 1])

    @property
    def restarts(self) -> int:
        return max(
            (each["restartCount"] for pod in self.pods for each in pod["status"].get("containerStatuses", ())),
            default=0,
        )

    @property
    def state(self) -> str:
        if self.workload is None:
            return "Missing"
        if not self.replicas:
            return "Stopping" if self.pods else "Stopped"
        return "Starting" if not self.is_ready else "WarmingUp" if self.warmup_left else "Ready"

    @property
    def user(self) -> str | None:
        return (
            user_of_workload(self.workload, template_of(self.workload), self.context.settings)
            if self.workload
            else None
        )

    @cached_property
    def decision(self) -> Decision:
        return decide(template_of(self.workload) if self.workload else {}, self.context._replace(user=self.user))

    @property
    def present(self) -> Footprint:
        by_count = self.footprint(max(self.replicas, len(self.pods)))
        return by_count.largest(Footprint(0 if self.spec.memory else self.charged[MEMORY], self.charged))

    def footprint(self, pods: int) -> Footprint:
        charge = self.decision.grant.charge.times(pods)
        return Footprint(-(-self.spec.memory * pods // self.spec.replicas) or charge[MEMORY], charge)

    def why_not_ready(self) -> str:
        for pod in self.pods:
            waiting = [
                each["state"]["waiting"]
                for each in pod["status"].get("containerStatuses", ())
                if "waiting" in each["state"]
            ]
            if not is_ready(pod):
                why = waiting[0].get("reason") if waiting else find_condition(pod, "PodScheduled").get("message")
                return f"pod {pod['metadata']['name']}: {why or 'not ready'}"
        return str(find_condition(self.workload or {}, "ReplicaFailure").get("message") or "its pods were not created")


@dataclass(frozen=True, kw_only=True)
class Observed:
    """One pipeline, with its services and its project."""

    pipeline: Pipeline
    context: Context
    project_status: ProjectStatus
    services: dict[str, ObservedService]

    @property
    def used_mib(self) -> int:
        return sum(service.present.memory_mib for service in self.services.values())

    def candidates(self, wanted: Collection[str]) -> list[Candidate]:
        """Raises for a service that could not be started, or not be counted."""
        for name, service in self.services.items():
            self._check(service, wanted=name in wanted)
        users, policy = {self.services[name].user for name in wanted}, self.context.policy
        keeps_quota = policy is not None and policy.project.spec.hold_after_stop
        return [
            Candidate(
                name=name,
                priority=service.spec.priority,
                started=service.footprint(service.spec.replicas),
                present=service.present,
                running=service.replicas >= service.spec.replicas,
                draining=service.state == "Stopping",
                unmet=service.present.charge.beyond(service.charged),
                held=bool(service.holds),
                frees_quota=not keeps_quota or not service.user or users == {service.user},
                user=service.user or "",
            )
            for name, service in self.services.items()
        ]

    def room(self, wanted: Collection[str]) -> Room:
        budget, policy = self.pipeline.spec.memory_budget, self.context.policy
        if policy is None or self.context.audit:
            return Room(budget)
        ledger = decode_ledger(self.project_status.get("ledger", ""))
        used = Usage.from_json(self.project_status.get("used", {}))
        by_user = dict(ledger.users) if ledger else {}
        for service in self.services.values():
            used = used.beyond(service.charged)
            if service.user in by_user:
                by_user[service.user] = by_user[service.user].beyond(service.charged)
        users = {self.services[name].user for name in wanted}
        for hold in self.project_status.get("holds", ()):
            if users != {hold["user"]}:
                used = used.plus(Usage.from_json(hold["held"]))
        return Room(budget, policy.project, used, by_user)

    def _check(self, service: ObservedService, *, wanted: bool) -> None:
        name, (grant, verdict) = service.spec.name, service.decision
        if wanted and service.workload is None:
            raise TargetNotFound(f"service {name}: there is no {service.target}")
        if (wanted or service.replicas) and grant.uses_gpus and not service.footprint(1).memory_mib:
            raise InvalidService(f"service {name}: its pods have no memory cap, so state its memory in the pipeline")
        judged = not self.context.audit and self.context.namespace not in self.context.settings.exempt
        if wanted and judged and verdict.refusals and service.replicas < service.spec.replicas:
            refusal = verdict.refusals[0]
            kind = InsufficientVRAM if refusal.reason == "QuotaExceeded" else InvalidService
            raise kind(f"service {name}: its pods would be refused: {describe(refusal).splitlines()[0]}")
