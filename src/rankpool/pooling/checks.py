"""Checks of names and options, with messages that say what would be right."""

import math
from collections.abc import Iterable
from difflib import get_close_matches
from numbers import Integral, Real

from rankpool.errors import InputError


def check_choice(what: str, value: object, choices: Iterable[str]) -> None:
    """Refuse a value that is not one of `choices`, listing them and the nearest."""
    choices = list(choices)
    if isinstance(value, str) and value in choices:
        return
    nearest = get_close_matches(str(value).lower(), choices, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    listing = f"Choose from: {', '.join(choices)}." if choices else "There are none."
    raise InputError(f"Unknown {what}: {value!r}.{hint} {listing}")


def check_number(what: str, value: float, low: float = -math.inf, high: float = math.inf) -> float:
    """Return `value` if it is a finite number from `low` to `high`, inclusive."""
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and math.isfinite(value) and low <= value <= high):
        limits = f" from {low:g}" * (low > -math.inf) + f" to {high:g}" * (high < math.inf)
        raise InputError(f"{what} must be a finite number{limits}, not {value!r}.")
    return float(value)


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
