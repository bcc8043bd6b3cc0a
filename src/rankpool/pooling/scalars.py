"""Loading checkpoints that hold a scalar for a parameter of the shape (1,).

FSDP2 refuses scalar parameters, so no method has one. Checkpoints of version 0.1.0 do.
"""

from functools import cache
from typing import Any

from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

# What torch.optim keeps as a scalar for a parameter of any shape.
_COUNTERS = {"step", "mu_product", "eta", "mu"}


def reshape_scalars(layer: nn.Module, state_dict: dict[str, Any], prefix: str) -> None:
    """Give saved scalars their parameters' shape: here, and in any optimizer before it steps."""
    for name, parameter in layer.named_parameters(recurse=False):
        saved = state_dict.get(prefix + name)
        if isinstance(saved, Tensor) and saved.ndim == 0 and parameter.shape == (1,):
            state_dict[prefix + name] = saved.reshape(1)
            _install_hook()


@cache
def _install_hook() -> None:
    register_optimizer_step_pre_hook(_reshape_optimizer_state)


def _reshape_optimizer_state(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    for parameter, state in optimizer.state.items():
        if getattr(parameter, "shape", None) == (1,):
            for key in state.keys() - _COUNTERS:
                if isinstance(state[key], Tensor) and state[key].ndim == 0:
                    state[key] = state[key].reshape(1)
