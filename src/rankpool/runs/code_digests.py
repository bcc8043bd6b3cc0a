"""Digests of the code that a process runs: the package's, and the user's."""

import hashlib
import inspect
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import rankpool
from rankpool.errors import owner

# The parts of the package that can change a run's weights or scores.
_TRAINING_CODE = ("ops", "pooling", "networks", "data", "tasks", "callbacks", "runs", "seeding.py")
_LIBRARIES = {"rankpool", "torch", "torchvision", "torchmetrics", "lightning", "timm"}
_LIBRARIES |= sys.stdlib_module_names


def digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]


@cache  # a file that is edited later is not what this process runs
def package_digests() -> dict[str, str]:
    parts = {name: Path(rankpool.__file__).with_name(name) for name in _TRAINING_CODE}
    files = {name: sorted(p.rglob("*.py")) if p.is_dir() else [p] for name, p in parts.items()}
    return {f"rankpool/{name}": digest(map(_source, own)) for name, own in files.items()}


def user_digests(used: Iterable[Any]) -> dict[str, str]:
    """Of the user's modules that define these objects, and of those that they import."""
    digests: dict[str, str] = {}
    waiting = [part for item in used if item for part in getattr(item, "__mro__", [item])]
    while waiting:
        item = waiting.pop()
        home = item.__name__ if inspect.ismodule(item) else getattr(item, "__module__", "")
        if home == "__main__":  # which holds the settings too, so only the parts in use count
            name = f"{home}.{getattr(item, '__qualname__', '')}"
            if name not in digests:
                digests[name] = digest(repr(part).encode() for part in _essence(item, waiting))
        elif home.partition(".")[0] not in _LIBRARIES:
            name, module = home.rpartition("/")[2], sys.modules.get(home)
            if name not in digests and module and getattr(module, "__file__", None):
                digests[name] = _module_digest(module)
                waiting += filter(_is_users, vars(module).values())
    return digests


def _module_digest(module: ModuleType) -> str:
    # Kept on the record of the import, since a file may be edited while its module is not.
    record: Any = module.__spec__ or module
    if not hasattr(record, "rankpool_digest"):
        record.rankpool_digest = digest([_source(Path(str(module.__file__)))])
    return record.rankpool_digest


def _source(path: Path) -> bytes:
    """Without blank lines, lines of comment, or the kind of line ending."""
    lines = (line.rstrip() for line in path.read_bytes().splitlines())
    return b"\n".join(line for line in lines if line and not line.lstrip().startswith(b"#"))


def _is_users(value: Any) -> bool:
    is_code = inspect.ismodule(value) or inspect.isclass(value) or inspect.isfunction(value)
    module = inspect.getmodule(value) if is_code else None
    file = getattr(module, "__file__", None)
    return getattr(module, "__name__", "") == "__main__" or bool(file and owner(file) == "user")


def _essence(item: Any, referred: list[Any]) -> Iterator[Any]:
    """What a class or function does, without its source, which a worker process lacks.

    Args:
        referred: Gains the user's other code that it refers to.
    """
    parts: Iterable[Any] = ()
    if isinstance(item, int | float | str | bytes):
        yield item
    elif isinstance(item, tuple | list):
        parts = item
    elif isinstance(item, type):
        unrelated = ("__doc__", "__module__", "__firstlineno__")
        parts = [member for name, member in sorted(vars(item).items()) if name not in unrelated]
    elif isinstance(item, property | staticmethod | classmethod):
        parts = [item.fget if isinstance(item, property) else item.__func__]
    elif isinstance(item, CodeType):
        parts = [item.co_code, item.co_names, item.co_consts]
    elif inspect.isfunction(item):
        names = [name for name in item.__code__.co_names if name in item.__globals__]
        values = [item.__globals__[name] for name in names]
        referred += filter(_is_users, values)
        defaults = [item.__defaults__, *(item.__kwdefaults__ or {}).values()]
        parts = [item.__code__, defaults, [value for value in values if not callable(value)]]
    for part in parts:
        yield from _essence(part, referred)
