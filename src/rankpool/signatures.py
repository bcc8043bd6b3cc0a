"""The keywords that a class or function takes. Typed constructors are the schema of settings."""

import collections.abc
import inspect
import typing
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

from rankpool.checks import check_choice
from rankpool.errors import InputError

REQUIRED = inspect.Parameter.empty


class Keyword(NamedTuple):
    default: Any
    hint: Any


class Keywords(dict[str, Keyword]):
    """By name. `is_open` says that other names are taken too."""

    is_open = False

    @property
    def defaults(self) -> dict[str, Any]:
        return {name: keyword.default for name, keyword in self.items()}


@cache
def keywords(factory: Callable[..., Any]) -> Keywords:
    """A constructor with **keywords hands them to its base class, whose own then count too."""
    functions: list[Any] = [factory]
    if isinstance(factory, type):
        bases = [base for base in factory.__mro__[:-1] if base.__name__ != "Module"]
        functions = [vars(base)["__init__"] for base in bases if "__init__" in vars(base)]
    found = Keywords()
    for function in functions:
        parameters = inspect.signature(function).parameters.values()
        for parameter in list(parameters)[isinstance(factory, type) :]:
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                hint = _hint(parameter, function)
                found.setdefault(parameter.name, Keyword(parameter.default, hint))
        found.is_open = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        if not found.is_open:
            break
    return found


def _hint(parameter: inspect.Parameter, function: Any) -> Any:
    if parameter.annotation is not REQUIRED:
        names = vars(collections.abc) | getattr(inspect.unwrap(function), "__globals__", {})
        alone = SimpleNamespace(__annotations__={"hint": parameter.annotation})
        with suppress(NameError, AttributeError, TypeError):  # for type checkers alone
            return typing.get_type_hints(alone, names)["hint"]
    by_default = {bool: bool, int: int | float, float: int | float, tuple: list}
    return by_default.get(type(parameter.default), Any)


def check_options(owner: str, options: Collection[str], defaults: Mapping[str, Any]) -> None:
    """Refuse an option that is not among `defaults`, and the lack of one that is `REQUIRED`."""
    for option in options:
        check_choice(f"option of {owner}", option, defaults)
    for option, default in defaults.items():
        if default is REQUIRED and option not in options:
            raise InputError(f"The option {option!r} of {owner} must be set.")
