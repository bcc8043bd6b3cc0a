"""Checks of names and values, with messages that say what would be right."""

import math
from collections.abc import Iterable
from difflib import SequenceMatcher, get_close_matches
from numbers import Integral, Real

from rankpool.errors import InputError


def did_you_mean(wrong: object, names: Iterable[str], prefix: str = "") -> str:
    """A sentence with the name that `wrong` is a slip for, or "" if none is near."""
    wrong, by_lower = str(wrong).lower(), {name.lower(): name for name in names}
    # Unrelated short words share many letters, but seldom their first two.
    near = [
        name
        for name in get_close_matches(wrong, by_lower, n=5, cutoff=0.65)
        if name[:2] == wrong[:2] or SequenceMatcher(None, wrong, name).ratio() >= 0.8
    ]
    near = near or [name for name in by_lower if wrong in name.split("_")]
    return f" Did you mean {prefix}{by_lower[near[0]]}?" if near else ""


def check_choice(what: str, value: object, choices: Iterable[str]) -> None:
    """Refuse a value that is not one of `choices`, listing them and the nearest."""
    choices = list(choices)
    if not isinstance(value, str) or value not in choices:
        listing = f"Choose from: {', '.join(choices)}." if choices else "There are none."
        raise InputError(f"Unknown {what}: {value!r}.{did_you_mean(value, choices)} {listing}")


def check_number(what: str, value: float, low: float = -math.inf, high: float = math.inf) -> float:
    """Return `value` if it is a finite number from `low` to `high`, inclusive."""
    if not isinstance(value, Real) or isinstance(value, bool) or not math.isfinite(value):
        raise InputError(f"{what} must be a finite number, not {value!r}.")
    if not low <= value <= high:
        limit = f"at least {low}" if value < low else f"at most {high}"
        raise InputError(f"{what} must be {limit}, not {value!r}.")
    return float(value)


def check_at_least(low: float, **settings: float | None) -> None:
    """`check_number` for several settings. None and infinity stand for no value and no limit."""
    for name, value in settings.items():
        if value is not None and value != math.inf:
            check_number(name, value, low)


def check_fraction(what: str, value: float) -> float:
    if not 0 < check_number(what, value) < 1:
        raise InputError(f"{what} must lie between 0 and 1, not {value}.")
    return value


def check_count(what: str, value: int | None) -> int:
    """Return `value` if it is a positive integer."""
    if not isinstance(value, Integral) or isinstance(value, bool) or value < 1:
        raise InputError(f"{what} must be a positive integer, not {value!r}.")
    return int(value)


def check_flag(what: str, value: bool) -> bool:
    """Return `value` if it is a bool: the text "false" would otherwise count as true."""
    if not isinstance(value, bool):
        raise InputError(f"{what} must be true or false, not {value!r}.")
    return value


def check_format(file: object, version: int, newest: int) -> None:
    if version > newest:
        raise InputError(f"{file} has format {version}; this rankpool reads up to {newest}")
