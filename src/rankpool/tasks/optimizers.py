"""The optimizer and its schedule, with a group of its own for the pooling."""

import pkgutil
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LearningRateFinder
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from rankpool.classes import build, is_class_config
from rankpool.errors import InputError
from rankpool.pooling import parameter_groups
from rankpool.signatures import keywords

DEFAULT_OPTIMIZER = "torch.optim.Adam"
# Arguments of schedulers that replace a group's rate, where others scale it.
_RATES = ("max_lr", "base_lr", "swa_lr")


def create_optimization(
    model: nn.Module,
    trainer: Trainer,
    pool_lr: float | None,
    optimizer: Any,
    scheduler: Any,
    interval: str,
) -> dict[str, Any]:
    """What `configure_optimizers` returns, from a task's arguments."""
    if pool_lr is not None and any(isinstance(c, LearningRateFinder) for c in trainer.callbacks):  # type: ignore[attr-defined]
        raise InputError("LearningRateFinder sets one rate for all. Set model.pool_lr to null.")
    groups = parameter_groups(model, pool_lr)
    if callable(optimizer):
        optimizer = optimizer(groups)
    else:
        config = optimizer or {"class_path": DEFAULT_OPTIMIZER}
        optimizer = build(config, groups, **({"fused": True} if _fuses(config, trainer) else {}))
    if scheduler is None:
        return {"optimizer": optimizer}
    if is_class_config(scheduler):
        scheduler = build(_with_pool_rates(scheduler, optimizer.defaults["lr"], pool_lr), optimizer)
    else:
        scheduler = scheduler(optimizer)
    schedule = {"scheduler": scheduler, "interval": interval}
    if isinstance(scheduler, ReduceLROnPlateau):
        monitor = getattr(
            scheduler, "monitor", "val/acc" if scheduler.mode == "max" else "val/loss"
        )
        schedule["monitor"] = monitor
        if monitor.startswith("val"):  # or it would step on a score that it has seen before
            schedule["frequency"] = trainer.check_val_every_n_epoch
            if interval != "epoch" or not schedule["frequency"] or not trainer.limit_val_batches:
                raise InputError(
                    f"ReduceLROnPlateau follows {monitor}, so it needs validation that goes by "
                    "epochs, and scheduler_interval=epoch."
                )
    return {"optimizer": optimizer, "lr_scheduler": schedule}


def _fuses(config: dict[str, Any], trainer: Trainer) -> bool:
    """Whether to take the optimizer's one-kernel form."""
    chosen = any(config.get("init_args", {}).get(key) is not None for key in ("fused", "foreach"))
    # Lightning refuses to clip for a fused optimizer under mixed precision.
    clips = trainer.gradient_clip_val and trainer.precision.endswith("mixed")
    return "fused" in keywords(pkgutil.resolve_name(config["class_path"])) and not (chosen or clips)


def _with_pool_rates(config: Any, lr: float, pool_lr: float | None) -> Any:
    """Scale a scheduler's own rates for the pooling, so that its peak is `pool_lr`."""
    if isinstance(config, list):
        return [_with_pool_rates(item, lr, pool_lr) for item in config]
    if pool_lr is None or not is_class_config(config):
        return config
    given = config.get("init_args", {})
    arguments = {name: _with_pool_rates(value, lr, pool_lr) for name, value in given.items()}
    for name in given.keys() & _RATES:
        if isinstance(given[name], list):
            raise InputError(f"lr_scheduler.{name} has the pooling's rate, and so has pool_lr.")
        arguments[name] = [given[name], pool_lr * (given[name] / given.get("max_lr", lr))]
    return config | {"init_args": arguments}
