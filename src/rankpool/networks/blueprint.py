"""What a network is built for."""

from dataclasses import dataclass

from rankpool.networks.pools import PoolFactory


@dataclass(frozen=True)
class Blueprint:
    """The data and the pooling that a network is built for.

    Attributes:
        outputs: The number of classes, or None for an encoder that returns embeddings (N, D).
        restoring: A checkpoint will overwrite the weights, so none need downloading.
    """

    channels: int
    size: tuple[int, int]
    outputs: int | None
    pools: PoolFactory
    restoring: bool = False
