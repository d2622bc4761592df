"""A small blocking client that shows statuses and warnings as they came. It is safe to share between threads."""

import json
import re
import ssl
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import urllib3

from gpufence.kube.objects import Json


class Response(NamedTuple):
    status: int
    body: Any
    warnings: list[str]

    @property
    def ok(self) -> bool:
        return self.status < 300

    @property
    def message(self) -> str:
        return "" if self.ok else str(self.body.get("message") if isinstance(self.body, dict) else self.body)

    def checked(self) -> Json:
        if not self.ok:
            raise RuntimeError(f"HTTP {self.status}: {self.message}")
        body: Json = self.body
        return body


def collection_of(body: Json) -> str:
    version, kind = body["apiVersion"], body["kind"]
    namespace = body["metadata"].get("namespace")
    plural = (re.sub("y$", "ie", re.sub("ss$", "sse", kind)) + "s").lower()
    return f"/{'apis' if '/' in version else 'api'}/{version}{f'/namespaces/{namespace}' if namespace else ''}/{plural}"


def path_of(body: Json) -> str:
    return f"{collection_of(body)}/{body['metadata']['name']}"


@dataclass(frozen=True)
class Rest:
    server: str
    pool: urllib3.PoolManager
    headers: dict[str, str] = field(default_factory=dict)

    @classmethod
    def connect(cls, server: str, tls: ssl.SSLContext, token: str | None) -> "Rest":
        pool = urllib3.PoolManager(ssl_context=tls, maxsize=256, retries=False, timeout=70)
        return cls(server, pool, {"Authorization": f"Bearer {token}"} if token else {})

    def acting_as(self, user: str) -> "Rest":
        return replace(self, headers=self.headers | {"Impersonate-User": user})

    def with_token(self, token: str) -> "Rest":
        return replace(self, headers={"Authorization": f"Bearer {token}"})

    def request(self, method: str, path: str, body: object = None, *, kind: str = "json") -> Response:
        """The status is 599 if there was no answer."""
        headers = self.headers | {"Content-Type": f"application/{kind}"}
        try:
            answer = self.pool.request(
                method, self.server + path, body=None if body is None else json.dumps(body), headers=headers
            )
        except urllib3.exceptions.HTTPError as error:
            return Response(599, str(error), [])
        is_json = answer.headers.get("Content-Type", "").startswith("application/json")
        warnings = [json.loads(line.removeprefix("299 - ")) for line in answer.headers.getlist("Warning")]
        return Response(answer.status, answer.json() if is_json else answer.data.decode(), warnings)

    def get(self, path: str) -> Json:
        return self.request("GET", path).checked()

    def items(self, path: str) -> list[Json]:
        return list(self.get(path)["items"])

    def create(self, body: Json, *, dry_run: bool = False) -> Response:
        return self.request("POST", collection_of(body) + ("?dryRun=All" if dry_run else ""), body)

    def apply(self, body: Json, *, dry_run: bool = False) -> Response:
        query = "?fieldManager=devtools&force=true" + ("&dryRun=All" if dry_run else "")
        return self.request("PATCH", path_of(body) + query, body, kind="apply-patch+yaml")

    def patch(self, path: str, body: Json) -> Response:
        return self.request("PATCH", path, body, kind="merge-patch+json")

    def delete(self, path: str) -> Response:
        return self.request("DELETE", path, {"propagationPolicy": "Background"})
