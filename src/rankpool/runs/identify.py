"""Taking the `Identity` of a run that has been built."""

import hashlib
import inspect
import random
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.seed import isolate_rng

import rankpool
from rankpool.config.settings import Config, as_plain, flatten
from rankpool.data import ImageData
from rankpool.errors import InputError, owner
from rankpool.identity import SPLIT_NAMES, Identity
from rankpool.networks.registry import find_builder
from rankpool.plugins import load_plugins
from rankpool.pooling.registry import find_method
from rankpool.signatures import keywords
from rankpool.tasks import Task

# The parts of the package that can change a run's weights or scores.
_TRAINING_CODE = ("ops", "pooling", "networks", "data", "tasks", "callbacks", "runs", "seeding.py")
_LIBRARIES = ("rankpool", "torch", "torchvision", "torchmetrics", "lightning", "timm", "builtins")


def identify(config: Config, task: Task, data: Any) -> Identity:
    methods = {vars(m)["pool_name"] for m in task.modules() if "pool_name" in vars(m)}
    factories = {name: find_method(name).factory for name in sorted(methods)}
    options = {f"the default of {n}": find_method(n).options for n in factories}
    if builder := find_builder(task.hparams.get("network")):
        options[f"the default of {task.hparams['network']}"] = keywords(builder).defaults
    plain = {}
    for key, value in flatten(options).items():
        with suppress(InputError):  # an object, which the code's digest covers
            plain[key] = as_plain(value)

    # Whatever the config names by an import path is imported by now.
    paths = (
        name.rpartition(".") for name in re.findall(r"'([\w.]+\.\w+)'", str(config.as_saved()))
    )
    used = [getattr(sys.modules.get(module), name, None) for module, _, name in paths]
    used += [*factories.values(), builder, *{type(module) for module in task.modules()}]
    # A plugin that defines nothing to choose can only be there for what it does when imported.
    used += [m for m in load_plugins(config.plugins) if not any(map(inspect.isclass, _defined(m)))]
    code = _package_digests() | _user_digests(used)
    fingerprints = {split: _fingerprint(task, data, split) for split in SPLIT_NAMES}
    return Identity(plain, fingerprints, {name: [digest] for name, digest in code.items()})


def _fingerprint(task: Task, data: Any, split: Any) -> str | None:
    if isinstance(data, ImageData):
        return data.fingerprint(split)
    if not is_overridden(f"{split}_dataloader", data):
        return None
    with isolate_rng(include_cuda=False):  # so that an augmentation draws the same every time
        for seed in (torch.default_generator.manual_seed, np.random.seed, random.seed):
            seed(0)
        loader, total = getattr(data, f"{split}_dataloader")(), 0
        try:
            len(loader)
        except TypeError:  # it may have no end
            return None
        for (images, *_), labels in map(task.unpack, loader):
            # Summed over the samples, so that neither their order nor the batch size counts.
            rows = (
                [(images, labels)]
                if len(images) != len(labels)
                else zip(images, labels, strict=True)
            )
            total += sum(
                int(_digest(t.float().numpy(force=True).tobytes() for t in r), 16) for r in rows
            )
    return f"{total % 2**64:016x}"


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]


def _source(path: Path) -> bytes:
    """Without blank lines, lines of comment, or the kind of line ending."""
    lines = (line.rstrip() for line in path.read_bytes().splitlines())
    return b"\n".join(line for line in lines if line and not line.lstrip().startswith(b"#"))


@cache  # a file that is edited later is not what this process runs
def _package_digests() -> dict[str, str]:
    parts = {name: Path(rankpool.__file__).with_name(name) for name in _TRAINING_CODE}
    files = {name: sorted(p.rglob("*.py")) if p.is_dir() else [p] for name, p in parts.items()}
    return {f"rankpool/{name}": _digest(map(_source, own)) for name, own in files.items()}


def _user_digests(used: list[Any]) -> dict[str, str]:
    """Of the user's modules that define these objects, and of those that they import."""
    digests: dict[str, str] = {}
    waiting = [part for item in used for part in getattr(item, "__mro__", [item]) if part]
    while waiting:
        item = waiting.pop()
        module = (
            item
            if isinstance(item, ModuleType)
            else sys.modules.get(getattr(item, "__module__", ""))
        )
        if module is None or module.__name__.partition(".")[0] in _LIBRARIES:
            continue
        if module.__name__ == "__main__":  # a script or notebook holds the settings too
            if (
                hasattr(item, "__qualname__")
                and (name := f"__main__.{item.__qualname__}") not in digests
            ):
                digests[name] = _digest(repr(part).encode() for part in _essence(item, waiting))
        elif (name := module.__name__.rpartition("/")[2]) not in digests and getattr(
            module, "__file__", None
        ):
            # Kept on the import's own record, since the file may be edited while the module is not.
            spec: Any = module.__spec__ or module
            spec.rankpool_digest = getattr(spec, "rankpool_digest", None) or _digest(
                [_source(Path(str(module.__file__)))]
            )
            digests[name] = spec.rankpool_digest
            waiting += filter(_is_users, vars(module).values())
    return digests


def _is_users(value: Any) -> bool:
    is_code = inspect.ismodule(value) or inspect.isclass(value) or inspect.isfunction(value)
    module = inspect.getmodule(value) if is_code else None
    file = getattr(module, "__file__", None)
    return getattr(module, "__name__", "") == "__main__" or bool(file and owner(file) == "user")


def _defined(module: ModuleType) -> list[Any]:
    return [v for v in vars(module).values() if getattr(v, "__module__", None) == module.__name__]


def _essence(item: Any, referred: list[Any]) -> Iterator[Any]:
    """What a class or function does, without its source, which a worker process lacks."""
    if isinstance(item, type):
        for name, member in sorted(vars(item).items()):
            if name not in ("__doc__", "__module__", "__firstlineno__"):
                yield from _essence(
                    getattr(member, "fget", None) or getattr(member, "__func__", member), referred
                )
    elif inspect.isfunction(item):
        yield from _essence(
            (item.__code__, item.__defaults__, *(item.__kwdefaults__ or {}).values()), referred
        )
        for value in (item.__globals__[n] for n in item.__code__.co_names if n in item.__globals__):
            referred += [value] * _is_users(value)
            yield from () if callable(value) else _essence(value, referred)
    elif isinstance(item, CodeType):
        yield from (item.co_code, item.co_names, *_essence(item.co_consts, referred))
    elif isinstance(item, tuple | list):
        yield from (part for member in item for part in _essence(member, referred))
    elif isinstance(item, int | float | str):
        yield item
