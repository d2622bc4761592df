"""Showing text that came from users without letting it act on a terminal or a header."""

import json
import re
from collections.abc import Sequence

_MAX_QUOTE_LENGTH = 80
_MAX_LISTED = 10
_BEYOND_ASCII = re.compile(r"[^\x00-\x7e]")


def quoted(value: object) -> str:
    text = str(value)
    return printable_json(text if len(text) <= _MAX_QUOTE_LENGTH else text[:_MAX_QUOTE_LENGTH] + "...")


def printable_json(value: object, *, indent: int | None = None) -> str:
    """Letters of any script stay as they are, and every control character is escaped."""
    text = json.dumps(value, indent=indent, ensure_ascii=False)
    return _BEYOND_ASCII.sub(lambda found: found[0] if found[0].isprintable() else json.dumps(found[0])[1:-1], text)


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
