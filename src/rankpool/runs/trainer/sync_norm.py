"""Synchronised batch norm on the CPU, where torch's own does not run."""

from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import TorchSyncBatchNorm
from torch import Tensor, distributed, nn
from torch.overrides import TorchFunctionMode


class CPUSyncBatchNorm(TorchSyncBatchNorm):
    def apply(self, model: nn.Module) -> nn.Module:
        mode, self.hooks = _Synchronising(), []
        for norm in (module for module in model.modules() if hasattr(module, "running_mean")):
            self.hooks += [
                norm.register_forward_pre_hook(lambda *_: mode.__enter__() and None),
                norm.register_forward_hook(
                    lambda *_: mode.__exit__(None, None, None), always_call=True
                ),
            ]
        return model

    def revert(self, model: nn.Module) -> nn.Module:
        for hook in getattr(self, "hooks", ()):
            hook.remove()
        return model


class _Synchronising(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm and kwargs["training"] and distributed.is_initialized():
            return _batch_norm(*args, **kwargs)
        return func(*args, **kwargs or {})


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _SumOverRanks.apply(gradient)


def _batch_norm(x: Tensor, running_mean: Any, running_var: Any, **norm: Any) -> Tensor:
    dims, shape = [0, *range(2, x.ndim)], [-1] + [1] * (x.ndim - 2)
    values = x.to(torch.promote_types(x.dtype, torch.float32))
    own_count = values.new_tensor([x.numel() // x.shape[1]])
    sums, count = _SumOverRanks.apply(torch.cat([values.sum(dims), own_count])).split(x.shape[1])
    mean = sums / count.detach()
    centred = values - mean.view(shape)
    variance = _SumOverRanks.apply(centred.square().sum(dims)) / count.detach()
    if running_mean is not None:
        with torch.no_grad():
            running_mean.lerp_(mean, norm["momentum"])
            running_var.lerp_(variance * count / (count - 1), norm["momentum"])
    y = centred * (variance + norm["eps"]).rsqrt().view(shape)
    if norm["weight"] is not None:
        y = y * norm["weight"].view(shape) + norm["bias"].view(shape)
    return y.to(x.dtype)
