"""Prometheus' query API. Times are whole seconds since the epoch."""

import base64
import json
import re
import ssl
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Mapping, Sequence
from http.client import HTTPException
from pathlib import Path
from typing import Any

from gpufence.errors import InputError, UnhealthyError
from gpufence.text import quoted

Labels = frozenset[tuple[str, str]]
Samples = list[tuple[float, float]]

_QUERY_SECONDS = 180


def read_headers(flags: Sequence[str], environment: Mapping[str, str]) -> dict[str, str]:
    """Secrets come from the environment, which others on the machine cannot read."""
    token, username = (environment.get(f"PROMETHEUS_{name}", "").strip() for name in ("TOKEN", "USERNAME"))
    password = environment.get("PROMETHEUS_PASSWORD", "")
    if token and username:
        raise InputError("set PROMETHEUS_TOKEN or PROMETHEUS_USERNAME, and not both")
    if password and not username:
        raise InputError("PROMETHEUS_PASSWORD needs PROMETHEUS_USERNAME")
    lines = [f"Authorization: Bearer {token}"] if token else []
    if username:
        lines.append(f"Authorization: Basic {base64.b64encode(f'{username}:{password}'.encode()).decode()}")
    headers = {}
    for line in (*lines, *flags):
        if not (found := re.fullmatch(r"([-\w]+) *: *([ -~]*)", line.strip(), re.ASCII)):
            raise InputError("a header or token must be one line of ASCII, such as --header 'X-Scope-OrgID: research'")
        headers[found[1]] = found[2]
    return headers


def read_labels(flags: Sequence[str]) -> dict[str, str]:
    labels = {}
    for flag in flags:
        if not (found := re.fullmatch(r'([a-zA-Z_][a-zA-Z0-9_]*)="?(.*?)"?', flag)):
            raise InputError(f"--label: {quoted(flag)}: write a label and its value, such as cluster=east")
        labels[found[1]] = found[2]
    return labels


class Prometheus:
    """A client for Prometheus's query API. It reads only the series that have `labels`."""

    def __init__(
        self, url: str, *, headers: Mapping[str, str] = {}, ca_file: Path | None = None, labels: Mapping[str, str] = {}
    ) -> None:
        if not re.fullmatch(r"https?://([-.\w]+|\[[0-9a-fA-F:]+\])(:[0-9]{1,5})?(/[!-~]*)?", url):
            raise InputError("--prometheus: write an address such as http://localhost:9090, with no password in it")
        try:
            self._tls = ssl.create_default_context(cafile=ca_file)
        except OSError as error:
            raise InputError(f"--ca-file: cannot read a PEM certificate from {ca_file}: {error.strerror}") from error
        self._url = url.rstrip("/")
        self._headers = headers
        self._labels = labels

    def selector(self, metric: str, labels: Mapping[str, str] = {}, *, matcher: str = "") -> str:
        """A JSON string is also a PromQL string, so a value is never anything but text."""
        pairs = (*self._labels.items(), *labels.items())
        equal = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in pairs)
        return f"{metric}{{{','.join(filter(None, (*equal, matcher)))}}}"

    def values(self, query: str, *, at: int) -> dict[Labels, float]:
        return {_labels(each): float(each["value"][1]) for each in self._ask("query", query=query, time=at)}

    def samples(self, query: str, *, at: int) -> dict[Labels, Samples]:
        return _matrix(self._ask("query", query=query, time=at))

    def steps(self, query: str, *, start: int, end: int, step: int) -> dict[Labels, Samples]:
        return _matrix(self._ask("query_range", query=query, start=start, end=end, step=step))

    def _ask(self, endpoint: str, **parameters: object) -> list[Any]:
        request = urllib.request.Request(f"{self._url}/api/v1/{endpoint}", urllib.parse.urlencode(parameters).encode())
        for name, value in self._headers.items():
            request.add_unredirected_header(name, value)
        try:
            with urllib.request.urlopen(request, timeout=_QUERY_SECONDS, context=self._tls) as response:
                document = json.load(response)
            # Thanos answers 200 while one of its stores is down, and so does Prometheus for a remote read.
            if warnings := document.get("warnings"):
                raise UnhealthyError(
                    f"the answer of {self._url} may be partial, so there is no report: {warnings[0]!s:.300}"
                )
            return list(document["data"]["result"])
        except urllib.error.HTTPError as error:
            answer = quoted(error.read(1000).decode(errors="replace"))
            raise UnhealthyError(f"Prometheus at {self._url} answered {error.code}: {answer}") from error
        except (OSError, HTTPException) as error:
            raise UnhealthyError(f"cannot reach Prometheus at {self._url}: {error}") from error
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UnhealthyError(f"{self._url} does not answer as Prometheus does") from error


def _labels(result: Any) -> Labels:
    return frozenset(pair for pair in result["metric"].items() if pair[0] != "__name__")


def _matrix(results: list[Any]) -> dict[Labels, Samples]:
    return {_labels(each): [(at, float(value)) for at, value in each["values"]] for each in results}
