"""Plain modules that ask the registry for their pooling."""

from rankpool.networks import convnet, resnet
from rankpool.networks.blueprint import Blueprint
from rankpool.networks.matching_head import MatchingHead
from rankpool.networks.pools import PoolFactory
from rankpool.networks.registry import (
    configured_network,
    create_network,
    list_networks,
    register_network,
    use_channels_last,
)

__all__ = [
    "Blueprint",
    "MatchingHead",
    "PoolFactory",
    "configured_network",
    "convnet",
    "create_network",
    "list_networks",
    "register_network",
    "resnet",
    "use_channels_last",
]
