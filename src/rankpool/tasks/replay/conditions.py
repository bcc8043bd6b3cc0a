"""What a graph would skip or fix: hooks, Python's state, and the optimizer's settings."""

import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback
from torch import Tensor
from torch.nn.modules import module as torch_modules
from torchmetrics import Metric

_KNOWN = ("torch.nn.modules.", "torch.optim.", "rankpool.", "torchmetrics.")
_SHARED_HOOKS = (
    *("on_before_backward", "on_after_backward"),
    *("on_before_zero_grad", "on_before_optimizer_step"),
)
_TASK_HOOKS = ("backward", "optimizer_step", "optimizer_zero_grad", "configure_gradient_clipping")
_PLAIN = frozenset((bool, int, float, str, type(None)))


def obstacle(task: Any, base: type) -> str | None:
    """Say what rules out replay, if anything does."""
    trainer = task.trainer
    if trainer.world_size > 1 or trainer.model is not task:
        return "the run is distributed"
    if trainer.precision not in ("32-true", "bf16-mixed"):
        return f"precision is {trainer.precision}"
    if trainer.accumulate_grad_batches > 1:
        return "gradients are accumulated"
    if torch.is_anomaly_enabled():
        return "anomaly detection is on"
    if not task.automatic_optimization or not _is_known(task.training_step):
        return f"{type(task).__name__} has its own training_step"
    for hook in (*_SHARED_HOOKS, *_TASK_HOOKS):
        if _overrides(task, base, hook):
            return f"{type(task).__name__} has its own {hook}"
    for callback in trainer.callbacks:
        captured = ["on_before_optimizer_step"] * getattr(callback, "capturable", False)
        for hook in (hook for hook in _SHARED_HOOKS if hook not in captured):
            if _overrides(callback, Callback, hook):
                return f"{type(callback).__name__} has the hook {hook}"
    try:
        return _optimizer_obstacle(trainer.optimizers[0]) or _module_obstacle(task)
    except AttributeError:  # torch has no public list of hooks
        return f"the hooks of torch {torch.__version__} cannot be listed"


def _is_known(code: Any) -> bool:
    return getattr(code, "__module__", "").startswith(_KNOWN)


def _overrides(owner: Any, base: type, hook: str) -> bool:
    return getattr(getattr(owner, hook), "__func__", None) is not getattr(base, hook)


def _optimizer_obstacle(optimizer: Any) -> str | None:
    on_device = all(g.get("fused") or g.get("capturable") for g in optimizer.param_groups)
    if not (on_device and _is_known(optimizer)):
        return f"{type(optimizer).__name__} is not one of torch's fused or capturable optimizers"
    own = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    shared = sys.modules[torch.optim.Optimizer.__module__]
    hooks = (*own, shared._global_optimizer_pre_hooks, shared._global_optimizer_post_hooks)
    is_ours = all(_is_known(hook) for kind in hooks for hook in kind.values())
    return None if is_ours else "the optimizer has hooks"


def _module_obstacle(task: Any) -> str | None:
    kinds = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    if any(getattr(torch_modules, f"_global{kind}") for kind in kinds):
        return "all modules have hooks"
    for name, module in task.named_modules():
        # Other people's modules may keep state where we cannot see it, so they must opt in.
        if not getattr(module, "capturable", module is task or _is_known(module)):
            return f"{type(module).__name__} is not marked capturable"
        if any(getattr(module, kind) for kind in kinds):
            return f"{name or 'the task'} has hooks"
    for name, parameter in task.named_parameters():
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            return f"{name} has hooks"
    return None


def fixed_facts(task: Any) -> list[tuple[str, Any]]:
    """The named values that a graph would keep: numbers, modes, and where each tensor lies."""
    optimizer = task.trainer.optimizers[0]
    tables = [task.hparams]
    for module in task.modules():
        if not isinstance(module, Metric):
            tables += vars(module), module._parameters, module._buffers
    facts: list[tuple[str, Any]] = [("the optimizer's state", id(optimizer.state))]
    for table in tables:
        for name, value in table.items():
            if type(value) in _PLAIN:
                facts.append((name, value))
            elif isinstance(value, Tensor):
                facts.append((name, (value.data_ptr(), value.requires_grad)))
    for group in optimizer.param_groups:
        facts += [entry for entry in group.items() if entry[0] not in ("lr", "params")]
    return facts


def changed(before: list[tuple[str, Any]], after: list[tuple[str, Any]]) -> str:
    pairs = zip(before, after, strict=False)
    return next((new[0] for old, new in pairs if old != new), "the task")


class _Spy:
    def __init__(self, trainer: Any, asked: list[str]) -> None:
        self._trainer, self._asked = trainer, asked

    def __getattr__(self, name: str) -> Any:
        self._asked.append(name)
        return getattr(self._trainer, name)


def watched(task: Any, step: Callable[[], Any]) -> tuple[Any, str | None]:
    """Take the step, and say what it did that a replay would not."""

    def host_draws() -> Any:
        of_torch = task.device.type != "cpu" and torch.get_rng_state().tolist()
        _, keys, *places = np.random.get_state()
        return random.getstate(), np.asarray(keys).tolist(), places, of_torch

    trainer, draws = task.trainer, host_draws()
    asked: list[str] = []
    task.trainer = _Spy(trainer, asked)
    try:
        results = step()
    finally:
        task.trainer = trainer
    if asked:
        return results, "the step logs, or reads the trainer's progress"
    return results, "the step draws random numbers on the host" if host_draws() != draws else None
