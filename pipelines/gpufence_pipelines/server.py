"""The HTTP API. docs/pipelines.md describes it."""

from collections.abc import Awaitable, Callable
from typing import Protocol, TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler

from gpufence.kube.conditions import find_condition
from gpufence.kube.errors import ApiError
from gpufence.kube.objects import Json
from gpufence.quantities import format_mib
from gpufence_pipelines import access, errors, status
from gpufence_pipelines.cluster import Cluster
from gpufence_pipelines.holds import Hold
from gpufence_pipelines.reconciler import Reconciler
from gpufence_pipelines.resource import Pipeline, phase_to_json
from gpufence_pipelines.transition import Transition

Result = TypeVar("Result")
Work = Callable[[Reconciler, Transition], Awaitable[Result]]

_ROOT = "/namespaces/{namespace:[a-z0-9][-a-z0-9]*}/pipelines/{name:[a-z0-9][-.a-z0-9]*}/gpu"
_PARAMETERS = ("force", "lockTimeout", "ttl")


class Runner(Protocol):
    """Runs a piece of work in its pipeline's turn."""

    async def __call__(self, pipeline: Pipeline, work: Work[Result], *, wait_seconds: float) -> Result:
        """Runs the work in the pipeline's turn, to its end even if the caller goes away."""


def pipeline_app(cluster: Cluster, run: Runner) -> web.Application:
    api, app = _Api(cluster, run), web.Application(middlewares=[_named_failures], client_max_size=2**16)
    app.add_routes(
        [
            web.get(f"{_ROOT}/status", api.status),
            web.post(f"{_ROOT}/prepare-phase/{{phase}}", api.prepare),
            web.post(f"{_ROOT}/services/{{service}}/ensure", api.ensure),
            web.post(f"{_ROOT}/services/{{service}}/stop", api.stop),
            web.post(f"{_ROOT}/services/{{service}}/hold", api.hold),
            web.put(f"{_ROOT}/holds/{{hold}}", api.renew),
            web.delete(f"{_ROOT}/holds/{{hold}}", api.release),
        ]
    )
    return app


@web.middleware
async def _named_failures(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except errors.PipelineError as error:
        failure = error
    except ApiError as error:
        failure = errors.Unavailable(str(error))
    except (web.HTTPNotFound, web.HTTPMethodNotAllowed):
        failure = errors.NotFound("no such path for this method")
    headers = {"WWW-Authenticate": "Bearer"} if failure.http_status == 401 else {}
    return web.json_response(failure.to_json(), status=failure.http_status, headers=headers)


class _Api:
    def __init__(self, cluster: Cluster, run: Runner) -> None:
        self._cluster = cluster
        self._run = run

    async def status(self, request: web.Request) -> web.Response:
        _, pipeline = await self._authorized(request, "get")
        observed, ready = await self._cluster.observe(pipeline), find_condition(pipeline.body, "Ready")
        phases = {"phase": pipeline.status.get("phase"), "wantedPhase": pipeline.spec.phase}
        return web.json_response(
            {
                **{key: phase and phase_to_json(phase) for key, phase in phases.items()},
                "ready": ready.get("status") == "True" and "phase" in status.resting_condition(observed),
                "reason": ready.get("reason"),
                "message": ready.get("message"),
                "memoryBudget": format_mib(pipeline.spec.memory_budget),
                **status.facts(observed),
                "gpus": await self._cluster.gpus_of(observed),
            }
        )

    async def prepare(self, request: web.Request) -> web.Response:
        phase, force = request.match_info["phase"], _force(request)
        await self._in_turn(request, lambda reconciler, turn, _: reconciler.prepare(turn, phase, force=force))
        return _success(phase=phase_to_json(phase))

    async def ensure(self, request: web.Request) -> web.Response:
        service, force = request.match_info["service"], _force(request)
        await self._in_turn(request, lambda reconciler, turn, _: reconciler.ensure(turn, service, force=force))
        return _success(service=service)

    async def stop(self, request: web.Request) -> web.Response:
        service, force = request.match_info["service"], _force(request)
        await self._in_turn(request, lambda reconciler, turn, _: reconciler.stop(turn, service, force=force))
        return _success(service=service)

    async def hold(self, request: web.Request) -> web.Response:
        service, force, ttl = request.match_info["service"], _force(request), _seconds(request, "ttl", default=60)
        hold = await self._in_turn(
            request,
            lambda reconciler, turn, user: reconciler.hold(turn, service, force=force, holder=user, ttl_seconds=ttl),
        )
        return _success(service=service, hold=hold.to_json())

    async def renew(self, request: web.Request) -> web.Response:
        return _success(hold=(await self._cluster.holds.renew(await self._own_hold(request))).to_json())

    async def release(self, request: web.Request) -> web.Response:
        await self._cluster.holds.release([await self._own_hold(request)])
        return _success()

    async def _authorized(self, request: web.Request, verb: str) -> tuple[Json, Pipeline]:
        """The pipeline is read only afterwards, so that a stranger cannot learn which ones exist."""
        namespace, name = request.match_info["namespace"], request.match_info["name"]
        user = await access.authenticate(self._cluster.api, request.headers.get("Authorization", ""))
        await access.authorize_pipeline(self._cluster.api, user, verb, namespace=namespace, name=name)
        if request.query.keys() - _PARAMETERS or (await request.read()).strip() not in (b"", b"{}"):
            raise errors.BadRequest(f"options go in the query, and are {', '.join(_PARAMETERS)}")
        return user, await self._cluster.pipeline(namespace, name)

    async def _own_hold(self, request: web.Request) -> Hold:
        user, pipeline = await self._authorized(request, "patch")
        return await self._cluster.holds.find(pipeline, request.match_info["hold"], holder=user["username"])

    async def _in_turn(
        self, request: web.Request, work: Callable[[Reconciler, Transition, str], Awaitable[Result]]
    ) -> Result:
        user, pipeline = await self._authorized(request, "patch")

        async def checked(reconciler: Reconciler, turn: Transition) -> Result:
            # Against the spec that is acted on, which may have changed during the wait.
            await access.authorize_scaling(self._cluster.api, user, turn.pipeline)
            return await work(reconciler, turn, user["username"])

        return await self._run(pipeline, checked, wait_seconds=_seconds(request, "lockTimeout", default=300))


def _success(**fields: object) -> web.Response:
    return web.json_response({"success": True, **fields})


def _force(request: web.Request) -> bool:
    if (text := request.query.get("force", "false").lower()) not in ("true", "false"):
        raise errors.BadRequest("force is true or false")
    return text == "true"


def _seconds(request: web.Request, name: str, *, default: int) -> int:
    text = request.query.get(name, str(default))
    if not (text.isascii() and text.isdecimal() and len(text) < 5 and 1 <= int(text) <= 3600):
        raise errors.BadRequest(f"{name} is a whole number of seconds from 1 to 3600")
    return int(text)
