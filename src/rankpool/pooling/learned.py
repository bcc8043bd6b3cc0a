"""Finding a model's pooling layers and what they learn."""

from typing import Any, Literal

from torch import Tensor, nn

from rankpool.checks import check_number
from rankpool.pooling.awp import LOGITS_LR, awp_layers
from rankpool.pooling.base import Pool
from rankpool.pooling.registry import is_registered_class

# Beyond this, as in a dense convolution, the entries would swamp a run's files.
MOST_ENTRIES = 8192

Rate = float | Literal["auto"] | None


def is_pool(module: nn.Module) -> bool:
    """Whether `module` is one of our layers, of a registered class, or made by `create_pool`."""
    return isinstance(module, Pool) or "pool_name" in vars(module) or is_registered_class(module)


def named_pools(model: nn.Module) -> dict[str, nn.Module]:
    """The model's pooling layers by name. A pool inside another counts as part of it."""
    if is_pool(model):
        return {"": model}
    pools: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        if is_pool(module) and not any(name.startswith(f"{outer}.") for outer in pools):
            pools[name] = module
    return pools


def learned_values(pool: nn.Module) -> dict[str, Tensor]:
    """Detached copies of what a layer has learned, in the form that its formula uses.

    A class chooses them with a `learned_values` method. Without one, they are its parameters,
    and in place of a huge one its mean and standard deviation.
    """
    choose: Any = getattr(pool, "learned_values", None)
    if choose is not None:
        values = choose()
    else:
        values = {}
        for name, value in pool.named_parameters():
            if value.numel() <= MOST_ENTRIES:
                values[name] = value
            else:
                values |= {f"{name}.mean": value.mean(), f"{name}.std": value.std()}
    return {name: value.detach().clone() for name, value in values.items()}


def rank_weights(pool: nn.Module) -> Tensor | None:
    """What a layer's `learned_values` method calls "weights". A parameter may be anything."""
    return learned_values(pool).get("weights") if hasattr(pool, "learned_values") else None


def pooling_parameters(model: nn.Module) -> set[nn.Parameter]:
    return {
        parameter
        for pool in named_pools(model).values()
        if not getattr(pool, "trains_with_network", False)
        for parameter in pool.parameters()
    }


def learns_only_logits(model: nn.Module) -> bool:
    """Whether the pooling has no parameters besides AWP's."""
    return pooling_parameters(model) <= {layer.logits for layer in awp_layers(model)}


def parameter_groups(model: nn.Module, pool_lr: Rate = "auto") -> list[dict[str, Any]]:
    """Split a model's parameters into the optimizer groups "network" and "pool".

    The second has no weight decay, which would pull AWP towards average pooling. It may be empty.
    A layer whose `trains_with_network` attribute is true, as `strided`'s convolution, stays in
    the first.

    Args:
        pool_lr: The second group's rate, or None for the optimizer's. "auto" is 0.1, which suits
            AWP's logits, or the optimizer's if the group holds anything else.
    """
    pooling = pooling_parameters(model)
    if pool_lr == "auto":
        # An empty group too, so that AWP can continue a max-pooling run's optimizer.
        pool_lr = LOGITS_LR if learns_only_logits(model) else None
    parameters = list(model.parameters())
    network = {"name": "network", "params": [p for p in parameters if p not in pooling]}
    pool = {"name": "pool", "params": [p for p in parameters if p in pooling], "weight_decay": 0.0}
    if pool_lr is not None:
        pool["lr"] = check_number("pool_lr", pool_lr, low=0)
    return [network, pool]
