"""The optimizer and its schedule, with groups of their own for the pooling and a backbone."""

import pkgutil
from collections.abc import Iterator
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LearningRateFinder
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from rankpool.classes import build, is_class_config
from rankpool.errors import InputError
from rankpool.signatures import keywords
from rankpool.tasks.schedules import WarmupCosine

DEFAULT_OPTIMIZER = "torch.optim.Adam"
AUTO_BACKBONE_SHARE = 0.1
# Arguments of schedulers that replace a group's rate, where others scale it.
_RATES = ("max_lr", "base_lr", "swa_lr")


def create_optimization(
    groups: list[dict[str, Any]], trainer: Trainer, optimizer: Any, scheduler: Any, interval: str
) -> dict[str, Any]:
    """What `configure_optimizers` returns, from a task's parameter groups and arguments."""
    groups = [{"name": str(place)} | group for place, group in enumerate(groups)]
    own_rates = group_rates(groups, trainer, scheduler)
    for group in groups:
        if own_rates.get(group["name"], "auto") == "auto":
            group.pop("lr", None)
    optimizer = _create_optimizer(optimizer, groups, trainer)
    arguments = scheduler.get("init_args", {}) if is_class_config(scheduler) else {}
    peak = arguments.get("max_lr", optimizer.defaults.get("lr"))
    for group in (group for group in optimizer.param_groups if group.get("name") == "backbone"):
        if own_rates["backbone"] == "auto":
            own_rates["backbone"] = group["lr"] = AUTO_BACKBONE_SHARE * peak
        group["lr_share"] = group["lr"] / peak if peak else 1.0  # for those that set rates later
    rates = [own_rates.get(group.get("name")) for group in optimizer.param_groups]
    if scheduler is None:
        return {"optimizer": optimizer}

    length = {"total_steps": _total_steps(trainer)} if follows_trainer(scheduler) else {}
    if is_class_config(scheduler):
        scheduler = _with_rates(scheduler, optimizer.defaults["lr"], rates)
        scheduler = build(scheduler, optimizer, **length)
    else:
        scheduler = scheduler(optimizer, **length)
    by_step = length or isinstance(scheduler, WarmupCosine)
    schedule = {"scheduler": scheduler, "interval": "step" if by_step else interval}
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


def group_rates(groups: list[dict[str, Any]], trainer: Trainer, scheduler: Any) -> dict[Any, Any]:
    """The groups' own rates, by name. What sets every rate replaces a default, but no choice."""
    setters = [f"The list lr_scheduler.{name}" for name in _listed_rates(scheduler)]
    if any(isinstance(c, LearningRateFinder) for c in trainer.callbacks):  # type: ignore[attr-defined]
        setters.append("LearningRateFinder")
    rated = {group.get("name"): group for group in groups if "lr" in group}
    for name, group in rated.items():
        if setters and not group.get("lr_is_default"):
            raise InputError(f"{setters[0]} sets every group's rate. Set model.{name}_lr to null.")
    return {} if setters else {name: group["lr"] for name, group in rated.items()}


def _listed_rates(config: Any) -> Iterator[str]:
    """A scheduler's arguments that have a rate for each group, and those of its parts."""
    if isinstance(config, list):
        for part in config:
            yield from _listed_rates(part)
    elif is_class_config(config):
        for name, value in config.get("init_args", {}).items():
            if name in _RATES and isinstance(value, list):
                yield name
            else:
                yield from _listed_rates(value)


def follows_trainer(scheduler: Any) -> bool:
    """Whether a scheduler takes `total_steps`, and has been given no length."""
    given = {}
    if is_class_config(scheduler):
        given, scheduler = (
            scheduler.get("init_args", {}),
            pkgutil.resolve_name(scheduler["class_path"]),
        )
    settings = keywords(scheduler).defaults | given if scheduler else {}
    return settings.get("total_steps", 0) is None and settings.get("epochs") is None


def _total_steps(trainer: Trainer) -> int:
    if trainer.max_epochs == -1 and trainer.max_steps == -1:
        raise InputError("This schedule needs an end. Set trainer.max_epochs or trainer.max_steps.")
    is_trial = trainer.lightning_module is None  # a run tries its settings before it trains
    return 1000 if is_trial else int(trainer.estimated_stepping_batches)


def _create_optimizer(config: Any, groups: list[dict[str, Any]], trainer: Trainer) -> Optimizer:
    """It takes its one-kernel form, unless that has been decided."""
    if callable(config):
        return config(groups)
    config = config or {"class_path": DEFAULT_OPTIMIZER}
    chosen = any(config.get("init_args", {}).get(key) is not None for key in ("fused", "foreach"))
    # A fused optimizer unscales float16's gradients itself, too late for clipping.
    clips = trainer.gradient_clip_val and trainer.precision == "16-mixed"
    fuses = "fused" in keywords(pkgutil.resolve_name(config["class_path"])) and not (
        chosen or clips
    )
    optimizer = build(config, groups, **({"fused": True} if fuses else {}))
    if trainer.precision == "bf16-mixed":  # nothing is scaled, yet Lightning would refuse to clip
        optimizer._step_supports_amp_scaling = False
    return optimizer


def _with_rates(config: Any, lr: float, rates: list[float | None]) -> Any:
    """Scale a scheduler's own rates for each group that has one, so that this is its peak."""
    if isinstance(config, list):
        return [_with_rates(item, lr, rates) for item in config]
    if set(rates) == {None} or not is_class_config(config):
        return config
    given = config.get("init_args", {})
    arguments = {name: _with_rates(value, lr, rates) for name, value in given.items()}
    for name in given.keys() & _RATES:
        share = given[name] / given.get("max_lr", lr)
        arguments[name] = [given[name] if rate is None else rate * share for rate in rates]
    return config | {"init_args": arguments}
