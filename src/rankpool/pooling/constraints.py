"""Projected gradient descent, with nothing to add to a training loop."""

import weakref
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

_layers: "weakref.WeakValueDictionary[int, Constrained]" = weakref.WeakValueDictionary()


class Constrained(nn.Module):
    """A layer whose `project` runs after each step of any optimizer that holds its parameters.

    A subclass applies the same projection in `forward`, so its output is valid after any other
    kind of update too.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _watch(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _watch(self)  # a copy or an unpickled layer

    def project(self) -> None:
        """Move the stored parameters, in place, to valid values."""
        raise NotImplementedError


def clip(values: Tensor, low: float, high: float | None = None) -> Tensor:
    """`clamp` with a gradient on the bounds, which torch's lacks: a value can leave them again."""
    clipped = values.detach().clamp(low, high)
    return torch.where(clipped == values, values, clipped)


def _watch(layer: Constrained) -> None:
    _install_hook()
    _layers[id(layer)] = layer


@cache
def _install_hook() -> None:
    register_optimizer_step_post_hook(_project_after_step)


def _project_after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    layers = [reference() for reference in _layers.valuerefs()]  # a snapshot, safe under threads
    if not layers:
        return
    stepped = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    with torch.no_grad():
        for layer in layers:
            if layer is not None and any(id(value) in stepped for value in layer.parameters()):
                layer.project()
