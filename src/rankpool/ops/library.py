"""The `torch.library` operators over the fused back ends, and their derivatives.

With the ranks held fixed, pooling is linear in x and in the weights. The `order` argument, whose
values decide the ranks in place of those of x, holds them fixed. So the derivatives of both
operators are again these two operators, to any order and in both modes.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from rankpool.ops.fused import Fused
from rankpool.ops.geometry import Window, is_channels_last
from rankpool.ops.problem import layout

SETTINGS = (
    "SymInt[] kernel_size, SymInt[] stride, SymInt[] padding, SymInt[] dilation, bool ceil_mode, "
    "str? backend"
)
_ARGUMENTS = f"Tensor x, Tensor? order, Tensor weights, {SETTINGS}"
_library = torch.library.Library("rankpool", "DEF")
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
_library.define(f"rank_pool({_ARGUMENTS}) -> Tensor", tags=_TAGS)
_library.define(f"rank_pool_backward(Tensor grad, {_ARGUMENTS}) -> (Tensor, Tensor)", tags=_TAGS)
pool = torch.ops.rankpool.rank_pool.default
unpool = torch.ops.rankpool.rank_pool_backward.default


def window_of(settings: tuple[Any, ...]) -> Window:
    kernel_size, stride, padding, dilation, ceil_mode, _ = settings
    return Window(tuple(kernel_size), tuple(stride), tuple(padding), tuple(dilation), ceil_mode)


def _check(x: Tensor, order: Tensor | None, weights: Tensor) -> None:
    """The kernels trust their pointers, and a saved graph may be given anything."""
    agrees = order is None or (order.shape, order.dtype) == (x.shape, x.dtype)
    agrees &= weights.dtype == torch.promote_types(x.dtype, torch.float32)
    agrees &= weights.device == x.device and weights.shape[:-1] in ((), x.shape[1:2])
    if not agrees:
        raise RuntimeError(
            f"rank_pool cannot pool {x.dtype} {tuple(x.shape)} on {x.device} with "
            f"{weights.dtype} weights {tuple(weights.shape)} on {weights.device}."
        )


def _pool(x: Tensor, order: Tensor | None, weights: Tensor, *settings: Any) -> Tensor:
    _check(x, order, weights)
    fused = Fused(x, weights, window_of(settings), settings[-1])
    return fused.forward(x, order, fused.table(weights))


def _unpool(
    grad: Tensor, x: Tensor, order: Tensor | None, weights: Tensor, *settings: Any
) -> tuple[Tensor, Tensor]:
    _check(x, order, weights)
    fused = Fused(x, weights, window_of(settings), settings[-1])
    grad = grad.to(x).expand(fused.problem.output_layout[0])
    return fused.backward(grad, x, order, fused.table(weights))


def _empty_like(x: Tensor, size: tuple[int, ...]) -> Tensor:
    return x.new_empty_strided(*layout(x.shape[0], x.shape[1], size, is_channels_last(x)))


@torch.library.register_fake(pool, lib=_library)
def _fake_pool(x: Tensor, order: Tensor | None, weights: Tensor, *settings: Any) -> Tensor:
    return _empty_like(x, window_of(settings).output_size(x.shape[2:]))


@torch.library.register_fake(unpool, lib=_library)
def _fake_unpool(
    grad: Tensor, x: Tensor, order: Tensor | None, weights: Tensor, *settings: Any
) -> tuple[Tensor, Tensor]:
    return _empty_like(x, tuple(x.shape[2:])), weights.new_empty(weights.shape)


class _Differentiable(Function):
    """An operator whose arguments are tensors, then `_Settings`."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        *tensors, ctx.settings = inputs
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)


class _Settings:
    """The arguments after the tensors, boxed so that `torch.func` does not look inside."""

    def __init__(self, values: tuple[Any, ...]):
        self.values = values


class _Pool(_Differentiable):
    @staticmethod
    def forward(x: Tensor, order: Tensor | None, weights: Tensor, settings: _Settings) -> Tensor:
        with torch._C._AutoDispatchBelowAutograd():
            return pool(x, order, weights, *settings.values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None:
            return None, None, None, None
        grad_x, grad_weights = unpool(grad, *ctx.saved_tensors, *ctx.settings.values)
        return grad_x, None, grad_weights, None

    @staticmethod
    def jvp(ctx: Any, dx: Tensor | None, _: Any, dweights: Tensor | None, __: Any) -> Any:
        x, order, weights = ctx.saved_tensors
        return _pool_tangent(x, order, weights, dx, dweights, ctx.settings.values)

    @staticmethod
    def vmap(
        info: Any, dims: Any, x: Tensor, order: Tensor | None, weights: Tensor, settings: _Settings
    ) -> Any:
        folded = _fold(info.batch_size, (x, order), dims[:2], weights, dims[2])
        return pool(*folded, *settings.values).unflatten(1, (info.batch_size, -1)), 1


class _Unpool(_Differentiable):
    @staticmethod
    def forward(
        grad: Tensor, x: Tensor, order: Tensor | None, weights: Tensor, settings: _Settings
    ) -> tuple[Tensor, Tensor]:
        with torch._C._AutoDispatchBelowAutograd():
            return unpool(grad, x, order, weights, *settings.values)

    @staticmethod
    def backward(ctx: Any, dx: Tensor | None, dweights: Tensor | None) -> Any:
        grad, x, order, weights = ctx.saved_tensors
        settings = ctx.settings.values
        grad_grad = None
        if ctx.needs_input_grad[0]:
            grad_grad = _pool_tangent(x, order, weights, dx, dweights, settings)
        grad_x, grad_weights = _unpool_tangent(grad, x, order, weights, dx, dweights, settings)
        return grad_grad, grad_x, None, grad_weights, None

    @staticmethod
    def jvp(
        ctx: Any, dgrad: Tensor | None, dx: Tensor | None, _: Any, dweights: Tensor | None, __: Any
    ) -> Any:
        grad, x, order, weights = ctx.saved_tensors
        settings = ctx.settings.values
        tangents = _unpool_tangent(grad, x, order, weights, dx, dweights, settings)
        from_grad = unpool(
            torch.zeros_like(grad) if dgrad is None else dgrad, x, order, weights, *settings
        )
        return tuple(_total(pair) for pair in zip(tangents, from_grad, strict=True))

    @staticmethod
    def vmap(
        info: Any,
        dims: Any,
        grad: Tensor,
        x: Tensor,
        order: Tensor | None,
        weights: Tensor,
        settings: _Settings,
    ) -> Any:
        folded = _fold(info.batch_size, (grad, x, order), dims[:3], weights, dims[3])
        grad_x, grad_weights = unpool(*folded, *settings.values)
        grad_weights = grad_weights.unflatten(0, (info.batch_size, -1))
        if weights.dim() - (dims[3] is not None) == 1:
            grad_weights = grad_weights.sum(1)
        return (grad_x.unflatten(1, (info.batch_size, -1)), grad_weights), (1, 0)


def _total(terms: Iterable[Tensor | None]) -> Tensor | None:
    present = [term for term in terms if term is not None]
    return sum(present[1:], present[0]) if present else None


def _pool_tangent(
    x: Tensor,
    order: Tensor | None,
    weights: Tensor,
    dx: Tensor | None,
    dweights: Tensor | None,
    settings: tuple[Any, ...],
) -> Tensor | None:
    """How `pool` changes with x and the weights."""
    ranks = x.detach() if order is None else order
    from_x = None if dx is None else pool(dx, ranks, weights, *settings)
    from_weights = None if dweights is None else pool(x, order, dweights, *settings)
    return _total([from_x, from_weights])


def _unpool_tangent(
    grad: Tensor,
    x: Tensor,
    order: Tensor | None,
    weights: Tensor,
    dx: Tensor | None,
    dweights: Tensor | None,
    settings: tuple[Any, ...],
) -> tuple[Tensor | None, Tensor | None]:
    """How `unpool` changes: its first result with the weights, and its second with x."""
    ranks = x.detach() if order is None else order
    return (
        None if dweights is None else unpool(grad, x, order, dweights, *settings)[0],
        None if dx is None else unpool(grad, dx, ranks, weights, *settings)[1],
    )


def _fold(
    size: int,
    maps: tuple[Tensor | None, ...],
    dims: tuple[int | None, ...],
    weights: Tensor,
    weights_dim: int | None,
) -> list[Any]:
    """Turn vmap's axis into more channels, each with weights of its own."""

    def in_front(tensor: Tensor, dim: int | None) -> Tensor:
        return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)

    folded: list[Any] = [
        None if tensor is None else in_front(tensor, dim).transpose(0, 1).flatten(1, 2)
        for tensor, dim in zip(maps, dims, strict=True)
    ]
    sets = in_front(weights, weights_dim)
    sets = sets.unsqueeze(1) if sets.dim() == 2 else sets
    return [*folded, sets.expand(-1, folded[0].shape[1] // size, -1).flatten(0, 1)]


def _register(operator: Any, kernel: Callable[..., Any], function: Any) -> None:
    def boxed(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        return *arguments[:-6], _Settings(arguments[-6:])

    _library.impl(operator, kernel, "CompositeExplicitAutograd")
    if hasattr(torch._C, "_AutoDispatchBelowAutograd"):
        for key in ("Autograd", "FuncTorchDynamicLayerFrontMode"):
            _library.impl(operator, lambda *arguments: function.apply(*boxed(arguments)), key)
        return
    # The public way serves neither `torch.func` nor forward mode.
    torch.library.register_autograd(
        operator,
        lambda ctx, *grads: (*function.backward(ctx, *grads), *[None] * 5),
        setup_context=lambda ctx, inputs, output: function.setup_context(
            ctx, boxed(inputs), output
        ),
        lib=_library,
    )


_register(pool, _pool, _Pool)
_register(unpool, _unpool, _Unpool)
