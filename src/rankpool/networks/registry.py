"""Networks by name."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import nn

from rankpool.errors import InputError
from rankpool.networks.pools import PoolFactory
from rankpool.pooling import share_weights
from rankpool.pooling.checks import check_choice

Builder = TypeVar("Builder", bound=Callable[..., nn.Module])


@dataclass(frozen=True)
class Blueprint:
    """What a network is built for.

    Attributes:
        outputs: The number of classes, or None for an encoder that returns embeddings (N, D).
        restoring: A checkpoint will overwrite the weights, so none need downloading.
    """

    channels: int
    size: tuple[int, int]
    outputs: int | None
    pools: PoolFactory
    restoring: bool = False


_builders: dict[str, Callable[..., nn.Module]] = {}


def register_network(name: str) -> Callable[[Builder], Builder]:
    """Register a class or function that takes a `Blueprint`, then its options as keywords."""

    def register(builder: Builder) -> Builder:
        if name in _builders:
            raise InputError(f"The network name {name!r} is already registered.")
        _builders[name] = builder
        return builder

    return register


def create_network(name: str, blueprint: Blueprint, **options: Any) -> nn.Module:
    check_choice("network", name, sorted(_builders))
    accepted = list(inspect.signature(_builders[name]).parameters)[1:]
    for option in options:
        check_choice(f"option of the network {name!r}", option, accepted)
    network = _builders[name](blueprint, **options)
    share_weights(network)
    return network
