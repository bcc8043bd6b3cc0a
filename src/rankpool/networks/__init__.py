"""Plain modules that ask the registry for their pooling."""

from rankpool.networks import convnet, resnet
from rankpool.networks.matching_head import MatchingHead
from rankpool.networks.pools import PoolFactory
from rankpool.networks.registry import Blueprint, create_network, register_network

__all__ = [
    "Blueprint",
    "MatchingHead",
    "PoolFactory",
    "convnet",
    "create_network",
    "register_network",
    "resnet",
]
