"""Plain modules that ask the registry for their pooling."""

from rankpool.networks import convnet, resnet
from rankpool.networks.blueprint import Blueprint, PoolFactory
from rankpool.networks.matching_head import MatchingHead
from rankpool.networks.registry import create_network, list_networks, register_network
