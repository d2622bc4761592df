"""Reading a spec that the API server has stored, perhaps under the schema of a later release.

During an upgrade or after a rollback, an object may have fields and choices that this release does not know. Dropping
it for that would take a team's project away. Users' files are read strictly instead, so that a typo is noticed.
"""

import copy
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from gpufence.errors import UnreadableError
from gpufence.kube.objects import Json

Spec = TypeVar("Spec", bound=BaseModel)

# An unknown choice falls back to the field's default, which is always the cautious one.
_FROM_A_LATER_RELEASE = ("extra_forbidden", "literal_error")


def read_spec(model: type[Spec], body: Json) -> tuple[Spec, tuple[str, ...]]:
    """Return an object's spec, and the paths of the fields that were left out to read it."""
    spec, ignored = body.get("spec") or {}, list[str]()
    while True:
        try:
            return model.model_validate(spec), tuple(sorted(ignored))
        except ValidationError as error:
            found = (each["loc"] for each in error.errors() if each["type"] in _FROM_A_LATER_RELEASE)
            # Without one of its parts, a selector would match more namespaces.
            unknown = {location[:1] if location[0] == "namespaceSelector" else location for location in found}
            if not unknown:
                name = "/".join(filter(None, map(body.get("metadata", {}).get, ("namespace", "name"))))
                where = _path(error.errors()[0]["loc"])
                raise UnreadableError(f"{where} of {name} cannot be read by this release of gpufence") from error
        spec = copy.deepcopy(spec)
        for location in unknown:
            _remove(spec, location)
            ignored.append(_path(location))


def _path(location: tuple[str | int, ...]) -> str:
    return ".".join(map(str, ("spec", *location)))


def _remove(spec: Any, location: tuple[str | int, ...]) -> None:
    for step in location[:-1]:
        spec = spec[step]
    del spec[location[-1]]
