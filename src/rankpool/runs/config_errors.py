"""jsonargparse's errors, which list every type that it tried, as one short message."""

import argparse
import inspect
import pkgutil
import re
from collections.abc import Iterable, Iterator
from difflib import get_close_matches

from jsonargparse import ArgumentParser
from lightning.pytorch import Callback
from lightning.pytorch.loggers import Logger
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from rankpool.data import ImageData
from rankpool.runs.config_files import DEFAULT_CLASSES
from rankpool.tasks import Task

_BASES: dict[str, type] = {
    "model": Task,
    "data": ImageData,
    "optimizer": Optimizer,
    "lr_scheduler": LRScheduler,
    "trainer.callbacks": Callback,
    "trainer.logger": Logger,
}
_TYPE_NAMES = {
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "str": "text (put it in quotes)",
    "dict": "settings such as {name: value}",
    "list": "a list",
    "tuple": "a list",
}
_UNKNOWN = re.compile(
    r"unrecognized arguments: (?:--)?(?P<flag>[^\s=]+)"
    r"|Group '(?P<group>[^']+)' does not accept \w+ '(?P<member>[^']+)'"
    r"|Option '(?P<option>[^']+)' is not accepted",
    re.IGNORECASE,
)
_NO_CLASS = re.compile(
    r"import path (?:string|format): (\S+)|No module named '(\S+)'"
    r"|module '\S+' has no attribute '(\w+)'|Import path '?([\w.]+)'? does not"
)


def explain(error: argparse.ArgumentError, parser: ArgumentParser) -> str:
    """Name the whole key that is wrong, and what would be right."""
    text = str(error)
    keys = [key for key in re.findall(r'Parser key "([^"]+)"', text) if key != "config"]
    key = ".".join(keys).replace(".init_args", "")
    classes = re.findall(r"given class_path '([^']+)'", text)

    if unknown := _UNKNOWN.search(text):
        wrong = ".".join(filter(None, [key, *unknown.groups()]))
        if key == "lr_scheduler" and classes[0].endswith(".LRScheduler"):
            return f"{wrong} needs a scheduler first, as in --lr_scheduler=StepLR."
        return _unknown_setting(wrong, parser, {key: classes[0]} if classes else {})
    if required := re.search(r"arguments are required: (.+)", text):
        names = [f"{key}.{name}".lstrip(".") for name in required[1].split(", ")]
        return f"{', '.join(names)} must be set" + (f" for {classes[0]}." if classes else ".")
    if key in _BASES and (missing := _NO_CLASS.search(text)):
        name = next(filter(None, missing.groups()))
        names = sorted({kind.__name__ for kind in _subclasses(_BASES[key])})
        hint = _hint(name, names) or f" Choose from: {', '.join(names)}."
        return f"{key} has no class {name!r}.{hint}"
    if key in _BASES and "Not a valid subclass" in text:
        return f"{key} must be the name of a class, or settings with a class_path."
    if keys and (message := _wrong_type(key, text.rpartition("Parser key")[2])):
        return message
    return " ".join(text.split())


def _unknown_setting(wrong: str, parser: ArgumentParser, chosen: dict[str, str]) -> str:
    known = list(parser.get_defaults().keys(branches=True))
    for section, class_path in (DEFAULT_CLASSES | chosen).items():
        known += [f"{section}.class_path", f"{section}.init_args"]
        known += _arguments(section, pkgutil.resolve_name(class_path))
    section, _, name = wrong.rpartition(".")
    if section in chosen and section in DEFAULT_CLASSES:
        owners = [
            kind for kind in _subclasses(_BASES[section]) if wrong in _arguments(section, kind)
        ]
        if owners:
            listing = ", ".join(sorted({kind.__name__ for kind in owners}))
            own = chosen[section].rpartition(".")[2]
            return f"{wrong} is not a setting of {own}, but of: {listing}."
    similar = [key for key in known if key.endswith(f".{name}") and key != wrong]
    similar = similar or [key for key in known if key.startswith(f"{wrong}_")]
    hint = f" Did you mean {' or '.join(similar)}?" if 0 < len(similar) < 4 else _hint(wrong, known)
    return f"Unknown setting {wrong}.{hint or f' `{parser.prog} --help` lists them.'}"


def _arguments(section: str, kind: type) -> list[str]:
    # Each class passes the keywords that it does not name on to its base.
    names = []
    for base in kind.__mro__:
        if "__init__" in vars(base):
            parameters = list(inspect.signature(vars(base)["__init__"]).parameters.values())[1:]
            names += [f"{section}.{p.name}" for p in parameters if p.kind is not p.VAR_KEYWORD]
            if not any(p.kind is p.VAR_KEYWORD for p in parameters):
                break
    return names


def _subclasses(base: type) -> Iterator[type]:
    """The classes under `base` that a config can choose."""
    kind: type
    for kind in base.__subclasses__():
        is_our_base = kind.__module__.startswith("rankpool.") and kind.__name__.endswith("Data")
        if not is_our_base and not kind.__name__.startswith("_"):
            yield kind
        yield from _subclasses(kind)


def _wrong_type(key: str, text: str) -> str | None:
    given = re.search(r"(?:Given|Got) value: (.*)", text)
    literals = ", ".join(re.findall(r"Expected a (?:typing\.)?Literal\[(.*?)\]", text))
    choices = [choice.strip("'") for choice in literals.split(", ") if choice]
    types = re.findall(r"Expected an? (?:<class ')?(\w+)", text)
    wanted = dict.fromkeys(_TYPE_NAMES[name] for name in types if name in _TYPE_NAMES)
    if not given or not (choices or wanted):
        return None
    hint = _hint(given[1], choices)
    valid = f"one of {', '.join(choices)}" if choices else " or ".join(wanted)
    return f"{key} must be {valid}, not {given[1]!r}.{hint}"


def _hint(wrong: str, valid: Iterable[str]) -> str:
    by_lower = {name.lower(): name for name in valid}
    nearest = get_close_matches(wrong.lower(), by_lower, n=1)
    return f" Did you mean {by_lower[nearest[0]]}?" if nearest else ""
