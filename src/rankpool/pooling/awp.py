"""Adaptive Weighted Pooling (Zhao and He)."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from rankpool.checks import check_choice, check_count, check_flag
from rankpool.errors import InputError
from rankpool.ops import rank_pool
from rankpool.ops.geometry import Size, Window, check_input, whole_map
from rankpool.pooling.base import Pool, WindowPool, at_least_float32, map_size
from rankpool.pooling.maxima import blend_weights
from rankpool.pooling.registry import register_pool

Init = str | Sequence[float] | Sequence[Sequence[float]] | Tensor
Sharing = Literal["layer", "channel", "network"]

NEAR_MAX = 0.98
LOGITS_LR = 0.1
PHASE_KEY = "pretraining"
# Its softmax is exactly 0 in every dtype, yet unlike -inf it survives weight decay.
_ZERO_WEIGHT_LOGIT = -1e4


class AWPool(Pool):
    """The base of the AWP layers: sort each window, largest first, and sum it with `weights`.

    Attributes:
        logits: The parameter, of shape (n,) or (channels, n) for windows of n cells.
        replaces: The pooling that the layer stands in for, "max" or "avg".
        pretraining: While true, the layer computes exactly what it replaces, and the logits
            get a zero gradient. The state dict then has an entry that says so.
        has_default_start: Whether nobody has chosen or loaded the logits' start.
        shared: Whether `share_weights` ties these logits to those of other layers.
    """

    replaces: Literal["max", "avg"] = "max"
    pretraining: bool = False
    has_default_start: bool = False
    shared: bool = False

    def _create_logits(self, ranks: int, init: Init | None, channels: int | None) -> None:
        shape = (ranks,) if channels is None else (check_count("channels", channels), ranks)
        self.logits = nn.Parameter(torch.empty(shape))
        self.init = init if isinstance(init, str | None) else _as_weights(init).tolist()
        self.reset_parameters()

    @property
    def weights(self) -> Tensor:
        """The weight of each rank, largest value first: the softmax of the logits."""
        return at_least_float32(self.logits).softmax(-1)

    def set_weights(self, init: Init) -> None:
        """Overwrite the logits in place. Takes the same values as the constructor's `init`."""
        with torch.no_grad():
            self.logits.copy_(_initial_logits(init, self.logits.shape))
        self.has_default_start = False

    def reset_parameters(self) -> None:
        self.set_weights(self.init or "geometric")
        self.has_default_start = self.init is None

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *rest: Any) -> None:
        super()._save_to_state_dict(destination, prefix, *rest)
        if self.pretraining:  # only then, so that a trained layer's state is its logits alone
            destination[prefix + PHASE_KEY] = torch.tensor(True)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if prefix + "logits" in state_dict:
            self.pretraining = bool(state_dict.pop(prefix + PHASE_KEY, False))
            self.has_default_start = False
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def learned_values(self) -> dict[str, Tensor]:
        return {"weights": self.weights}

    def _pool(self, x: Tensor, window: Window) -> Tensor:
        weights = self.weights
        if self.pretraining:
            zero = 0 * weights.sum()  # keeps the logits in the graph, as DDP requires
            weights = blend_weights(float(self.replaces == "max"), x, window) + zero
        return rank_pool(x, weights, window)

    def extra_repr(self) -> str:
        channels = f", channels={len(self.logits)}" if self.logits.ndim == 2 else ""
        return super().extra_repr() + channels


class _WindowAWPool(AWPool, WindowPool):
    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        dilation: Size = 1,
        ceil_mode: bool = False,
        init: Init | None = None,
        channels: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, padding, dilation, ceil_mode)
        self._create_logits(self.window.cells, init, channels)

    def forward(self, x: Tensor, window: Window | None = None) -> Tensor:
        """Pool `x`, in `window` if the geometry depends on the input, else in the layer's own."""
        return self._pool(x, self.window if window is None else window)


class AWPool1d(_WindowAWPool):
    """AWP with the windows of `torch.nn.MaxPool1d`. The arguments are those of `AWPool2d`."""

    dims = 1


class AWPool2d(_WindowAWPool):
    """Sort each window, largest first, and sum it with learned softmax weights.

    The windows and the output's shape are those of `torch.nn.MaxPool2d`. Among equal values the
    earlier cell takes the better rank. Padding is never a value: a window with fewer real cells
    uses the weights stretched to that many ranks.

    Args:
        init: "geometric" (each rank has half the weight of the one before), "gaussian" (standard
            normal logits, as in the paper), "avg", "max" (0.98 on the top rank), "exact_max"
            (saturated, so it never trains), or weights that sum to 1. By default "geometric", and
            near what the layer replaces if it fine-tunes.
        channels: If given, each of this many channels has its own weights.
    """

    dims = 2


class AWPool3d(_WindowAWPool):
    """AWP with the windows of `torch.nn.MaxPool3d`. The arguments are those of `AWPool2d`."""

    dims = 3


class GlobalAWPool2d(AWPool):
    """AWP with one window over the whole map, from (N, C, H, W) to (N, C, 1, 1).

    Args:
        size: The map that has one weight for each cell. On any other, the weights are stretched.
        init: As for `AWPool2d`.
        channels: As for `AWPool2d`.
    """

    replaces = "avg"

    def __init__(
        self, size: Size = (7, 7), init: Init = "avg", channels: int | None = None
    ) -> None:
        super().__init__()
        self.size = map_size("size", size)
        self._create_logits(math.prod(self.size), init, channels)

    def forward(self, x: Tensor) -> Tensor:
        check_input(x, 2)
        return self._pool(x, whole_map(x.shape[-2:]))

    def extra_repr(self) -> str:
        return f"size={self.size}{super().extra_repr()}"


@register_pool("awp", source="Zhao and He")
def create_awp(
    channels: int | None,
    init: Init | None = None,
    sharing: Sharing = "layer",
    frozen: bool = False,
    **window: Any,
) -> AWPool:
    """Sorted window times learned softmax weights."""
    return build_awp(AWPool2d, channels, sharing, frozen, init=init, **window)


@register_pool("global_awp", source="Zhao and He", is_global=True)
def create_global_awp(
    channels: int | None,
    size: Size = (7, 7),
    init: Init = "avg",
    sharing: Sharing = "layer",
    frozen: bool = False,
) -> AWPool:
    """AWP over the whole map, of any size."""
    return build_awp(GlobalAWPool2d, channels, sharing, frozen, init=init, size=size)


def build_awp(
    layer: type[_WindowAWPool | GlobalAWPool2d],
    channels: int | None,
    sharing: Sharing = "layer",
    frozen: bool = False,
    **arguments: Any,
) -> AWPool:
    """Build an AWP layer of any kind from the registry's options."""
    check_choice("sharing", sharing, ("layer", "channel", "network"))
    pool = layer(channels=channels if sharing == "channel" else None, **arguments)
    pool.shared = sharing == "network"
    pool.logits.requires_grad_(not check_flag("frozen", frozen))
    return pool


def awp_layers(model: nn.Module) -> list[AWPool]:
    return [module for module in model.modules() if isinstance(module, AWPool)]


def share_weights(model: nn.Module) -> None:
    """Tie the logits of the layers that were made with `sharing="network"`.

    Layers share if they have as many ranks and replace the same pooling. Call this before
    building the optimizer.
    """
    first: dict[tuple[torch.Size, str], nn.Parameter] = {}
    for module in awp_layers(model):
        if module.shared:
            module.logits = first.setdefault((module.logits.shape, module.replaces), module.logits)


def _initial_logits(init: Init, shape: torch.Size) -> Tensor:
    ranks = shape[-1]
    if isinstance(init, str):
        check_choice("init", init, ("geometric", "gaussian", "avg", "max", "exact_max"))
        if init == "geometric":
            return (-math.log(2) * torch.arange(ranks)).clamp(min=_ZERO_WEIGHT_LOGIT)
        if init == "gaussian":
            return torch.randn(shape)
        if init == "avg" or ranks == 1:
            return torch.zeros(shape)
        top = NEAR_MAX if init == "max" else 1.0
        # Equal shares for the next three ranks and ever less beyond, so that a large window stays
        # as near its maximum as a 2x2 one.
        rest = [1 / max(rank - 2, 1) ** 2 for rank in range(1, ranks)]
        unit = (1 - top) / sum(rest)
        init = [top] + [unit * share for share in rest]
    weights = _as_weights(init)
    if weights.shape not in (shape, shape[-1:]):
        raise InputError(
            f"init has the shape {tuple(weights.shape)}, but the layer's weights have "
            f"{tuple(shape)}: one for each cell of the window."
        )
    # The tolerance admits thirds typed as 0.33.
    if not ((weights >= 0).all() and ((weights.sum(-1) - 1).abs() < 0.02).all()):
        raise InputError(f"init's weights must be non-negative and sum to 1, not {init!r}.")
    return (weights / weights.amax(-1, keepdim=True)).log().clamp(min=_ZERO_WEIGHT_LOGIT)


def _as_weights(init: Init) -> Tensor:
    try:
        return torch.as_tensor(init, dtype=torch.float64, device="cpu").detach()
    except (TypeError, ValueError):
        raise InputError(f"init must be a name or a list of weights, not {init!r}.") from None
