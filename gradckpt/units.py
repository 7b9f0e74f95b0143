"""Sizes, budgets and slowdowns, as people type and read them."""

import math
import re
from dataclasses import dataclass
from decimal import Decimal

from gradckpt.errors import GradckptError

_BINARY_UNITS = {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}
# "GB" is decimal. A lone "g" is binary, as in Docker, Slurm and du.
_BYTES_PER_UNIT = {"b": 1, "byte": 1, "bytes": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in {"": 1024, "i": 1024, "ib": 1024, "b": 1000}.items()
}
# A smaller number without a unit is more likely a share, or a count of GiB or MiB.
_SMALLEST_BARE_BYTES = 2**20
_QUANTITY = re.compile(r"([+-]?(?:\d+(?:_\d{3})*\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?)\s*([a-z]*|%)")


@dataclass(frozen=True)
class Budget:
    """A ceiling on step memory: in bytes, as a share of eager's, or with neither the least that can be had."""

    bytes: int | None = None
    share: float | None = None

    def __str__(self) -> str:
        if self.bytes is not None:
            short = format_bytes(self.bytes)
            return short.replace(" ", "") if parse_bytes(short) == self.bytes else f"{self.bytes}B"
        return "min" if self.share is None else _as_percent(Decimal(repr(self.share)))


def parse_budget(value: int | str) -> Budget:
    """Read bytes as an int, or text such as "2GiB", "25%" or "min"."""
    if isinstance(value, str) and value.strip().lower() == "min":
        return Budget()
    hint = "give a size (2GiB, 500MB), a share of eager's memory (25%), or min"
    number, unit = _split(value, "budget", hint)
    if number <= 0:
        raise GradckptError(f"a budget must be above zero, and {value!r} is not", hint=hint)
    if unit == "%":
        return Budget(share=float(number / 100))
    as_share = [_as_percent(number if number <= 1 else number / 100)] if number <= 100 else []
    return Budget(bytes=_to_bytes(value, "budget", hint, as_share))


def parse_bytes(value: int | str) -> int:
    """Read bytes as an int, or text such as "2GiB", "1.5 gb" or "0"."""
    return _to_bytes(value, "size", "give a size such as 2GiB or 500MB", [])


def parse_slowdown(value: float | str) -> float:
    """Read the time allowed over eager's as a fraction: "10%", "1.1x" and the float 0.1 all give 0.1."""
    hint = "give the time allowed over eager's, such as 10%"
    number, unit = _split(value, "slowdown", hint)
    if unit == "%":
        number /= 100
    elif unit == "x":
        number -= 1
    elif unit:
        raise _unreadable(value, "slowdown", hint)
    elif number and (isinstance(value, str) or abs(number) > 1):
        other_reading = _as_percent(number) if number <= 1 else f"{number:f}x"
        raise _ambiguous(value, "slowdown", [f"{number:f}%", other_reading])
    if number <= -1:
        raise GradckptError(f"a slowdown of {value!r} leaves no time for the step", hint=hint)
    return float(number)


def format_bytes(n: float, *, round_up: bool = False) -> str:
    """Spell a size to three digits, as in "24.5 MiB". With `round_up` it parses back to at least `n`."""
    unit = next((unit for unit, size in reversed(_BINARY_UNITS.items()) if abs(n) >= size), "B")
    amount = Decimal(float(n)) / _BINARY_UNITS[unit]
    step = Decimal(1).scaleb(0 if unit == "B" else min(amount.adjusted() - 2, 0))
    return f"{amount.quantize(step, 'ROUND_CEILING' if round_up else 'ROUND_HALF_UP'):f} {unit}"


def _split(value: object, what: str, hint: str) -> tuple[Decimal, str]:
    match = _QUANTITY.fullmatch(str(value).strip().lower())
    if not match:
        raise _unreadable(value, what, hint)
    return Decimal(match[1]), match[2]


def _to_bytes(value: object, what: str, hint: str, other_spellings: list[str]) -> int:
    number, unit = _split(value, what, hint)
    if number < 0 or (unit and unit not in _BYTES_PER_UNIT):
        raise _unreadable(value, what, hint)
    if not unit and not isinstance(value, int) and 0 < number < _SMALLEST_BARE_BYTES:
        units = ["GiB"] if number <= 1 else ["GiB", "MiB"] if number < 1024 else ["MiB", "B"]
        raise _ambiguous(value, what, [*(f"{number:f}{unit}" for unit in units), *other_spellings])
    return math.floor(number * _BYTES_PER_UNIT.get(unit, 1))


def _as_percent(fraction: Decimal) -> str:
    return f"{(fraction * 100).normalize():f}%"


def _unreadable(value: object, what: str, hint: str) -> GradckptError:
    comma = ", with a point for decimals and no commas" if "," in str(value) else ""
    return GradckptError(f"cannot read {value!r} as a {what}", hint=hint + comma)


def _ambiguous(value: object, what: str, spellings: list[str]) -> GradckptError:
    return GradckptError(f"the {what} {value!r} is ambiguous without a unit", hint=f"write {' or '.join(spellings)}")
