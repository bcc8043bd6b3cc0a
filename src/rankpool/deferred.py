"""Package names that load on first use, so that prediction does not wait for Lightning."""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any


def deferred(package: str, modules: Sequence[str], names: Sequence[str]) -> Callable[[str], Any]:
    """Return a package's `__getattr__`, which finds `names` in its `modules`.

    It imports them all, because a config names a class without its module.
    """

    def find(name: str) -> Any:
        if name not in names:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        loaded = [import_module(f"{package}.{module}") for module in modules]
        return next(vars(module)[name] for module in loaded if name in vars(module))

    return find
