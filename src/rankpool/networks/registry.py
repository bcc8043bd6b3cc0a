"""Networks by name."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch import nn

from rankpool.checks import check_choice
from rankpool.classes import typed
from rankpool.network_names import is_external
from rankpool.networks.blueprint import Blueprint
from rankpool.networks.external import external_network
from rankpool.plugins import check_free
from rankpool.pooling import share_weights
from rankpool.pooling.swap.probe import input_shapes
from rankpool.signatures import check_options, keywords

Builder = TypeVar("Builder", bound=Callable[..., nn.Module])

_builders: dict[str, Callable[..., nn.Module]] = {}


def register_network(name: str) -> Callable[[Builder], Builder]:
    """Register a class or function that takes a `Blueprint`, then its options as keywords."""

    def register(builder: Builder) -> Builder:
        check_free(name, builder, _builders.get(name))
        _builders[name] = builder
        return builder

    return register


def list_networks() -> list[str]:
    """The registered names, in alphabetical order."""
    return sorted(_builders)


def find_builder(name: object) -> Callable[..., nn.Module] | None:
    return _builders.get(str(name))


def create_network(name: str, blueprint: Blueprint, /, **options: Any) -> nn.Module:
    """Build a registered network, `timm/NAME`, `torchvision/NAME` or `my_module.MyNet`."""
    if name not in _builders and is_external(name):
        network = external_network(name, blueprint, **options)
    else:
        others = ["timm/NAME", "torchvision/NAME", "my_module.MyNet"]
        check_choice("network", name, list_networks() + others)
        builder = _builders[name]
        check_options(
            f"the network {name!r}", options, dict([*keywords(builder).defaults.items()][1:])
        )
        for key, value in options.items():
            options[key] = typed(f"model.network_options.{key}", value, keywords(builder)[key].hint)
        network = builder(blueprint, **options)
    share_weights(network)
    return network


def use_channels_last(network: nn.Module, shape: tuple[int, int, int] | None) -> None:
    """Lay the convolutions out as our batches are, or else the batches as the network needs.

    Args:
        shape: Of the images to try the network on, if it is someone else's.
    """
    convolutions: Any = nn.ModuleList(m for m in network.modules() if isinstance(m, nn.Conv2d))
    # With AVX2, oneDNN's channels-last backward pass for these corrupts the heap (torch 2.14).
    if not any(c.kernel_size == (1, 1) != c.stride and c.in_channels < 8 for c in convolutions):
        convolutions.to(memory_format=torch.channels_last)
        with suppress(RuntimeError):  # `view` cannot flatten such maps; other faults come again
            if shape:
                images = torch.zeros(2, *shape).to(memory_format=torch.channels_last)
                input_shapes(network, [], images)
            return
    convolutions.to(memory_format=torch.contiguous_format)
    network.register_forward_pre_hook(_contiguous)


def _contiguous(network: nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    return inputs[0].clone(memory_format=torch.contiguous_format)
