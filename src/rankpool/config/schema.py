"""Holding settings to the constructors that will get them."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from importlib import import_module
from typing import Any, get_args

from lightning.pytorch import LightningDataModule, LightningModule
from torch.utils.data import Dataset
from torchvision.transforms.v2 import Transform

from rankpool.checks import did_you_mean
from rankpool.classes import ClassConfig, is_class_config, target_keyword, typed
from rankpool.config.files import parse_yaml
from rankpool.config.settings import as_plain
from rankpool.errors import InputError
from rankpool.plugins import load_plugins
from rankpool.signatures import REQUIRED, Keyword, keywords

LIBRARY_MODULES = ("rankpool.", "torch.optim.", "lightning.pytorch.", "torchvision.transforms.v2.")
# A run gives these to its task and its data from settings of their own.
_SUPPLIED = {"model": ("optimizer", "lr_scheduler", "seed"), "data": ("training_seed",)}
# The data has a value for these, where a transform's or a Dataset's settings have none.
_OPTIONAL = {"size": Transform, "root": Dataset}


def settings_of(key: str, kind: type) -> dict[str, Keyword]:
    supplied = (*_SUPPLIED.get(key, ()), *target_keyword(kind))
    return {name: keyword for name, keyword in keywords(kind).items() if name not in supplied}


def resolve_class(key: str, given: Any, *bases: type) -> ClassConfig:
    """A class's full name, and all its arguments."""
    given = {"class_path": given} if isinstance(given, str) else given
    if not is_class_config(given):
        raise InputError(f"{key} must be the name of a class, or settings with a class_path.")
    kind = find_class(key, given["class_path"], *bases)
    arguments = {name: value for name, value in given.items() if name != "class_path"}
    for name in arguments.keys() - keywords(kind).keys() if key in _SUPPLIED else ():
        if owners := sorted({k.__name__ for k in _subclasses(*bases) if name in keywords(k)}):
            raise InputError(
                f"{key}.{name} is not a setting of {kind.__name__}, but of: {', '.join(owners)}."
            )
    return {"class_path": _public_name(kind), "init_args": resolve_arguments(key, kind, arguments)}


def resolve_arguments(key: str, kind: type, given: Any) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise InputError(f"{key} must hold settings, not {given!r}.")
    known, resolved = settings_of(key, kind), {}
    # Other classes hand their **keywords to who knows what, which refuses them when it is built.
    hands_on = any(p.kind is p.VAR_KEYWORD for p in inspect.signature(kind).parameters.values())
    is_open = hands_on and not issubclass(kind, LightningModule | LightningDataModule)
    for name in given.keys() - known.keys() if not is_open else ():
        advice = did_you_mean(name, known, f"{key}.") or " `rankpool fit --help` lists them."
        raise InputError(f"Unknown setting {key}.{name}.{advice}")
    for name in known | given:
        default, hint = known.get(name, (None, Any))
        if name == "transforms" and issubclass(kind, Transform):  # hinted as callables
            hint = list[Transform]
        if name in given:
            resolved[name] = resolve_value(f"{key}.{name}", given[name], hint)
        elif default is REQUIRED:
            if not issubclass(kind, _OPTIONAL.get(name, ())):
                raise InputError(f"{key}.{name} must be set for {kind.__name__}.")
        elif not callable(default):
            with suppress(InputError):  # an object, which is left to the constructor
                resolved[name] = as_plain(default.value if isinstance(default, Enum) else default)
    return resolved


def resolve_value(key: str, value: Any, hint: Any) -> Any:
    bases = list(_pluggable(hint))
    if bases and isinstance(value, list):
        return [resolve_value(key, item, hint) for item in value]
    # Lightning's own short names, such as "ddp", are in lower case.
    name = value.rpartition(".")[2] if isinstance(value, str) else ""
    is_name = name[:1].isupper() and name.lower() not in ("true", "false", "no", "yes")
    is_name |= Transform in bases and value is not None
    if is_class_config(value) or (bases and is_name):
        return resolve_class(key, value, *bases or [object])
    try:
        converted = typed(key, _from_text(value), hint)
    except InputError:
        converted = typed(key, value, hint)
    with suppress(InputError):  # an object, which is made again from the value as it was given
        return value if isinstance(converted, Enum) or callable(converted) else as_plain(converted)
    return value


def _from_text(value: Any) -> Any:
    """Text that reads as a number or a truth value is one, if its setting takes that."""
    if isinstance(value, dict):
        return {key: _from_text(item) for key, item in value.items()}
    with suppress(InputError):
        if isinstance(value, str) and isinstance(number := parse_yaml(value, ""), int | float):
            return number
    return value


def _pluggable(hint: Any) -> Iterator[type]:
    """The base classes in a type hint whose subclasses a config chooses from."""
    if hint is Dataset:  # any class with items will do
        yield object
    elif hint is Transform or (
        isinstance(hint, type) and hint.__module__.startswith(("lightning.", "torch.optim."))
    ):
        yield hint
    for part in get_args(hint):
        yield from _pluggable(part)


def find_class(key: str, name: Any, *bases: type) -> type:
    """By its import path, or by its own name if it has been imported."""
    if not name:
        raise InputError(f"{key}.class_path is empty. Give it the name of a class, or remove it.")
    module, _, own = str(name).strip(".").rpartition(".")
    found: dict[str, Any] = {}
    if module:
        # A library's class can only be one of `bases`, so it needs nobody's leave.
        if object in bases or not f"{module}.".startswith(LIBRARY_MODULES):
            load_plugins([module])
        with suppress(ImportError):
            found = {own: getattr(import_module(module), own, None)}
    elif object not in bases:
        for kind in _subclasses(*bases):
            # A notebook may define a class again. A library's own is never replaced.
            earlier = found.get(kind.__name__)
            if not (earlier and f"{earlier.__module__}.".startswith(LIBRARY_MODULES)):
                found[kind.__name__] = kind
    if not (isinstance(found.get(own), type) and issubclass(found[own], bases)) or name[-1] == ".":
        names = sorted({kind.__name__ for kind in _subclasses(*set(bases) - {object})})
        choices = f" Choose from: {', '.join(names)}." if names else " Give it as MODULE.CLASS."
        hint = did_you_mean(own, names) or choices
        raise InputError(f"{key} has no class {name!r}.{hint}")
    return found[own]


def _subclasses(*bases: Any) -> Iterator[type]:
    """The classes that a config can choose, parents first."""
    for kind in (kind for base in bases for kind in base.__subclasses__()):
        is_our_base = kind.__module__.startswith("rankpool.") and kind.__name__.endswith(
            ("Data", "Task")
        )
        if not is_our_base and not kind.__name__.startswith("_") and "<" not in kind.__qualname__:
            yield kind
        yield from _subclasses(kind)


def _public_name(kind: type) -> str:
    """The shortest path that imports a class, which stays when its file moves."""
    parts = kind.__module__.split(".")
    homes = (".".join(parts[:end]) for end in range(1, len(parts)))
    home = next((h for h in homes if getattr(sys.modules[h], kind.__name__, None) is kind), None)
    return f"{home or kind.__module__}.{kind.__qualname__}"
