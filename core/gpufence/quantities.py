"""Reading and writing amounts.

Every error says how to spell the value. The grammar is Kubernetes' own, matched here because the client
library's parser also accepts `NaN`, `Infinity` and `1_0Gi`.
"""

import math
import re
from fractions import Fraction
from functools import lru_cache

from gpufence.text import quoted

MIB = 2**20
MIN_CONTAINER_MIB = 512
# Far beyond any GPU or node. Pods are counted even where they are not refused, and their sums must fit in 64 bits.
MAX_CONTAINER_MIB = 2**24
MAX_UNITS = 10_000

_BINARY = {f"{prefix}i": 1024**power for power, prefix in enumerate("KMGTPE", 1)}
_DECIMAL = {prefix: Fraction(1000) ** power for power, prefix in enumerate(("n", "u", "m", "", *"kMGTPE"), -3)}
_QUANTITY = re.compile(r"([+-]?(?:\d{1,24}(?:\.\d{0,24})?|\.\d{1,24}))([KMGTPE]i|[numkMGTPE]?|[eE][+-]?\d\d?)", re.A)
_NEAR_MISS = re.compile(r"\s*(\d{1,9}(?:[.,]\d{1,2})?)\s*([MGT])?i?B?\s*", re.A | re.I)
_MPS_ENTRY = re.compile(r"(?:\d{1,3}|(?:GPU|MIG)-[0-9a-fA-F-]+)=(\d{1,9})([MG])B?", re.A)
_DURATION_PART = re.compile(r"(\d+)([hms])")

# Shared with the CRD schemas, so that the API server and `gpufence check` accept the same spellings.
MEMORY_PATTERN = r"^(0|[0-9]{1,18}([.][0-9]{1,9})?([KMGT]i|[kMGT])|[0-9]{9,18})$"
DURATION_PATTERN = r"^(0|([0-9]{1,6}[hms]){1,3})$"


class QuantityError(ValueError):
    """A value that cannot be read. The message follows the name of its field."""


def read_quantity(text: str) -> Fraction | None:
    match = _QUANTITY.fullmatch(text)
    if match is None:
        return None
    number, suffix = match.groups()
    scale = _BINARY.get(suffix) or _DECIMAL.get(suffix) or Fraction(10) ** int(suffix[1:])
    return Fraction(number) * scale


@lru_cache(maxsize=256)
def parse_count(text: str) -> int:
    amount = read_quantity(text)
    if amount is None or amount < 0 or amount.denominator != 1:
        raise QuantityError(f"{quoted(text)} is not a GPU count: write a whole number, such as 1")
    return int(amount)


@lru_cache(maxsize=256)
def parse_memory_mib(text: str) -> int:
    """Whole MiB, rounded down. Only a literal zero gives 0."""
    amount = read_quantity(text) if re.fullmatch(MEMORY_PATTERN, text) else None
    if amount is not None and (amount == 0 or amount >= MIB):
        return int(amount // MIB)
    spelling = "a quantity such as 2Gi or 2048Mi"
    if near := _NEAR_MISS.fullmatch(text):
        number = near[1].replace(",", ".")
        unit = near[2] or ("M" if float(number) >= MIN_CONTAINER_MIB else "G")
        spelling = f"{number}{unit.upper()}i"
    raise QuantityError(f"{quoted(text)} is not a memory amount: write {spelling}")


def capacity_mib(text: str) -> int:
    """Any Kubernetes quantity of bytes, in whole MiB, rounded up."""
    if (amount := read_quantity(text)) is None or amount < 0:
        raise QuantityError(f"{quoted(text)} is not a memory amount: write a quantity such as 2Gi or 2048Mi")
    return min(math.ceil(amount / MIB), MAX_CONTAINER_MIB)


def parse_mps_memory_mib(text: str) -> int:
    """The largest entry of a CUDA_MPS_PINNED_DEVICE_MEM_LIMIT value, or 0 if any entry is 0."""
    amounts = []
    for entry in text.split(","):
        match = _MPS_ENTRY.fullmatch(entry.strip())
        if match is None:
            raise QuantityError(f"{quoted(text)} is not an MPS memory limit: write 0=2048M or 0=2G")
        amounts.append(int(match[1]) * (1024 if match[2] == "G" else 1))
    return max(amounts) if all(amounts) else 0


def format_mps_memory(mib: int) -> str:
    """For the first GPU alone, the only one that a container surely has: several shares may all be on it. One entry
    for a GPU that is absent makes CUDA drop every limit, the daemon's too."""
    return f"0={mib}M"


def parse_percentage(text: str, *, most: int | None = 100) -> int:
    if re.fullmatch(r"[0-9]{1,9}", text) and (most is None or int(text) <= most):
        return int(text)
    near = re.fullmatch(r"\s*([0-9]{1,9})(?:\.0+)?\s*%?\s*", text)
    if near and (most is None or int(near[1]) <= most):
        raise QuantityError(f'{quoted(text)} is not a thread percentage: write "{near[1]}"')
    bounds = f" from 1 to {most}" if most else ""
    raise QuantityError(f"{quoted(text)} is not a thread percentage: write a whole number{bounds}, such as 25")


def parse_seconds(text: str) -> int:
    if not re.fullmatch(DURATION_PATTERN, text):
        raise QuantityError(f"{quoted(text)} is not a duration: write 90s, 15m or 1h30m")
    return sum(int(number) * {"h": 3600, "m": 60, "s": 1}[unit] for number, unit in _DURATION_PART.findall(text))


def format_mib(mib: int) -> str:
    if mib == 0:
        return "0"
    return f"{mib // 1024}Gi" if mib % 1024 == 0 else f"{mib}Mi"


def format_duration(seconds: float) -> str:
    """In its two largest units."""
    minutes, rest = divmod(max(0, int(seconds)), 60)
    parts = [(minutes // 1440, "d"), (minutes // 60 % 24, "h"), (minutes % 60, "m"), (rest, "s")]
    first = next((index for index, (amount, _) in enumerate(parts) if amount), 3)
    return "".join(f"{amount}{unit}" for amount, unit in parts[first : first + 2] if amount) or "0s"
