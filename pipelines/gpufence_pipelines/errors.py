"""Failures, by the names that the HTTP API, the status and the Python client all use."""

from collections.abc import Sequence

from gpufence.kube.objects import Json


class PipelineError(Exception):
    """A request that could not be carried out."""

    http_status = 500
    retryable = True

    def __init__(self, message: str, *, blocking: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.blocking = list(blocking)
        """The services that stand in the way."""

    @property
    def name(self) -> str:
        return type(self).__name__

    def to_json(self) -> Json:
        return {
            "success": False,
            "error": self.name,
            "message": str(self),
            "retryable": self.retryable,
            "blocking": self.blocking,
        }

    @classmethod
    def from_json(cls, document: Json) -> "PipelineError":
        kind = next((each for each in cls.__subclasses__() if each.__name__ == document.get("error")), cls)
        return kind(str(document.get("message")), blocking=document.get("blocking", ()))


class InsufficientVRAM(PipelineError):
    """The wanted services do not fit the budget or the quota."""

    http_status = 409


class ServiceStartTimeout(PipelineError):
    """A service was not ready in time."""

    http_status = 504


class HealthCheckFailed(PipelineError):
    """A service keeps crashing, or losing its readiness."""

    http_status = 502


class TargetNotFound(PipelineError):
    """A service's workload does not exist."""

    http_status = 424


class LockTimeout(PipelineError):
    """Another transition did not end in time."""

    http_status = 423


class ServiceInUse(PipelineError):
    """Someone holds the service."""

    http_status = 409


class Unavailable(PipelineError):
    """The controller or the API server could not be reached, or the controller is stopping."""

    http_status = 503


class InvalidService(PipelineError):
    """Its target is another pipeline's, its pods would be refused, or its size is not known."""

    http_status, retryable = 422, False


class NotFound(PipelineError):
    """No such pipeline, phase, service or hold."""

    http_status, retryable = 404, False


class BadRequest(PipelineError):
    """The request cannot be read."""

    http_status, retryable = 400, False


class Unauthorized(PipelineError):
    """The caller has no valid token."""

    http_status, retryable = 401, False


class Forbidden(PipelineError):
    """The caller may not do this to the pipeline."""

    http_status, retryable = 403, False
