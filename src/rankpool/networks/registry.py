"""Networks by name."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from rankpool.errors import InputError
from rankpool.networks.blueprint import Blueprint
from rankpool.networks.external import external_network, is_external
from rankpool.networks.pools import PoolFactory
from rankpool.pooling import share_weights
from rankpool.pooling.checks import check_choice

Builder = TypeVar("Builder", bound=Callable[..., nn.Module])

_builders: dict[str, Callable[..., nn.Module]] = {}
# By the type of an option's default: the types that it takes, and their name.
_KINDS: dict[type, tuple[tuple[type, ...], str]] = {
    bool: ((bool,), "true or false"),
    int: ((int,), "a whole number"),
    float: ((int, float), "a number"),
    tuple: ((list, tuple), "a list, such as [32, 64]"),
}


def register_network(name: str) -> Callable[[Builder], Builder]:
    """Register a class or function that takes a `Blueprint`, then its options as keywords."""

    def register(builder: Builder) -> Builder:
        if name in _builders:
            raise InputError(f"The network name {name!r} is already registered.")
        _builders[name] = builder
        return builder

    return register


def list_networks() -> list[str]:
    """The registered names, in alphabetical order."""
    return sorted(_builders)


def create_network(name: str, blueprint: Blueprint, /, **options: Any) -> nn.Module:
    """Build a registered network, `timm/NAME`, `torchvision/NAME` or `my_module.MyNet`."""
    if name not in _builders and is_external(name):
        network = external_network(name, blueprint, **options)
    else:
        others = ["timm/NAME", "torchvision/NAME", "my_module.MyNet"]
        check_choice("network", name, list_networks() + others)
        _check_options(name, options)
        network = _builders[name](blueprint, **options)
    share_weights(network)
    return network


def _check_options(name: str, options: dict[str, Any]) -> None:
    _, *parameters = inspect.signature(_builders[name]).parameters.values()
    defaults = {parameter.name: parameter.default for parameter in parameters}
    for option, value in options.items():
        check_choice(f"option of the network {name!r}", option, defaults)
        types, kind = _KINDS.get(type(defaults[option]), ((), ""))
        if types and value is not None and type(value) not in types:
            raise InputError(f"model.network_options.{option} must be {kind}, not {value!r}.")


def configured_network(
    settings: Mapping[str, Any],
    shape: tuple[int, int, int],
    outputs: int | None,
    seed: int = 0,
    restoring: bool = False,
) -> nn.Module:
    """The network that a task's settings describe, for images of (channels, height, width)."""
    pools = PoolFactory(
        settings["pool"],
        settings["pool_options"] or {},
        settings["global_pool"],
        settings["global_pool_options"] or {},
        seed,
    )
    blueprint = Blueprint(shape[0], shape[1:], outputs, pools, restoring)
    return create_network(settings["network"], blueprint, **settings["network_options"] or {})


def use_channels_last(model: nn.Module) -> None:
    """Lay the convolutions' weights out as the batches are."""
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            module.to(memory_format=torch.channels_last)
