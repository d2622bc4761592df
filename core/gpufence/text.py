"""Showing text that came from users without letting it act on a terminal or a header."""

import json
from collections.abc import Sequence

_MAX_QUOTE_LENGTH = 80
_MAX_LISTED = 10


def quoted(value: object) -> str:
    text = str(value)
    return json.dumps(text if len(text) <= _MAX_QUOTE_LENGTH else text[:_MAX_QUOTE_LENGTH] + "...")


def printable(text: str) -> str:
    """One line, with control characters spelt out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text.replace("\n", " "))


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def listed(items: Sequence[str], *, most: int = _MAX_LISTED) -> str:
    """The first few, so that a message stays short whatever it is about."""
    shown = ", ".join(items[:most])
    return f"{shown} and {len(items) - most} more" if len(items) > most else shown
