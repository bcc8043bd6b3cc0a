"""Importing users' modules, so that their classes exist and their registrations run."""

import importlib.util
import sys
from collections.abc import Collection, Sequence
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from rankpool.errors import InputError

ENTRY_POINT_GROUP = "rankpool.pools"


# While someone else's config is read: the modules that the user has named.
permitted: ContextVar[Collection[str] | None] = ContextVar("permitted", default=None)


class NotPermitted(InputError):
    """Its argument is the module that a config would have imported."""


def require_permitted(module: str) -> None:
    if (names := permitted.get()) is not None and module_name(module) not in names:
        raise NotPermitted(module)


def module_name(plugin: str) -> str:
    return Path(plugin).stem if plugin.endswith(".py") else plugin


def load_plugins(names: Sequence[str]) -> list[ModuleType]:
    """Import each module once.

    Args:
        names: Dotted names, installed or under the current folder, or paths of `.py` files.
    """
    modules = []
    for name in [names] if isinstance(names, str) else map(str, names):
        require_permitted(name)
        is_file = name.endswith(".py")
        modules.append(
            _import_file(Path(name).expanduser().resolve())
            if is_file
            else _import_name(name, Path.cwd())
        )
    return modules


@cache
def load_installed_plugins() -> None:
    """Import the modules that installed packages list in the entry-point group."""
    from importlib.metadata import entry_points

    for entry in entry_points(group=ENTRY_POINT_GROUP):
        import_module(entry.module)


def check_free(name: str, factory: Any, owner: Any) -> None:
    """Refuse a registered name that has an owner. A notebook's cell may be run again."""
    if owner is not None and {owner.__module__, factory.__module__} != {"__main__"}:
        raise InputError(f"The name {name!r} is already registered, by {owner.__module__}.")


def _import_name(name: str, folder: Path) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise InputError(f"The plugin {name!r} is neither a module's name nor a .py file.")
    _search(folder)
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # one of the plugin's own imports, which its author needs to see
        raise InputError(f"The plugin {name!r} is neither installed nor in {folder}.") from None


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"The plugin file {path} does not exist.")
    _search(path.parent)
    # Its own name, where that is free, lets pickles and a later `import` find the same module.
    if path.stem.isidentifier():
        found = importlib.util.find_spec(path.stem)
        if found and found.origin and Path(found.origin).resolve() == path:
            return import_module(path.stem)
    name = f"rankpool_plugin:{path.with_suffix('')}".replace(".", "_")
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        assert spec.loader is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _search(folder: Path) -> None:
    # Last on the path, so that a user's files never shadow installed packages.
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()
