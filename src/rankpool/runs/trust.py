"""A run folder may come from anyone, so code that it names runs only if the caller names it too."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rankpool.errors import InputError
from rankpool.networks import list_networks
from rankpool.networks.blueprint import ORIGINAL
from rankpool.networks.external import is_external, own_module
from rankpool.pooling import list_pools


def require_code(model: Mapping[str, Any], given: Sequence[str], used: Sequence[str] = ()) -> None:
    """Refuse a task's settings that need code besides the plugins that the caller has `given`."""
    allowed = {Path(name).stem if name.endswith(".py") else name for name in given}
    classes = [name for name in _class_paths(model) if name.rpartition(".")[0] != "rankpool.tasks"]
    model = model.get("init_args", model)
    network = str(model.get("network", "convnet"))
    if network not in list_networks() and own_module(network):
        classes.append(network)
    lacking = [name for name in classes if name.rpartition(".")[0] not in allowed]
    files = {Path(name).stem: name for name in used if name.endswith(".py")}
    modules = [name.rpartition(".")[0] for name in lacking]
    if network not in list_networks() and not is_external(network):
        lacking.append(network)
    pools = (model.get("pool"), model.get("global_pool"))
    lacking += [name for name in pools if name not in (None, ORIGINAL, *list_pools())]
    if lacking:
        needed = dict.fromkeys([*used, *(files.get(module, module) for module in modules)])
        raise InputError(
            f"This run needs code that is not part of rankpool: {', '.join(map(repr, lacking))}. "
            f"If you trust that code, add --plugins {shlex.join(needed) or 'FILE'} "
            "(in Python, plugins=[...])."
        )


def _class_paths(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and "class_path" in value:
        yield str(value["class_path"])
    for item in (
        value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    ):
        yield from _class_paths(item)
