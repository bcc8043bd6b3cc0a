"""The optimizer that a config describes, with a group of its own for the pooling."""

import inspect
import pkgutil
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from rankpool.errors import InputError
from rankpool.pooling import parameter_groups

# A class and its arguments, as LightningCLI writes them: {"class_path": ..., "init_args": {...}}.
ClassConfig = dict[str, Any]


def create_optimizer(
    model: nn.Module, config: ClassConfig | None, pool_lr: float | None, fuse: bool
) -> Optimizer:
    """Build the optimizer, Adam by default. `fuse` takes its one-kernel form where it has one."""
    config = config or {"class_path": "torch.optim.Adam"}
    arguments = dict(config.get("init_args", {}))
    accepted = inspect.signature(pkgutil.resolve_name(config["class_path"])).parameters
    chosen = any(arguments.get(key) is not None for key in ("fused", "foreach"))
    if fuse and "fused" in accepted and not chosen:
        arguments["fused"] = True
    return _instantiate(config["class_path"], parameter_groups(model, pool_lr), arguments)


def create_scheduler(optimizer: Optimizer, config: ClassConfig) -> LRScheduler:
    return _instantiate(config["class_path"], optimizer, config.get("init_args", {}))


def _instantiate(class_path: str, first: Any, arguments: dict[str, Any]) -> Any:
    try:
        return pkgutil.resolve_name(class_path)(first, **arguments)
    except (TypeError, ValueError) as error:
        raise InputError(f"Cannot build {class_path}: {error}") from error
