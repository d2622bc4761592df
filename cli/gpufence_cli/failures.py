"""Every expected failure ends as a line or two on standard error and an exit code, never as a traceback."""

from typing import Any

import typer
from typer.core import TyperGroup

from gpufence.api import names
from gpufence.errors import InputError, UnhealthyError
from gpufence.kube.errors import ApiError
from gpufence_cli.rendering import say

REFUSED = 1
BAD_INPUT = 2


def complain(message: str, *, prefix: str = "error") -> None:
    for line in message.split("\n"):
        say(f"{prefix}: {line}", err=True)


def explain_api_error(error: ApiError) -> str:
    if error.status == 404 and f"/{names.GROUP}/" in error.path and f".{names.GROUP} " not in str(error):
        return "gpufence is not installed in this cluster: its custom resource definitions are missing"
    if error.status == 401:
        return "the cluster does not accept your credentials: log in again"
    return str(error)


def _first(error: Exception) -> Exception:
    return _first(error.exceptions[0]) if isinstance(error, ExceptionGroup) else error


class ExplainingGroup(TyperGroup):
    """Turns a command's known errors into a message and an exit code."""

    def invoke(self, ctx: Any) -> Any:
        try:
            try:
                return super().invoke(ctx)
            except ExceptionGroup as group:
                raise _first(group) from group
        except InputError as error:
            complain(str(error))
            raise typer.Exit(BAD_INPUT) from error
        except UnhealthyError as error:
            complain(str(error))
            raise typer.Exit(REFUSED) from error
        except ApiError as error:
            complain(explain_api_error(error))
            raise typer.Exit(REFUSED) from error
