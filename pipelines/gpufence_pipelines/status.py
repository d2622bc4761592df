"""A GPUPipeline's status."""

from gpufence.kube.client import Api
from gpufence.kube.conditions import condition, find_condition
from gpufence.kube.objects import Json
from gpufence.quantities import format_mib
from gpufence_pipelines.errors import PipelineError
from gpufence_pipelines.observed import Observed
from gpufence_pipelines.resource import Pipeline, PipelineStatus

PREPARING = "Preparing"


def failure_of(pipeline: Pipeline) -> str | None:
    reason = find_condition(pipeline.body, "Ready").get("reason")
    return reason if reason in {each.__name__ for each in PipelineError.__subclasses__()} else None


def facts(observed: Observed) -> PipelineStatus:
    return {
        "memoryUsed": format_mib(observed.used_mib),
        "services": [
            {
                "name": name,
                "state": service.state,
                "readyReplicas": len(service.ready_pods),
                "memory": format_mib(service.present.memory_mib or service.footprint(service.spec.replicas).memory_mib),
                "heldBy": sorted({hold.holder for hold in service.holds}),
            }
            for name, service in observed.services.items()
        ],
    }


def ready_condition(pipeline: Pipeline, reason: str, message: str) -> Json:
    ready = condition(pipeline.body, "Ready", status=str(reason == "PhaseReady"), reason=reason, message=message)
    return {"conditions": [ready | {"observedGeneration": pipeline.body["metadata"]["generation"]}]}


def resting_condition(observed: Observed) -> Json:
    """Between transitions: whether the wanted phase's services are ready now."""
    pipeline, phase = observed.pipeline, observed.pipeline.spec.phase
    if phase is None:
        return ready_condition(pipeline, "NoPhase", "No phase is wanted.")
    if waiting := [name for name in sorted(pipeline.spec.needed_by(phase)) if observed.services[name].state != "Ready"]:
        return ready_condition(pipeline, "ServicesNotReady", f"Phase {phase} lacks {', '.join(waiting)}.")
    return ready_condition(pipeline, "PhaseReady", f"Phase {phase} is ready.") | {"phase": phase}


async def write_status(api: Api, pipeline: Pipeline, changes: Json) -> None:
    """None removes a field. The pipeline's own copy follows, so that the next write is compared with this one."""
    if any(pipeline.status.get(field) != value for field, value in changes.items()):
        stored = await api.patch(f"{pipeline.path}/status", {"metadata": {"uid": pipeline.uid}, "status": changes})
        pipeline.body["status"] = stored["status"]
