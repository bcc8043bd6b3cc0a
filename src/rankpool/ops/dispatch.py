"""The entry to rank pooling: checks its arguments and takes the shortest route to a back end."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from rankpool.errors import InputError
from rankpool.ops import exporting, library, portable, reference
from rankpool.ops.fused import Fused, default_backend
from rankpool.ops.geometry import Window, check_input

BACKENDS = ("numba", "triton", "reference")
_SUM_TYPES = {
    torch.float32: torch.float32,
    torch.float64: torch.float64,
    torch.bfloat16: torch.float32,
    torch.float16: torch.float32,
}
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
# The short route asks torch's private state. A torch that lacks any of it takes the operator.
_QUESTIONS = (
    "_are_functorch_transforms_active",
    "_len_torch_dispatch_stack",
    "_is_tracing",
    "_has_storage",
)
_CAN_ASK = all(hasattr(torch._C, n) for n in _QUESTIONS) and hasattr(forward_ad, "_current_level")
_MOST_REMEMBERED = 1024
_remembered: dict[tuple[Any, ...], Fused] = {}  # eager calls that have passed the checks


def rank_pool(x: Tensor, weights: Tensor, window: Window, backend: str | None = None) -> Tensor:
    """Rank pooling with weights (m,) or (channels, m) of any length m, stretched to each window."""
    is_eager = _is_plain_eager(x, weights)
    if is_eager and (fused := _remembered.get(_signature(x, weights, window, backend))):
        return _run_eagerly(fused, x, weights)
    if isinstance(x, torch.fx.Proxy):
        return x.tracer.create_proxy("call_function", rank_pool, (x, weights, window, backend), {})
    check_input(x, window.dims)
    if x.dim() == window.dims + 1:
        return rank_pool(x.unsqueeze(0), weights, window, backend).squeeze(0)
    checked = _checked_weights(x, weights)
    if checked is not weights:
        return rank_pool(x, checked, window, backend)
    if backend is not None and backend not in BACKENDS:
        raise InputError(f"Unknown back end {backend!r}. Choose from {', '.join(BACKENDS)}.")
    if torch.jit.is_tracing():  # TorchScript cannot record the operator's symbolic sizes
        plain = portable if torch.onnx.is_in_onnx_export() else reference
        return plain.rank_pool(x, weights, window)
    if torch.compiler.is_exporting() and not (
        _CAN_ASK and torch._C._are_functorch_transforms_active()
    ):
        return exporting.pool(x, weights, *window, backend)
    if (backend or default_backend(x.device)) == "reference":
        return reference.rank_pool(x, weights, window)
    if not is_eager or x.is_meta:
        return library.pool(x, None, weights, *window, backend)
    fused = Fused(x, weights, window, backend)
    if x.is_cuda:
        fused.stretcher.keep_on(x.device)
    if len(_remembered) >= _MOST_REMEMBERED:
        _remembered.clear()
    _remembered[_signature(x, weights, window, backend)] = fused
    return _run_eagerly(fused, x, weights)


def _signature(x: Tensor, weights: Tensor, window: Window, backend: str | None) -> tuple[Any, ...]:
    of_weights = weights.shape, weights.dtype, weights.device
    return x.shape, x.stride(), x.dtype, x.device, of_weights, window, backend


def _run_eagerly(fused: Fused, x: Tensor, weights: Tensor) -> Tensor:
    if torch.is_grad_enabled() and (x.requires_grad or weights.requires_grad):
        return _apply_eagerly(x, weights, fused)
    return fused.forward(x, None, fused.table(weights))


def _checked_weights(x: Tensor, weights: Tensor) -> Tensor:
    """The weights in the type of the sums, if they and x can be pooled."""
    if x.dtype not in _SUM_TYPES:
        raise InputError(
            f"Rank pooling takes float16, bfloat16, float32 or float64, not {x.dtype}."
        )
    if not isinstance(weights, Tensor) or weights.is_complex():
        kind = weights.dtype if isinstance(weights, Tensor) else type(weights).__name__
        raise InputError(f"The weights must be a tensor of real numbers, not {kind}.")
    shape = weights.shape
    if len(shape) not in (1, 2) or shape[-1] == 0 or (len(shape) == 2 and shape[0] != x.shape[1]):
        raise InputError(
            f"For {x.shape[1]} channels the weights must be (ranks,) or ({x.shape[1]}, ranks), "
            f"got shape {tuple(shape)}."
        )
    if weights.device != x.device:
        raise InputError(f"The weights are on {weights.device}, but the input is on {x.device}.")
    wanted = _SUM_TYPES[x.dtype]
    return weights if weights.dtype == wanted else weights.to(wanted)


def _is_plain_eager(a: Tensor, b: Tensor) -> bool:
    """Whether these tensors hold real data, and nothing is tracing or transforming the call."""
    return (
        _CAN_ASK
        and not torch.compiler.is_compiling()
        and type(a) in _PLAIN_TYPES
        and type(b) in _PLAIN_TYPES
        and not torch._C._are_functorch_transforms_active()
        and not torch._C._len_torch_dispatch_stack()
        and not torch._C._is_tracing()
        and forward_ad._current_level < 0
        and torch._C._has_storage(a)
        and torch._C._has_storage(b)
    )


class _EagerPool(torch.autograd.Function):
    """Goes round the dispatcher, whose Python kernels cost more than pooling a small input does."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, fused: Fused) -> Tensor:
        ctx.save_for_backward(x, weights)
        ctx.fused, ctx.table = fused, fused.table(weights.detach())
        return fused.forward(x, None, ctx.table)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x, weights), fused = ctx.saved_tensors, ctx.fused
        if torch.is_grad_enabled() or not _is_plain_eager(grad, x):
            window = fused.problem.window
            return *library.unpool(grad, x, None, weights, *window, fused.backend), None
        return *fused.backward(grad, x, None, ctx.table), None


# `Function.apply` only adds checks for `torch.func`, which `_is_plain_eager` has made.
_apply_eagerly = super(torch.autograd.Function, _EagerPool).apply
