"""Objects from plain data, in Lightning's form: {"class_path": ..., "init_args": {...}}."""

import argparse
import pkgutil
import re
from contextlib import suppress
from enum import EnumType
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from jsonargparse import ArgumentParser
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from rankpool.checks import did_you_mean
from rankpool.errors import InputError, blaming_settings
from rankpool.plugins import require_permitted
from rankpool.signatures import keywords

ClassConfig = dict[str, Any]

_TYPE_NAMES = {
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "str": "text (put it in quotes)",
    "dict": "settings such as {name: value}",
    "Callable": "a function such as my_module.my_function",
    **dict.fromkeys(("list", "tuple", "Sequence", "Iterable"), "a list such as [32, 64]"),
}


def build(config: ClassConfig, target: Any = None, /, **overrides: Any) -> Any:
    """Create the object, and those among its arguments.

    Args:
        target: The parameters of an optimizer, or the optimizer of a scheduler.
    """
    kind = pkgutil.resolve_name(config["class_path"])
    settings = {k: v for k, v in config.get("init_args", {}).items() if k not in overrides}
    arguments = dict.fromkeys(target_keyword(kind), target) | arguments_for(kind, settings, target)
    with blaming_settings(f"Cannot build {kind.__name__}"):
        return kind(**arguments | overrides)


def arguments_for(kind: type, settings: dict[str, Any], target: Any = None) -> dict[str, Any]:
    """Settings as a constructor takes them. Defaults are left out: it may set its base's."""
    arguments = {}
    for name, value in settings.items():
        default, hint = keywords(kind).get(name, (..., Any))
        are_classes = isinstance(value, list) and value and all(map(is_class_config, value))
        if (are_classes or is_class_config(value)) and ClassConfig in _kinds(hint):
            arguments[name] = value  # its owner builds it, once it knows enough
        elif is_class_config(value):
            arguments[name] = build(value, target)
        elif are_classes:
            arguments[name] = [build(item, target) for item in value]
        elif type(value) is not type(default) or value != default:
            arguments[name] = value
            with suppress(InputError):  # the constructor has the last word
                arguments[name] = typed(name, value, hint)
    return arguments


def is_class_config(value: Any) -> bool:
    return isinstance(value, dict) and "class_path" in value


def target_keyword(kind: type) -> list[str]:
    """The argument, if any, that takes `build`'s target and so is no setting."""
    names = list(keywords(kind))
    if not issubclass(kind, Optimizer | LRScheduler):
        return []
    return ["optimizer"] if "optimizer" in names else names[:1]


def _kinds(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def typed(name: str, value: Any, hint: Any) -> Any:
    """Convert a value, or the text of a flag, to the type of its setting, or refuse it."""
    kinds = _kinds(hint)
    # A union's order depends on which module spelt it first, so 1 must not depend on it to stay 1.
    if hint is Any or type(value) in kinds or (type(value) is dict and dict[str, Any] in kinds):
        return value
    enums: list[Any] = [kind for kind in kinds if isinstance(kind, EnumType)]
    members = [member for kind in enums for member in kind]
    for member in members:
        if value == member.value:  # as a default is saved. jsonargparse knows only the names.
            return member
    if list[str] not in kinds:  # jsonargparse imports what looks like a class or a function
        for module in re.findall(r"([^\W\d][\w.]*)\.[^\W\d]", str(value)):
            require_permitted(module)
    parser = ArgumentParser(exit_on_error=False)
    try:
        parser.add_argument("--value", type=hint)
    except ValueError:  # a type that jsonargparse cannot check
        return value
    try:
        return parser.parse_object({"value": value}).value
    except argparse.ArgumentError:
        choices = [str(c) for kind in kinds if get_origin(kind) is Literal for c in get_args(kind)]
        choices += [str(member.value) for member in members]
        wanted = [f"one of {', '.join(dict.fromkeys(choices))}"] * bool(choices)
        names = (getattr(get_origin(kind) or kind, "__name__", "") for kind in kinds)
        wanted += dict.fromkeys(filter(None, map(_TYPE_NAMES.get, names)))
        raise InputError(
            f"{name} must be {' or '.join(wanted) or hint}, not {value!r}."
            + did_you_mean(value, choices)
        ) from None
