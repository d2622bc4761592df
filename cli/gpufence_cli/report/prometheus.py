"""Prometheus' query API. Times are whole seconds since the epoch."""

import json
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Mapping
from http.client import HTTPException
from typing import Any

from gpufence.errors import InputError, UnhealthyError
from gpufence.text import quoted

Labels = frozenset[tuple[str, str]]
Samples = list[tuple[float, float]]

_QUERY_SECONDS = 180


def selector(metric: str, labels: Mapping[str, str]) -> str:
    """A JSON string is also a PromQL string, so a value is never anything but text."""
    return (
        f"{metric}{{{','.join(f'{name}={json.dumps(value, ensure_ascii=False)}' for name, value in labels.items())}}}"
    )


class Prometheus:
    """A client for Prometheus's query API."""

    def __init__(self, url: str, *, token: str | None = None) -> None:
        parts = urllib.parse.urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.username:
            raise InputError("--prometheus: write an address such as http://localhost:9090, with no password in it")
        self._url = url.rstrip("/")
        self._token = token

    def values(self, query: str, *, at: int) -> dict[Labels, float]:
        return {_labels(each): float(each["value"][1]) for each in self._ask("query", query=query, time=at)}

    def samples(self, query: str, *, at: int) -> dict[Labels, Samples]:
        return _matrix(self._ask("query", query=query, time=at))

    def steps(self, query: str, *, start: int, end: int, step: int) -> dict[Labels, Samples]:
        return _matrix(self._ask("query_range", query=query, start=start, end=end, step=step))

    def _ask(self, endpoint: str, **parameters: object) -> list[Any]:
        request = urllib.request.Request(f"{self._url}/api/v1/{endpoint}", urllib.parse.urlencode(parameters).encode())
        if self._token:
            request.add_unredirected_header("Authorization", f"Bearer {self._token}")
        try:
            with urllib.request.urlopen(request, timeout=_QUERY_SECONDS) as response:
                return list(json.load(response)["data"]["result"])
        except urllib.error.HTTPError as error:
            answer = quoted(error.read(1000).decode(errors="replace"))
            raise UnhealthyError(f"Prometheus at {self._url} answered {error.code}: {answer}") from error
        except (OSError, HTTPException) as error:
            raise UnhealthyError(f"cannot reach Prometheus at {self._url}: {error}") from error
        except (ValueError, KeyError, TypeError) as error:
            raise UnhealthyError(f"{self._url} does not answer as Prometheus does") from error


def _labels(result: Any) -> Labels:
    return frozenset(pair for pair in result["metric"].items() if pair[0] != "__name__")


def _matrix(results: list[Any]) -> dict[Labels, Samples]:
    return {_labels(each): [(at, float(value)) for at, value in each["values"]] for each in results}
