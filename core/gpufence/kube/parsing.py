"""Parsing what the API server sends.

It stores JSON that is nested up to 10,000 deep, and any user can put that into an object's managedFields. No JSON
reader for Python goes that deep, so one such object would stop every list and watch that has it.
"""

import re
from typing import Any

import orjson

# Far deeper than anything that we read, and within what orjson can also write.
_MAX_DEPTH = 200
_STRING_OR_BRACKET = re.compile(rb'"(?:[^"\\]|\\.)*+"|[\[\]{}]')


def parse_json(data: bytes | bytearray) -> Any:
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:
        return orjson.loads(_without_deep_values(data))


def _without_deep_values(data: bytes | bytearray) -> bytes:
    """Each value that is nested too deep becomes an empty object."""
    kept, kept_from, depth = [], 0, 0
    for token in _STRING_OR_BRACKET.finditer(data):
        if token[0] in (b"{", b"["):
            depth += 1
            if depth == _MAX_DEPTH:
                kept += [data[kept_from : token.start()], b"{}"]
        elif token[0] in (b"}", b"]"):
            if depth == _MAX_DEPTH:
                kept_from = token.end()
            depth -= 1
    return b"".join([*kept, data[kept_from:]])
