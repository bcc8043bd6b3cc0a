"""Adaptive Weighted Pooling for PyTorch. Names load on first use, so a layer needs no Lightning."""

import importlib
import re
from pathlib import Path
from typing import Any

__version__ = "0.1.0"
# The stub lists the names for type checkers, and so for us.
_STUB = Path(__file__).with_suffix(".pyi").read_text()
_HOMES = {name: home for home, name in re.findall(r"from (\S+) import (\w+)", _STUB)}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if _HOMES[name] == ".":
        return importlib.import_module(f".{name}", __name__)
    return getattr(importlib.import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
